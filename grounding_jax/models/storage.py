"""Model loading and export: run checkpoints, exported directories, Hub repos and shipped models."""

import dataclasses
import logging
import os
from pathlib import Path

import jax
from etils import epath

from grounding_jax.config import loading as configs
from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.io import files
from grounding_jax.io.files import PathLike
from grounding_jax.models import custom_classes
from grounding_jax.models.base import Model
from grounding_jax.models.batch import InputSizes
from grounding_jax.models.custom_classes import CustomClasses
from grounding_jax.models.spec import CONFIG_FILE, METADATA_FILE, ModelMetadata, ModelSpec
from grounding_jax.runtime import hub
from grounding_jax.runtime import weights as weight_files
from grounding_jax.runtime.weights import Weights

_ZERO_SHOT_NAME = "zero-shot"
_ZERO_SHOT_THRESHOLD = 0.1  # As in transformers.
_CAPTION_MODEL_DIRECTORY = "captions"  # The subdirectory of `TrainedModel.caption_model`.
_SHIPPED_DIRECTORY = Path(__file__).parents[1] / "pretrained"

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    spec: ModelSpec
    weights: Weights
    checkpoint: str | None = None  # For a run, a description of the loaded checkpoint.
    custom_classes: CustomClasses = dataclasses.field(default_factory=CustomClasses)
    # The model for captions, if this one is for referring expressions.
    caption_model: "TrainedModel | None" = None

    def export_model(self, output_directory: epath.Path) -> None:
        """Writes a portable export to `output_directory`, which must be absent or empty."""
        files.check_empty_directory(output_directory)
        with files.write_atomically(output_directory) as directory:
            if self.custom_classes.classes:
                self.custom_classes.save(directory)
            if self.caption_model:
                self.caption_model.spec.export_model(
                    self.caption_model.weights, directory / _CAPTION_MODEL_DIRECTORY
                )
            self.spec.save_portable(self.weights, directory)

    def replace_metadata(self, **changes: object) -> "TrainedModel":
        spec = ModelSpec(self.spec.config, self.spec.metadata.model_copy(update=changes))
        return dataclasses.replace(self, spec=spec)


def load(model: PathLike) -> Model:
    """Loads a trained model as an `nnx.Module`.

    Args:
        model: Any value of `--model`: a shipped model's name, "zero-shot", the directory of a run
            or an export, or a Hugging Face Hub repo.

    Returns:
        The model, with its weights on the default device.

    Raises:
        GroundingError: If `model` is not a string or a path, cannot be found, or has weights that
            do not match its config.
    """
    if not isinstance(model, str | os.PathLike):
        raise GroundingError(
            f'models.load needs a name or a directory, such as "dga", not {model!r}'
        )
    trained = load_trained_model(model)
    module = trained.spec.module.bind(jax.device_put(trained.weights))
    module._loaded_from = trained.spec
    return module


def list_shipped_models() -> list[str]:
    return sorted(path.parent.name for path in _SHIPPED_DIRECTORY.glob(f"*/{CONFIG_FILE}"))


def load_trained_model(model: PathLike) -> TrainedModel:
    """Loads the spec, weights, custom classes and caption model that `model` names.

    `model` is as in `load`. A shipped model's name takes precedence, so pass `./dign` for a
    directory of that name.
    """
    if model == _ZERO_SHOT_NAME:
        sizes = InputSizes(visual=0, text=0, words=0, labels=0, alignment=True)
        spec = ModelSpec(
            configs.resolve_config("zero_shot"),
            ModelMetadata(widths=sizes, detector="owlvit", threshold=_ZERO_SHOT_THRESHOLD),
        )
        return TrainedModel(spec, {})
    # Shipped weights are known to match their configs, and checking would slow every startup.
    if model in list_shipped_models():
        directory = epath.Path(_SHIPPED_DIRECTORY / os.fspath(model))
        return TrainedModel(ModelSpec.load(directory), weight_files.load_weights(directory))
    directory = epath.Path(_resolve_local_path(model))
    if not (directory / METADATA_FILE).exists():
        problem = (
            f"is not a run or an exported model, as it has no {METADATA_FILE}"
            if directory.exists()
            else "no such directory"
        )
        raise GroundingError(
            f"{model}: {problem}; the models with names are "
            f"{', '.join([*list_shipped_models(), _ZERO_SHOT_NAME])}"
        )
    spec = ModelSpec.load(directory)
    with prefix_errors(str(directory / CONFIG_FILE)):
        module = spec.module
    is_run = (directory / "checkpoints").is_dir() or (directory / "data.json").exists()
    trained = (
        _load_from_run(directory, spec)
        if is_run
        else TrainedModel(spec, weight_files.load_weights(directory))
    )
    if mismatch := module.find_first_mismatch(trained.weights):
        raise GroundingError(f"{directory}: the weights do not fit {CONFIG_FILE}, at {mismatch}")
    caption_model = (
        load_trained_model(directory / _CAPTION_MODEL_DIRECTORY)
        if (directory / _CAPTION_MODEL_DIRECTORY).is_dir()
        else None
    )
    return dataclasses.replace(
        trained, custom_classes=CustomClasses.load(directory), caption_model=caption_model
    )


def _resolve_local_path(model: PathLike) -> PathLike:
    """Returns a local path. Downloads `owner/name` from the Hub, unless `owner` exists locally."""
    if not (isinstance(model, str) and hub.is_repo_name(model)):
        return model
    owner, separator, _ = model.partition("@")[0].partition("/")
    if not separator or Path(owner).exists():
        return model
    try:
        required_files = [CONFIG_FILE, METADATA_FILE, weight_files.FILE_NAME]
        patterns = [
            *required_files,
            f"{custom_classes.CLASSES_DIRECTORY}/*",
            f"{_CAPTION_MODEL_DIRECTORY}/*",
        ]
        return hub.fetch_snapshot(
            model,
            patterns,
            lambda directory: [name for name in required_files if not (directory / name).exists()],
        )
    except ConnectionError as error:
        raise GroundingError(f"{model}: no such directory, and {error}") from None


def _load_from_run(directory: epath.Path, spec: ModelSpec) -> TrainedModel:
    """Restores the run's best checkpoint, or its latest if none is marked as best."""
    from grounding_jax.runtime.checkpoints import (  # Orbax is slow to import.
        DIRECTORY_NAME,
        CheckpointStore,
    )

    if (directory / DIRECTORY_NAME).is_dir():
        with CheckpointStore(directory, read_only=True) as checkpoints:
            selection = "newest" if checkpoints.best_step is None else "best"
            if (step := checkpoints.best_step or checkpoints.latest_step) is not None:
                log.info("%s: using the %s checkpoint, of step %d", directory, selection, step)
                weights = checkpoints.restore(step, {"weights": spec.module.create_zero_weights()})[
                    "weights"
                ]
                return TrainedModel(spec, weights, f"{selection}, step {step}")
    raise GroundingError(f"{directory}: the run has no checkpoint yet")
