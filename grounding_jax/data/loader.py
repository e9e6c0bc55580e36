"""Data loader: prefetches the batches of a `BatchPlan` and shards them across the devices."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from grounding_jax.data.collation import Batcher
from grounding_jax.data.index import RowIndex
from grounding_jax.data.padding import PADDING, BatchShape, RaggedTable, pad_batch
from grounding_jax.data.plan import BatchPlan, PlannedBatch
from grounding_jax.data.queue import StepQueue
from grounding_jax.data.store import Split
from grounding_jax.data.tables import TableBuilder
from grounding_jax.models.batch import Batch
from grounding_jax.runtime import cache, prefetch
from grounding_jax.runtime.devices import DeviceGroup

_MAX_FREE_SPACE_FRACTION = 0.25  # Other runs, and this run's other processes, may need as much.


class DataLoader:
    """Loads batches, from precomputed tables of the whole split where that is faster.

    Tables that fit in `resident_gigabytes` stay on each device. Larger tables are memory-mapped on
    the host's disk, if it has space and the host would read the split more than once in `epochs`.
    Otherwise each host reads the records of its local devices' shards at each step.

    A batch's leading axes are the devices and, within each device, its `shard_count /
    devices.count` shards of the plan.
    """

    def __init__(
        self,
        split: Split,
        index: RowIndex,
        batcher: Batcher,
        plan: BatchPlan,
        devices: DeviceGroup,
        resident_gigabytes: float,
        epochs: float = 1,
    ) -> None:
        self._split, self._index, self._batcher = split, index, batcher
        self._plan, self._devices = plan, devices
        _, self._image_of_row = np.unique(index.record, return_inverse=True)
        builder = TableBuilder(split, index, batcher, BatchShape(*np.max(plan.shapes, 0).tolist()))
        self._device_tables: Any = None
        self._disk_tables = None
        table_specs = jax.tree.leaves(builder.allocate_tables(jax.ShapeDtypeStruct))
        gigabytes = sum(spec.size * spec.dtype.itemsize for spec in table_specs) / 1e9
        self.is_resident = gigabytes <= resident_gigabytes
        if self.is_resident:
            # Each device's shard is a full copy of the tables. They cannot go in a step's other
            # argument, the state, because that is donated at each call.
            self._device_tables = devices.shard(
                jax.tree.map(self._replicate_table, builder.load_tables(np.zeros))
            )
            self._gather_batch = devices.compile_map(lambda _, inputs: pad_batch(*inputs))
        elif epochs * len(devices.local_indices) > devices.count and _has_disk_space(gigabytes):
            self._disk_tables = builder.load_tables(_allocate_memmap)

    def iter_batches(self, start: int, stop: int) -> Iterator[tuple[PlannedBatch, Batch]]:
        """Yields the plan entry and the sharded batch of each step in `range(start, stop)`."""
        # A second thread is slower, because collation holds the GIL for most of its time.
        for planned, host_batch in prefetch.map_in_threads(
            self.load_host_batch, range(start, stop), threads=1
        ):
            sharded = self._devices.shard(host_batch)
            if self.is_resident:
                sharded = self._gather_batch((), (self._device_tables, sharded))
            yield planned, sharded

    def iter_queues(
        self, step_ranges: Iterable[range], length: int
    ) -> Iterator[tuple[list[PlannedBatch], tuple[dict[str, RaggedTable], StepQueue]]]:
        """Yields the inputs of one compiled multi-step call for each range of up to `length` steps.

        The inputs are the device-resident tables and the `StepQueue` of indices into them, each
        with one shard per device.
        """
        padding_indices = np.full((1, 1), PADDING)
        empty_selections = [
            self._batcher.build_selection(padding_indices, self._image_of_row, shape)
            for shape in self._plan.shapes
        ]

        def build_queue(steps: range) -> tuple[list[PlannedBatch], StepQueue]:
            planned, selections = zip(*map(self.load_host_batch, steps), strict=True)
            return list(planned), StepQueue.from_selections(
                selections, [selection.shape for selection in empty_selections], length
            )

        for planned, queue in prefetch.map_in_threads(build_queue, step_ranges, threads=1):
            yield planned, (self._device_tables, self._devices.shard(queue))

    def load_host_batch(self, step: int) -> tuple[PlannedBatch, Any]:
        """Returns this host's shards of a batch, or their `Selection` with resident tables."""
        planned, local_devices = self._plan[step], self._devices.local_indices
        row_indices = planned.rows.reshape(self._devices.count, -1)[local_devices].reshape(
            -1, planned.rows.shape[1]
        )
        if self.is_resident or self._disk_tables:
            shards: Any = self._batcher.build_selection(
                row_indices, self._image_of_row, planned.shape
            )
            shards = pad_batch(self._disk_tables, shards) if self._disk_tables else shards
        else:
            # A row of this batch replaces `PADDING`: it fits `planned.shape`, and gives a host with
            # only padding the array shapes.
            unique_rows, inverse_indices = np.unique(
                np.where(row_indices == PADDING, planned.rows.max(), row_indices),
                return_inverse=True,
            )
            inverse_indices = np.where(
                row_indices == PADDING, PADDING, inverse_indices.reshape(row_indices.shape)
            )
            shards = self._batcher.collate_rows(
                self._index.read_rows(unique_rows, self._split, self._batcher),
                inverse_indices,
                planned.shape,
            )
        return planned, jax.tree.map(
            lambda x: x.reshape(len(local_devices), -1, *x.shape[1:]), shards
        )

    def _replicate_table(self, table: np.ndarray) -> np.ndarray:
        return np.broadcast_to(table, (len(self._devices.local_indices), *table.shape))


def _has_disk_space(gigabytes: float) -> bool:
    with contextlib.suppress(OSError):  # An unwritable cache directory counts as full.
        cache.get_directory().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.get_directory()).close()
        return (
            gigabytes * 1e9
            <= _MAX_FREE_SPACE_FRACTION * shutil.disk_usage(cache.get_directory()).free
        )
    return False


def _allocate_memmap(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns an array backed by an unnamed file, which is freed however the process exits."""
    with tempfile.TemporaryFile(dir=cache.get_directory()) as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
