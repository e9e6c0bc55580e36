"""The detector prior: embeds the detector's logits for the expression and its words per region."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import (
    PROBABILITY_SCALE,
    exponentiate_margin,
    standardize_alignment,
)
from grounding_jax.models.batch import Batch

_WORD_ATTENTION_HEADS = 3  # Each attends to some of the words, such as "man" or "red hat".
_SOURCE_COUNT = 1 + _WORD_ATTENTION_HEADS
_MIN_LOGIT = -30.0  # Below any logit of the detector.
# BiLSTM states are small, and a head must be able to select a single word.
_WORD_ATTENTION_GAIN = 4
# A region is a distractor if its logit is within the margin of the best. The temperature softens
# that threshold.
_DISTRACTOR_MARGIN, _DISTRACTOR_TEMPERATURE = 1.5, 0.5


class DetectorPrior(nnx.Module):
    def __init__(self, word_width: int, width: int, rngs: nnx.Rngs) -> None:
        self.word_weight = nnx.Param(jnp.ones(()))
        self.read = Linear(word_width, _WORD_ATTENTION_HEADS, use_bias=False, rngs=rngs)
        input_width = (
            _SOURCE_COUNT * (2 + geometry.OVERLAP_FEATURE_WIDTH) + geometry.RANK_FEATURE_WIDTH
        )
        self.embed = Linear(input_width, width, use_bias=False, rngs=rngs)

    def __call__(
        self, words: Float[Array, "sentences words dim"], batch: Batch
    ) -> Float[Array, "sentences regions width"]:
        word_logits, phrase_logits = batch.word_alignment, batch.phrase_alignment
        assert word_logits is not None and phrase_logits is not None
        mask, boxes = batch.regions.mask[batch.image], batch.regions.boxes
        word_attention = masking.softmax(
            _WORD_ATTENTION_GAIN * self.read(words).mT, batch.words.mask[:, None]
        )
        logits = jnp.concatenate([phrase_logits, word_attention @ word_logits], 1).mT
        logits = jnp.where(mask[..., None], logits, _MIN_LOGIT)
        margins = logits - logits.max(1, keepdims=True)

        # Pool over overlapping regions, so that a hat supports the region that contains it.
        probabilities = masking.softmax(logits, mask[..., None], axis=1)
        overlap_probabilities = jnp.einsum(
            "srk,sqro->sqko", probabilities, geometry.compute_overlap_features(boxes)[batch.image]
        )
        # Rank among the distractors only: "left" is relative to the regions that match the words.
        mean_margin = margins[..., :2].mean(-1)  # Over the whole expression and the first head.
        distractor_weights = jnp.where(
            mask, nnx.sigmoid((mean_margin + _DISTRACTOR_MARGIN) / _DISTRACTOR_TEMPERATURE), 0
        )[:, None]
        rank_weights = (
            distractor_weights
            * (1 - geometry.compute_intersection_over_smaller(boxes))[batch.image]
        )
        parts = [
            standardize_alignment(logits),
            exponentiate_margin(margins),
            PROBABILITY_SCALE * overlap_probabilities.reshape(*mask.shape, -1),
        ]
        return self.embed(
            jnp.concatenate(
                [*parts, geometry.compute_rank_features(boxes[batch.image], rank_weights)], -1
            )
        )
