"""Extraction of the phrases to ground from a caption."""

import pytest

from grounding_jax.inference.phrases import parse_sentence


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("girl . stairs . door . dress .", "girl|stairs|door|dress"),
        ("a cat. a remote control.", "a cat|a remote control"),
        ("girl, stairs, traffic light", "girl|stairs|traffic light"),
        ("A St. Bernard with a ball.", "A St. Bernard|a ball"),
        ("A small, brown, fluffy dog", "A small, brown, fluffy dog"),
        ("a cup, a spoon, a plate", "a cup|a spoon|a plate"),
        ("A man runs. A dog barks.", "A man|A dog"),
        ("The man on the left holds a dog", "The man|a dog"),
        ("A man in the corner watches a dog on the side", "A man|a dog"),
        ("a dog to the right of a dog", "a dog|a dog"),
        ("A woman in the middle is waving at a boy in the background", "A woman|a boy"),
        ("A girl in a red top raises her left hand", "A girl|a red top|her left hand"),
        ("A man with a bag on his back", "A man|a bag|his back"),
        ("cat, remote", "cat|remote"),
        ("A dog and a cat lie on the floor", "A dog|a cat|the floor"),
        ("a dog lie and a lion stand", "a dog|a lion"),
        ("a dog and a cat look at a bird", "a dog|a cat|a bird"),
        ("a lion roars", "a lion"),
        ("a lamp and a music stand", "a lamp|a music stand"),
        ("a hot dog stand", "a hot dog stand"),
        ("a man at a fruit stand", "a man|a fruit stand"),
        ("a man on [the left]", "the left"),
    ],
)
def test_caption_phrases_include_listed_names_and_exclude_locations(caption, expected):
    actual = [
        caption[slice(*phrase.span)] for phrase in parse_sentence(caption, caption=True).phrases
    ]
    assert "|".join(actual) == expected
