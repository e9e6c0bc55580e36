"""`merge`, and the hard negatives that `compose --contradicted` makes from merged expressions."""

import pytest

from tests.conftest import read_jsonl, run_converter, write_jsonl
from tests.data_prep.test_compose import run_compose

LEFT, RIGHT, SMALL = [0, 0, 40, 90], [50, 0, 90, 90], [40, 40, 50, 60]


def make_record(record_id, texts, regions=((LEFT, "person"), (RIGHT, "person")), split="train"):
    """`texts` has one expression for each of the first regions."""
    sentences = [
        {"text": text, "phrases": [{"span": [0, len(text)], "boxes": [box], "region": index}]}
        for index, (text, (box, _)) in enumerate(zip(texts, regions, strict=False))
    ]
    return {
        "id": record_id,
        "split": split,
        "width": 100,
        "height": 100,
        "sentences": sentences,
        "regions": [{"box": box, "label": label} for box, label in regions],
    }


def run_merge(tmp_path, *files, flags=()):
    flags = list(flags)
    for index, records in enumerate(files):
        (tmp_path / str(index)).mkdir()
        flags += ["--annotations", write_jsonl(tmp_path / str(index) / "in.jsonl", records)]
    return run_converter("merge", *flags, "--out", tmp_path / "out.jsonl")


def test_merge_joins_an_images_sentences_and_renumbers_their_regions(tmp_path):
    reordered = [(RIGHT, "person"), (SMALL, "cup")]
    first = make_record(1, ["left man"]) | {"image": "a.jpg"}
    assert run_merge(tmp_path, [first], [make_record(1, ["her", "cup"], reordered)]).exit_code == 0
    [record] = read_jsonl(tmp_path / "out.jsonl")
    phrases = {sentence["text"]: sentence["phrases"][0] for sentence in record["sentences"]}
    assert {text: x.get("region") for text, x in phrases.items()} == {
        "left man": 0,
        "her": 1,
        "cup": None,
    }
    assert phrases["cup"]["boxes"] == [SMALL]
    assert (tmp_path / record["image"]).resolve() == tmp_path / "0/a.jpg"


def test_merge_holds_out_an_image_that_any_file_evaluates_on(tmp_path):
    training = [make_record(1, ["a"]), make_record(2, ["b"])]
    assert run_merge(tmp_path, training, [make_record(1, ["c"], split="testA")]).exit_code == 0
    records = read_jsonl(tmp_path / "out.jsonl")
    assert [(x["id"], x["split"]) for x in records] == [(2, "train"), (1, "testA")]


def test_merge_keeps_the_training_images_with_the_most_words_over_all_files(tmp_path):
    first = [make_record(1, ["a"]), make_record(2, ["a b"]), make_record(3, ["a b c"])]
    second = [make_record(1, ["a b c"]), make_record(4, ["a"], split="val")]
    assert run_merge(tmp_path, first, second, flags=["--max-train-images", 2]).exit_code == 0
    assert [record["id"] for record in read_jsonl(tmp_path / "out.jsonl")] == [1, 3, 4]


@pytest.mark.parametrize(
    ("changes", "message"), [({"id": None}, "has no `id`"), ({"width": 200}, "the size is (200")]
)
def test_merge_names_the_line_that_it_cannot_join(tmp_path, changes, message):
    result = run_merge(tmp_path, [make_record(1, ["a"])], [make_record(1, ["b"]) | changes])
    assert result.exit_code and f"in.jsonl:1: {message}" in result.stderr
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("text", "other_texts", "expected_type"),
    [
        ("person in red", ["blue shirt", "green hat"], "false_colour"),
        ("person in red", ["blue shirt", "pink hat"], None),  # A similar colour.
        ("person in red", ["blue shirt", "on the right"], None),  # One colour is unknown.
        ("person not in red", ["blue shirt", "green hat"], None),
        ("the lady", ["man", "old guy"], "false_gender"),
        ("the lady", ["man", "girl"], None),
        ("person sitting", ["standing", "walking away"], "false_action"),
        ("person with a cup", ["left", "right"], "false_second_object"),
    ],
)
def test_an_expression_is_a_negative_only_where_annotations_rule_it_out(
    tmp_path, text, other_texts, expected_type
):
    source = make_record(1, [text], [(LEFT, "person"), (RIGHT, "person"), (SMALL, "cup")])
    records = [source, make_record(2, other_texts), make_record(3, other_texts, split="val")]
    _, same_split, other_split = run_compose(
        tmp_path, records, "--keep", "--count", 0, "--contradicted", 2
    )
    actual = [(x["text"], x["phrases"][0]) for x in same_split["sentences"][2:]]
    phrase = {"span": [0, len(text)], "types": [expected_type], "absent": True}
    assert actual == ([(text, phrase)] if expected_type else [])
    assert len(other_split["sentences"]) == 2


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["guy on the left", "lady"], ["guy on the right"]),
        (["left red shirt", "blue coat at right"], ["right red shirt", "blue coat at left"]),
        (["guy on the left", "man"], []),  # The swapped text fits the other person.
        (["guy on the left", "tall one"], []),  # It may.
        (["guy on the right", "lady"], []),  # The writer's side is not the image's.
        (["guy raising left hand", "lady"], []),
        (["left of the lady", "man"], []),
    ],
)
def test_a_swapped_side_is_a_negative_only_if_no_other_object_fits(tmp_path, texts, expected):
    options = "--keep", "--count", 0, "--contradicted", 1
    [record] = run_compose(tmp_path, [make_record(1, texts)], *options)
    negatives = record["sentences"][2:]
    assert [x["text"] for x in negatives] == expected
    assert all(x["phrases"][0]["absent"] for x in negatives)


def test_no_generated_sentence_names_the_category_of_a_crowd(tmp_path):
    record = make_record(1, [], [(LEFT, "person"), (RIGHT, "person"), (SMALL, "cup")])
    record["regions"][1]["crowd"] = True
    [composed] = run_compose(tmp_path, [record], "--count", 8, "--sets", 8)
    boxes = [box for x in composed["sentences"] for box in x["phrases"][0].get("boxes", [])]
    assert boxes and all(box == SMALL for box in boxes)
