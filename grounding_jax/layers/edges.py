"""Edges of the region graph: spatial relation types, nearest neighbours and adjacency matrices."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops.boxes import ArrayT

# Each name completes "region i is ... region j". Type n is RELATIONS[n - 1], and 0 is no edge.
RELATIONS = (
    "around",
    "inside",
    "overlapping",
    "right of",
    "above right of",
    "above",
    "above left of",
    "left of",
    "below left of",
    "below",
    "below right of",
)
# The same types, named from the other end: "region j is ... region i".
INVERSE_RELATIONS = (RELATIONS[1], RELATIONS[0], RELATIONS[2], *RELATIONS[7:], *RELATIONS[3:7])
# The values in DGA's paper.
_DIRECTION_COUNT, _SECTOR_DEGREES = 8, 45
_OVERLAPPING_IOU = 0.5
_MAX_EDGE_DISTANCE = 0.5 * 2**0.5  # Half of the image's diagonal.

_NESTED_AREA_FRACTION = 0.5  # The fraction of the smaller box that is inside the other.
_SORT_LAST_PENALTY = 3  # Exceeds the difference between any two sort keys.
_MIN_AREA = 1e-9  # Keeps the containment fraction of an empty box finite.


def compute_relation_types(
    boxes: Float[Array, "*images regions 4"], mask: Bool[Array, "*images regions"]
) -> Int[Array, "*images regions regions"]:
    """Returns DGA's edge types e_ij (its section 3.2.1), for `boxes` normalised to [0, 1]."""
    i, j = boxes[..., :, None, :], boxes[..., None, :, :]
    around = (i[..., :2] <= j[..., :2]).all(-1) & (i[..., 2:] >= j[..., 2:]).all(-1)
    inside = around.mT
    dx, dy = jnp.moveaxis((box_ops.xyxy_to_cxcywh(i) - box_ops.xyxy_to_cxcywh(j))[..., :2], -1, 0)
    degrees = jnp.degrees(jnp.arctan2(-dy, dx))  # An image's y points down.
    sector = (
        jnp.floor((degrees + _SECTOR_DEGREES / 2) / _SECTOR_DEGREES).astype(int) % _DIRECTION_COUNT
    )
    is_pair = mask[..., :, None] & mask[..., None, :] & ~jnp.eye(mask.shape[-1], dtype=bool)
    return jnp.select(
        [
            ~is_pair,
            around & ~inside,
            inside & ~around,
            box_ops.iou(i, j) > _OVERLAPPING_IOU,
            jnp.hypot(dx, dy) > _MAX_EDGE_DISTANCE,
        ],
        [0, 1, 2, 3, 0],
        4 + sector,
    )


def build_nearest_neighbour_edges(
    boxes: Float[ArrayT, "regions 4"],
    mask: Bool[ArrayT, " regions"],
    max_edges: int,
    *,
    prefer_disjoint: bool = False,
) -> tuple[Bool[ArrayT, " edges"], Int[ArrayT, " edges"], Int[ArrayT, " edges"]]:
    """Links each region to its nearest neighbour, then each to its second nearest, and so on.

    Neighbours are ranked by intersection over the smaller area, minus the distance between centres.
    The highest ranked are nearly all duplicates of the same object.

    Args:
        boxes: The regions' boxes.
        mask: False for a padding region.
        max_edges: The maximum number of edges.
        prefer_disjoint: Whether to rank duplicates last, and alternate with the nearest neighbours
            that are not nested.

    Returns:
        The edges' mask, source indices and target indices, as NumPy or JAX arrays like `boxes`.
    """
    xp, region_count = boxes.__array_namespace__(), len(boxes)
    areas, centres = box_ops.area(boxes), box_ops.xyxy_to_cxcywh(boxes)[:, :2]
    smaller_area = xp.minimum(areas[:, None], areas).clip(_MIN_AREA)
    containment = box_ops.intersection(boxes[:, None], boxes) / smaller_area
    distance = xp.linalg.norm(centres[:, None] - centres, axis=-1)
    is_other = mask & ~xp.eye(region_count, dtype=bool)

    def sort_neighbours(keys: Float[ArrayT, "regions regions"]) -> Int[ArrayT, "regions regions"]:
        return xp.argsort(xp.where(is_other, keys, xp.inf), axis=1, stable=True)

    keys = distance - containment
    if prefer_disjoint:
        is_duplicate = box_ops.iou(boxes[:, None], boxes) > _OVERLAPPING_IOU
        nested_rank = xp.argsort(sort_neighbours(keys + _SORT_LAST_PENALTY * is_duplicate), axis=1)
        disjoint_rank = xp.argsort(
            sort_neighbours(distance + _SORT_LAST_PENALTY * (containment > _NESTED_AREA_FRACTION)),
            axis=1,
        )
        keys = xp.minimum(2 * disjoint_rank, 2 * nested_rank + 1)
    neighbours = sort_neighbours(keys).T  # [rank, source]
    is_valid = (mask & (xp.arange(region_count)[:, None] < mask.sum() - 1)).ravel()
    edge_indices = xp.argsort(~is_valid, stable=True)[: count_edges(region_count, max_edges)]
    return is_valid[edge_indices], edge_indices % region_count, neighbours.ravel()[edge_indices]


def count_edges(region_count: ArrayT, max_edges: int) -> ArrayT:
    """Returns the number of directed edges among `region_count` regions, up to `max_edges`."""
    return np.minimum(max_edges, region_count * (region_count - 1))


def build_adjacency_matrix(
    source: Int[Array, "images edges"],
    target: Int[Array, "images edges"],
    mask: Bool[Array, "images edges"],
    region_count: int,
) -> Bool[Array, "images regions regions"]:
    """Converts an edge list to an adjacency matrix with a row per source, and no self-loops."""
    source = jnp.where(mask & (source != target), source, region_count)
    matrix = jnp.zeros((len(mask), region_count, region_count), bool)
    return matrix.at[jnp.arange(len(mask))[:, None], source, target].set(True, mode="drop")
