"""Class-aware non-maximum suppression (NMS): one box per object across classes and tiles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops.nms import NO_BOX

# Boxes of different categories are duplicates only above this IoU. Below it they are as likely to
# be two overlapping objects, such as a cat that covers most of a couch.
_SAME_OBJECT_IOU = 0.8
_SAME_USER_BOX_IOU = 0.99  # User-supplied regions are distinct objects, even if they overlap.
_MIN_GROUP_SIZE = 3  # One person's box may contain two others, such as children on a lap.
_CONTAINMENT_FRACTION = 0.8  # Of a member's area. A group's box is seldom exact.

Mask = Bool[Array, " candidates"]


class ClassRelations(NamedTuple):
    label_ids: Int[Array, " classes"]  # Several classes may have one label.
    shares_category: Bool[Array, "classes classes"]
    is_more_specific: Bool[Array, "classes classes"]  # Entry [i, j]: class j refines class i.


class SortedCandidates(NamedTuple):
    """One image's candidates, by descending priority."""

    boxes: Float[Array, "*images candidates 4"]  # An empty box is padding.
    class_indices: Int[Array, "*images candidates"]
    is_detected: Bool[Array, "*images"]  # If False, only near-identical boxes are suppressed.
    across_labels: Bool[Array, "*images"]  # If False, boxes with different labels do not interact.


def suppress_across_classes(candidates: SortedCandidates, relations: ClassRelations) -> Mask:
    """Runs greedy NMS across classes, and returns the mask of one box for each object.

    The kept box has the highest priority, unless a duplicate has a more specific class. A specific
    class is never more probable than its general class, so its score alone would not select it.
    """
    boxes, classes, is_detected, across_labels = candidates
    indices, labels = jnp.arange(len(boxes)), relations.label_ids[classes]

    def visit_box(state: tuple[Mask, Mask, Mask, Array]) -> tuple[Mask, Mask, Mask, Array]:
        """Suppresses one box's duplicates, and keeps it unless one of them is more specific."""
        is_remaining, is_suppressed, is_kept, index = state
        index = jnp.where(index == NO_BOX, is_remaining.argmax(), index)
        has_label = labels == labels[index]
        is_related = has_label | relations.shares_category[classes[index], classes]
        max_iou = jnp.where(is_related, box_ops.MATCH_IOU_THRESHOLD, _SAME_OBJECT_IOU)
        max_iou = jnp.where(is_detected, max_iou, _SAME_USER_BOX_IOU)
        is_duplicate = (box_ops.iou(boxes[index], boxes) > max_iou) & (has_label | across_labels)
        is_duplicate &= is_remaining
        is_suppressed |= is_duplicate | (indices == index)
        is_refinement = is_duplicate & relations.is_more_specific[classes[index], classes]
        is_final = ~is_refinement.any()
        return (
            is_remaining & ~(is_suppressed & is_final),
            is_suppressed,
            is_kept | ((indices == index) & is_final),
            jnp.where(is_final, NO_BOX, is_refinement.argmax()),
        )

    is_valid, no_boxes = box_ops.area(boxes) > 0, jnp.zeros(len(boxes), bool)
    initial_state = is_valid, no_boxes, no_boxes, jnp.array(NO_BOX, indices.dtype)
    is_kept = jax.lax.while_loop(lambda state: state[0].any(), visit_box, initial_state)[2]
    return jnp.where(is_detected, _remove_group_boxes(boxes, labels, is_kept), is_kept)


def _remove_group_boxes(
    boxes: Float[Array, "candidates 4"], labels: Int[Array, " candidates"], mask: Mask
) -> Mask:
    """Drops a box that contains several higher-ranked boxes of its label, as in a row of coins."""
    indices, min_overlaps = jnp.arange(len(boxes)), _CONTAINMENT_FRACTION * box_ops.area(boxes)

    def visit_box(state: tuple[Mask, Mask]) -> tuple[Mask, Mask]:
        is_pending, is_kept = state
        index = is_pending.argmax()
        is_contained = box_ops.intersection(boxes[index], boxes) > min_overlaps
        is_group = (is_kept & is_contained & (labels == labels[index])).sum() >= _MIN_GROUP_SIZE
        return is_pending & (indices != index), is_kept | ((indices == index) & ~is_group)

    return jax.lax.while_loop(
        lambda state: state[0].any(), visit_box, (mask, jnp.zeros_like(mask))
    )[1]
