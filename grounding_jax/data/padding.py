"""Batch padding, driven by the axes that each field declares rather than by field names.

The field groups of many images or rows are concatenated in a ragged table, so that a padded batch
is one gather, on the host or on a device.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jaxtyping import Int

from grounding_jax.models.batch import Batch
from grounding_jax.models.fields import FieldGroup, FieldSpec
from grounding_jax.ops.boxes import ArrayT

PADDING = -1  # The image index or row index of an empty batch slot.


class BatchShape(NamedTuple):
    """The padded size of each axis in one device's shard of a batch."""

    images: int
    regions: int
    words: int
    phrases: int
    edges: int = 1
    maps: int = 1


class RaggedTable(NamedTuple):
    """The concatenated groups of many items. Entry 0 is all zeros, and padded slots read it."""

    entries: FieldGroup
    starts: Int[np.ndarray, " items+1"]  # The last item is empty, and `PADDING` indexes it.
    lengths: Int[np.ndarray, " items+1"]

    @classmethod
    def allocate(
        cls,
        template: FieldGroup,
        lengths: Int[np.ndarray, " items"],
        max_shape: BatchShape,
        allocate_array: Callable[..., Any] = np.zeros,
    ) -> "RaggedTable":
        """Allocates a table for items of `lengths`, with the fields of `template`."""
        lengths = np.pad(lengths, (0, 1)).astype(np.int32)
        starts = 1 + lengths.cumsum(dtype=np.int32) - lengths

        def allocate_column(field: FieldSpec, array: np.ndarray) -> Any:
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
            return allocate_array(
                (int(starts[-1]), *_get_inner_sizes(field, array.shape[1:], max_shape)), dtype
            )

        return cls(template.map(allocate_column), starts, lengths)

    @classmethod
    def build_tables(
        cls, items: Sequence[Mapping[str, FieldGroup]], max_shape: BatchShape
    ) -> dict[str, "RaggedTable"]:
        """Returns one table for each group name in `items`."""

        def write_column(_: FieldSpec, column: np.ndarray, *arrays: np.ndarray) -> None:
            if all(array.shape[1:] == column.shape[1:] for array in arrays):
                np.concatenate(arrays, out=column[1:], casting="unsafe")
                return
            end = 1
            for array in arrays:
                end += len(array)
                column[end - len(array) : end, *map(slice, array.shape[1:])] = array

        tables = {}
        for name, template in items[0].items():
            groups = [item[name] for item in items]
            lengths = np.array([len(group.mask) for group in groups])
            tables[name] = cls.allocate(template, lengths, max_shape)
            tables[name].entries.map(write_column, *groups)
        return tables

    def set_items(self, first_index: int, items: "RaggedTable") -> None:
        """Copies `items` to the items from `first_index` on, which may have longer allocations."""
        lengths = items.lengths[:-1]
        offsets = self.starts[first_index : first_index + len(lengths)] - items.starts[:-1]
        entry_indices = np.repeat(offsets, lengths) + np.arange(1, 1 + lengths.sum())

        def write_column(_: FieldSpec, column: np.ndarray, array: np.ndarray) -> None:
            column[entry_indices] = array[1:]

        self.entries.map(write_column, items.entries)

    def gather_padded(self, item_indices: Int[ArrayT, "*items"], shape: BatchShape) -> FieldGroup:
        """Returns the groups at `item_indices`, zero-padded to `shape`."""
        slots = np.arange(getattr(shape, self.entries.get_field_specs()["mask"].axes[0]))
        entry_indices = (self.starts[item_indices, None] + slots) * (
            slots < self.lengths[item_indices, None]
        )

        def gather_column(field: FieldSpec, column: Any) -> Any:
            return column[entry_indices][
                ..., *map(slice, _get_inner_sizes(field, column.shape[1:], shape))
            ]

        return self.entries.map(gather_column)


class Selection(struct.PyTreeNode):
    """The images and rows of one batch, as item indices into the tables."""

    images: Int[np.ndarray, "*shards images"]
    sentences: Int[np.ndarray, "*shards sentences"]
    image_slot: Int[np.ndarray, "*shards sentences"]  # Each row's index into `images`.
    shape: BatchShape = struct.field(pytree_node=False)

    @classmethod
    def from_row_indices(
        cls,
        row_indices: Int[np.ndarray, "shards sentences"],
        image_of_row: Int[np.ndarray, " rows"],
        shape: BatchShape,
    ) -> "Selection":
        """Assigns one slot to each distinct image of a shard."""
        images = np.full((len(row_indices), shape.images), PADDING, np.int32)
        image_slot = np.zeros(row_indices.shape, np.int32)
        for shard, shard_rows in enumerate(row_indices):
            is_real = shard_rows != PADDING
            unique_images, image_slot[shard, is_real] = np.unique(
                image_of_row[shard_rows[is_real]], return_inverse=True
            )
            images[shard, : len(unique_images)] = unique_images
        return cls(images, row_indices.astype(np.int32), image_slot, shape)


def pad_batch(tables: Mapping[str, RaggedTable], selection: Selection) -> Batch:
    """Gathers a batch from `tables`, keyed by `Batch` field name. Runs in NumPy or under jit."""
    groups: dict[str, Any] = {
        name: table.gather_padded(
            getattr(selection, table.entries.get_field_specs()["mask"].batch_axis), selection.shape
        )
        for name, table in tables.items()
    }
    return Batch(image=selection.image_slot, **groups)  # type: ignore[arg-type]


def _get_inner_sizes(field: FieldSpec, sizes: tuple[int, ...], shape: BatchShape) -> list[int]:
    """Returns the sizes of a field's trailing axes, padding those that `shape` names.

    A field with two padded axes, such as phrases and regions, is padded along both.
    """
    return [getattr(shape, axis, size) for axis, size in zip(field.axes[1:], sizes, strict=True)]
