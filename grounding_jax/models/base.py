"""`Model`, the base class that is the only interface of a model to training and inference."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from grounding_jax.errors import GroundingError
from grounding_jax.io import files
from grounding_jax.io.files import PathLike
from grounding_jax.io.validation import StrictModel
from grounding_jax.layers import masking
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models import losses
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.output import Output, postprocess_output
from grounding_jax.results import Reasoning

# The module's RNG streams fold in indices from here on. `TrainingContext` splits off 0 and 1.
_RNG_STREAM_OFFSET = 2


class RowLengths(NamedTuple):
    """The unpadded numbers of regions, words and phrases in one batch row."""

    regions: int
    words: int
    phrases: int


class Model(nnx.Module):
    """Maps a padded `Batch` to an `Output`, and defines its training loss.

    A subclass creates its weights in `__init__` and overrides `__call__`. Every other member has a
    default.
    """

    # The pydantic schema of `config.model`, without its `name` field.
    Config: ClassVar[type[StrictModel]] = StrictModel
    # The content of a batch row: a sentence ("phrases"), or one phrase and its words ("words").
    reads: ClassVar[Literal["phrases", "words"]] = "phrases"
    # Whether the model works without whole-phrase queries, which `features.word_pairs` drops.
    reads_word_pairs: ClassVar[bool] = False
    # The name of the weight that `inputs.glove` initialises.
    word_embedding_name: ClassVar[str] = "words.embedding"

    # If true, `find` returns the scores of `ground`, with their calibration.
    uses_ground_scores = False

    _loaded_from: Any = None  # The `ModelSpec`, if `models.load` returned this model.

    def __init__(self, config: Any, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        """Stores `config` and `sizes`. A subclass calls this before it creates its weights.

        Args:
            config: `config.model`, validated as an instance of `Config`.
            sizes: The feature widths and vocabulary sizes of the data.
            rngs: The RNG streams for weight initialisation.
        """
        self.config, self.sizes = config, sizes

    def __call__(self, batch: Batch) -> Output:
        """Scores each region for each phrase. An override starts with `batch.blanked()`.

        Args:
            batch: The padded inputs, such as those from `Grounder.batch`.

        Returns:
            The scores, logits and boxes of all phrase-region pairs, as `self.output` builds them.
        """
        raise NotImplementedError

    def find(self, batch: Batch) -> Output:
        """Scores each region independently, so that any number of them may match a phrase.

        Args:
            batch: The padded inputs, as for `__call__`.

        Returns:
            An `Output` whose scores are per-region probabilities. The default is `self(batch)`.
        """
        return self(batch)

    def validate_batch(self, batch: Batch) -> Batch:
        """Returns `batch.blanked()`, after checking that `batch` is compatible with the model.

        Raises:
            GroundingError: If `batch` is not a `Batch`, or was built for another model.
        """
        if not isinstance(batch, Batch):
            raise GroundingError(
                f"a model takes a batch from `grounder.batch`, not a {type(batch).__name__}"
            )
        if self._loaded_from and (reason := self._loaded_from.find_batch_mismatch(batch)):
            raise GroundingError(
                f"the batch was made for another model: {reason}. Make it with a Grounder of this "
                f"model, or with the default one, and `caption=True` for DIGN"
            )
        return batch.blanked()

    def output(
        self,
        batch: Batch,
        logits: Float[Array, "sentences phrases regions"],
        *,
        scores: Float[Array, "sentences phrases regions"] | None = None,
        boxes: Float[Array, "sentences phrases regions 4"] | None = None,
        attention: dict[str, Array] | None = None,
        finalists: Int[Array, "sentences phrases finalists"] | None = None,
    ) -> Output:
        """Builds an `Output` from `logits`, with clipped boxes and masked padding.

        Args:
            batch: The batch from which `logits` were computed.
            logits: The ranking logit of each phrase-region pair.
            scores: Probabilities from 0 to 1. Defaults to the softmax of `logits` over the regions.
            boxes: Normalised x1, y1, x2, y2 boxes. Defaults to the input regions' boxes.
            attention: Arrays for explanations, each with the sentences as its first axis.
            finalists: The indices of the regions to crop for reranking, with -1 in unused slots.
                Defaults to the top-ranked regions.

        Returns:
            The `Output`. Its scores are calibrated if the model was loaded with a calibration.

        Raises:
            GroundingError: If the shape of `logits` is not (sentences, phrases, regions).
        """
        if logits.shape != (expected_shape := batch.candidates.shape):
            raise GroundingError(
                f"{type(self).__name__}: the logits must be sentences x phrases x regions, "
                f"{expected_shape} here, and are {logits.shape}"
            )
        scores = masking.softmax(logits, batch.candidates) if scores is None else scores
        calibration = self._loaded_from.metadata.calibration if self._loaded_from else None
        output = Output(scores, logits, boxes, attention or {}, finalists)  # type: ignore[arg-type]
        return postprocess_output(output, batch, calibration)

    def loss(self, batch: Batch, training: TrainingContext) -> Mapping[str, tuple[Array, Any]]:
        """Computes the loss terms. The default is a cross-entropy against the positive regions.

        Args:
            batch: The padded inputs, with targets.
            training: The source of random keys, such as those for dropout.

        Returns:
            A (sum, count) pair for each term's name. Training minimises the sum of the terms'
            means. A `Logged` entry is only written to the run's metrics.
        """
        batch = self.validate_batch(batch)
        return {"grounding": losses.cross_entropy(batch, self(batch).logits, soft=True)}

    def mean_loss(self, batch: Batch, key: PRNGKeyArray) -> Float[Array, ""]:
        """Computes the scalar loss that `train` minimises, for a custom training loop.

        Runs the model in training mode, and leaves it in evaluation mode.

        Args:
            batch: The padded inputs, with targets.
            key: The random key for dropout. It also reseeds the module's RNG streams.

        Returns:
            The sum of the means of the terms of `loss`, without its `Logged` entries.

        Raises:
            GroundingError: If `loss` returns a malformed entry, or no term to minimise.
        """
        self.train()
        for index, (_, stream) in enumerate(nnx.to_flat_state(nnx.state(self, nnx.RngKey))):
            stream[...] = jax.random.split(
                jax.random.fold_in(key, _RNG_STREAM_OFFSET + index), stream.shape
            )
        for _, rng_count in nnx.to_flat_state(nnx.state(self, nnx.RngCount)):
            rng_count[...] *= 0
        try:
            terms = losses.partition_terms(self.loss(batch, TrainingContext(key)))[0].values()
        finally:
            self.eval()
        return jnp.stack([total / jnp.maximum(count, 1) for total, count in terms]).sum()

    def save(self, folder: PathLike) -> None:
        """Exports a model that `models.load` returned, with its current weights.

        Args:
            folder: The output directory, which must be absent or empty.

        Raises:
            GroundingError: If the model is not from `models.load`, or `folder` is not empty.
        """
        if self._loaded_from is None:
            raise GroundingError(
                "only a model from `models.load` knows its encoders and vocabularies; "
                "load one of this shape, and `nnx.update` it with these weights"
            )
        if not files.is_empty_directory(epath.Path(folder)):
            raise GroundingError(
                f"{folder}: already exists; choose another directory, or delete it"
            )
        self._loaded_from.export_model(
            self._loaded_from.module.get_weights(self), epath.Path(folder)
        )

    @staticmethod
    def reasoning(attention: dict[str, np.ndarray], lengths: RowLengths) -> Reasoning:
        """Converts one row of `Output.attention` to steps or motifs, for explanations."""
        return Reasoning()
