"""Pairwise box features (relative position, overlap and size) for the edges of a region graph."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from grounding_jax.ops import boxes as box_ops

FEATURE_WIDTH = 17
# Indices into the feature axis.
OFFSET, DISTANCE, IOU, CONTAINMENT = slice(2), 2, 3, slice(4, 6)
INSIDE, RIGHT, BELOW, LARGER = 4, 6, 7, 11
LENGTH_SCALE = 3  # Distances within an image are mostly below a third of its size.
SIDE_EPSILON = 0.01  # Keeps ratios of sides finite.
_DIRECTION_OFFSET_SCALE = 0.1  # From this offset on, one box is clearly to one side of another.
# The distance between centres, and the gap, that count as close.
_CENTRE_DISTANCE_SCALE, _GAP_SCALE = 0.2, 0.05


def compute_pair_features(
    box: Float[Array, "*#pairs 4"], other_box: Float[Array, "*#pairs 4"]
) -> Float[Array, "features *pairs"]:
    """Returns the offset, distance, containment and size of `box` relative to `other_box`."""
    (*centre, width, height), (*other_centre, other_width, other_height) = (
        jnp.moveaxis(box_ops.xyxy_to_cxcywh(boxes), -1, 0) for boxes in (box, other_box)
    )
    dx, dy = (a - b for a, b in zip(centre, other_centre, strict=True))
    distance = jnp.hypot(dx, dy)
    # The overlap along each axis, which is negative where there is a gap.
    overlap_x, overlap_y = (
        jnp.minimum(box[..., axis + 2], other_box[..., axis + 2])
        - jnp.maximum(box[..., axis], other_box[..., axis])
        for axis in (0, 1)
    )
    gap, intersection = (
        jnp.hypot(overlap_x.clip(max=0), overlap_y.clip(max=0)),
        overlap_x.clip(0) * overlap_y.clip(0),
    )
    area, other_area = (box_ops.area(boxes) + SIDE_EPSILON**2 for boxes in (box, other_box))
    features = [
        LENGTH_SCALE * dx,
        LENGTH_SCALE * dy,
        LENGTH_SCALE * distance,
        intersection / (area + other_area - intersection),
        intersection / area,
        intersection / other_area,
        jnp.tanh(dx / _DIRECTION_OFFSET_SCALE),
        jnp.tanh(dy / _DIRECTION_OFFSET_SCALE),
        jnp.exp(-distance / _CENTRE_DISTANCE_SCALE),
        LENGTH_SCALE * gap,
        jnp.exp(-gap / _GAP_SCALE),
        jnp.log(area / other_area) / 4,
        overlap_x.clip(0) / (jnp.minimum(width, other_width) + SIDE_EPSILON),
        overlap_y.clip(0) / (jnp.minimum(height, other_height) + SIDE_EPSILON),
        # The position of `other_box` within `box`: a hat is at the top centre of its wearer.
        jnp.exp(-jnp.abs(2 * dx) / (width + SIDE_EPSILON)),
        jnp.tanh(2 * dy / (height + SIDE_EPSILON)),
        # The bottom edges indicate which box is in front.
        LENGTH_SCALE * (box[..., 3] - other_box[..., 3]),
    ]
    return jnp.stack(features)
