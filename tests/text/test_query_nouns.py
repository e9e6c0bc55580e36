"""The nouns that an external detector is asked for."""

import pytest

from grounding_jax.text.query_nouns import extract_nouns, parse_bare_noun


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The Forklifts nearest to the pallet", ["forklift", "pallet"]),
        ("the second solar panel from the left", ["solar panel"]),
        ("where are the wine glasses on the right of the photo?", ["wine glass"]),
        ("a man in a red shirt", ["man", "shirt"]),
        ("the baby elephant", ["elephant"]),
        ("the second washing machine from the left", ["washing machine"]),
        ("the sleeping raccoon", ["raccoon"]),
        ("the speed bump nearest to the nest", ["speed bump", "nest"]),
        ("a man washing dishes", ["man", "dish"]),
        ("the dog's head", ["dog", "head"]),
        ("the one next to the dog", ["one", "dog"]),
        ("not the left cup, the other one", ["cup"]),
        ("on the left", []),
        ("the camera next to the keyboard", ["camera", "keyboard"]),
    ],
)
def test_extract_nouns(text, expected):
    assert [
        mention.noun for mention in extract_nouns(text, (0, len(text)), frozenset())
    ] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("find all the Dogs", "dog"),
        ("a photo of a traffic cone", "traffic cone"),
        ("dining table", "dining table"),
        ("red blood cell", "red blood cell"),
        ("three cups", "cup"),
        ("brownies", "brownie"),
        ("the woman smiles", None),
        ("red dog", None),
        ("orange cup", None),
        ("sleeping dog", None),
        ("dog sleeping", None),
        ("dog on a bed", None),
    ],
)
def test_parse_bare_noun(text, expected):
    assert parse_bare_noun(text, frozenset(["red blood cell"])) == expected
