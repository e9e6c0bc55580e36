"""Linear probe regression, box voting, average precision, model selection and fold assignment."""

import numpy as np
import pytest
from scipy import special

from grounding_jax.few_shot import detections, folds, model_selection, regression
from grounding_jax.few_shot.labelled_images import GroundTruthImage, LazyImage
from grounding_jax.few_shot.plan import FOLD_COUNT, FitPlan
from grounding_jax.few_shot.similarity import normalize_vectors
from grounding_jax.inference.candidates import Candidates, CandidateSelector
from grounding_jax.inference.class_queries import ClassQuery
from grounding_jax.inference.phrases import parse_sentence
from grounding_jax.models.custom_classes import CustomClass
from grounding_jax.ops import average_precision
from grounding_jax.ops.average_precision import ImageDetections

BOX, OTHER_BOX = [0, 0, 0.2, 0.2], [0.5, 0.5, 0.7, 0.7]


def test_each_logistic_fit_minimises_the_loss_of_its_training_folds():
    rng = np.random.default_rng(0)
    x = np.float32(np.c_[rng.normal(size=(200, 4)), np.ones(200)])
    zero_shot_logits, weights = rng.normal(-5, 1, 200), np.float32(rng.uniform(1, 3, 200))
    targets, fold = (
        np.float32(special.expit(3 * x[:, 0] - 2)),
        rng.integers(FOLD_COUNT, size=200),
    )
    fits = regression._fit_logistic_regression(
        x, zero_shot_logits, targets, weights, fold, cross_validate=False
    )
    strength = regression._L2_STRENGTHS[regression._DEFAULT_STRENGTH_INDEX]
    for held_out_fold, (*feature_weights, bias, zero_shot_weight) in enumerate(fits):
        gradient = strength * np.r_[feature_weights, 0, zero_shot_weight - 1]
        for row in np.flatnonzero(fold != held_out_fold):
            logit = x[row, :4] @ feature_weights + bias + zero_shot_weight * zero_shot_logits[row]
            inputs = np.r_[x[row], zero_shot_logits[row] - zero_shot_logits.mean()]
            gradient += weights[row] * (special.expit(logit) - targets[row]) * inputs
        np.testing.assert_allclose(gradient, 0, atol=0.05)


def test_duplicates_and_parts_are_suppressed_and_duplicates_vote():
    boxes = np.array(
        [BOX, [0, 0, 0.2, 0.26], [0.05, 0.05, 0.1, 0.1], OTHER_BOX, [0.8, 0.8, 0.9, 0.9]]
    )
    actual = detections.suppress_and_vote(boxes, np.array([0.6, 0.3, 0.5, 0.4, 0.001]))
    np.testing.assert_allclose(actual.boxes, [[0, 0, 0.2, 0.22], OTHER_BOX])
    assert actual.scores.tolist() == [0.6, 0.4]


def test_average_precision_follows_the_coco_definition():
    """A false positive ranks first, then a match of one of two objects at an IoU of 0.8."""
    loose_box = [0, 0, 0.2, 0.249]
    cups = [
        ImageDetections.from_lists("cup", [OTHER_BOX, loose_box], [0.9, 0.6], [BOX]),
        ImageDetections.from_lists("cup", [], [], [BOX]),
    ]
    absent = ImageDetections.from_lists("fork", [BOX], [0.7], [])
    report = average_precision.build_detection_report([*cups, absent], {"cup": 0.5, "fork": 0.5})
    expected_ap50 = 0.5 * 51 / 101  # Precision is 0.5 up to a recall of 0.5.
    assert (report["ap50"], report["ap"]) == pytest.approx((expected_ap50, 0.7 * expected_ap50))
    assert (report["precision"], report["recall"], report["f1"]) == (1 / 3, 0.5, 0.4)
    assert report["classes"]["fork"]["ap"] is None


def make_detections(image_count, true_positive_score, false_positive_score):
    return [
        ImageDetections.from_lists(
            "",
            *zip(
                *sorted(
                    [(BOX, true_positive_score), (OTHER_BOX, false_positive_score)],
                    key=lambda x: -x[1],
                ),
                strict=True,
            ),
            [BOX],
        )
    ] * image_count


def test_threshold_separates_true_from_false_positives_and_prefers_the_default():
    assert 0.6 < model_selection.select_threshold(make_detections(30, 0.95, 0.6)) < 0.95
    assert model_selection.select_threshold(make_detections(30, 0.95, 0.02)) == 0.3
    assert model_selection.select_threshold([], 0.4) == 0.4


def test_zero_shot_is_used_unless_the_linear_probe_is_clearly_better():
    accurate, inaccurate = make_detections(30, 0.9, 0.1), make_detections(30, 0.1, 0.9)
    assert model_selection.should_use_zero_shot(
        "bolt", inaccurate, accurate
    ) and model_selection.should_use_zero_shot("bolt", None, accurate)
    assert not model_selection.should_use_zero_shot("cup", accurate, inaccurate)
    no_detections, one_inaccurate = (
        [ImageDetections.from_lists("", [], [], [BOX])],
        make_detections(1, 0.1, 0.9),
    )
    assert model_selection.should_use_zero_shot(
        "Cups", one_inaccurate, no_detections
    ) and not model_selection.should_use_zero_shot("bolt", one_inaccurate, no_detections)


def make_ground_truth(index, label, side=0.2, duplicate_group=""):
    image = LazyImage(None, (100, 100), digest=str(index), duplicate_group=duplicate_group)
    return GroundTruthImage(image, np.array([[0, 0, side, side]]), [label], "")


def make_video_signatures(seed, frame_count):
    """Each frame replaces 2 of 16 proposals, so only neighbouring frames are near-duplicates."""
    rng = np.random.default_rng(seed)
    rows = normalize_vectors(rng.normal(size=(16 + 2 * frame_count, 128)))
    return [rng.permutation(rows[2 * index : 2 * index + 16]) for index in range(frame_count)]


def test_folds_group_copies_and_cover_each_class():
    images = [
        make_ground_truth(
            index, "rare" if index < 8 else "common", duplicate_group=f"{index // 2}."
        )
        for index in range(40)
    ]
    signatures = [make_video_signatures(index, 1)[0] for index in range(40)]
    actual = folds.Folds.from_signatures(FitPlan.from_images(images, {}), signatures)
    assert (actual.indices[::2] == actual.indices[1::2]).all()
    assert set(actual.indices[:8]) == {*range(FOLD_COUNT)} and actual.can_cross_validate("rare")


def test_frames_of_a_video_share_a_fold_and_a_single_video_is_reported(caplog):
    images = [make_ground_truth(index, "bolt") for index in range(36)]
    plan = FitPlan.from_images(images, {})
    signatures = [x for seed in range(3) for x in make_video_signatures(seed, 12)]
    by_video = folds.Folds.from_signatures(plan, signatures).indices.reshape(3, 12)
    assert (by_video == by_video[:, :1]).all() and len(set(by_video[:, 0])) == 3
    assert not caplog.text
    assert folds.Folds.from_signatures(plan, make_video_signatures(0, 36)).can_cross_validate(
        "bolt"
    )
    assert "most images of 'bolt' are near-duplicates" in caplog.text


@pytest.mark.parametrize(("is_labelled_together", "expected"), [(False, [1]), (True, [1, 0])])
def test_custom_classes_compete_for_an_object_unless_their_training_boxes_overlap(
    is_labelled_together, expected
):
    boxes = np.array([BOX, [0, 0, 0.2, 0.15]])  # Their IoU is 0.75.
    labelled_boxes = boxes if is_labelled_together else np.array([BOX, OTHER_BOX])
    image = make_ground_truth(0, "")._replace(boxes=labelled_boxes, labels=["nut", "bolt"])
    overlaps, queries = FitPlan.from_images([image] * 2, {}).find_overlapping_classes(), []
    for name, names in overlaps.items():
        custom_class = CustomClass(
            name=name, phrase=name, threshold=0.3, has_head=True, overlapping_classes=names
        )
        sentence = parse_sentence(name, caption=False)
        queries.append(ClassQuery(name, (0, 0), sentence, 0.3, custom_class))
    candidates = Candidates(np.arange(2), 100 * boxes, np.array([0.5, 0.6]))
    [actual] = CandidateSelector(queries).select_objects([candidates])
    assert actual.query_indices.tolist() == expected


@pytest.mark.parametrize(("side", "expected"), [(0.2, 0), (0.015, 2)])
def test_small_objects_enable_tiling(side, expected):
    assert FitPlan.from_images([make_ground_truth(0, "bolt", side)] * 2, {}).tile_levels == expected
