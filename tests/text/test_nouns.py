"""Pluralisation and singularisation of nouns."""

import pytest

from grounding_jax.text.nouns import COCO_NOUNS, pluralize, singularize


def test_coco_nouns_round_trip_through_pluralize_and_singularize():
    assert [singularize(pluralize(noun)) for noun in COCO_NOUNS] == list(COCO_NOUNS)


@pytest.mark.parametrize(
    ("plural", "expected"),
    [
        ("red blood cells", "red blood cell"),
        ("the women", "the woman"),
        ("batteries", "battery"),
        ("pies", "pie"),
        ("switches", "switch"),
        *((noun, noun) for noun in ("his glasses", "jeans", "cactus", "grass", "is", "gas")),
    ],
)
def test_singularize_returns_the_singular_form(plural, expected):
    assert singularize(plural) == expected
