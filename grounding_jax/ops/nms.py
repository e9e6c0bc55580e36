"""Non-maximum suppression (NMS): with static shapes under jit, and in NumPy for duplicates."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.ops import boxes as box_ops
from grounding_jax.runtime.devices import is_cpu_target

NO_BOX = -1
# A box duplicates a higher-scoring one if their IoU exceeds the first value, or if their
# intersection exceeds the second as a fraction of the smaller box's area.
_DUPLICATE_IOU, _CONTAINMENT_FRACTION = 0.4, 0.7

# The iteration count, the mask of undecided boxes, and the kept boxes (indices or a mask).
_LoopState = tuple[Array, Array, Array]


def non_maximum_suppression(
    boxes: Float[Array, "boxes 4"],
    scores: Float[Array, " boxes"],
    mask: Bool[Array, " boxes"],
    max_iou: float | Float[Array, ""],
    count: int | Int[Array, ""],
) -> Int[Array, " boxes"]:
    """Applies greedy NMS. Of boxes with equal scores, the one with the lower index ranks first.

    Args:
        boxes: The candidates, as x1, y1, x2, y2.
        scores: The score of each box.
        mask: False for the boxes to exclude.
        max_iou: A box is suppressed if its IoU with a kept, higher-ranked box exceeds this.
        count: The maximum number of boxes to keep.

    Returns:
        The indices of the kept boxes in descending order of score, padded with `NO_BOX`.
    """
    boxes, scores = jax.lax.stop_gradient((boxes, jnp.nan_to_num(scores)))
    if isinstance(count, int) and count == 1:
        is_first = (jnp.arange(len(boxes)) == 0) & mask.any()
        return jnp.where(is_first, _find_best_index(scores, mask), NO_BOX)
    # Run time depends on the number of box pairs on a CPU, and of iterations on an accelerator.
    suppress = _suppress_sequentially if is_cpu_target() else _suppress_in_parallel
    return suppress(boxes, scores, mask, max_iou, count)


def _find_best_index(scores: Float[Array, " boxes"], mask: Bool[Array, " boxes"]) -> Int[Array, ""]:
    return jnp.where(mask, scores, -jnp.inf).argmax()


def _should_continue(state: _LoopState, count: int | Int[Array, ""]) -> Bool[Array, ""]:
    """Each iteration keeps the top undecided box, so `count` iterations find the top `count`."""
    return (state[0] < count) & state[1].any()


def _suppress_sequentially(
    boxes: Float[Array, "boxes 4"],
    scores: Float[Array, " boxes"],
    mask: Bool[Array, " boxes"],
    max_iou: float | Float[Array, ""],
    count: int | Int[Array, ""],
) -> Int[Array, " boxes"]:
    def keep_best_box(state: _LoopState) -> _LoopState:
        rank, undecided, kept_indices = state
        best_index = _find_best_index(scores, undecided)
        is_distinct = (box_ops.iou(boxes[best_index], boxes) <= max_iou) & (indices != best_index)
        return (
            rank + 1,
            undecided & is_distinct,
            jnp.where(indices == rank, best_index, kept_indices),
        )

    indices = jnp.arange(len(boxes))
    initial_state = jnp.array(0), mask, jnp.full_like(scores, NO_BOX, indices.dtype)
    return jax.lax.while_loop(
        lambda state: _should_continue(state, count), keep_best_box, initial_state
    )[2]


def _suppress_in_parallel(
    boxes: Float[Array, "boxes 4"],
    scores: Float[Array, " boxes"],
    mask: Bool[Array, " boxes"],
    max_iou: float | Float[Array, ""],
    count: int | Int[Array, ""],
) -> Int[Array, " boxes"]:
    """Runs NMS on many boxes in each iteration.

    An iteration keeps every box that no undecided box can suppress, and drops the boxes that the
    newly kept ones suppress.
    """
    indices, score_column = jnp.arange(len(boxes)), scores[:, None]
    # In both matrices, entry [i, j] relates box i to a box j that may outrank and suppress it.
    is_outranked = (score_column < scores) | (
        (score_column == scores) & (indices[:, None] > indices)
    )
    is_suppressible = is_outranked & ~(box_ops.iou(boxes, boxes[:, None]) <= max_iou)

    def keep_unsuppressed_boxes(state: _LoopState) -> _LoopState:
        iteration, undecided, is_kept = state
        is_newly_kept = undecided & ~(is_suppressible & undecided).any(1)
        return (
            iteration + 1,
            undecided & ~is_newly_kept & ~(is_suppressible & is_newly_kept).any(1),
            is_kept | is_newly_kept,
        )

    initial_state = jnp.array(0), mask, jnp.zeros_like(mask)
    *_, is_kept = jax.lax.while_loop(
        lambda state: _should_continue(state, count), keep_unsuppressed_boxes, initial_state
    )
    ranks = (is_outranked & is_kept).sum(1)
    has_rank = is_kept & (ranks < count) & (ranks == indices[:, None])
    return jnp.where(has_rank, indices, NO_BOX).max(1)


def suppress_duplicates(
    sorted_boxes: Float[np.ndarray, "candidates 4"],
) -> Int[np.ndarray, " kept"]:
    """Returns the indices that NMS by IoU and containment keeps.

    `sorted_boxes` must be in descending order of score.
    """
    kept_indices, remaining, areas = [], np.arange(len(sorted_boxes)), box_ops.area(sorted_boxes)
    while len(remaining):
        kept_indices.append(best_index := remaining[0])
        intersections = box_ops.intersection(sorted_boxes[best_index], sorted_boxes[remaining])
        iou = intersections / (areas[best_index] + areas[remaining] - intersections)
        containment = intersections / np.minimum(areas[best_index], areas[remaining])
        remaining = remaining[(iou <= _DUPLICATE_IOU) & (containment <= _CONTAINMENT_FRACTION)]
    return np.array(kept_indices, int)
