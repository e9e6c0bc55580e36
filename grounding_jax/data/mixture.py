"""Dataset mixture: weighted sampling of training examples from several datasets."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from grounding_jax.data.index import RowIndex
from grounding_jax.data.store import Dataset
from grounding_jax.errors import GroundingError
from grounding_jax.io import outputs


def get_dataset_names(datasets: Sequence[Dataset]) -> list[str]:
    """Returns each dataset's directory name, with enough parents to make the names distinct."""
    directories = [dataset.directory for dataset in datasets]
    paths = [
        (path if outputs.is_remote(path) else Path(path).absolute()).parts for path in directories
    ]
    depth = next(
        depth
        for depth in itertools.count(1)
        if len({path[-depth:] for path in paths}) == len(set(paths))
    )
    return ["/".join(path[-depth:]) for path in paths]


def select_training_datasets(
    datasets: Sequence[Dataset], weights: Sequence[float] | None
) -> list[Dataset]:
    """Returns `datasets` without those of weight 0, which are used only for validation."""
    if weights is None:
        return list(datasets)
    if len(weights) != len(datasets):
        raise GroundingError(
            f"train.weights: there are {len(weights)} weights for {len(datasets)} datasets"
        )
    return list(itertools.compress(datasets, weights))


class Mixture:
    """Repeats records so that each dataset's fraction of an epoch's rows matches its weight."""

    def __init__(
        self, datasets: Sequence[Dataset], weights: Sequence[float], rows: RowIndex
    ) -> None:
        """`rows` indexes the concatenated train splits of the datasets with a non-zero weight."""
        datasets, nonzero_weights = (
            select_training_datasets(datasets, weights),
            np.array([weight for weight in weights if weight]),
        )
        self._dataset_ends = np.cumsum(
            [
                sum(shard.records for shard in dataset.manifest.shards if shard.split == "train")
                for dataset in datasets
            ]
        )
        row_counts = np.bincount(self.get_dataset_indices(rows.record), minlength=len(datasets))
        if not row_counts.all():
            raise GroundingError(
                f"train.weights: {datasets[row_counts.argmin()].directory} has no training "
                f"examples; give it the weight 0"
            )
        self._repeat_factors = (
            nonzero_weights / nonzero_weights.sum() * row_counts.sum() / row_counts
        )

    def get_dataset_indices(self, records: Int[np.ndarray, " items"]) -> Int[np.ndarray, " items"]:
        return np.searchsorted(self._dataset_ends, records, side="right")

    def get_repeat_factors(self, records: Int[np.ndarray, " items"]) -> Float[np.ndarray, " items"]:
        """Returns the mean number of occurrences per epoch of each of `records`."""
        return self._repeat_factors[self.get_dataset_indices(records)]

    def sample_groups(
        self,
        records: Int[np.ndarray, " groups"],
        lengths: Int[np.ndarray, " groups"],
        epoch: int,
        seed: tuple[int, ...],
    ) -> Int[np.ndarray, " sampled"]:
        """Returns the row groups of `epoch`, as indices into `records` and `lengths`.

        The groups of one dataset and one length form a stratum, which is read as an infinite
        sequence of permutations, so no group repeats before all the others are sampled. Each epoch
        takes the same number from each stratum, which keeps the batch shapes fixed.
        """
        strata, sampled = np.stack([self.get_dataset_indices(records), lengths], axis=1), []
        for stratum in np.unique(strata, axis=0):
            groups = np.flatnonzero((strata == stratum).all(1))
            count = max(1, round(len(groups) * self._repeat_factors[stratum[0]]))
            first_pass, offset = divmod(epoch * count, len(groups))
            passes = range(first_pass, first_pass + -(-(offset + count) // len(groups)))
            shuffles = [
                np.random.default_rng([*seed, *stratum, i]).permutation(groups) for i in passes
            ]
            sampled.append(np.concatenate(shuffles)[offset : offset + count])
        return np.concatenate(sampled)
