"""The `train` entry point, shared by the Python API and the command line."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optax
from etils import epath
from ml_collections import ConfigDict

from grounding_jax.config import loading as configs
from grounding_jax.data.store import Dataset
from grounding_jax.errors import GroundingError
from grounding_jax.io import outputs
from grounding_jax.io.files import PathLike
from grounding_jax.models import storage
from grounding_jax.models.base import Model
from grounding_jax.runtime import hosts
from grounding_jax.runtime.compilation import enable_compilation_cache
from grounding_jax.training import checks, start, trainer
from grounding_jax.training.logs import history
from grounding_jax.training.logs.metrics import Callback


def train(
    config: PathLike | ConfigDict | None,
    data: PathLike | Sequence[PathLike],
    workdir: PathLike,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callback] = (),
    *,
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Trains a model, or resumes the run in `workdir`, and returns its best checkpoint.

    Args:
        config: A shipped config's name, a config file, or the result of `load_config`. With None,
            the run resumes with its stored config.
        data: The directory of one prepared dataset, or a sequence of them. `train.weights` in the
            config sets their mixture weights.
        workdir: The run directory.
        optimizer: Replaces every field of `config.optimizer` except `only`. It receives a flat
            dictionary of the weights, keyed by dotted name.
        callbacks: Each is called on process 0 with the step and the metrics of each line of
            metrics.jsonl.
        overrides: Config values keyed by dotted field name, as `--config.NAME=VALUE` sets them.

    Returns:
        The model with the weights of the best checkpoint.

    Raises:
        GroundingError: If an argument, the config or a dataset is invalid, the run in `workdir`
            cannot be resumed with them, or training diverges.
        SystemExit: After SIGTERM, once a checkpoint is saved.
    """
    data_directories = [data] if isinstance(data, str | os.PathLike) else data
    _check_argument_types(config, data_directories, workdir, optimizer, callbacks)
    run_directory, overrides = epath.Path(workdir), overrides or {}
    if config is None:
        resolved_config = start.load_stored_config(run_directory, overrides)
    else:
        resolved_config = configs.resolve_config(config, overrides)
    enable_compilation_cache()
    with lock_run_directory(run_directory):
        datasets = [Dataset(epath.Path(directory)) for directory in data_directories]
        # The checked fields cannot change once the run has a checkpoint.
        if not history.get_latest_step(run_directory):
            checks.check_settings_take_effect(
                resolved_config, datasets, configs.flatten_fields(overrides)
            )
        trainer.fit(resolved_config, datasets, run_directory, optimizer, callbacks)
        return storage.load(run_directory)


@contextlib.contextmanager
def lock_run_directory(run_directory: epath.Path) -> Iterator[None]:
    """Locks `run_directory` on the first host. All hosts wait for the lock before continuing."""
    with (
        outputs.lock_directory(run_directory) if hosts.is_first_host() else contextlib.nullcontext()
    ):
        hosts.wait_for_hosts()
        yield


def _check_argument_types(
    config: object, data_directories: object, workdir: object, optimizer: object, callbacks: object
) -> None:
    def is_path_sequence(items: object) -> bool:
        paths = items if isinstance(items, Sequence) else []
        return len(paths) > 0 and all(isinstance(x, str | os.PathLike) for x in paths)

    if not isinstance(config, str | os.PathLike | ConfigDict | None):
        raise GroundingError("config must be a name, a file, or what `load_config` returns")
    if not is_path_sequence(data_directories):
        raise GroundingError("data must be the directory of a prepared dataset, or a list of them")
    if not is_path_sequence([workdir]):
        raise GroundingError(f"workdir must name a directory, not {workdir!r}")
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise GroundingError("optimizer must be an optax transformation, such as optax.adam(1e-3)")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise GroundingError("callbacks must be a list of functions of the step and the metrics")
