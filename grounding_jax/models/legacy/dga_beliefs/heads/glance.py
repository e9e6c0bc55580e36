"""A second opinion on a description, in one step and with no graph (eq. B19, B20).

The steps are right on most of the photos that they learned from, so they are too sure of a new
one. This small network learns apart from them, from people's own words, and errs elsewhere.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import (
    PROBABILITY_SCALE,
    exponentiate_margin,
    standardize_alignment,
)
from grounding_jax.layers.training import TrainingContext, dropout
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.legacy.dga_beliefs.config import BeliefConfig
from grounding_jax.models.legacy.dga_beliefs.heads import evidence
from grounding_jax.models.legacy.dga_beliefs.objects import RegionEncoder, parts
from grounding_jax.models.legacy.dga_beliefs.reading import Reading

_HEADS = 3  # Of attention over the words, which suits a name, a look and a place.
# For each head's words and its pairs: the alignment, its closeness to the best, and `parts`.
_EVIDENCE_WIDTH = _HEADS * 2 * 4
_FIRST_LOGIT = -3.0  # Of a hundred regions, a few are right.


class Glance(nnx.Module):
    def __init__(self, config: BeliefConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        width, state = config.glance, config.memory_width
        self.dropout = config.word_dropout
        self.words = Linear(2 * config.lstm_width + sizes.query, width, rngs=rngs)
        self.attend = Linear(width, _HEADS, use_bias=False, rngs=rngs)
        self.modulate = Linear(_HEADS * width, 3 * width, rngs=rngs)
        self.regions = RegionEncoder(config, sizes, rngs)
        self.from_state = Linear(state, width, use_bias=False, rngs=rngs)
        self.from_evidence = Linear(_EVIDENCE_WIDTH, width, rngs=rngs)
        self.hidden = Linear(width, width, rngs=rngs)
        self.score = Linear(width, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(
        self, batch: Batch, reading: Reading, training: TrainingContext | None
    ) -> Float[Array, "sentences regions"]:
        """Returns the logit that each region is a right answer."""
        prompts = batch.words.prompts
        assert prompts is not None
        # The steps read MiniLM's vectors. With the detector's, the two differ more.
        read = [jax.lax.stop_gradient(reading.states), prompts * prompts.shape[-1] ** 0.5]
        words = nnx.relu(self.words(dropout(jnp.concatenate(read, -1), self.dropout, training)))
        attention = masking.softmax(self.attend(words).mT, batch.words.mask[:, None])  # Eq. B19
        text = self.modulate(jax.lax.collapse(attention @ words, 1))
        gain, shift, query = jnp.split(text[:, None], 3, axis=-1)

        states = self.from_state(self.regions(batch.regions, training))[batch.image]
        seen = states + self.from_evidence(_evidence(batch, attention))
        x = nnx.relu(self.hidden(nnx.relu(seen * (1 + gain) + shift)))
        fit = (x * query).sum(-1) / x.shape[-1] ** 0.5
        return _FIRST_LOGIT + self.score(x)[..., 0] + fit  # Eq. B20


def _evidence(
    batch: Batch, attention: Float[Array, "sentences heads words"]
) -> Float[Array, "sentences regions evidence"]:
    is_region, boxes = batch.regions.mask[batch.image, None], batch.regions.boxes[batch.image]
    alignments = jax.lax.collapse(attention[:, None] @ evidence.of_words(batch), 1, 3)
    closeness = exponentiate_margin(masking.subtract_max(alignments, is_region))
    inside = parts(boxes, boxes, masking.softmax(alignments, is_region))
    levels = [standardize_alignment(alignments).mT, closeness.mT, PROBABILITY_SCALE * inside]
    return jnp.concatenate(levels, -1)
