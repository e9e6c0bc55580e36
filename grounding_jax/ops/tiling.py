"""Tiling: slices an image into overlapping square tiles, for small-object detection."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from grounding_jax.io.images import Size
from grounding_jax.ops import boxes as box_ops

# An object up to this fraction of the tile size lies entirely within some tile. A larger object is
# detected at a coarser level.
_OVERLAP_FRACTION = 0.25
_MAX_DOWNSCALE_FACTOR = 2  # The tile size halves until the detector downscales by at most this.
MAX_LEVELS = 3  # Level 3 has about 90 tiles.
# A box within this fraction of the tile size from a tile edge counts as a truncated object.
_BORDER_FRACTION = 0.02
# Tiles are worth their cost if a first pass has this many boxes of one class, from this score, with
# sides under this fraction of the image's. That is about one and a half of the detector's patches.
_MIN_CROWD_SIZE, MIN_CROWD_SCORE, _MAX_CROWD_SIDE = 8, 0.1, 0.08


class Tile(NamedTuple):
    """A crop rectangle, in the image's pixel coordinates."""

    left: int
    top: int
    right: int
    bottom: int

    def to_image_coordinates(
        self, boxes: Float[np.ndarray, "*boxes 4"]
    ) -> Float[np.ndarray, "*boxes 4"]:
        """Translates pixel `boxes` from tile coordinates to image coordinates."""
        return boxes + (self.left, self.top) * 2

    def touches_inner_edge(
        self, boxes: Float[np.ndarray, "*boxes 4"], image_size: Size
    ) -> Bool[np.ndarray, "*boxes"]:
        """Returns which `boxes`, in image coordinates, end at a tile edge inside the image."""
        margin = _BORDER_FRACTION * max(self.right - self.left, self.bottom - self.top)
        return ((np.abs(boxes - self) < margin) & np.not_equal(self, (0, 0, *image_size))).any(-1)


def find_crowded_classes(
    class_indices: Int[np.ndarray, " boxes"],
    boxes: Float[np.ndarray, "boxes 4"],
    scores: Float[np.ndarray, " boxes"],
    class_count: int,
) -> Bool[np.ndarray, " classes"]:
    """Returns which classes have many normalised `boxes`, most of which are small."""
    is_counted, is_small = scores >= MIN_CROWD_SCORE, box_ops.area(boxes) < _MAX_CROWD_SIDE**2
    counts = np.bincount(class_indices[is_counted], minlength=class_count)
    small_counts = np.bincount(class_indices[is_counted & is_small], minlength=class_count)
    return (small_counts >= _MIN_CROWD_SIZE) & (2 * small_counts > counts)


def count_levels(image_size: Size, detector_size: int) -> int:
    """Returns the number of levels that limits downscaling to `_MAX_DOWNSCALE_FACTOR`.

    The result is clipped to the range from 1 to `MAX_LEVELS`.
    """
    required_levels = math.ceil(
        math.log2(max(image_size) / (_MAX_DOWNSCALE_FACTOR * detector_size))
    )
    return min(max(required_levels, 1), MAX_LEVELS)


def generate_tiles(image_size: Size, level_count: int) -> Iterator[Tile]:
    """Yields the tiles of levels 1 to `level_count`, coarsest first."""
    for level in range(1, level_count + 1):
        yield from generate_level_tiles(image_size, level)


def generate_level_tiles(image_size: Size, level: int) -> Iterator[Tile]:
    """Yields the tiles of one level. Each level halves the tile size."""
    tile_size = math.ceil(max(image_size) / 2**level)
    rows, columns = (
        _compute_tile_intervals(image_size[1], tile_size),
        _compute_tile_intervals(image_size[0], tile_size),
    )
    for (top, bottom), (left, right) in itertools.product(rows, columns):
        yield Tile(left, top, right, bottom)


def _compute_tile_intervals(length: int, tile_size: int) -> list[tuple[int, int]]:
    tile_size = min(tile_size, length)
    tile_count = 1 + math.ceil((length - tile_size) / (tile_size * (1 - _OVERLAP_FRACTION)))
    return [
        (start, start + tile_size)
        for start in np.linspace(0, length - tile_size, tile_count, dtype=int).tolist()
    ]
