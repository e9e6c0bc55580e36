"""Chooses the static shapes of inference calls, from a few buckets and within a memory bound."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from grounding_jax.data.collation import Batcher, Row
from grounding_jax.data.padding import PADDING, BatchShape
from grounding_jax.features.scene import Scene
from grounding_jax.runtime import prefetch
from grounding_jax.runtime.compilation import round_up_to_bucket

_ROWS_PER_DEVICE = 32
_CLASSES_PER_CALL = 16  # For a batch of several images per device.
# Up to this many rows per device run faster one at a time than padded to a full batch.
_MAX_UNBATCHED_ROWS = 4
# For one image per device: the classes per call, by maximum class count. A CPU's time is
# proportional to the rows, including padding.
_SINGLE_IMAGE_BLOCKS = (_MAX_UNBATCHED_ROWS, 1), (128, 8), (math.inf, _ROWS_PER_DEVICE)
# Region pairs determine memory use. A device with a larger image batch has more memory.
_PAIRS_PER_DEVICE, _PAIRS_PER_IMAGE = 2**22, 2**21
# Each new shape costs a compilation, so buckets start at what most queries need, and grow fast.
_MIN_IMAGES, _MIN_WORDS, _MIN_PHRASES, _BUCKET_GROWTH_FACTOR = 2, 16, 8, 4

ShardIndices = Int[np.ndarray, "shards sentences"]  # `PADDING` marks an empty slot.


def round_up_phrase_count(phrase_count: int) -> int:
    return round_up_to_bucket(phrase_count, _MIN_PHRASES, _BUCKET_GROWTH_FACTOR)


def round_up_box_count(box_count: int, min_count: int) -> int:
    return round_up_to_bucket(box_count, min_count, _BUCKET_GROWTH_FACTOR)


class ShapePlanner:
    def __init__(self, batcher: Batcher, device_count: int) -> None:
        self._region_count, self._reads_words = batcher.config.inputs.regions, batcher.reads_words
        self._device_count = device_count

    def compute_batch_shape(self, rows: Sequence[Row], row_indices: ShardIndices) -> BatchShape:
        """Returns the smallest bucketed shape that fits each shard's rows."""
        image_count = max(
            len({rows[index].query.scene for index in shard if index != PADDING})
            for shard in row_indices.tolist()
        )
        image_count = round_up_to_bucket(image_count, _MIN_IMAGES, _BUCKET_GROWTH_FACTOR)
        return self.compute_shape(rows)._replace(images=min(row_indices.shape[1], image_count))

    def assign_rows(self, rows: Sequence[Row]) -> Iterator[tuple[list[Row], ShardIndices]]:
        """Yields the rows of each batch of host scenes, and their indices in each shard."""
        device_count = self._device_count
        max_rows = min(_ROWS_PER_DEVICE, self.count_max_rows(self.compute_shape(rows), 1))
        rows_per_device = 1 if len(rows) <= _MAX_UNBATCHED_ROWS * device_count else max_rows
        row_indices = np.arange(device_count * rows_per_device).reshape(device_count, -1)
        for batch_rows in prefetch.iter_chunks(rows, row_indices.size):
            yield batch_rows, np.where(row_indices < len(batch_rows), row_indices, PADDING)

    def compute_shape(self, rows: Sequence[Row]) -> BatchShape:
        word_count = max(row.words.stop - row.words.start for row in rows)
        phrase_count = max(row.phrases.stop - row.phrases.start for row in rows)
        return BatchShape(
            images=1,
            regions=max(map(self.count_region_slots, {row.query.scene for row in rows})),
            words=round_up_to_bucket(word_count, _MIN_WORDS, _BUCKET_GROWTH_FACTOR),
            phrases=1 if self._reads_words else round_up_phrase_count(phrase_count),
        )

    def count_region_slots(self, scene: Scene) -> int:
        """Only user-supplied regions can exceed the configured region count."""
        if scene.is_detected or len(scene.labels) <= self._region_count:
            return self._region_count
        return round_up_to_bucket(len(scene.labels), 1)

    def count_max_rows(self, shape: BatchShape, images_per_device: int) -> int:
        # Each pair of a caption's phrases attends to its words.
        pairs_per_row = max(shape.regions**2, shape.phrases**2 * shape.words // 8)
        return max(max(_PAIRS_PER_DEVICE, _PAIRS_PER_IMAGE * images_per_device) // pairs_per_row, 1)

    def count_classes_per_call(
        self, rows: Sequence[Row], slot_count: int, region_count: int
    ) -> int:
        """Returns how many of the class texts `rows` to pair with `slot_count` images at once."""
        shape, class_count = self.compute_shape(rows), len(rows)
        if slot_count == 1:
            block_size = next(size for limit, size in _SINGLE_IMAGE_BLOCKS if class_count <= limit)
        else:
            block_size = round_up_to_bucket(class_count, 1, _BUCKET_GROWTH_FACTOR)
            block_size = min(block_size, _CLASSES_PER_CALL)
        max_rows = self.count_max_rows(shape._replace(regions=region_count), slot_count)
        return max(min(block_size, max_rows // slot_count), 1)
