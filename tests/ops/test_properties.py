"""Property tests of box operations, NMS and annotation readers, on seeded random inputs."""

import json
import random

import jax
import numpy as np
import pytest

from data_prep import bottom_up, odvg
from grounding_jax import GroundingError
from grounding_jax.formats import annotations
from grounding_jax.ops import boxes
from grounding_jax.ops.nms import NO_BOX, non_maximum_suppression
from tests.conftest import write_jsonl
from tests.data_prep.test_candidates import make_row

parametrize_seeds = pytest.mark.parametrize("seed", range(5))
CHARACTERS = 'ab É́ß☕🐕"\\\u2028\u0085,\t'
FUZZ_VALUES = [None, True, -1, 0.5, 1e30, "", "x", [], [[]], [1], {}, {"span": 1}]


def generate_boxes(seed, count=30):
    corners = np.random.default_rng(seed).uniform(2, 100, (count, 2, 2))
    return np.sort(corners, axis=1).reshape(-1, 4)


@parametrize_seeds
def test_box_conversion_iou_and_nms_invariants(seed):
    xyxy = generate_boxes(seed)
    iou_matrix = boxes.iou(xyxy[:, None], xyxy)
    np.testing.assert_allclose(boxes.cxcywh_to_xyxy(boxes.xyxy_to_cxcywh(xyxy)), xyxy)
    np.testing.assert_allclose(iou_matrix, iou_matrix.T)
    np.testing.assert_allclose(iou_matrix.diagonal(), 1)
    transformed_boxes = xyxy * [3, 0.5, 3, 0.5] + [7, -9, 7, -9]
    np.testing.assert_allclose(
        boxes.iou(transformed_boxes[:, None], transformed_boxes), iou_matrix, atol=1e-9
    )
    np.testing.assert_allclose(
        boxes.intersection(xyxy, boxes.compute_enclosing_box(xyxy)), boxes.area(xyxy)
    )
    descending_scores, is_valid = -np.arange(len(xyxy), dtype=float), np.ones(len(xyxy), bool)
    kept_indices = np.array(
        jax.jit(non_maximum_suppression)(xyxy, descending_scores, is_valid, 0.3, len(xyxy))
    )
    kept_indices = kept_indices[kept_indices != NO_BOX]
    for index in range(len(xyxy)):
        assert (index in kept_indices) == (
            iou_matrix[index, kept_indices[kept_indices < index]] <= 0.3
        ).all()


def generate_record(seed):
    rng, phrase_boxes = random.Random(seed), generate_boxes(seed, 3).tolist()
    words = ["x" + "".join(rng.choices(CHARACTERS, k=rng.randrange(6))) + "y" for _ in phrase_boxes]
    starts = np.cumsum([0, *(len(word) + 3 for word in words)]).tolist()
    phrases = [
        {"span": [start, start + len(word)], "boxes": [box]}
        for start, word, box in zip(starts, words, phrase_boxes, strict=False)
    ]
    sentence = {"text": " & ".join(words), "phrases": phrases}
    return {"id": "1.jpg", "image": "1.jpg", "width": 100, "height": 100, "sentences": [sentence]}


def convert_to_odvg(record):
    [sentence] = record["sentences"]
    regions = [
        {"bbox": phrase["boxes"][0], "tokens_positive": [phrase["span"]]}
        for phrase in sentence["phrases"]
    ]
    grounding = {"caption": sentence["text"], "regions": regions}
    return {"filename": "1.jpg", "width": 100, "height": 100, "grounding": grounding}


@parametrize_seeds
def test_records_round_trip_through_jsonl_and_odvg(seed, tmp_path):
    record, path = generate_record(seed), tmp_path / "a.jsonl"
    expected = annotations.Record(**record)
    annotations.write_records(path, [expected, expected])
    assert [line.parse_record() for line in annotations.iter_lines(path)] == [expected, expected]
    [converted] = odvg.convert_annotations(write_jsonl(path, [convert_to_odvg(record)]), "train")
    assert converted.model_dump() == expected.model_dump()


def mutate_value(value, rng):
    """Returns a copy of `value` with one node replaced by an element of `FUZZ_VALUES`."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(FUZZ_VALUES)
    copy = json.loads(json.dumps(value))
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = mutate_value(copy[key], rng)
    return copy


@parametrize_seeds
def test_a_fuzzed_record_is_parsed_or_rejected_with_its_line_number(seed, tmp_path):
    rng, record, path, error_count = random.Random(seed), generate_record(seed), tmp_path / "a", 0
    for valid_record, read_records in 40 * [
        (record, lambda: next(annotations.iter_lines(path)).parse_record()),
        (convert_to_odvg(record), lambda: list(odvg.convert_annotations(path, "train"))),
    ]:
        write_jsonl(path, [mutate_value(valid_record, rng)])
        try:
            read_records()
        except GroundingError as error:
            assert str(error).startswith(f"{path}:1: ")
            error_count += 1
    assert error_count > 30


@parametrize_seeds
def test_truncated_tsv_rows_never_yield_incorrect_features(seed, tmp_path):
    rng, features = random.Random(seed), np.random.default_rng(seed).random((3, 8), "f4")
    complete_row = make_row(1, generate_boxes(seed, 3), features)
    truncated_rows = [complete_row[: rng.randrange(3, len(complete_row) - 1)] for _ in range(200)]
    (path := tmp_path / "a.tsv").write_text(
        "\n".join([*truncated_rows, complete_row, make_row(2, generate_boxes(0, 3), features)])
    )
    detections = dict(bottom_up.load_detections(path, {"1", "2"}, tmp_path))
    np.testing.assert_array_equal(np.load(detections["1"].features), features)
