"""NMS and BiLSTM variants with fewer kernel launches match their reference implementations."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax import nnx

from grounding_jax.layers import recurrence
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops.nms import NO_BOX, non_maximum_suppression
from grounding_jax.runtime.devices import target_device_override


class MockDevice(NamedTuple):
    platform: str


def compute_reference_nms(boxes, scores, mask, max_iou, max_count):
    kept_indices, ious = [], box_ops.iou(boxes[:, None], boxes)
    for index in np.argsort(-np.nan_to_num(scores), kind="stable"):
        if (
            mask[index]
            and len(kept_indices) < max_count
            and (ious[index, kept_indices] <= max_iou).all()
        ):
            kept_indices.append(index)
    return kept_indices + [NO_BOX] * (len(boxes) - len(kept_indices))


def make_crowded_scenes(scene_count=300, box_count=24):
    """A coarse grid yields duplicates, empty boxes, and IoUs exactly equal to `max_iou`."""
    rng = np.random.default_rng(0)
    corners = np.sort(rng.integers(0, 9, (scene_count, box_count, 2, 2)), axis=2)
    boxes = corners.reshape(scene_count, box_count, 4).astype(np.float32)
    scores = rng.choice([*range(-6, 6), -0.0, np.nan, np.inf, -np.inf], (scene_count, box_count))
    mask = rng.random((scene_count, box_count)) < rng.choice([0, 0.3, 0.9, 1], (scene_count, 1))
    max_iou = rng.choice([0, 0.25, 0.5, 1, np.inf], scene_count)
    # The worst case: each box overlaps only its neighbours, so an iteration resolves only two.
    boxes[0] = np.arange(box_count)[:, None] * [1, 0, 1, 0] + [0, 0, 2, 1]
    scores[0], mask[0], max_iou[0] = -np.arange(box_count), True, 0.25
    return boxes, scores.astype(np.float32), mask, max_iou.astype(np.float32)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_nms_matches_the_greedy_reference(platform):
    scenes, suppress = make_crowded_scenes(), jax.vmap(non_maximum_suppression, (0, 0, 0, 0, None))
    dynamic_count_nms, static_count_nms = jax.jit(suppress), jax.jit(suppress, static_argnums=4)
    for run_nms, max_count in [
        (static_count_nms, 1),
        *((dynamic_count_nms, n) for n in (0, 1, 2, 5, 24, 100)),
    ]:
        with target_device_override(MockDevice(platform)):
            actual = run_nms(*scenes, max_count)
        assert actual.tolist() == [
            compute_reference_nms(*scene, max_count) for scene in zip(*scenes, strict=True)
        ]


@pytest.mark.parametrize(("step_count", "has_loop"), [(1, False), (3, False), (8, True)])
def test_the_gpu_bilstm_matches_the_cpu_states_and_gradients(monkeypatch, step_count, has_loop):
    monkeypatch.setattr(recurrence, "_UNROLLED_STEPS", 3)
    rng = np.random.default_rng(0)
    shapes = nnx.eval_shape(lambda: recurrence.BiLSTM(3, 4, nnx.Rngs(0)))
    lstm = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes)
    x = rng.normal(size=(3, step_count, 3)).astype(np.float32)
    mask = np.arange(step_count) < np.c_[[step_count, 2, 0]]

    def compute_loss(lstm, x):
        states, final_state = lstm(x, mask)
        return (states * np.arange(8)).sum() + (final_state**2).sum(), (states, final_state)

    compute_gradients = jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))
    with target_device_override(MockDevice("gpu")):
        lowered = compute_gradients.lower(lstm, x)
    assert ("stablehlo.while" in lowered.as_text()) == has_loop
    actual, expected = map(
        jax.tree.leaves, (lowered.compile()(lstm, x), compute_gradients(lstm, x))
    )
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-4, atol=1e-5)
