"""Validation metrics on each dataset's `val` split, and selection of the best checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from grounding_jax.data.collation import Batcher
from grounding_jax.data.index import RowIndex
from grounding_jax.data.loader import DataLoader
from grounding_jax.data.plan import BatchPlan
from grounding_jax.data.store import Dataset, Split
from grounding_jax.errors import GroundingError
from grounding_jax.evaluation import evaluator, passes
from grounding_jax.io import validation
from grounding_jax.models.spec import ModelSpec
from grounding_jax.runtime.devices import DeviceGroup, copy_to_host
from grounding_jax.runtime.weights import Weights
from grounding_jax.training.logs.metrics import compute_weighted_mean
from grounding_jax.training.step import make_validation_loss

_MAX_BUCKETS = 3  # Each bucket costs a compilation, and validation is short relative to an epoch.


class _MetricSums(NamedTuple):
    """One dataset's metrics before averaging. Each is a total and its count."""

    score: tuple[float, int]  # The AP, or the accuracy.
    terms: dict[str, Any]
    logged: dict[str, Any]


class Validator:
    """Evaluates weights during training. `selection_metric` selects the best checkpoint.

    A validator is falsy if no dataset has a `val` split.
    """

    def __init__(
        self,
        spec: ModelSpec,
        datasets: Mapping[str, Dataset],
        devices: DeviceGroup,
        batcher: Batcher,
    ) -> None:
        self._spec, self._devices, self._batcher = spec, devices, batcher
        splits = {name: Split([x], "val") for name, x in datasets.items() if "val" in x.splits}
        row_indices = {name: RowIndex.from_split(split, batcher) for name, split in splits.items()}
        self._splits = {name: (splits[name], x) for name, x in row_indices.items() if len(x.record)}
        if splits and not self._splits:
            raise GroundingError("the val split has no phrase with a box")
        scorer = passes.create_scorer(spec) if self._splits else None
        self._evaluators = {
            name: evaluator.Evaluator(spec, splits[name], scorer) for name in self._splits
        }
        for dataset in datasets.values():
            evaluator.warn_of_training_overlap(spec, dataset, "val")

        # A model trained for `find` is scored by detection AP, or by exact set accuracy.
        evaluators = self._evaluators.values()
        learns_sets = spec.config.inputs.sets and any(x.has_set_targets for x in evaluators)
        self._uses_set_metrics = learns_sets or not any(x.has_boxes for x in evaluators)
        uses_class_ap = self._uses_set_metrics and all(
            x.has_class_names and x.has_boxes for x in evaluators
        )
        self._score_name = "ap" if uses_class_ap else "accuracy"
        self._loss_fn = devices.compile_map(make_validation_loss(spec))

        best_on = spec.config.train.best_on
        if best_on and best_on not in self._splits:
            raise GroundingError(
                f"train.best_on: no dataset with a val split is named {best_on!r}"
                f"{validation.format_suggestion(best_on, self._splits)}"
            )
        self._is_mixture = len(self._splits) > 1
        dataset_prefix = f"{best_on}/" if best_on and self._is_mixture else ""
        self.selection_metric = f"val/{dataset_prefix}{self._score_name}"

    def __bool__(self) -> bool:
        return bool(self._splits)

    def __call__(self, host_weights: Weights, device_weights: Weights) -> dict[str, float]:
        """Returns the metrics pooled over all datasets, and per dataset if there are several."""
        sums = {
            name: _MetricSums(
                self._compute_score(name, host_weights), *self._compute_losses(name, device_weights)
            )
            for name in self._splits
        }
        # When the score is box accuracy, a dataset with no boxes is excluded from the total.
        pooled = [
            x
            for name, x in sums.items()
            if self._uses_set_metrics or self._evaluators[name].has_boxes
        ]
        per_dataset = {f"val/{name}/": [x] for name, x in sums.items()} if self._is_mixture else {}
        return {
            prefix + name: value
            for prefix, group_sums in ({"val/": pooled} | per_dataset).items()
            for name, value in _compute_metrics(group_sums, self._score_name).items()
        }

    def _compute_score(self, name: str, weights: Weights) -> tuple[float, int]:
        dataset_evaluator = self._evaluators[name]
        if self._uses_set_metrics or not dataset_evaluator.has_boxes:
            [report] = dataset_evaluator.evaluate_sets(weights, [self._spec.threshold])
            if self._score_name == "ap":  # Datasets have equal weight, as classes do.
                return report["detection"]["ap"] or 0, 1
            return round(report["exact"] * report["count"]), report["count"]
        report = dataset_evaluator(weights)
        return round(report["accuracy"] * report["count"]), report["count"]

    def _compute_losses(self, name: str, weights: Weights) -> tuple[dict[str, Any], dict[str, Any]]:
        if not self._spec.config.train.validation_loss:
            return {}, {}
        plan, loader = self._loaders[name]
        sums = [
            self._loss_fn(weights, batch)
            for _, batch in loader.iter_batches(0, plan.steps_per_epoch)
        ]
        return jax.tree.map(lambda *batches: np.sum(batches, dtype=float), *copy_to_host(sums))

    @functools.cached_property
    def _loaders(self) -> dict[str, tuple[BatchPlan, DataLoader]]:
        """The loaders re-read batches on every pass, which leaves device memory to training."""
        train_config, loaders = self._spec.config.train, {}
        for name, (split, row_index) in self._splits.items():
            plan = BatchPlan(
                row_index,
                seed=0,
                batch_size=train_config.batch_size // train_config.accumulate,
                shard_count=self._devices.count,
                max_group_size=train_config.sentences_per_image,
                max_buckets=min(train_config.buckets, _MAX_BUCKETS),
            )
            loaders[name] = (
                plan,
                DataLoader(split, row_index, self._batcher, plan, self._devices, 0),
            )
        return loaders


def _compute_metrics(sums: list[_MetricSums], score_name: str) -> dict[str, float]:
    terms = {name: compute_weighted_mean([x.terms[name] for x in sums]) for name in sums[0].terms}
    logged = {
        name: compute_weighted_mean([x.logged[name] for x in sums]) for name in sums[0].logged
    }
    # As in training, a term with zero weight does not contribute to the loss.
    weighted_terms = [terms[name] for name in terms if any(x.terms[name].weight for x in sums)]
    loss = {"loss": sum(weighted_terms)} if terms else {}
    return logged | terms | loss | {score_name: compute_weighted_mean([x.score for x in sums])}
