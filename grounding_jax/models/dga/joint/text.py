"""The language analyzer of `dga_joint`: word states, and each step's attention over the words."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import standardize_alignment
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.dga.joint.config import JointConfig
from grounding_jax.models.dga.joint.layers import (
    EdgeAttention,
    KeyValueProjection,
    Mlp,
    Senders,
    drop_channels,
)

CATEGORY, LOCATION = range(2)  # A step attends to the words twice: for its noun and its relation.

_ROLE_COUNT = 2
_OFFSET_FEATURE_WIDTH = 4
_MIN_ALIGNMENT = -15  # The peak logit of a word in an image with no region.


class AnalyzerOutput(NamedTuple):
    mask: Bool[Array, "sentences words"]
    states: Float[Array, "sentences words dim"]
    # The detector's logits for each word, and for the word with its predecessor.
    alignment: Float[Array, "sentences 2 words regions"]
    attention: Float[Array, "sentences steps roles words"]
    controls: Float[Array, "sentences steps dim"]
    category_logits: Float[Array, "sentences steps regions"]  # The detector's, for the step's noun.
    gate_logits: Float[Array, "sentences steps"]  # That the step runs. The last always does.


class TextLayer(nnx.Module):
    def __init__(self, config: JointConfig, rngs: nnx.Rngs) -> None:
        self.projection = KeyValueProjection(config.width, rngs)
        self.attention = EdgeAttention(config, _OFFSET_FEATURE_WIDTH, rngs)
        self.mlp = Mlp(config, rngs)

    def __call__(
        self,
        x: Float[Array, "sentences words dim"],
        mask: Bool[Array, "sentences words"],
        training: TrainingContext | None,
    ) -> Float[Array, "sentences words dim"]:
        offsets = jnp.arange(x.shape[1]) - jnp.arange(x.shape[1])[:, None]
        edges = jnp.stack(
            [jnp.exp(-jnp.abs(offsets) / 2), jnp.tanh(offsets / 4), offsets == -1, offsets == 1]
        )
        keys, values = self.projection(x)
        x = self.attention(x, Senders(keys, values, mask, edges[None]), training)
        return self.mlp(x, training)


class Analyzer(nnx.Module):
    def __init__(self, config: JointConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.width
        self.embed = Linear(sizes.text + sizes.query, width, rngs=rngs)
        self.from_peaks = Linear(3, width, use_bias=False, rngs=rngs)
        self.layers = nnx.List(TextLayer(config, rngs) for _ in range(config.text_layers))
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.relevance = Linear(width, config.steps * _ROLE_COUNT, use_bias=False, rngs=rngs)
        self.pairing = Linear(width, 1, rngs=rngs)
        self.control = Linear(_ROLE_COUNT * width, width, rngs=rngs)
        self.gate = Linear(width, config.steps, rngs=rngs)

    def __call__(self, batch: Batch, training: TrainingContext | None) -> AnalyzerOutput:
        """Computes eq. J5 to J7."""
        words, mask = batch.words, batch.words.mask
        assert words.features is not None and words.is_plural is not None
        assert words.prompts is not None and words.pair_prompts is not None
        alignment = batch.compute_alignment(
            jnp.concatenate([words.prompts, words.pair_prompts], 1), jnp.tile(mask, 2)
        )
        assert alignment is not None
        alignment = alignment.reshape(len(mask), 2, mask.shape[1], -1)
        is_region = batch.regions.mask[batch.image, None, None]
        peaks = standardize_alignment(alignment.max(-1, where=is_region, initial=_MIN_ALIGNMENT))

        embeddings = [
            masking.l2_normalize(x) * x.shape[-1] ** 0.5 for x in (words.features, words.prompts)
        ]
        x = self.embed(
            drop_channels(jnp.concatenate(embeddings, -1), self.config.dropout, training)
        )
        x += self.from_peaks(jnp.concatenate([peaks.mT, words.is_plural[..., None]], -1))
        for layer in self.layers:
            x = layer(x, mask, training)
        states = self.norm(x)  # Eq. J5

        attention = masking.softmax(self.relevance(states).mT, mask[:, None])  # Eq. J6
        summaries = (attention @ states).reshape(len(mask), self.config.steps, -1)
        attention = attention.reshape(len(mask), self.config.steps, _ROLE_COUNT, -1)
        pairing = nnx.sigmoid(self.pairing(states))
        word_logits = (1 - pairing) * alignment[:, 0] + pairing * alignment[:, 1]
        return AnalyzerOutput(
            mask,
            states,
            alignment,
            attention,
            controls=self.control(summaries),
            category_logits=attention[:, :, CATEGORY] @ word_logits,  # Eq. J7
            gate_logits=self.gate(states).max(1, where=mask[..., None], initial=_MIN_ALIGNMENT),
        )
