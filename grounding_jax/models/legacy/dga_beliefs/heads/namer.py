"""Scores the regions for a text that only names a kind of thing (eq. B15 to B17).

It takes the name out of the text, and from then on reads nothing else of it. So "cups", "find the
cups" and "a photo of a cup" give the scores that "cup" does.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import (
    standardize_alignment,
    standardize_features,
    standardize_objectness,
    standardize_query,
)
from grounding_jax.layers.training import TrainingContext, dropout
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.legacy.dga_beliefs.config import BeliefConfig
from grounding_jax.models.legacy.dga_beliefs.heads import evidence
from grounding_jax.models.legacy.dga_beliefs.heads.evidence import FAR_BEHIND, standardize_lead
from grounding_jax.models.legacy.dga_beliefs.objects import RIVALS_WIDTH, rivals
from grounding_jax.models.legacy.dga_beliefs.reading import NAME, Reading

_EVIDENCE_WIDTH = 7 + geometry.BOX_FEATURE_WIDTH  # The values of `_evidence`.
# Trained this often without knowing the kind, it also learns what holds for any new one.
_KIND_DROPOUT = 0.3
# The features and the change to a query have hundreds of weights for each name that training has.
# At these gains they learn more slowly than the rest, and so overfit less.
_FEATURE_GAIN, _TUNING_GAIN = 0.3, 0.02
_RIVALS = 32  # Only so many of the best matches count against a region. Pairs of all cost too much.
_FIRST_SHIFT = 1.0  # Before training, a score is the detector's with this added to its logit.


class Name(NamedTuple):
    """What the namer reads in a text. Each is a logit."""

    is_bare: Float[Array, " sentences"]  # The text names a kind, and does not say which one.
    is_head: Float[Array, "sentences words"]  # The word ends the name of the target.
    is_paired: Float[Array, "sentences words"]  # The word before it is of the name too.

    def at_head(self, x: Array) -> Array:
        """Takes the value that `x` has for the likeliest last word of each sentence's name."""
        return x[jnp.arange(len(x)), self.is_head.argmax(1)]


class Named(NamedTuple):
    """Each region as a thing of that name."""

    logits: Float[Array, "sentences regions"]  # That it is the one box of such a thing.
    boxes: Float[Array, "sentences regions 4"]  # With their sides moved to the thing's.


class Namer(nnx.Module):
    def __init__(self, config: BeliefConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        width, zeros = config.namer, nnx.initializers.zeros
        self.kind_dropout = _KIND_DROPOUT if config.word_dropout else 0
        self.visual_dropout = config.visual_dropout
        self.from_word = Linear(2 * config.lstm_width + config.word_width + 3, 2 * width, rngs=rngs)
        self.word_roles = Linear(2 * width, 3, rngs=rngs)
        self.kind = Linear(sizes.query, width, use_bias=False, rngs=rngs)
        self.tune = Linear(width, sizes.query, use_bias=False, kernel_init=zeros, rngs=rngs)
        self.modulate = Linear(width, 2 * width, use_bias=False, kernel_init=zeros, rngs=rngs)
        self.from_evidence = Linear(_EVIDENCE_WIDTH, width, rngs=rngs)
        self.from_features = (
            Linear(sizes.visual, width, use_bias=False, kernel_init=zeros, rngs=rngs)
            if sizes.visual
            else None
        )
        self.match = Linear(width, 1, kernel_init=zeros, rngs=rngs)
        self.mix = Linear(width, width, rngs=rngs)
        self.from_rivals = Linear(RIVALS_WIDTH, width, use_bias=False, rngs=rngs)
        self.keep = Linear(width, 1, kernel_init=zeros, rngs=rngs)
        self.move = Linear(width, 4, kernel_init=zeros, rngs=rngs)

    def read(self, reading: Reading, is_word: Bool[Array, "sentences words"]) -> Name:
        """Eq. B15. One word that says which thing is meant is enough for a text not to be bare."""
        reading = jax.lax.stop_gradient(reading)
        named = jnp.pad(reading.attention[:, -1, NAME], [(0, 0), (1, 1)])
        around = jnp.stack([named[:, :-2], named[:, 1:-1], named[:, 2:]], -1)
        words = jnp.concatenate([reading.states, reading.embeddings, around], -1)
        picks, is_head, is_paired = jnp.unstack(
            self.word_roles(nnx.relu(self.from_word(words))), axis=-1
        )
        is_bare = -picks.max(1, where=is_word, initial=FAR_BEHIND)
        return Name(is_bare, jnp.where(is_word, is_head, masking.MASKED_LOGIT), is_paired)

    def __call__(self, batch: Batch, name: Name, training: TrainingContext | None) -> Named:
        """It reads none of the steps' states, which fit the training photos too well to trust."""
        words, is_region = batch.words, batch.regions.mask[batch.image]
        assert words.prompts is not None and words.pair_prompts is not None
        is_pair = name.at_head(name.is_paired)[:, None] > 0
        prompt = jnp.where(is_pair, name.at_head(words.pair_prompts), name.at_head(words.prompts))
        is_known = dropout(jnp.ones((len(prompt), 1)), self.kind_dropout, training) > 0
        kind = is_known * jnp.tanh(self.kind(standardize_query(prompt)))
        queries = jnp.stack([prompt, prompt + _TUNING_GAIN * self.tune(kind)], 1)
        fit, tuned = evidence.of_queries(batch, queries).swapaxes(0, 1)

        seen = self.from_evidence(_evidence(batch, fit, tuned))
        if self.from_features is not None and batch.regions.features is not None:
            features = standardize_features(batch.regions.features, self.visual_dropout, training)
            seen += _FEATURE_GAIN * self.from_features(features)[batch.image]
        gain, shift = jnp.split(self.modulate(kind)[:, None], 2, axis=-1)
        x = nnx.relu(seen * (1 + gain) + shift)
        match = tuned + _FIRST_SHIFT + self.match(x)[..., 0]  # Eq. B16

        boxes, is_detected = batch.regions.boxes[batch.image], batch.is_detected[:, None]
        around = rivals(boxes, match, is_region & is_detected, _RIVALS)
        x += nnx.relu(self.mix(x) + self.from_rivals(around))  # Eq. B17
        return Named(
            match + self.keep(x)[..., 0],
            geometry.refine_detected_boxes(boxes, self.move(x), is_detected),
        )


def _evidence(
    batch: Batch,
    fit: Float[Array, "sentences regions"],
    tuned: Float[Array, "sentences regions"],
) -> Float[Array, "sentences regions evidence"]:
    is_region, objectness = batch.regions.mask[batch.image], evidence.objectness(batch)
    fit_or_none = jnp.where(is_region, fit, 2 * FAR_BEHIND)
    best, total = fit_or_none.max(1), jax.nn.logsumexp(fit_or_none, 1)
    levels = [
        standardize_alignment(fit),
        standardize_alignment(best[:, None]),
        standardize_alignment(total[:, None]),
        standardize_lead(fit - best[:, None]),
        standardize_lead(fit - objectness),
        standardize_objectness(objectness),
        tuned - fit,
    ]
    described = geometry.compute_box_features(batch.regions.boxes)[batch.image]
    return jnp.concatenate([jnp.stack(jnp.broadcast_arrays(*levels), -1), described], -1)
