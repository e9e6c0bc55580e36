"""Tests of `dga_joint`, against its equations and for the rules of its losses."""

import jax
import numpy as np
import pytest
from scipy import special

from grounding_jax.models.base import RowLengths
from grounding_jax.models.dga.joint import losses
from grounding_jax.models.dga.joint.model import JointDga
from grounding_jax.models.dga.joint.steps import StepOutput
from tests import tiny
from tests.models.batches import make_batch
from tests.models.reference_joint import Reference

pytestmark = pytest.mark.slow

CONFIG = tiny.make_config("dga_joint", model__node_layers=2)


@pytest.fixture(scope="module")
def run_model():
    """Returns a function from gate biases to the weights, the batch and the output of `ground`."""
    module, weights = tiny.make_module_and_weights(CONFIG)
    compiled = jax.jit(lambda weights, batch: module.bind(weights)(batch))

    def run_forward(gate_bias, is_plural=False, weights=weights):
        batch = make_batch(CONFIG)
        batch.regions.boxes[0, 1] = batch.regions.boxes[0, 0] + 0.01  # A duplicate.
        batch.words.is_plural[:] = is_plural
        weights = weights | {"analyzer.gate.bias": np.float32([*gate_bias, 0])}
        return weights, batch, jax.device_get(compiled(weights, batch))

    return run_forward


def run_reference(weights, batch, row):
    image = batch.image[row]
    return Reference(CONFIG.model, weights)(
        batch.words.take(row).take(batch.words.mask[row]),
        batch.regions.take(image).take(batch.regions.mask[image]),
        batch.patches.take(image),
    )


def sort_corners(boxes):
    return np.sort(boxes.clip(0, 1).reshape(-1, 2, 2), axis=1).reshape(-1, 4)


@pytest.mark.parametrize("gate_bias", [(99, 99), (-99, 99), (99, -99)])
def test_scores_boxes_and_attention_match_the_reference(run_model, gate_bias):
    weights, batch, output = run_model(gate_bias)
    for row in range(3):
        logits, boxes, attention = run_reference(weights, batch, row)
        valid = slice(len(logits))
        np.testing.assert_allclose(output.logits[row, 0, valid], logits, atol=2e-3)
        np.testing.assert_allclose(output.scores[row, 0, valid], special.expit(logits), atol=5e-4)
        np.testing.assert_allclose(output.boxes[row, 0, valid], sort_corners(boxes), atol=5e-4)
        np.testing.assert_allclose(output.attention["nodes"][row, :, valid], attention, atol=5e-4)


def test_the_top_box_of_a_plural_encloses_its_members(run_model):
    weights, batch, output = run_model((99, 99), is_plural=True)
    member_counts = []
    for row in range(3):
        logits, boxes, _ = run_reference(weights, batch, row)
        members = boxes[special.expit(logits) >= special.expit(logits).max() / 2]
        boxes[logits.argmax()] = [*members[:, :2].min(0), *members[:, 2:].max(0)]
        np.testing.assert_allclose(
            output.boxes[row, 0, : len(boxes)], sort_corners(boxes), atol=5e-4
        )
        member_counts.append(len(members))
    assert max(member_counts) > 1


def test_a_skipped_step_changes_no_score_and_is_not_traced(run_model):
    def run_with_scaled_first_step(gate_bias, factor):
        weights, *_ = run_model(gate_bias)
        kernel = weights["analyzer.relevance.kernel"] * np.float32([factor] * 2 + [1] * 4)
        return run_model(gate_bias, weights=weights | {"analyzer.relevance.kernel": kernel})[2]

    skipped, skipped_changed = (run_with_scaled_first_step((-99, 99), x) for x in (1, -5))
    used, used_changed = (run_with_scaled_first_step((99, 99), x) for x in (1, -5))
    np.testing.assert_array_equal(skipped.logits, skipped_changed.logits)
    assert np.abs(used.logits - used_changed.logits).max() > 1e-3
    for output, expected_count in [(skipped, 2), (used, 3)]:
        attention = {name: x[0] for name, x in output.attention.items()}
        first, *_, last = steps = JointDga.reasoning(attention, RowLengths(5, 4, 1)).steps
        assert len(steps) == expected_count and not first.edges.any()
        assert last.node_weights.sum() == pytest.approx(1) and last.edges.any()


@pytest.mark.parametrize(
    ("flags", "is_negative"),
    [
        ({"is_bare": True, "has_peers": False}, False),
        ({"is_bare": True, "has_peers": True}, True),
        ({"is_bare": False, "has_peers": False}, True),
    ],
)
def test_an_unlabelled_region_is_a_negative_only_if_annotation_is_complete(flags, is_negative):
    batch = make_batch(CONFIG)
    batch.regions.boxes[0, :3] = [[0, 0, 0.3, 0.3], [0.1, 0.1, 0.4, 0.4], [0.6, 0.6, 0.9, 0.9]]
    batch.targets.box[0, 0], batch.targets.member[0, 0] = batch.regions.boxes[0, 0], np.eye(6)[0]
    for name, value in (flags | {"is_group": False}).items():
        getattr(batch.targets, name)[0] = value
    boxes, mask = batch.regions.boxes[batch.image], batch.candidates[:, 0]

    def compute_loss(logits):
        indices = np.tile(np.arange(6), (4, 1))
        step = StepOutput(logits, indices, mask, boxes, None, None, logits, None)
        return losses._compute_answer_losses(batch, step, boxes)["scores"][0]

    target, overlapping, distant = jax.jit(jax.grad(compute_loss))(np.zeros((4, 6)))[0, :3]
    assert target < 0 < overlapping and (distant > 0) == is_negative
