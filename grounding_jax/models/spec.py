"""`ModelSpec`: a model's config and metadata, and their serialisation."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

from etils import epath

from grounding_jax.config import migrations
from grounding_jax.config.schema import Config
from grounding_jax.encoders.base import Detector, Matcher
from grounding_jax.encoders.registry import ENCODERS
from grounding_jax.errors import GroundingError
from grounding_jax.io import files, validation
from grounding_jax.models import registry
from grounding_jax.models.base import Model
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.output import Calibration
from grounding_jax.runtime import weights as weight_files
from grounding_jax.runtime.weights import ModuleDef, Weights

CONFIG_FILE = "config.json"
METADATA_FILE = "inventory.json"

_DEFAULT_THRESHOLD = 0.5


class ModelMetadata(validation.StrictModel):
    """The model's properties that derive from its training data."""

    widths: InputSizes
    detector: str = ""  # The registered name of the detector whose matcher computes the alignments.
    words: Sequence[str] = ()
    labels: Sequence[str] = ()
    training_ids: Sequence[str | int] = ()
    training_digests: Sequence[str] = ()  # The digests of the training image files.
    # False for a run that began without this exclusion, and resumes with unchanged batches.
    excludes_evaluation_images: bool = False
    calibration: Calibration | None = None
    threshold: float | None = None  # The minimum score at which `find` returns a box.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ModelSpec:
    """Everything that defines a model, except its weights."""

    config: Config
    metadata: ModelMetadata

    def __eq__(self, other: object) -> bool:
        """Compares by content, so two loads of a model give modules with one pytree structure."""
        return isinstance(other, ModelSpec) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @functools.cached_property
    def digest(self) -> bytes:
        serialized = self.config.model_dump_json() + self.metadata.model_dump_json()
        return hashlib.sha256(serialized.encode()).digest()

    @functools.cached_property
    def model_class(self) -> type[Model]:
        return registry.resolve_model(self.config.model)[0]

    @functools.cached_property
    def module(self) -> ModuleDef[Model]:
        model_class, options = registry.resolve_model(self.config.model)
        sizes, inputs = self.metadata.widths, self.config.inputs
        uses_detector = inputs.detector_logits or inputs.text == "detector"
        if uses_detector and self.config.features.word_pairs and not model_class.reads_word_pairs:
            name = self.config.model["name"]
            raise GroundingError(f"features.word_pairs: the model {name!r} reads whole phrases")
        module = ModuleDef(
            lambda rngs: model_class(options, sizes, rngs), migrations.get_stored_weight_name
        )
        trainable_prefixes, top_level_names = (
            self.config.optimizer.only,
            {name.partition(".")[0] for name in module.trainable_names},
        )
        module.trainable_names = [
            name for name in module.trainable_names if name.startswith(trainable_prefixes)
        ]
        if trainable_prefixes and not module.trainable_names:
            raise GroundingError(
                f"optimizer.only: no weight's name starts with {trainable_prefixes!r}; "
                f"they start with {', '.join(sorted(top_level_names))}"
            )
        return module

    @functools.cached_property
    def matcher(self) -> Matcher | None:
        if not self.config.inputs.detector_logits:
            return None
        detector = ENCODERS.require_class(self.metadata.detector, Detector)
        return detector.matcher(self.config.features.detector_settings)

    @property
    def threshold(self) -> float:
        """The minimum score at which `find` returns a box."""
        return _DEFAULT_THRESHOLD if self.metadata.threshold is None else self.metadata.threshold

    @property
    def embeds_words(self) -> bool:
        """Whether batches have frozen embeddings for the words as well as for the phrases."""
        return self.model_class.reads == "words" or self.config.inputs.caption_words

    def find_batch_mismatch(self, batch: Batch) -> str | None:
        """Returns the reason why `batch` is incompatible with this model, or None."""
        config, reads_words = self.config, self.model_class.reads == "words"
        if reads_words and batch.phrases.mask.shape[1] > 1:
            return "its rows are captions, and not single expressions"
        if (
            config.inputs.region_edges > 1
            and batch.edges.mask.shape[1] == 1 < config.inputs.regions
        ):
            return "it has no region graph"
        if (
            config.inputs.caption_words
            and config.inputs.detector_logits
            and batch.phrases.queries is None
        ):
            return "its rows are single expressions, and not captions"
        if config.inputs.text != "vocabulary":
            embeddings = (batch.words if reads_words else batch.phrases).embeddings
            if embeddings is None or embeddings.shape[-1] != self.metadata.widths.text:
                return "its text has other features"
        return None

    def save(self, directory: files.AnyPath) -> None:
        """Writes the metadata and then the config, whose presence marks `directory` as a model."""
        for name, contents in [(METADATA_FILE, self.metadata), (CONFIG_FILE, self.config)]:
            files.write_json(
                directory / name,
                {"format_version": migrations.FORMAT_VERSION, **contents.model_dump()},
            )

    def export_model(self, weights: Weights, output_directory: epath.Path) -> None:
        """Writes a portable export to `output_directory`, which must be absent or empty."""
        files.check_empty_directory(output_directory)
        with files.write_atomically(output_directory) as directory:
            self.save_portable(weights, directory)

    def save_portable(self, weights: Weights, directory: files.AnyPath) -> None:
        # `inputs.glove` and `init_from` are paths on the training machine: keep their base names.
        glove_path, init_path = self.config.inputs.glove, self.config.init_from
        inputs = self.config.inputs.model_copy(update={"glove": Path(glove_path).name})
        portable = {"inputs": inputs, "init_from": init_path and Path(init_path).name}
        weight_files.save_weights(directory, weights)
        ModelSpec(self.config.model_copy(update=portable), self.metadata).save(directory)

    @classmethod
    def load(cls, directory: files.AnyPath) -> "ModelSpec":
        return cls(
            migrations.read_and_upgrade(Config, directory / CONFIG_FILE, migrations.upgrade_config),
            migrations.read_and_upgrade(
                ModelMetadata, directory / METADATA_FILE, migrations.upgrade_metadata
            ),
        )
