"""Deterministic batch sampler: the rows of each step depend only on the seed and the step."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from grounding_jax.data import buckets
from grounding_jax.data.index import RowIndex
from grounding_jax.data.mixture import Mixture
from grounding_jax.data.padding import PADDING, BatchShape


class PlannedBatch(NamedTuple):
    """The row indices of each shard of one batch, and the shape that they are padded to."""

    shape: BatchShape
    rows: Int[np.ndarray, "shards rows_per_shard"]

    @property
    def example_count(self) -> int:
        return int((self.rows != PADDING).sum())


class BatchPlan:
    """Maps a step to its `PlannedBatch`. An epoch contains every row once.

    `shard_count` changes how a batch is partitioned, but not its rows.

    Rows of one image and of similar length form a group, which stays together so that they share
    the image's computation. Groups of similar size form a bucket, whose batches all have one shape.

    With a `mixture`, an epoch has the same length, but repeats the groups of some datasets and
    cycles through those of the others.
    """

    def __init__(
        self,
        rows: RowIndex,
        *,
        seed: int,
        batch_size: int,
        shard_count: int,
        max_group_size: int,
        max_buckets: int,
        mixture: Mixture | None = None,
    ) -> None:
        self._seed, self._batch_size, self._shard_count = seed, batch_size, shard_count
        self._order = np.lexsort((rows.phrases, rows.words, rows.record))
        self._starts, self._lengths = _group_rows(
            rows.record[self._order], min(max_group_size, batch_size)
        )
        sizes = np.maximum.reduceat(rows.sizes[self._order], self._starts)
        self._mixture, self._records = mixture, rows.record[self._order[self._starts]]
        repeats = mixture.get_repeat_factors(self._records) if mixture else 1
        shapes = buckets.choose_shapes(sizes, self._lengths * repeats, max_buckets, batch_size)
        bucket_of_group = buckets.assign_buckets(sizes, shapes)
        self._buckets = [np.flatnonzero(bucket_of_group == i) for i in np.unique(bucket_of_group)]

        self.shapes: list[BatchShape] = []
        self.steps_per_epoch = 0
        for bucket, groups in enumerate(self._buckets):
            _, group_indices = self._assign_rows(self._sample_groups(bucket, epoch=0))
            image_counts = (
                np.diff(group_indices, prepend=PADDING).astype(bool) & (group_indices != PADDING)
            ).sum(-1)
            self.shapes.append(
                BatchShape(int(image_counts.max()), *sizes[groups].max(0).clip(1).tolist())
            )
            self.steps_per_epoch += len(group_indices)
        self._cached_epoch: tuple[int, list[PlannedBatch]] = (-1, [])

    def __getitem__(self, step: int) -> PlannedBatch:
        epoch, index = divmod(step, self.steps_per_epoch)
        if self._cached_epoch[0] != epoch:
            rng = np.random.default_rng([self._seed, epoch])
            batches = [
                PlannedBatch(shape, rows)
                for bucket, shape in enumerate(self.shapes)
                for rows in self._assign_rows(rng.permutation(self._sample_groups(bucket, epoch)))[
                    0
                ]
            ]
            self._cached_epoch = epoch, [batches[i] for i in rng.permutation(len(batches))]
        return self._cached_epoch[1][index]

    def _sample_groups(self, bucket: int, epoch: int) -> Int[np.ndarray, " groups"]:
        groups = self._buckets[bucket]
        if not self._mixture:
            return groups
        records, lengths = self._records[groups], self._lengths[groups]
        return groups[
            self._mixture.sample_groups(records, lengths, epoch, seed=(self._seed, bucket))
        ]

    def _assign_rows(
        self, groups: Int[np.ndarray, " groups"]
    ) -> tuple[Int[np.ndarray, "batches shards rows"], Int[np.ndarray, "batches shards rows"]]:
        """Returns a bucket's batches of row indices, and each row's index in the group order.

        Groups of each length are spread evenly, in a pattern that is independent of the shuffle. So
        all batches need about the same number of image slots, which is equal in every epoch.
        """
        groups = groups[np.argsort(self._lengths[groups], kind="stable")]
        _, counts = np.unique(self._lengths[groups], return_counts=True)
        relative_positions = (_compute_segment_offsets(counts) + 0.5) / np.repeat(counts, counts)
        groups = groups[np.argsort(relative_positions, kind="stable")]
        group_indices = np.repeat(np.arange(len(groups)), self._lengths[groups])
        rows = self._order[
            self._starts[groups[group_indices]] + _compute_segment_offsets(self._lengths[groups])
        ]

        # Padding is spread over the batches, so that none has only one or two rows.
        batch_count = -(-len(rows) // self._batch_size)
        row_counts = np.diff(np.arange(batch_count + 1) * len(rows) // batch_count)
        padded = np.full((2, batch_count, self._batch_size), PADDING)
        padded[:, np.arange(self._batch_size) < row_counts[:, None]] = rows, group_indices
        rows, group_indices = padded.reshape(2, batch_count, self._shard_count, -1)
        return rows, group_indices


def _group_rows(
    records: Int[np.ndarray, " rows"], max_group_size: int
) -> tuple[Int[np.ndarray, " groups"], Int[np.ndarray, " groups"]]:
    """Splits each record's rows into near-equal groups of at most `max_group_size`.

    Returns the start and the length of each group.
    """
    _, counts = np.unique(records, return_counts=True)
    group_counts = np.repeat(-(-counts // max_group_size), counts)
    group_offsets = _compute_segment_offsets(counts) * group_counts // np.repeat(counts, counts)
    starts = np.flatnonzero(np.diff(group_offsets, prepend=-1) | np.diff(records, prepend=-1))
    return starts, np.diff(starts, append=len(records))


def _compute_segment_offsets(lengths: Int[np.ndarray, " segments"]) -> Int[np.ndarray, " items"]:
    """Returns the concatenation of `arange(length)` for each of `lengths`."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
