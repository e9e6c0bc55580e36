"""The presence head of `dign_matching`, which shifts all of a phrase's logits equally.

The shift reflects whether the phrase's object is in the image.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import (
    Standardizer,
    standardize_alignment,
    standardize_features,
    standardize_query,
)
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.dign.matching.config import MatchingConfig
from grounding_jax.models.dign.matching.nodes import (
    PhraseStates,
    compute_alignments,
    compute_phrase_word_mask,
)
from grounding_jax.models.heads.refinement import Candidates

# Wide enough to separate scenes from garments, whose logits differ, and too narrow to identify
# individual nouns.
_TEXT_WIDTH = 4
# The 8 are the alignment and its margin, for the phrase and its noun, each attention-pooled and
# max-pooled. The 2 are the confidences of the best region and of the group.
_EVIDENCE_WIDTH = 8 + 2 + geometry.BOX_FEATURE_WIDTH + _TEXT_WIDTH
_standardize_logit = Standardizer(mean=0, std=3)
_MIN_LOGIT = -20
_WORD_FEATURE_COUNT = 4  # Two alignments, the appearance score, and the noun attention.
_WORD_WIDTH = 16  # There is a state for each word and phrase.
# The appearance branch has most of the weights. A low gain slows its learning, which reduces
# overfitting.
_APPEARANCE_GAIN = 0.3
_INITIAL_PENALTY_LOGIT = -3.0  # At initialisation, a word's penalty is near 0.


class PresenceHead(nnx.Module):
    def __init__(self, config: MatchingConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        self.text = Linear(config.width, _TEXT_WIDTH, rngs=rngs)
        self.hidden = Linear(_EVIDENCE_WIDTH, config.presence, rngs=rngs)
        self.shift = Linear(config.presence, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)
        has_inputs = sizes.alignment and sizes.visual and sizes.query
        self.objector = WordPenaltyHead(config, sizes, rngs) if has_inputs else None

    def __call__(
        self,
        batch: Batch,
        phrases: PhraseStates,
        candidates: Candidates,
        training: TrainingContext | None,
    ) -> tuple[Float[Array, "sentences phrases 1"], Float[Array, "sentences phrases words"]]:
        """Returns each phrase's logit shift (eq. M9), and its word penalties (eq. M10)."""
        phrases, candidates = jax.lax.stop_gradient((phrases, candidates))
        alignments, objectness = compute_alignments(batch, phrases)
        alignment_features = jnp.concatenate(
            [standardize_alignment(alignments), _standardize_logit(alignments - objectness)], 2
        )
        region_attention = masking.softmax(
            candidates.confidence[..., :-1], candidates.mask[..., :-1]
        )[:, :, None]
        confidence = jnp.where(candidates.mask, candidates.confidence, _MIN_LOGIT).clip(_MIN_LOGIT)
        features = [
            (region_attention * alignment_features).sum(-1),
            alignment_features.max(-1, where=batch.candidates[:, :, None], initial=_MIN_LOGIT),
            _standardize_logit(jnp.stack([confidence[..., :-1].max(-1), confidence[..., -1]], -1)),
            (
                region_attention
                @ geometry.compute_box_features(batch.regions.boxes)[batch.image, None]
            )[:, :, 0],
            jnp.tanh(self.text(phrases.states)),
        ]
        shift = self.shift(nnx.relu(self.hidden(jnp.concatenate(features, -1))))  # eq. M9
        if self.objector is None:
            return shift, jnp.zeros_like(phrases.noun_attention)
        return shift, self.objector(batch, phrases, region_attention[:, :, 0], training)


class WordPenaltyHead(nnx.Module):
    """Scores each word on the attended regions: "a blue shirt" aligns well with a red one too."""

    def __init__(self, config: MatchingConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        zeros, self.dropout = nnx.initializers.zeros, config.input_dropout
        self.from_word = Linear(sizes.query, 3 * _WORD_WIDTH, rngs=rngs)
        self.from_features = Linear(sizes.visual, _WORD_WIDTH, kernel_init=zeros, rngs=rngs)
        self.from_levels = Linear(_WORD_FEATURE_COUNT, _WORD_WIDTH, rngs=rngs)
        self.objection = Linear(_WORD_WIDTH, 1, kernel_init=zeros, rngs=rngs)

    def __call__(
        self,
        batch: Batch,
        phrases: PhraseStates,
        region_attention: Float[Array, "sentences phrases regions"],
        training: TrainingContext | None,
    ) -> Float[Array, "sentences phrases words"]:
        """Computes each word's penalty (eq. M10).

        Words are encoded independently, so the head cannot exploit a caption's implausibility.
        """
        queries, features, alignments = (
            batch.words.queries,
            batch.regions.features,
            batch.word_alignment,
        )
        assert queries is not None and features is not None and alignments is not None
        words = self.from_word(standardize_query(queries))
        direction, gain, shift = jnp.split(words, 3, axis=-1)
        appearance = self.from_features(standardize_features(features, self.dropout, training))
        max_alignment = alignments.max(
            -1, where=batch.regions.mask[batch.image, None], initial=_MIN_LOGIT
        )
        word_features = [
            standardize_alignment(region_attention @ alignments.mT),
            standardize_alignment(max_alignment[:, None]),
            _APPEARANCE_GAIN
            * region_attention
            @ appearance[batch.image]
            @ direction.mT
            / _WORD_WIDTH**0.5,
            phrases.noun_attention,
        ]
        hidden = self.from_levels(jnp.stack(jnp.broadcast_arrays(*word_features), -1))
        states = nnx.relu(hidden * (1 + gain[:, None]) + shift[:, None])
        penalties = nnx.softplus(self.objection(states)[..., 0] + _INITIAL_PENALTY_LOGIT)
        return jnp.where(compute_phrase_word_mask(batch), penalties, 0)
