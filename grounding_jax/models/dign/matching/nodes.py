"""Node encoders of `dign_matching`: phrase pooling, and each phrase's top-k region shortlist.

Nothing here compares two regions or two phrases: edges.py and layer.py do that.
"""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import exponentiate_margin, standardize_alignment
from grounding_jax.layers.training import TrainingContext, dropout
from grounding_jax.models.batch import Batch
from grounding_jax.models.dign.matching.config import MatchingConfig

_SHORTLIST_SIZE = 32  # Enough for a group's members, with a few duplicates of each.
# For the phrase and its noun: the alignment, its margin over the objectness, and its maximum.
_ALIGNMENT_FEATURE_COUNT = 3 * 2
# The margins to the best region, of both alignments and of the match logit.
_MARGIN_FEATURE_COUNT = 3
_MARGIN_SCALE = 3  # In logits.
_MIN_MATCH_LOGIT = -20  # Lower values are clipped: such a region is already ruled out.


class Shortlists(NamedTuple):
    """The top-k candidate regions of each phrase."""

    # One-hot rows. A product with them is a gather whose gradient is fast on a CPU.
    selection_matrix: Float[Array, "sentences phrases shortlist regions"]
    mask: Bool[Array, "sentences phrases shortlist"]
    boxes: Float[Array, "sentences phrases shortlist 4"]
    states: Float[Array, "sentences phrases shortlist width"]
    logits: Float[Array, "sentences phrases shortlist"]
    # The logits by which the shortlist was selected.
    match_logits: Float[Array, "sentences phrases regions"]
    # The detector's addends of `match_logits`: for the whole phrase, and for its noun.
    detector_logits: Float[Array, "sentences phrases 2 regions"]

    def scatter_to_regions(
        self, values: Float[Array, "sentences phrases shortlist"]
    ) -> Float[Array, "sentences phrases regions"]:
        """Scatters `values` to their regions' indices, with 0 for the other regions."""
        return (jnp.where(self.mask, values, 0)[..., None, :] @ self.selection_matrix)[..., 0, :]


class PhraseStates(NamedTuple):
    states: Float[Array, "sentences phrases dim"]
    # The attention over the words that selects the phrase's noun.
    noun_attention: Float[Array, "sentences phrases words"]


def get_state_width(config: MatchingConfig) -> int:
    return config.second_look or config.width // 2


def compute_phrase_word_mask(batch: Batch) -> Bool[Array, "sentences phrases words"]:
    start, end = jnp.split(batch.phrases.word_range, 2, axis=-1)
    word_index = jnp.arange(batch.words.mask.shape[1])
    return (start <= word_index) & (word_index < end)


class PhrasePooler(nnx.Module):
    def __init__(self, config: MatchingConfig, rngs: nnx.Rngs) -> None:
        self.noun = Linear(config.width, 1, use_bias=False, rngs=rngs)
        self.mix = Linear(2 * config.width, config.width, rngs=rngs)

    def __call__(self, words: Float[Array, "sentences words dim"], batch: Batch) -> PhraseStates:
        """Pools the contextual embeddings of each phrase's words (eq. M1)."""
        word_mask = compute_phrase_word_mask(batch)
        noun_attention = masking.softmax(self.noun(words).mT, word_mask)
        uniform_weights = word_mask / word_mask.sum(-1, keepdims=True).clip(1)
        states = self.mix(jnp.concatenate([noun_attention @ words, uniform_weights @ words], -1))
        return PhraseStates(nnx.relu(states), noun_attention)


class ShortlistSelector(nnx.Module):
    def __init__(self, config: MatchingConfig, rngs: nnx.Rngs) -> None:
        width, zeros = get_state_width(config), nnx.initializers.zeros
        self.dropout = config.dropout
        self.query = Linear(config.width, config.width + 2, kernel_init=zeros, rngs=rngs)
        self.from_region = Linear(config.width, width, rngs=rngs)
        self.modulate = Linear(config.width, 2 * width, rngs=rngs)
        feature_width = (
            _ALIGNMENT_FEATURE_COUNT + _MARGIN_FEATURE_COUNT + geometry.BOX_FEATURE_WIDTH
        )
        self.from_evidence = Linear(feature_width, width, use_bias=False, rngs=rngs)
        self.mix = Linear(width, width, rngs=rngs)
        self.score = Linear(width, 1, use_bias=False, kernel_init=zeros, rngs=rngs)

    def __call__(
        self,
        phrases: PhraseStates,
        regions: Float[Array, "images regions dim"],
        batch: Batch,
        training: TrainingContext | None,
    ) -> Shortlists:
        """Selects each phrase's top regions (eq. M2), and computes their states (eq. M3)."""
        mask, width = batch.candidates, regions.shape[-1]
        text = dropout(phrases.states, self.dropout, training)
        alignments, objectness = compute_alignments(batch, phrases)
        margins = masking.subtract_max(alignments, mask[:, :, None])
        query, weights = jnp.split(self.query(text), [width], axis=-1)
        # At initialisation, the match logit is the detector's logit for the phrase.
        weights += jnp.array([1, 0])
        detector_logits = weights[..., None] * margins
        match_logits = query @ regions[batch.image].mT / width**0.5 + detector_logits.sum(2)
        match_logits = masking.subtract_max(match_logits, mask)  # eq. M2
        indices = masking.select_top_k_indices(match_logits, mask, _SHORTLIST_SIZE)
        selection_matrix = nnx.one_hot(indices, mask.shape[-1])
        score_features = [
            standardize_alignment(alignments),
            (alignments - objectness) / _MARGIN_SCALE,
            standardize_alignment(alignments - margins),
            exponentiate_margin(jnp.concatenate([margins, match_logits[:, :, None]], 2)),
        ]
        boxes = jnp.take_along_axis(batch.regions.boxes[batch.image, None], indices[..., None], 2)
        features = [
            selection_matrix @ jnp.concatenate(score_features, 2).mT,
            geometry.compute_box_features(boxes),
        ]
        gain, shift = jnp.split(self.modulate(text)[:, :, None], 2, axis=-1)
        x = jnp.einsum("splr,srd->spld", selection_matrix, self.from_region(regions)[batch.image])
        x = nnx.relu(x * (1 + gain) + shift + self.from_evidence(jnp.concatenate(features, -1)))
        x += nnx.relu(self.mix(x))  # eq. M3
        logits = (selection_matrix * match_logits[:, :, None]).sum(-1).clip(
            _MIN_MATCH_LOGIT
        ) + self.score(x)[..., 0]
        shortlist_mask = jnp.take_along_axis(mask, indices, -1)
        return Shortlists(
            selection_matrix, shortlist_mask, boxes, x, logits, match_logits, detector_logits
        )


def compute_alignments(
    batch: Batch, phrases: PhraseStates
) -> tuple[Float[Array, "sentences phrases 2 regions"], Float[Array, "sentences 1 1 regions"]]:
    """Returns the detector's logits for each phrase and for its noun, and the objectness."""
    phrase_logits, word_logits, objectness = (
        batch.phrase_alignment,
        batch.word_alignment,
        batch.regions.objectness,
    )
    if phrase_logits is None or word_logits is None or objectness is None:
        zeros = jnp.zeros(batch.candidates.shape)
        return jnp.stack([zeros, zeros], 2), zeros[:, :1, None]
    return jnp.stack([phrase_logits, phrases.noun_attention @ word_logits], 2), objectness[
        batch.image, None, None
    ]
