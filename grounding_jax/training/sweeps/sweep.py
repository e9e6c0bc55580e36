"""`sweep`: trains and evaluates each planned run, and reuses stored scores."""

import hashlib
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from grounding_jax.config.migrations import FORMAT_VERSION
from grounding_jax.data.store import Dataset, Split
from grounding_jax.evaluation.evaluator import Evaluator, warn_of_training_overlap
from grounding_jax.evaluation.passes import create_scorer
from grounding_jax.io import files
from grounding_jax.models import storage
from grounding_jax.models.spec import ModelSpec
from grounding_jax.runtime import hosts
from grounding_jax.training import api, checks, start, trainer
from grounding_jax.training.logs import code_hashes, history
from grounding_jax.training.logs.directory import open_run_directory
from grounding_jax.training.logs.metrics import NotFiniteError
from grounding_jax.training.sweeps import grid
from grounding_jax.training.sweeps.grid import Run

log = logging.getLogger(__name__)


class RunResult(NamedTuple):
    """The evaluation reports of one run. `scores` is empty if the run failed."""

    scores: dict[str, dict[str, Any]]  # The report of each split.
    parameter_count: int | None = None  # The number of trainable parameters.


def run_sweep(
    runs: Sequence[Run], datasets: Sequence[Dataset], split_names: Sequence[str]
) -> list[RunResult]:
    """Trains and evaluates `runs` in order. With several hosts, all take part in each run.

    Args:
        runs: The runs from `grid.plan_runs`.
        datasets: The prepared datasets for training and evaluation.
        split_names: The splits to evaluate.

    Returns:
        One result per run. A run that fails is logged and has no scores, except that with several
        hosts any error other than `NotFiniteError` is re-raised.
    """
    splits, results = [Split(datasets, name) for name in split_names], []
    for run in runs:
        if not history.get_latest_step(run.directory):
            checks.check_settings_take_effect(run.config, datasets, run.row.overridden_fields)
    for run in runs:
        try:
            with api.lock_run_directory(run.directory):
                results.append(_train_and_evaluate(run, datasets, splits))
        except Exception as error:  # For example, out of memory. The other runs may still succeed.
            if jax.process_count() > 1 and not isinstance(error, NotFiniteError):
                raise  # The other hosts may not have failed, and would wait for this one.
            log.warning("%s failed: %s", run.directory, error)
            results.append(RunResult({}))
    return results


def _train_and_evaluate(
    run: Run, datasets: Sequence[Dataset], splits: Sequence[Split]
) -> RunResult:
    """Skips training if any split has a stored score, which implies that the run is finished."""
    grid.register_row_model(run.row)
    start.check_same_config(run.directory, run.config, run.row.model_class)
    input_identifiers = [
        run.config.model_dump_json(),
        *(dataset.fingerprint for dataset in datasets),
    ]
    input_hash = hashlib.sha256(
        repr([*input_identifiers, code_hashes.hash_model_code(run.row.model_class)]).encode()
    ).hexdigest()[:16]
    scores = {}
    for path in run.directory.glob("scores-*.json"):
        _, stored_report = files.read_versioned_json(path, FORMAT_VERSION)
        if stored_report.get("stamp") == input_hash:
            scores[path.stem.removeprefix("scores-")] = stored_report
    if scores or history.get_latest_step(run.directory):
        start.check_same_inputs(run.directory, run.config, datasets)
    if not scores:
        log.info("%s, seed %d", run.row.name, run.config.seed)
        trainer.fit(run.config, datasets, run.directory)
    if unscored_splits := [split for split in splits if split.name not in scores]:
        trained_model = storage.load_trained_model(run.directory)
        scorer = create_scorer(trained_model.spec)
        report_metadata = {"format_version": FORMAT_VERSION, "stamp": input_hash}
        report_metadata |= {"parameters": _count_parameters(trained_model.spec)}
        for split in unscored_splits:
            for dataset in datasets if split.name != "train" else ():
                warn_of_training_overlap(trained_model.spec, dataset, split.name)
            scores[split.name] = report_metadata | Evaluator(trained_model.spec, split, scorer)(
                trained_model.weights
            )
            if hosts.is_first_host():
                directory = open_run_directory(run.directory, has_checkpoint=True)
                with directory.stage_file(f"scores-{split.name}.json") as staged_path:
                    files.write_json(staged_path, scores[split.name])
        jax.clear_caches()  # Otherwise each run's compiled programs stay in memory.
    return RunResult(scores, scores[splits[0].name].get("parameters"))


def _count_parameters(spec: ModelSpec) -> int:
    shapes = {name: x.shape for name, x in spec.module.create_zero_weights().items()}
    return sum(math.prod(shapes[name]) for name in spec.module.trainable_names)
