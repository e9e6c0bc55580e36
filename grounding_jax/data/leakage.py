"""Prevents data leakage: excludes from training each image in an evaluation split of the run.

An evaluation split is any split but `train`, of any dataset, whatever its weight. `evaluate` and
`sweep` can score each of them after the training.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from grounding_jax.data import mixture
from grounding_jax.data.identity import ImageKey, read_image_keys
from grounding_jax.data.store import Dataset
from grounding_jax.errors import GroundingError


class Exclusion(NamedTuple):
    # For each train record of the datasets with a weight above 0, concatenated.
    is_kept: Bool[np.ndarray, " records"]
    messages: list[str]  # One for each dataset with an excluded record.


def exclude_evaluation_images(
    datasets: Sequence[Dataset], weights: Sequence[float] | None
) -> Exclusion:
    """Selects the train records whose images occur in no evaluation split of `datasets`.

    Raises:
        GroundingError: If there are train records, and all of them are excluded.
    """
    evaluation_splits = _find_evaluation_splits(datasets)
    is_kept, messages = list[bool](), []
    for dataset in mixture.select_training_datasets(datasets, weights):
        records = read_image_keys(dataset).get("train", [])
        is_excluded = [bool(keys) and keys[0] in evaluation_splits for keys in records]
        is_kept += [not excluded for excluded in is_excluded]
        if excluded_keys := [keys[0] for keys in itertools.compress(records, is_excluded)]:
            image_count = len({keys[0] for keys in records if keys}) + records.count(())
            first_key = excluded_keys[0]
            messages.append(
                f"{dataset.directory}: excluded {len(set(excluded_keys))} of {image_count} train "
                f"images, which also occur in an evaluation split; the first, with "
                f"{first_key.field} {first_key.value!r}, is in {evaluation_splits[first_key]}"
            )
    if is_kept and not any(is_kept):
        raise GroundingError(
            f"no train image remains. {messages[0]}. Give each image one split, and different "
            f"images different ids"
        )
    return Exclusion(np.array(is_kept, bool), messages)


def _find_evaluation_splits(datasets: Sequence[Dataset]) -> dict[ImageKey, str]:
    """Maps every key of an evaluation image to a description of one split that contains it.

    Identity is transitive: a record with an id and a digest links the records with only one.
    """
    linked_keys = collections.defaultdict[ImageKey, set[ImageKey]](set)
    pending = collections.deque[tuple[ImageKey, str]]()
    for dataset in datasets:
        for split, records in read_image_keys(dataset).items():
            description = f"{split} of {dataset.directory}"
            for keys in records:
                for key in keys:
                    linked_keys[key].update(keys)
                if keys and split != "train":
                    pending.append((keys[0], description))
    evaluation_splits: dict[ImageKey, str] = {}
    while pending:
        key, description = pending.popleft()
        if key not in evaluation_splits:
            evaluation_splits[key] = description
            pending.extend((linked_key, description) for linked_key in linked_keys[key])
    return evaluation_splits
