"""Tests of the legacy DGA whose steps propagate node attention (`dga_beliefs`)."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special

from grounding_jax.models.batch import NO_PEER
from grounding_jax.models.legacy.dga_beliefs import model, supervision
from grounding_jax.models.legacy.dga_beliefs.choice import Belief, merge_copies
from grounding_jax.models.legacy.dga_beliefs.heads import members
from grounding_jax.models.legacy.dga_beliefs.objects import Objects
from tests import tiny
from tests.models.batches import make_batch
from tests.models.legacy.reference_beliefs import Reference, iou


def with_a_copy(batch):
    """Makes region 1 of image 0 a near duplicate of region 0."""
    batch.regions.boxes[0, 1] = batch.regions.boxes[0, 0] + 0.01
    return batch


@pytest.fixture(scope="module")
def run_model():
    config = tiny.make_config("dga:steps")
    module, weights = tiny.make_module_and_weights(config)
    weights = {name: x / 2 for name, x in weights.items()}
    compiled = jax.jit(lambda weights, batch: module.bind(weights)(batch))

    def run_forward(step_bias, batch=None, **weight_overrides):
        merged_weights = weights | {"reader.need.bias": np.float32(step_bias)} | weight_overrides
        batch = batch or with_a_copy(make_batch(config))
        return merged_weights, batch, jax.device_get(compiled(merged_weights, batch))

    return run_forward


@pytest.mark.parametrize("step_bias", [(9, 9), (-9, 9), (9, -9)])
def test_node_attention_matches_reference_and_last_step_gives_scores(run_model, step_bias):
    weights, batch, output = run_model(step_bias)
    for row, image in enumerate(batch.image[:3]):
        words = batch.words.take(row).take(batch.words.mask[row])
        regions = batch.regions.take(image).take(batch.regions.mask[image])
        expected, valid_slice = Reference(3, weights)(words, regions), slice(len(regions.mask))
        actual = (
            output.attention["belief"][row, :, valid_slice] * output.attention["runs"][row, :, None]
        )
        np.testing.assert_allclose(actual, expected, atol=2e-4)
        np.testing.assert_allclose(output.scores[row, 0, valid_slice], expected[-1], atol=2e-4)
        assert output.logits[row, 0].argmax() == expected[-1].argmax()
    assert (output.scores[0, 0, :2] > 0).sum() == 1


def test_skipped_step_does_not_affect_scores(run_model):
    def compute_scores(step_bias, factor):
        weights, *_ = run_model(step_bias)
        relevance = weights["reader.relevance.kernel"] * np.repeat([factor, factor, 1], 3)
        return run_model(step_bias, **{"reader.relevance.kernel": relevance.astype("f4")})[2].scores

    np.testing.assert_array_equal(compute_scores((9, -9), 1), compute_scores((9, -9), -5))
    assert np.abs(compute_scores((9, 9), 1) - compute_scores((9, 9), -5)).max() > 1e-4


def test_shortlist_is_selected_by_word_alignment(monkeypatch):
    monkeypatch.setattr(model, "_TARGET_SHORTLIST", 2)
    config = tiny.make_config("dga:steps", model__steps=1)
    unbound_module = tiny.make_spec(config).module
    compiled = nnx.jit(lambda module, batch: module(batch).scores[0, 0])
    module = unbound_module.bind(unbound_module.init_weights(0))
    for region_index in (1, 4):
        batch = make_batch(config)
        batch.regions.keys[0, region_index, -1] = 20
        scores = compiled(module, batch)
        assert scores.argmax() == region_index and (scores > 0).sum() <= 2


def test_user_supplied_boxes_are_never_merged():
    boxes = np.tile([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.48], [0.6, 0.6, 1, 1]], (2, 1, 1))
    merged = merge_copies(np.tile([0.25, 0.35, 0.4], (2, 1)), boxes, np.array([True, False]))
    np.testing.assert_allclose(merged, [[0, 0.6, 0.4], [0.25, 0.35, 0.4]], atol=1e-6)


def test_step_losses_match_reference():
    batch = with_a_copy(make_batch(tiny.make_config("dga"))).blanked()
    mentions, rng = supervision.Mentions.of(batch, 3), np.random.default_rng(0)
    is_region, boxes = batch.regions.mask[batch.image], batch.regions.boxes[batch.image]
    beliefs = []
    for _ in range(3):
        logits, match_logits, belief = rng.normal(size=(3, 4, 6))
        objects = Objects(
            np.tile(np.arange(6), (4, 1)), is_region, boxes, None, logits, match_logits
        )
        beliefs.append(Belief(objects, np.exp(belief) * is_region / 9, None, None, None))

    expected = dict.fromkeys(["answer", "anchors", "shortlist", "objects"], 0.0)
    for row, step in np.ndindex(3, 3):
        (objects, belief, *_), valid_indices = beliefs[step], np.flatnonzero(is_region[row])
        peer, logits = np.array(mentions.peer[row, step]), objects.logits[row]
        box = batch.targets.box[row, 0] if step == 2 else mentions.boxes[row, step]
        overlap = np.array([iou(np.array(box), np.array(boxes[row, i])) for i in valid_indices])
        is_positive = (
            np.array(batch.targets.hits[row, 0])[valid_indices] if step == 2 else overlap >= 0.5
        )
        if step == 2 and batch.targets.is_group[row, 0]:
            is_member = np.array(batch.targets.member[row, 0])[valid_indices] != NO_PEER
            is_positive, overlap = is_positive | is_member, np.where(is_member, 1, overlap)
        if is_positive.any():
            quality = is_positive * overlap**2
            negative_log_likelihood = -np.log(belief[row, valid_indices] @ quality / quality.max())
            expected["answer" if step == 2 else "anchors"] += negative_log_likelihood * (
                1 if step == 2 else 0.5
            )
        if (is_match := is_positive | (peer[valid_indices] != NO_PEER)).any():
            expected["shortlist"] -= (
                0.3 * special.log_softmax(objects.fit[row, valid_indices])[is_match].mean()
            )
        for i in valid_indices if peer.any() else ():
            is_object = peer[i] != NO_PEER and logits[i] == logits[peer == peer[i]].max()
            expected["objects"] -= 0.2 * special.log_expit(logits[i] if is_object else -logits[i])
    actual = supervision.of_beliefs(batch, mentions, beliefs)
    assert all(expected.values())
    assert {name: term.total for name, term in actual.items()} == pytest.approx(expected, rel=1e-3)


def test_member_loss_has_one_positive_per_object_and_none_if_absent():
    batch = make_batch(tiny.make_config("dga"))
    batch.targets.member[0, 0], batch.targets.member[1:] = [1, 1, 2, 0, 0, 0], NO_PEER
    batch.targets.mask[1:], batch.targets.is_absent[1] = False, True
    is_region, logits = batch.regions.mask[batch.image], np.tile([1.0, 2, -1, 3, 0, 9], (4, 1))
    objects = Objects(np.tile(np.arange(6), (4, 1)), is_region, None, None, None, None)
    signed_logits = np.r_[[-1, 2, -1, -3, 0], [-1, -2, 1]]
    actual = supervision.of_members(batch.blanked(), objects, logits)
    assert tuple(actual) == pytest.approx((-0.3 * special.log_expit(signed_logits).sum(), 2))


def test_detector_alignment_affects_only_bare_name_scores():
    batch = SimpleNamespace(
        phrases=SimpleNamespace(name_queries=np.array([[[1.0, 0]], [[0, 0]]])),
        name_alignment=np.array([[[-1.0, -6]]] * 2),
    )
    step_log_probabilities = np.log([[[0.04, 0.81]]] * 2)
    name_scores, other_scores = np.exp(members.with_detector(batch, step_log_probabilities, 2.8))[
        :, 0
    ]
    # The steps alone score region 1 about 20 times higher than region 0.
    assert name_scores[0] > 2 * name_scores[1]
    np.testing.assert_allclose(other_scores, [0.04, 0.81], rtol=1e-5)
