"""Tests of the box refinement head and the presence head."""

import jax
import numpy as np
import pytest
from scipy import special

from grounding_jax.layers import geometry
from grounding_jax.models.heads import evidence, refinement
from grounding_jax.ops import boxes
from tests import tiny
from tests.models.batches import make_batch


def run_model(config, batch):
    module, weights = tiny.make_module_and_weights(config)
    return jax.device_get(jax.jit(lambda: module.bind(weights)(batch))())


def test_user_supplied_boxes_are_not_refined():
    config = tiny.make_config("dign_gates")
    batch = make_batch(config)
    is_detected = np.repeat([[True], [False], [False]], 6, axis=1)
    batch = batch.replace(regions=batch.regions.replace(is_detected=is_detected))
    output_boxes = run_model(config, batch).boxes
    assert np.abs(output_boxes[0, 0, :5] - batch.regions.boxes[0, :5]).min() > 0
    np.testing.assert_array_equal(output_boxes[1, 0, :3], batch.regions.boxes[1, :3])


def test_group_box_replaces_lowest_confidence_region():
    mask = np.array([[[True, True, False, True], [True, True, False, False]]])
    confidence = np.array([[[1.0, -1, -9, 2], [1, -1, -9, 2]]])
    index_boxes = np.broadcast_to(np.arange(4.0)[:, None], (1, 2, 4, 4))
    output = refinement.build_output(refinement.Candidates(mask, index_boxes, None, confidence))
    assert output.boxes[0, :, :2, 0].tolist() == [[0, 3], [0, 1]]
    expected = special.expit([[1, 2, -np.inf], [1, -1, -np.inf]])
    np.testing.assert_allclose(output.scores[0], expected, atol=1e-6)


def test_evidence_features_match_reference():
    batch = make_batch(tiny.make_config("dign_gates")).blanked()
    logits = np.random.default_rng(0).normal(size=batch.candidates.shape).astype(np.float32)
    region_boxes = np.array(batch.regions.boxes[0, :5])
    actual = evidence.compute_features(
        batch, logits, geometry.compute_overlap_features(batch.regions.boxes)[batch.image]
    )
    probabilities, related = (
        special.softmax(logits[0, :3, :5], axis=1),
        np.array(batch.phrases.related[0]),
    )
    assert related.any()
    for phrase, region in np.ndindex(3, 5):
        sources = [
            probabilities[phrase],
            special.softmax(batch.phrase_alignment[0, phrase, :5]),
            sum(
                (probabilities[other] for other in range(3) if related[phrase, other]), np.zeros(5)
            ),
            sum(
                (probabilities[other] for other in range(3) if related[other, phrase]), np.zeros(5)
            ),
            sum(probabilities[other] for other in range(3) if other != phrase),
        ]
        intersection, iou = (
            boxes.intersection(region_boxes[region], region_boxes),
            boxes.iou(region_boxes[region], region_boxes),
        )
        overlaps = [
            iou,
            iou**4,
            intersection / boxes.area(region_boxes[region]),
            intersection / boxes.area(region_boxes),
        ]
        expected = [source[region] for source in sources] + [
            source @ overlap for source in sources for overlap in overlaps
        ]
        np.testing.assert_allclose(actual[0, phrase, region, 3:] / 3, expected, atol=1e-5)


def test_refinement_losses_match_reference():
    batch = make_batch(tiny.make_config("dign_gates")).blanked()
    rng, target_boxes = np.random.default_rng(0), np.array(batch.targets.box)
    mask = np.concatenate([batch.candidates, batch.phrases.mask[..., None]], -1)
    noisy_boxes = target_boxes[:, :, None] + rng.normal(0, 0.04, (*mask.shape, 4))
    candidates = refinement.Candidates(mask, noisy_boxes, *rng.normal(size=(2, *mask.shape)))
    selection_loss = confidence_loss = 0
    for index in map(tuple, np.argwhere(batch.targets.mask)):
        _, candidate_boxes, selection_logits, logits = (x[index][mask[index]] for x in candidates)
        overlap = boxes.iou(target_boxes[index], candidate_boxes)
        weights = (overlap >= 0.5) * overlap**2
        selection_loss -= weights @ special.log_softmax(selection_logits) / max(weights.sum(), 1e-9)
        label_probabilities = special.expit(np.where(overlap >= 0.5, logits, -logits))
        confidence_loss -= special.softmax(logits) @ np.log(label_probabilities)
    terms = refinement.compute_loss(batch, candidates)
    assert terms["choice"].total == pytest.approx(selection_loss, rel=1e-4)
    assert terms["confidence"].total == pytest.approx(confidence_loss, rel=1e-4)


def test_presence_head_scales_phrase_scores_uniformly_by_absent_odds():
    low_odds_config, high_odds_config = (
        tiny.make_config("dga_gates", model__absent_odds=odds) for odds in (0.1, 0.4)
    )
    batch = make_batch(low_odds_config)
    odds = []
    for output in (run_model(low_odds_config, batch), run_model(high_odds_config, batch)):
        presence_probabilities = output.scores[0, 0, :5] / special.expit(output.logits[0, 0, :5])
        np.testing.assert_allclose(presence_probabilities, presence_probabilities[0], rtol=1e-3)
        odds.append(presence_probabilities[0] / (1 - presence_probabilities[0]))
    assert odds[0] / odds[1] == pytest.approx(4, rel=1e-2)


def test_box_voting_averages_top_box_with_duplicates_only_if_detected():
    input_boxes = (
        np.float32([[0, 0, 10, 10], [0, 0, 10, 14], [20, 0, 30, 10], [0, 0, 10, 11]]) / 100
    )
    probabilities = np.float32([0.8, 0.6, 0.7, 0.9])
    candidates = refinement.Candidates(
        np.arange(4) < 3, input_boxes, probabilities, np.log(probabilities / (1 - probabilities))
    )
    batched_candidates = jax.tree.map(lambda x: np.stack([x, x])[:, None], candidates)
    detected, given = jax.jit(refinement.apply_box_voting)(
        batched_candidates, np.array([True, False])
    ).boxes[:, 0]
    mean = np.average(input_boxes[:2], 0, probabilities[:2] ** 4)
    np.testing.assert_allclose(detected, [mean, *input_boxes[1:]], atol=1e-6)
    np.testing.assert_array_equal(given, input_boxes)
