"""Builds the ragged tables of a whole split, from which a batch is one gather."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import joblib
import numpy as np
from etils import epath

from grounding_jax.config.registry import is_built_in
from grounding_jax.config.schema import Config
from grounding_jax.data.collation import Batcher
from grounding_jax.data.index import RowIndex
from grounding_jax.data.padding import BatchShape, RaggedTable
from grounding_jax.data.store import Dataset, Split
from grounding_jax.io import console
from grounding_jax.layers.edges import count_edges
from grounding_jax.models.spec import ModelMetadata, ModelSpec

Tables = dict[str, RaggedTable]  # Keyed by the field names of `Batch`.

_IMAGES_PER_CHUNK = 64  # A chunk's sentences are parsed, and encoded if necessary, as one batch.
# Collation holds the GIL, so it needs processes. One takes as long to start as this many rows do.
_MIN_ROWS_PER_PROCESS = 25_000
_MAX_PROCESSES = 16  # More would wait for the parent, which copies every chunk.

log = logging.getLogger(__name__)


class _Chunk(NamedTuple):
    image_tables: Tables
    row_tables: Tables
    truncated_relation_count: int


class TableBuilder:
    """Collates every row of `index`. Inner axes are padded to `max_shape`."""

    def __init__(
        self, split: Split, index: RowIndex, batcher: Batcher, max_shape: BatchShape
    ) -> None:
        self._split, self._index, self._batcher, self._max_shape = split, index, batcher, max_shape
        _, self._first_rows = np.unique(index.record, return_index=True)

    def allocate_tables(self, allocate_array: Callable[..., Any]) -> Tables:
        """Allocates the tables of the whole split, reading only one record."""
        index, regions = self._index, self._index.regions[self._first_rows]
        lengths = {
            "regions": regions,
            "edges": count_edges(regions, self._batcher.config.inputs.region_edges),
            "patches": np.ones_like(regions),
            "words": index.words,
            "phrases": index.phrases,
            "targets": index.phrases,
        }
        [row] = index.read_rows(np.arange(1), self._split, self._batcher)
        groups = self._batcher.build_scene_groups(row.query.scene)
        groups |= next(self._batcher.iter_row_groups([row]))
        return {
            name: RaggedTable.allocate(group, lengths[name], self._max_shape, allocate_array)
            for name, group in groups.items()
        }

    def load_tables(self, allocate_array: Callable[..., Any]) -> Tables:
        tables, truncated_count = self.allocate_tables(allocate_array), 0
        first_rows = self._first_rows[::_IMAGES_PER_CHUNK].tolist()
        columns = (np.split(column, first_rows[1:]) for column in self._index)
        indices = list(map(RowIndex, *columns))
        description = f"reading {self._split.name}"
        with console.track_progress(description, len(self._index.record)) as advance:
            for chunk_index, chunk in enumerate(self._iter_chunks(indices)):
                for name, table in chunk.image_tables.items():
                    tables[name].set_items(chunk_index * _IMAGES_PER_CHUNK, table)
                for name, table in chunk.row_tables.items():
                    tables[name].set_items(first_rows[chunk_index], table)
                truncated_count += chunk.truncated_relation_count
                advance(len(indices[chunk_index].record))
        if truncated_count:
            log.warning("%d relations were truncated (inputs.region_edges)", truncated_count)
        return tables

    def _iter_chunks(self, indices: list[RowIndex]) -> Iterator[_Chunk]:
        spec, split = self._batcher.spec, self._split
        process_count = min(
            joblib.cpu_count(), _MAX_PROCESSES, len(self._index.record) // _MIN_ROWS_PER_PROCESS
        )
        # Another process has neither a user's model class nor the device for the text encoders.
        is_portable = is_built_in(spec.model_class) and all(
            spec.config.features.can_reuse_text_features(dataset.manifest.features)
            for dataset in split.datasets
        )
        if process_count < 2 or not is_portable:
            return (_build_chunk(split, self._batcher, x, self._max_shape) for x in indices)
        metadata = ModelMetadata(**spec.metadata.model_dump(include={"widths", "words", "labels"}))
        # joblib reuses its processes, so the fingerprint keeps them from reading a stale manifest.
        datasets = tuple(
            (str(dataset.directory), dataset.fingerprint) for dataset in split.datasets
        )
        source = spec.config, metadata, datasets, split.name
        return joblib.Parallel(process_count, return_as="generator", batch_size=1)(
            joblib.delayed(_build_chunk_in_worker)(*source, x, self._max_shape) for x in indices
        )


def _build_chunk(split: Split, batcher: Batcher, index: RowIndex, max_shape: BatchShape) -> _Chunk:
    rows, count_before = (
        index.read_rows(np.arange(len(index.record)), split, batcher),
        batcher.truncated_relation_count,
    )
    scenes = dict.fromkeys(row.query.scene for row in rows)
    return _Chunk(
        RaggedTable.build_tables(list(map(batcher.build_scene_groups, scenes)), max_shape),
        RaggedTable.build_tables(list(batcher.iter_row_groups(rows)), max_shape),
        batcher.truncated_relation_count - count_before,
    )


def _build_chunk_in_worker(
    config: Config,
    metadata: ModelMetadata,
    datasets: tuple[tuple[str, str], ...],
    split_name: str,
    index: RowIndex,
    max_shape: BatchShape,
) -> _Chunk:
    jax.config.update("jax_platforms", "cpu")  # The parent process holds the accelerator.
    batcher = Batcher(ModelSpec(config, metadata))
    return _build_chunk(_open_split(datasets, split_name), batcher, index, max_shape)


@functools.lru_cache(maxsize=1)
def _open_split(datasets: tuple[tuple[str, str], ...], name: str) -> Split:
    return Split([Dataset(epath.Path(directory)) for directory, _ in datasets], name)
