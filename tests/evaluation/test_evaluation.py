"""Tests of evaluation metrics, IoU, score calibration and distractor detection."""

import numpy as np
import pytest

from grounding_jax import Grounder, GroundingError
from grounding_jax.data.example import Outline
from grounding_jax.evaluation import calibration
from grounding_jax.evaluation.distractors import find_phrases_with_distractors
from grounding_jax.evaluation.scoring import MetricAccumulator
from grounding_jax.features.scene import Phrase, Sentence
from grounding_jax.models.output import Calibration
from grounding_jax.ops import boxes
from tests.conftest import read_jsonl, run_cli, run_cli_checked

REGIONS = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [0, 0, 30, 10], [0, 0, 10, 20.0]])
SCORES = np.array([0.9, 0.3, 0.2, 0.1])
ORDER = np.arange(4)


def test_metrics_cover_protocols_recall_and_categories():
    accumulator = MetricAccumulator(["people", "other"])
    two_box_phrase = Phrase((0, 1), [[0, 0, 10, 10], [20, 0, 30, 10]], ["people", "other"], None)
    one_box_phrase = Phrase((0, 1), [[0, 0, 10, 10]], ["people"], None)
    # The top prediction matches one target box, but not the union of both.
    accumulator.add_prediction(two_box_phrase, ORDER, SCORES, REGIONS, True)
    # The top prediction has an IoU of exactly 0.5.
    accumulator.add_prediction(one_box_phrase, ORDER[::-1], SCORES[::-1] / 2, REGIONS, True)
    # A phrase with no regions counts as incorrect.
    accumulator.add_prediction(one_box_phrase, ORDER[:0], np.zeros(0), np.zeros((0, 4)), False)
    assert accumulator.compute_metrics() == {
        "accuracy": 1 / 3,
        "count": 3,
        "protocol": "merged",
        "with_rivals": None,
        "ceiling": 2 / 3,
        "calibration_error": round((0.9 + 0.55) / 3, 4),
        "any_box_accuracy": 2 / 3,
        "recall": {"1": 1 / 3, "5": 2 / 3, "10": 2 / 3},
        "boxes": {
            "one_box": {"accuracy": 0.5, "count": 2},
            "several_boxes": {"accuracy": 0, "count": 1},
        },
        "categories": {
            "other": {"accuracy": 0, "count": 1},
            "people": {"accuracy": 1 / 3, "count": 3},
        },
    }


def test_object_protocol_accepts_only_the_target_region():
    accumulator = MetricAccumulator([])
    accumulator.add_prediction(
        Phrase((0, 1), [[0, 0, 10, 10]], [], 0), ORDER[::-1], SCORES[::-1], REGIONS, True
    )
    assert (
        accumulator.compute_metrics()["accuracy"],
        accumulator.compute_metrics()["protocol"],
    ) == (
        0,
        "object",
    )


def test_iou_matches_pixel_counts():
    rng = np.random.default_rng(0)
    for _ in range(100):
        box_pair, masks = (
            np.sort(rng.integers(0, 12, (2, 2, 2)), 1).reshape(2, 4),
            np.zeros((2, 12, 12), bool),
        )
        for mask, (x1, y1, x2, y2) in zip(masks, box_pair, strict=True):
            mask[y1:y2, x1:x2] = True
        assert boxes.iou(*box_pair * 1.0) == pytest.approx(
            masks.all(0).sum() / max(masks.any(0).sum(), 1)
        )


@pytest.mark.slow
def test_evaluate_agrees_with_predict(dign_run, detector_data, shapes, tmp_path):
    run_cli_checked("predict", shapes, "--model", dign_run, "--out", tmp_path / "out.jsonl")
    is_correct = []
    for record, result in zip(read_jsonl(shapes), read_jsonl(tmp_path / "out.jsonl"), strict=True):
        regions = np.array([region["box"] for region in record["regions"]])
        for sentence, prediction in zip(record["sentences"], result["sentences"], strict=True):
            region_index = boxes.iou(np.array(prediction["groundings"][0]["box"]), regions).argmax()
            is_correct += (
                [region_index == sentence["phrases"][0]["region"]]
                if record["split"] == "train"
                else []
            )
    command = "evaluate", "--model", dign_run, "--data", detector_data, "--split", "train"
    report = run_cli(*command, "--json").json
    assert (report["count"], report["accuracy"], report["ceiling"]) == (
        len(is_correct),
        np.mean(is_correct),
        1,
    )
    assert f"{100 * np.mean(is_correct):.2f}" in run_cli_checked(*command).stdout


def test_evaluate_rejects_incompatible_data(dign_run, detector_data, labels_data, encoders):
    def get_evaluate_error(model, data, split="val"):
        return run_cli("evaluate", "--model", model, "--data", data, "--split", split).error

    detector_error = get_evaluate_error("zero-shot", detector_data)
    assert encoders["features.detector"] in detector_error and "google/owlvit" in detector_error
    assert "features.visual = 'none', and the model needs 'detector'" in get_evaluate_error(
        dign_run, labels_data
    )
    assert "no split 'testA'; there are: test, train, val" in get_evaluate_error(
        dign_run, detector_data, "testA"
    )
    assert "not a prepared dataset" in get_evaluate_error(dign_run, dign_run)


def test_platt_scaling_recovers_the_slope_and_shift():
    rng = np.random.default_rng(0)
    logits = rng.normal(1, 2, 20_000)
    is_correct = rng.logistic(size=len(logits)) < 0.5 * logits - 0.3
    assert calibration.fit_platt_scaling(1 / (1 + np.exp(-logits)), is_correct) == pytest.approx(
        (0.5, -0.3), abs=0.04
    )
    with pytest.raises(GroundingError, match="no more often correct"):
        calibration.fit_platt_scaling(1 / (1 + np.exp(logits)), is_correct)
    with pytest.raises(GroundingError, match="needs 10 correct and 10 incorrect"):
        calibration.fit_platt_scaling(logits[:15], is_correct[:15])


def test_calibrated_export_changes_scores_but_not_boxes(
    dign_run, detector_data, image_file, tmp_path, monkeypatch
):
    fit_arguments = []
    monkeypatch.setattr(
        calibration,
        "fit_platt_scaling",
        lambda *data: fit_arguments.extend(data) or Calibration(0.5, -1),
    )
    run_cli_checked(
        "export", "--model", dign_run, "--out", tmp_path / "m", "--calibrate", detector_data
    )
    metrics = run_cli(
        "evaluate", "--model", dign_run, "--data", detector_data, "--split", "val", "--json"
    ).json
    assert (len(fit_arguments[0]), fit_arguments[1].mean()) == (
        metrics["count"],
        metrics["accuracy"],
    )
    uncalibrated, calibrated = (
        Grounder(model_path).ground(image_file, "a circle", top_k=3)
        for model_path in (dign_run, tmp_path / "m")
    )
    assert [grounding.box for grounding in calibrated] == [
        grounding.box for grounding in uncalibrated
    ]
    expected = [1 / (1 + np.e * (1 / grounding.score - 1) ** 0.5) for grounding in uncalibrated]
    assert [grounding.score for grounding in calibrated] == pytest.approx(expected, rel=1e-4)


def test_phrase_has_distractors_if_the_image_has_another_object_of_its_category():
    def make_sentence(text, category, *left_edges):
        boxes = [[x, 0, x + 9, 9] for x in left_edges]
        return Sentence(text, [Phrase((0, len(text)), boxes, [category], None)], None)

    sentence_specs = [
        ("a man", "people", 0),
        ("a girl", "people", 20),
        ("both", "people", 0, 20),
        ("a cup", "other", 40),
        ("a pan", "other", 60),
        ("a hat", "clothing", 0),
        ("a shirt", "clothing", 20),
        ("red shirts", "clothing", 0, 20),
    ]
    outline = Outline(
        None, (99, 9), True, [], [make_sentence(*sentence_spec) for sentence_spec in sentence_specs]
    )
    assert list(find_phrases_with_distractors(outline)) == [(0, 0), (1, 0), (6, 0)]
