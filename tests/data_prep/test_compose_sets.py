"""Generated plurals, negatives and captions, checked against their boxes."""

import collections
import re

import pytest

from tests.conftest import run_cli, write_jsonl
from tests.data_prep.test_compose import compute_centre, make_random_record, run_compose

LABELS = ["red car", "blue car", "cat", "dog", "dog", "person in red", "bus", "fork"]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    input_records = [
        make_random_record(n, "val" if n % 2 else "train", LABELS[n % 4 : 5 + n % 4])
        for n in range(120)
    ]
    options = "--count", 0, "--sets", 30, "--captions", 6
    return run_compose(tmp_path_factory.mktemp("sets"), input_records, *options)


def select_sentences(records, *phrase_types):
    selected = [
        (record["regions"], sentence["text"], sentence["phrases"])
        for record in records
        for sentence in record["sentences"]
        if sentence["phrases"][0]["types"][0] in phrase_types
    ]
    assert len(selected) > 20
    return selected


def select_boxes(regions, pattern):
    return [region["box"] for region in regions if re.search(pattern, region["label"])]


def test_plural_covers_every_object_of_category(records):
    for regions, _, [phrase] in select_sentences(records, "plural", "only_one", "small_or_many"):
        [label] = [region["label"] for region in regions if region["box"] == phrase["boxes"][0]]
        assert phrase["boxes"] == select_boxes(regions, re.sub("red | in red|blue ", "", label))


def test_absent_category_has_no_region(records):
    for regions, text, [phrase] in select_sentences(records, "absent", "absent_look_alike"):
        assert phrase["absent"] and "boxes" not in phrase
        for category in re.findall(r"\b(car|cat|dog|bus|fork)(?:e?s)?\b", text):
            assert not select_boxes(regions, category), text


def test_colours_match_region_labels(records):
    for regions, text, [phrase] in select_sentences(records, "by_colour", "wrong_colour"):
        category = "car" if re.search(r"\bcars?\b|automobile", text) else "person"
        colour = re.search(r"\b(red|blue)\b|$", text)[0] or "nothing"
        assert phrase.get("boxes", []) == select_boxes(
            regions, f"{colour} {category}|{category} in {colour}"
        ), text


def test_relation_selects_exactly_the_boxes_on_that_side(records):
    for _, text, [phrase] in select_sentences(records, "by_relation"):
        (anchor, target), sign = phrase["mentions"], 1 if "right" in text else -1
        offsets = [
            sign * (compute_centre(box)[0] - compute_centre(anchor["box"])[0])
            for box in target["peers"]
        ]
        assert phrase["boxes"] == [
            box for box, x in zip(target["peers"], offsets, strict=True) if x > 0
        ]


def test_same_category_pair_is_distinguished_by_text_without_order_bias(records):
    first_is_left = collections.Counter()
    for _, text, phrases in select_sentences(records, "two_alike"):
        first, second = phrases
        is_left = compute_centre(first["boxes"][0])[0] < compute_centre(second["boxes"][0])[0]
        first_is_left[is_left] += 1
        if side := re.fullmatch(
            r".*\b(left|right) of", text[first["span"][1] : second["span"][0]].strip()
        ):
            assert is_left == (side[1] == "left") or "others" in text, text
        between = text[first["span"][1] : second["span"][0]]
        if side := re.search(r"\b(?:its|their|whose) (left|right)", between):
            assert "compared" in first["types"] and is_left == (side[1] == "right"), text
    assert 0.4 < first_is_left[True] / first_is_left.total() < 0.6


def test_held_out_category_is_in_no_training_sentence(tmp_path):
    input_records = [make_random_record(n, "val" if n % 2 else "train") for n in range(20)]
    output_records = run_compose(tmp_path, input_records, "--without", "Dog")
    splits = {
        r["split"]
        for r in output_records
        for s in r["sentences"]
        if re.search("dog|pooch", s["text"])
    }
    assert splits == {"val"}


def test_swapped_phrase_is_absent_and_other_phrases_are_unchanged(tmp_path):
    def build_record(object_phrase):
        text, box = f"a man with {object_phrase} by a wall", [[1, 1, 50, 50]]
        spans = (0, 5), (11, 11 + len(object_phrase)), (len(text) - 6, len(text))
        phrases = [
            {"span": s, "boxes": box, "types": [t]}
            for s, t in zip(spans, ("people", "other", "scene"), strict=True)
        ]
        return {"width": 99, "height": 99, "sentences": [{"text": text, "phrases": phrases}]}

    object_phrases = ["a kite", "an accordion", "two oars", "a big drum"]
    output_records = run_compose(
        tmp_path, list(map(build_record, object_phrases)) * 1, "--swaps", 1, "--seed", 1
    )
    swapped = [
        (object_phrase, s)
        for object_phrase, r in zip(object_phrases, output_records, strict=True)
        for s in r["sentences"]
    ]
    assert swapped
    for object_phrase, sentence in swapped:
        man, replacement, wall = (
            sentence["text"][slice(*phrase["span"])] for phrase in sentence["phrases"]
        )
        assert (
            (man, wall) == ("a man", "a wall")
            and replacement in object_phrases
            and replacement != object_phrase
        )
        assert [phrase.get("absent") for phrase in sentence["phrases"]] == [None, True, None]


def test_recoloured_phrase_occurs_elsewhere_and_avoids_similar_colours(tmp_path):
    def build_record(object_phrase):
        text, box = f"{object_phrase} on a lawn", [[1, 1, 50, 50]]
        phrases = [
            {"span": (0, len(object_phrase)), "boxes": box, "types": ["vehicles"]},
            {"span": (len(text) - 6, len(text)), "boxes": box, "types": ["scene"]},
        ]
        return {"width": 99, "height": 99, "sentences": [{"text": text, "phrases": phrases}]}

    object_phrases = ["a red car", "an orange car", "a green car", "a blue bus"]
    object_phrases *= 10
    input_records = [
        build_record(object_phrase) | {"id": number}
        for number, object_phrase in enumerate(object_phrases)
    ]
    output_records = run_compose(tmp_path, input_records, "--recoloured", 1)
    replacements = collections.defaultdict(set)
    for object_phrase, record in zip(object_phrases, output_records, strict=True):
        for sentence in record["sentences"]:
            replacement, lawn = (sentence["text"][slice(*p["span"])] for p in sentence["phrases"])
            assert lawn == "a lawn"
            assert [p.get("absent") for p in sentence["phrases"]] == [True, None]
            replacements[object_phrase].add(replacement)
    assert replacements == {
        "a red car": {"a green car"},
        "an orange car": {"a green car"},
        "a green car": {"a red car", "an orange car"},
    }


def test_absent_phrase_with_box_is_reported(tmp_path):
    phrase = {"span": [0, 3], "absent": True, "boxes": [[1, 1, 9, 9]]}
    record = make_random_record(0) | {"sentences": [{"text": "cup", "phrases": [phrase]}]}
    assert (
        "absent phrase can have no boxes"
        in run_cli("check", write_jsonl(tmp_path / "a.jsonl", [record])).stdout
    )
