"""The refinement head's input features, from the model, the detector and the other phrases."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from grounding_jax.layers import geometry, masking
from grounding_jax.layers.scaling import (
    PROBABILITY_SCALE,
    Standardizer,
    exponentiate_margin,
    standardize_alignment,
)
from grounding_jax.models.batch import Batch

# Distributions over the regions: the model's, the detector's, and those of the phrase's objects,
# its subjects and all other phrases.
_SOURCE_COUNT = 5
# The model's log-probability, the alignment, and its margin to the best alignment.
_SCORE_FEATURE_COUNT = 3
FEATURE_WIDTH = _SCORE_FEATURE_COUNT + _SOURCE_COUNT * (1 + geometry.OVERLAP_FEATURE_WIDTH)

_MIN_LOG_PROBABILITY = -12  # Lower values are clipped: such a region is already ruled out.
_standardize_log_probability = Standardizer(mean=-3, std=3)  # A typical probability is 0.05.


def compute_features(
    batch: Batch,
    logits: Float[Array, "sentences phrases regions"],
    overlaps: Float[Array, "sentences regions regions overlaps"],
) -> Float[Array, "sentences phrases regions features"]:
    """Returns each source's probability for each region, and its sum over overlapping regions.

    With these, "a hat" can prefer regions inside the box of "a man", and "another man" regions
    outside it.
    """
    mask, logits = batch.candidates, jax.lax.stop_gradient(logits)
    alignment = batch.phrase_alignment
    alignment = jnp.zeros_like(logits) if alignment is None else alignment
    probabilities, related = masking.softmax(logits, mask), 1.0 * batch.phrases.related
    neighbour_probabilities = [
        related @ probabilities,
        related.mT @ probabilities,
        probabilities.sum(1, keepdims=True) - probabilities,
    ]
    source_probabilities = jnp.stack(
        [probabilities, masking.softmax(alignment, mask), *neighbour_probabilities], 2
    )
    overlap_probabilities = jnp.einsum("spkr,sqro->spqko", source_probabilities, overlaps).reshape(
        *mask.shape, -1
    )

    margins = alignment - jnp.where(mask, alignment, masking.MASKED_LOGIT).max(-1, keepdims=True)
    log_probabilities = masking.log_softmax(logits, mask).clip(_MIN_LOG_PROBABILITY)
    score_features = [
        _standardize_log_probability(log_probabilities),
        standardize_alignment(alignment),
        exponentiate_margin(margins.clip(max=0)),
    ]
    return jnp.concatenate(
        [
            jnp.stack(score_features, -1),
            PROBABILITY_SCALE * source_probabilities.mT,
            PROBABILITY_SCALE * overlap_probabilities,
        ],
        -1,
    )
