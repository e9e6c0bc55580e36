"""Run initialisation: resume from a checkpoint, fine-tune from `init_from`, or start afresh."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from etils import epath

from grounding_jax.config import loading as configs
from grounding_jax.config.schema import Config
from grounding_jax.data import leakage, mixture, vocabulary
from grounding_jax.data.example import Outline
from grounding_jax.data.store import Dataset, Manifest, Split
from grounding_jax.data.vocabulary import Vocabulary
from grounding_jax.errors import GroundingError
from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.models import storage
from grounding_jax.models.batch import DETECTOR_PROMPTS, InputSizes
from grounding_jax.models.spec import CONFIG_FILE, ModelMetadata, ModelSpec
from grounding_jax.models.storage import TrainedModel
from grounding_jax.runtime.weights import Weights
from grounding_jax.training import widths
from grounding_jax.training.logs import history, sources
from grounding_jax.training.logs.directory import open_run_directory

_RESULT_NEUTRAL_FIELDS = {
    "parallel",
    "precision",
    "train.accumulate",
    "train.resident_gigabytes",
    "train.log_every",
    "train.checkpoint_every",
    "train.validate_every",
    "train.validation_loss",
    "train.profile",
    "train.steps_per_call",
}
_MUTABLE_FIELDS = _RESULT_NEUTRAL_FIELDS | {
    "optimizer.learning_rate",
    "optimizer.warmup_steps",
    "optimizer.rate_multipliers",
    "train.epochs",
    "train.steps",
}

log = logging.getLogger(__name__)


def load_stored_config(run_directory: epath.Path, overrides: Mapping[str, object]) -> Config:
    """Returns the run's stored config with `overrides` applied, for resuming without `--config`."""
    if not (run_directory / CONFIG_FILE).exists():
        raise GroundingError(f"{run_directory}: contains no run to resume, so train needs --config")
    return configs.apply_overrides(
        ModelSpec.load(run_directory).config, overrides, str(run_directory / CONFIG_FILE)
    )


def resolve_spec(
    run_directory: epath.Path, config: Config, datasets: Sequence[Dataset]
) -> ModelSpec:
    """Returns the spec to resume with if the run has a checkpoint, or else a new spec.

    Writes nothing. Raises `GroundingError` if `config` changes a field that is fixed on resume.
    """
    config = history.fill_model_defaults(config)
    has_checkpoint = bool(history.get_latest_step(run_directory))
    open_run_directory(run_directory, has_checkpoint=has_checkpoint)
    if has_checkpoint:
        stored_spec = ModelSpec.load(run_directory)
        _check_fields_unchanged(run_directory, stored_spec.config, config, _MUTABLE_FIELDS)
        return ModelSpec(config, stored_spec.metadata)
    is_kept = leakage.exclude_evaluation_images(datasets, config.train.weights).is_kept
    datasets = mixture.select_training_datasets(datasets, config.train.weights)
    split = Split(datasets, "train")
    return create_spec(
        config, datasets[0].manifest, lambda: itertools.compress(split.iter_outlines(), is_kept)
    )


def check_same_config(run_directory: epath.Path, config: Config, model_class: type) -> None:
    """Raises `GroundingError` unless all of the run was trained with `config` and the current code.

    This is stricter than the check on resume, because a sweep attributes the run's score to exactly
    this config. Only fields that do not affect the result may differ.
    """
    if not history.get_latest_step(run_directory):
        return
    _check_fields_unchanged(
        run_directory, ModelSpec.load(run_directory).config, config, _RESULT_NEUTRAL_FIELDS
    )
    advice = "delete it, or choose another --workdir"
    if code_changes := history.describe_code_changes(run_directory, model_class):
        raise GroundingError(f"{code_changes}; {advice}")
    for change in history.load_run_record(run_directory).changes:
        if not _matches_any_field(change.field, _RESULT_NEUTRAL_FIELDS | {"packages", "code"}):
            raise GroundingError(
                f"{run_directory}: had {change.field} = {change.before!r} "
                f"up to step {change.step}; {advice}"
            )


def check_same_inputs(
    run_directory: epath.Path, config: Config, datasets: Sequence[Dataset]
) -> None:
    """Raises `GroundingError` if a stored run's training inputs differ from those of a new run."""
    advice = "delete it, or choose another --workdir"
    stored_checksums = history.load_run_record(run_directory).source_checksums
    for field, checksum in sources.compute_checksums(config).items():
        if field not in stored_checksums:
            log.warning(
                "%s: has no checksum of %s, so a change to it is not detected", run_directory, field
            )
        elif stored_checksums[field] != checksum:
            raise GroundingError(
                f"{run_directory}: was trained with "
                f"{field} = {history.flatten_config(config)[field]!r}, "
                f"whose content has changed; {advice}"
            )
    if (
        not ModelSpec.load(run_directory).metadata.excludes_evaluation_images
        and not leakage.exclude_evaluation_images(datasets, config.train.weights).is_kept.all()
    ):
        raise GroundingError(
            f"{run_directory}: was trained on images of an evaluation split; {advice}"
        )


def initialize_weights(spec: ModelSpec) -> Weights:
    """Returns seeded initial weights, with any GloVe embeddings and `init_from` weights loaded."""
    config = spec.config
    weights = spec.module.init_weights(config.seed)
    if config.inputs.glove:
        name, words = spec.model_class.word_embedding_name, Vocabulary(spec.metadata.words)
        weights[name] = vocabulary.load_glove_embeddings(
            Path(config.inputs.glove), words, weights[name]
        )
    if config.init_from:
        weights = _transfer_weights(weights, storage.load_trained_model(config.init_from), config)
    return weights


def _diff_configs(old: Config, new: Config) -> dict[str, tuple[object, object]]:
    return history.diff_settings(history.flatten_config(old), history.flatten_config(new))


def _matches_any_field(field: str, fields: set[str]) -> bool:
    return any(f"{field}.".startswith(f"{prefix}.") for prefix in fields)


def _check_fields_unchanged(
    run_directory: epath.Path, old: Config, new: Config, mutable_fields: set[str]
) -> None:
    for name, (before, after) in _diff_configs(old, new).items():
        if not _matches_any_field(name, mutable_fields):
            raise GroundingError(
                f"{run_directory}: was trained with {name} = {before!r}, "
                f"and this config has {after!r}; "
                f"omit --config to resume with the stored config, or choose another --workdir"
            )


def create_spec(
    config: Config, manifest: Manifest, get_outlines: Callable[[], Iterable[Outline]]
) -> ModelSpec:
    """Builds a spec with input sizes and vocabularies from the data and any `init_from` model."""
    feature_widths, features = manifest.widths, config.features
    if not features.can_reuse_text_features(manifest.features):
        feature_widths = feature_widths | widths.get_text_widths(EncoderSet(features))
    words, labels = Vocabulary(), Vocabulary()
    image_keys = [(outline.id, outline.photo_digest) for outline in get_outlines()]
    ids = {image_id for image_id, _ in image_keys if image_id is not None}
    digests = {digest for _, digest in image_keys if digest}
    if config.init_from:
        source_spec = storage.load_trained_model(config.init_from).spec
        features.check_image_features_compatible(
            source_spec.config.features, config.init_from, detected=False
        )
        words, labels = (
            Vocabulary(source_spec.metadata.words),
            Vocabulary(source_spec.metadata.labels),
        )
        ids.update(source_spec.metadata.training_ids)
        digests.update(source_spec.metadata.training_digests)
    words, labels = vocabulary.build_vocabularies(get_outlines(), config.inputs, words, labels)
    width_by_name = {
        stored_name.partition(".")[2]: width for stored_name, width in feature_widths.items()
    }
    sizes = InputSizes(
        visual=feature_widths.get(f"regions.{features.visual}", 0),
        text=feature_widths.get(f"words.{config.inputs.text}", 0),
        words=len(words),
        labels=len(labels),
        alignment=config.inputs.detector_logits,
        parses=bool(config.inputs.parser),
        sets=tuple((name, width_by_name[name]) for name in sorted(features.encoders)),
        query=feature_widths.get(
            f"words.{DETECTOR_PROMPTS if features.prompts_only else DETECTOR}", 0
        ),
    )
    metadata = ModelMetadata(
        widths=sizes,
        detector=manifest.detector,
        words=words.entries,
        labels=labels.entries,
        training_ids=sorted(ids, key=repr),
        training_digests=sorted(digests),
        excludes_evaluation_images=True,
    )
    return ModelSpec(config, metadata)


def _transfer_weights(
    initial_weights: Weights, source_model: TrainedModel, config: Config
) -> Weights:
    """Returns the weights of `source_model`, with embedding rows added for new words or labels.

    A new layer is allowed if it is initialised to zero, because the model then starts out equal to
    `source_model`. A new top-level module is allowed if `optimizer.only` trains nothing else, and
    it may then replace other modules.
    """

    def has_compatible_shape(name: str) -> bool:
        first_axis = name.endswith(".embedding")
        return (
            name in initial_weights
            and initial_weights[name].shape[first_axis:]
            == source_model.weights[name].shape[first_axis:]
        )

    new_weights = {
        name: x for name, x in initial_weights.items() if name not in source_model.weights
    }
    trainable_prefixes, module_names = (
        config.optimizer.only,
        {name.partition(".")[0] for name in initial_weights},
    )
    if trainable_prefixes and not any(
        name.startswith(trainable_prefixes) for name in source_model.weights
    ):
        retained_weights = {
            name: x
            for name, x in source_model.weights.items()
            if name.partition(".")[0] in module_names
        }
        source_model = dataclasses.replace(
            source_model,
            weights=retained_weights
            | {
                name: new_weights.pop(name)
                for name in initial_weights
                if name.startswith(trainable_prefixes)
            },
        )
    if any(x.any() for x in new_weights.values()) or not all(
        map(has_compatible_shape, source_model.weights)
    ):
        changes = [
            f"{name} = {before!r} where this config has {after!r}"
            for name, (before, after) in _diff_configs(source_model.spec.config, config).items()
            if name.startswith(("model.", "inputs.", "features."))
        ]
        raise GroundingError(
            f"init_from: the weights of {config.init_from} do not fit. "
            f"It has {'; '.join(changes[:4])}"
        )
    weights = source_model.weights | new_weights
    for name, table in initial_weights.items():
        if table.shape != weights[name].shape:
            weights[name] = np.concatenate([weights[name], table[len(weights[name]) :]])
    return weights
