"""Natural-language spatial relations between boxes, for explanation pages.

These are more tolerant than DGA's edge types, for which a box that protrudes at all is not inside
another. Each axis is normalised by the boxes' sizes, so pixel coordinates and normalised
coordinates give the same result.
"""

import numpy as np
from jaxtyping import Float, Shaped

from grounding_jax.layers.edges import RELATIONS
from grounding_jax.ops import boxes as box_ops

# The directions run anticlockwise from the right.
_AROUND, _INSIDE, _OVERLAPPING, *_DIRECTIONS = RELATIONS
# A fraction of the inner box's area, since detected boxes are seldom exact.
_MIN_CONTAINED_FRACTION = 0.9
# The distance between centres, relative to the sum of the two sizes. Boxes touch at 0.5.
_MAX_CENTRE_DISTANCE = 0.1
_EPSILON = 1e-12  # Avoids division by zero for an empty box.


def classify_relations(boxes: Float[np.ndarray, "boxes 4"]) -> Shaped[np.ndarray, "boxes boxes"]:
    """Returns the relation names, where entry [i, j] completes "box i is ... box j"."""
    first, second = boxes[:, None], boxes[None]
    is_inside = (
        box_ops.intersection(first, second) / (box_ops.area(first) + _EPSILON)
        >= _MIN_CONTAINED_FRACTION
    )
    centres, sizes = np.split(box_ops.xyxy_to_cxcywh(boxes), 2, axis=-1)
    offsets = (centres[:, None] - centres) / (sizes[:, None] + sizes + _EPSILON)
    turns = np.arctan2(-offsets[..., 1], offsets[..., 0]) / (2 * np.pi)  # The y axis points down.
    sector = np.rint(turns * len(_DIRECTIONS)).astype(int) % len(_DIRECTIONS)
    is_overlapping = box_ops.iou(first, second) > box_ops.MATCH_IOU_THRESHOLD
    is_overlapping |= np.linalg.norm(offsets, axis=-1) < _MAX_CENTRE_DISTANCE
    return np.select(
        [is_inside.T & ~is_inside, is_inside & ~is_inside.T, is_overlapping],
        [_AROUND, _INSIDE, _OVERLAPPING],
        np.array(_DIRECTIONS)[sector],
    )
