"""Box operations for NumPy and JAX: IoU, format conversion, offsets and box voting.

Boxes are x1, y1, x2, y2, unless a function's name states another format.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

# A NumPy or a JAX array. Results have the input's type, so that host code never uses a device.
ArrayT = TypeVar("ArrayT", bound=Any)

MATCH_IOU_THRESHOLD = 0.5  # The minimum IoU at which standard benchmarks count a box as correct.
_EPSILON = 1e-12  # Avoids division by zero, for two empty boxes or a box without votes.


def cxcywh_to_xyxy(boxes: Float[ArrayT, "*boxes 4"]) -> Float[ArrayT, "*boxes 4"]:
    centre, half_size = boxes[..., :2], boxes[..., 2:] / 2
    return boxes.__array_namespace__().concat([centre - half_size, centre + half_size], axis=-1)


def xyxy_to_cxcywh(boxes: Float[ArrayT, "*boxes 4"]) -> Float[ArrayT, "*boxes 4"]:
    top_left, bottom_right = boxes[..., :2], boxes[..., 2:]
    return boxes.__array_namespace__().concat(
        [(top_left + bottom_right) / 2, bottom_right - top_left], axis=-1
    )


def xyxy_to_xywh(box: Sequence[float]) -> list[float]:
    """Converts one pixel box to COCO's format: x1, y1, width, height."""
    x1, y1, x2, y2 = box
    return [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]


def area(boxes: Float[ArrayT, "*boxes 4"]) -> Float[ArrayT, "*boxes"]:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def intersection(
    a: Float[ArrayT, "*#boxes 4"], b: Float[ArrayT, "*#boxes 4"]
) -> Float[ArrayT, "*boxes"]:
    xp = a.__array_namespace__()
    width = xp.minimum(a[..., 2], b[..., 2]) - xp.maximum(a[..., 0], b[..., 0])
    height = xp.minimum(a[..., 3], b[..., 3]) - xp.maximum(a[..., 1], b[..., 1])
    return width.clip(0) * height.clip(0)


def iou(a: Float[ArrayT, "*#boxes 4"], b: Float[ArrayT, "*#boxes 4"]) -> Float[ArrayT, "*boxes"]:
    """Returns intersection over union. Coordinates are continuous: width is x2 - x1, without +1."""
    intersection_area = intersection(a, b)
    return intersection_area / (area(a) + area(b) - intersection_area).clip(_EPSILON)


def compute_enclosing_box(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, "4"]:
    """Returns the smallest box that contains all of `boxes`."""
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def apply_offsets(
    boxes: Float[ArrayT, "*#boxes 4"], offsets: Float[ArrayT, "*#boxes 4"]
) -> Float[ArrayT, "*boxes 4"]:
    """Shifts each coordinate by its offset, which is in units of the box's width or height."""
    return boxes + offsets * _compute_offset_units(boxes)


def compute_offsets(
    boxes: Float[ArrayT, "*boxes 4"], targets: Float[ArrayT, "*boxes 4"]
) -> Float[ArrayT, "*boxes 4"]:
    """Returns the offsets for which `apply_offsets(boxes, offsets)` equals `targets`."""
    return (targets - boxes) / _compute_offset_units(boxes)


def _compute_offset_units(boxes: Float[ArrayT, "*boxes 4"]) -> Float[ArrayT, "*boxes 4"]:
    return boxes.__array_namespace__().tile(boxes[..., 2:] - boxes[..., :2], 2)


def vote_boxes(
    boxes: Float[ArrayT, "*rows boxes 4"],
    voters: Float[ArrayT, "*rows voters 4"],
    weights: Float[ArrayT, "*rows voters"],
) -> Float[ArrayT, "*rows boxes 4"]:
    """Box voting: moves each box to the weighted mean of the `voters` that match it by IoU."""
    boxes, voters = boxes[..., None, :], voters[..., None, :, :]
    votes = (iou(boxes, voters) > MATCH_IOU_THRESHOLD) * weights[..., None, :]
    shifts = (votes[..., None] * (voters - boxes)).sum(-2) / (votes.sum(-1) + _EPSILON)[..., None]
    return boxes[..., 0, :] + shifts
