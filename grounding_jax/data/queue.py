"""Stacks the batch selections of several steps into one fixed-shape argument, across buckets."""

from collections.abc import Sequence

import numpy as np
from flax import struct
from jaxtyping import Int

from grounding_jax.data.padding import PADDING, BatchShape, Selection


class StepQueue(struct.PyTreeNode):
    """A `Selection` for each step. Padding steps at the end have the bucket `len(shapes)`."""

    bucket: Int[np.ndarray, "*steps"]  # The index in `shapes` of the step's batch shape.
    images: Int[np.ndarray, "*steps parts max_images"]
    sentences: Int[np.ndarray, "*steps parts sentences"]
    image_slot: Int[np.ndarray, "*steps parts sentences"]
    shapes: tuple[BatchShape, ...] = struct.field(pytree_node=False)

    @classmethod
    def from_selections(
        cls, selections: Sequence[Selection], shapes: Sequence[BatchShape], length: int
    ) -> "StepQueue":
        """Stacks `selections` on a step axis of `length`, after their leading device axis."""
        device_count, part_count, row_count = selections[0].sentences.shape
        widths = max(shape.images for shape in shapes), row_count, row_count
        arrays = [
            np.full((device_count, length, part_count, width), PADDING, np.int32)
            for width in widths
        ]
        bucket = np.full((device_count, length), len(shapes), np.int32)
        for step, selection in enumerate(selections):
            bucket[:, step] = shapes.index(selection.shape)
            fields = selection.images, selection.sentences, selection.image_slot
            for array, indices in zip(arrays, fields, strict=True):
                array[:, step, :, : indices.shape[-1]] = indices
        images, sentences, image_slot = arrays
        return cls(bucket, images, sentences, image_slot, tuple(shapes))

    def get_selection(self, shape: BatchShape) -> Selection:
        """Returns the selection of a queue that is sliced to one step, whose batch has `shape`."""
        return Selection(self.images[..., : shape.images], self.sentences, self.image_slot, shape)
