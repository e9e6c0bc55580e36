import json

import pytest

from grounding_jax.errors import GroundingError
from grounding_jax.formats import annotations
from tests.conftest import read_jsonl, run_cli, run_cli_checked, write_jsonl

RECORD = {
    "id": "yard/1",
    "width": 640,
    "height": 480,
    "sentences": [{"text": "a café", "phrases": [{"span": [0, 6], "boxes": [[40, 60, 220, 470]]}]}],
    "regions": [{"box": [40, 60, 220, 470], "label": "shop"}],
}


def build_phrase_record(**fields):
    return RECORD | {"sentences": [{"text": "a café", "phrases": [{"span": [0, 6], **fields}]}]}


def run_prepare(path):
    return run_cli("prepare", path, "--config", "dga_labels", "--out", path.parent / "data")


@pytest.mark.parametrize(
    "serialise",
    [
        lambda line: f"\ufeff{line}\r\n{line}\r\n",
        lambda line: f"\n{line}\n \n\n{line}",
        lambda line: f"{line}\r{line}\r",
        lambda line: f"\ufeff{line}\n\ufeff{line}\n",
        lambda line: 2 * (line.replace('"width"', '"Width"').replace('"boxes"', '"BOXES"') + "\n"),
        lambda line: (
            2
            * (
                line[:-1]
                + ', "image": null, "location": "mine", "rotation": 0, "split": "Train"}\n'
            )
        ),
    ],
)
def test_bom_line_endings_and_key_case_do_not_change_records(tmp_path, serialise):
    path = tmp_path / "a.jsonl"
    path.write_bytes(serialise(json.dumps(RECORD, ensure_ascii=False)).encode())
    expected = annotations.Record(**RECORD).model_dump()
    assert [line.parse_record().model_dump() for line in annotations.iter_lines(path)] == [
        expected,
        expected,
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_non_utf8_encoding_is_reported(tmp_path, encoding):
    path = tmp_path / "a.jsonl"
    path.write_bytes(json.dumps(RECORD, ensure_ascii=False).encode(encoding))
    with pytest.raises(GroundingError, match=":1: not UTF-8"):
        next(annotations.iter_lines(path)).parse_record()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"sentences": [', "not JSON"),
        ("[" * 100_000, "nested too deeply"),
        ([RECORD], "should be a valid dictionary"),
        ({"id": 1}, "sentences: Field required"),
        (RECORD | {"sentences": [{"text": "  "}]}, "sentences[0].text: the text is empty"),
        (RECORD | {"relations": [[0, 1]]}, "is out of range for 1 regions"),
        (RECORD | {"width": None}, "both width and height"),
        (RECORD | {"width": None, "height": None}, "needs width and height"),
        (RECORD | {"regions": None}, "has no image, and it has no regions"),
        (RECORD | {"regions": None, "image": "gone.jpg"}, "gone.jpg: no such image"),
        (build_phrase_record(boxes=[[262, 210, 61, 128]]), "xywh"),
        (build_phrase_record(boxes=[[0.1, 0.2, 0.5, 0.9]]), "normalised"),
        (build_phrase_record(boxes=[[700, 10, 800, 60]]), "outside the 640 x 480 frame"),
        (build_phrase_record(boxes=[[1, 2, float("nan"), 4]]), "finite"),
        (build_phrase_record(box=[1, 2, 3, 4]), "a phrase's 'boxes'"),
        (build_phrase_record(bbox=[1, 2, 3, 4]), "a phrase's 'boxes'"),
        (build_phrase_record(boxs=[[1, 2, 3, 4]]), "did you mean 'boxes'"),
        (RECORD | {"sentences": [{"text": "a", "boxes": [[1, 2, 3, 4]]}]}, "a phrase's 'boxes'"),
        (build_phrase_record(span=[0, 7]), "covers no words"),
        (build_phrase_record(region=1), "region 1 is out of range"),
    ],
)
def test_invalid_line_gives_one_error_with_line_number(tmp_path, line, message):
    path = tmp_path / "a.jsonl"
    path.write_text(
        f"{json.dumps(RECORD)}\n\n{line if isinstance(line, str) else json.dumps(line)}"
    )
    error = run_prepare(path).error
    assert f"{path}:3: " in error and message in error
    assert not (tmp_path / "data").exists()


def test_out_of_bounds_box_is_clipped_and_counted(tmp_path):
    result = run_prepare(
        write_jsonl(tmp_path / "a.jsonl", [build_phrase_record(boxes=[[10, -2, 80, 60]])])
    )
    assert "1 boxes exceeded their image bounds" in result.stderr
    [_, outline] = read_jsonl(tmp_path / "data/outlines/train-00000.jsonl")
    assert outline["sentences"][0]["phrases"][0]["boxes"] == [[10, 0, 80, 60]]


def test_image_in_two_splits_is_counted(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [RECORD, RECORD | {"split": "test"}])
    result = run_cli_checked("prepare", path, "--config", "dga_labels", "--out", tmp_path / "data")
    assert "1 test images are also in the train split" in result.stderr


def test_omitted_phrases_default_to_one_and_empty_list_stays_empty():
    assert [
        p.span for p in annotations.AnnotatedSentence(text=" left lady ").effective_phrases
    ] == [(1, 10)]
    assert annotations.AnnotatedSentence(text="left lady", phrases=[]).effective_phrases == []
