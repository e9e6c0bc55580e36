"""Geometric features of boxes (coordinates, rank, IoU and containment), and box refinement."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from grounding_jax.layers.scaling import Standardizer
from grounding_jax.ops import boxes as box_ops

BOX_FEATURE_WIDTH = 12
RANK_FEATURE_WIDTH = 12
OVERLAP_FEATURE_WIDTH = 4
_MIN_SIDE = 1e-3  # About a pixel. Keeps the logarithms and area fractions of an empty box finite.

# A sigmoid centred just above the IoU threshold of a correct prediction.
_SAME_OBJECT_IOU, _SAME_OBJECT_SHARPNESS = 0.55, 12
_OFFSET_SCALE = 0.25  # An output of 1 moves a side by this fraction of the box's size.
_standardize_coordinate = Standardizer(mean=0.5, std=0.25)  # Coordinates are in [0, 1].
_standardize_log_side = Standardizer(mean=-1.5, std=1)  # A typical side is about a fifth.


def compute_box_features(boxes: Float[Array, "*regions 4"]) -> Float[Array, "*regions 12"]:
    """Returns corners, centre, sides and area, and the last three's logarithms, standardised."""
    cxcywh = box_ops.xyxy_to_cxcywh(boxes)
    extent = jnp.concatenate([cxcywh[..., 2:], box_ops.area(boxes)[..., None] ** 0.5], -1)
    linear = jnp.concatenate([boxes, cxcywh[..., :2], extent], -1)
    logarithms = jnp.log(extent + _MIN_SIDE)
    return jnp.concatenate([_standardize_coordinate(linear), _standardize_log_side(logarithms)], -1)


def compute_rank_features(
    boxes: Float[Array, "*images regions 4"], similarity: Float[Array, "*images regions regions"]
) -> Float[Array, "*images regions 12"]:
    """Encodes each region's rank among similar regions, from both ends of x, y and area.

    `similarity[i, j]`, in [0, 1], is the degree to which region j has the category of region i.
    """
    centres = box_ops.xyxy_to_cxcywh(boxes)[..., :2]
    keys = jnp.concatenate([centres, box_ops.area(boxes)[..., None]], -1)
    differences = keys[..., None, :, :] - keys[..., :, None, :]
    counts = (similarity[..., None] * jnp.concatenate([differences < 0, differences > 0], -1)).sum(
        -2
    )
    is_first = jnp.exp(-2 * counts)  # Near 0 once one region ranks ahead.
    return jnp.concatenate([2 * is_first, jnp.log1p(counts)], -1) - 1  # Both start at 0.


def compute_intersection_over_smaller(
    boxes: Float[Array, "*images regions 4"],
) -> Float[Array, "*images regions regions"]:
    """Returns each pair's intersection area divided by the area of the smaller box."""
    areas = box_ops.area(boxes).clip(_MIN_SIDE**2)
    intersection = box_ops.intersection(boxes[..., :, None, :], boxes[..., None, :, :])
    return intersection / jnp.minimum(areas[..., :, None], areas[..., None, :])


def compute_overlap_features(
    boxes: Float[Array, "*images regions 4"], others: Float[Array, "*images others 4"] | None = None
) -> Float[Array, "*images regions others 4"]:
    """Returns each pair's IoU, its fourth power, and the fraction of each box inside the other.

    `others` defaults to `boxes`.
    """
    pair = boxes[..., :, None, :], (boxes if others is None else others)[..., None, :, :]
    intersection, iou = box_ops.intersection(*pair), box_ops.iou(*pair)
    containment = (
        intersection / box_ops.area(pair_boxes).clip(_MIN_SIDE**2) for pair_boxes in pair
    )
    return jnp.stack([iou, iou**4, *containment], -1)


def compute_same_object_probability(iou: Float[Array, "*pairs"]) -> Float[Array, "*pairs"]:
    """Returns a soft indicator that two boxes with this `iou` cover the same object."""
    return jax.nn.sigmoid(_SAME_OBJECT_SHARPNESS * (iou - _SAME_OBJECT_IOU))


def refine_detected_boxes(
    boxes: Float[Array, "*#boxes 4"],
    offsets: Float[Array, "*boxes 4"],
    is_detected: Bool[Array, "*#boxes"],
) -> Float[Array, "*boxes 4"]:
    """Applies predicted `offsets` to the detected boxes. User-supplied boxes are unchanged."""
    return box_ops.apply_offsets(boxes, is_detected[..., None] * _OFFSET_SCALE * offsets)
