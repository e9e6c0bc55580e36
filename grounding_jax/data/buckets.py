"""Length bucketing: chooses the small set of shapes that a dataset's batches are padded to."""

import numpy as np
from jaxtyping import Float, Int, Real

# The columns are the region, word and phrase counts.
Sizes = Int[np.ndarray, "items 3"]

# Approximate costs relative to a region or a phrase, which pass through more and wider layers.
_WORD_COST, _PAIR_COST = 1 / 2, 1 / 32


def choose_shapes(
    sizes: Sizes, row_counts: Real[np.ndarray, " items"], max_shapes: int, batch_size: int
) -> Sizes:
    """Returns at most `max_shapes` shapes that cover `sizes` with little total padding.

    Starts with one shape per size, and greedily merges the pair that adds the least cost.
    `row_counts` is the number of rows of each item.
    """
    shapes, shape_of_item = np.unique(_round_up_sizes(sizes), axis=0, return_inverse=True)
    bucket_row_counts = np.bincount(shape_of_item.ravel(), row_counts)
    while len(shapes) > 1:
        # On average a bucket leaves half a batch empty, which favours merging rare shapes.
        separate_cost = (bucket_row_counts + batch_size / 2) * _estimate_cost(shapes)
        merged_shapes = np.maximum(shapes[:, None], shapes)
        merged_cost = (
            bucket_row_counts[:, None] + bucket_row_counts + batch_size / 2
        ) * _estimate_cost(merged_shapes)
        added_cost = merged_cost - separate_cost[:, None] - separate_cost
        np.fill_diagonal(added_cost, np.inf)
        kept_index, dropped_index = np.unravel_index(added_cost.argmin(), added_cost.shape)
        if len(shapes) <= max_shapes and added_cost[kept_index, dropped_index] > 0:
            break
        shapes[kept_index] = merged_shapes[kept_index, dropped_index]
        bucket_row_counts[kept_index] += bucket_row_counts[dropped_index]
        shapes, bucket_row_counts = (
            np.delete(shapes, dropped_index, 0),
            np.delete(bucket_row_counts, dropped_index),
        )
    return shapes


def assign_buckets(sizes: Sizes, shapes: Sizes) -> Int[np.ndarray, " items"]:
    """Returns, for each item, the index of the lowest-cost shape that fits it."""
    fits = (sizes[:, None] <= shapes).all(-1)
    return np.where(fits, _estimate_cost(shapes), np.inf).argmin(1)


def _estimate_cost(shapes: Int[np.ndarray, "*shapes 3"]) -> Float[np.ndarray, "*shapes"]:
    """Estimates the compute cost of one row, in units of one region's cost."""
    regions, text = shapes[..., 0], _WORD_COST * shapes[..., 1] + shapes[..., 2]
    return regions + text + _PAIR_COST * regions * text


def _round_up_sizes(sizes: Sizes) -> Sizes:
    """Rounds up to three significant bits, capped at the maximum size, to speed up merging."""
    sizes = sizes.clip(1)
    step = 2 ** (np.log2(sizes).astype(int) - 2).clip(0)
    return np.minimum(-(-sizes // step) * step, sizes.max(0))
