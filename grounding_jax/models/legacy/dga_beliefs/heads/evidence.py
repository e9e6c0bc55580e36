"""Gathers what the steps and the detector say of each region that the last step weighs.

None of it is a region's own look. Training has few photos of most kinds, and from their looks a
head would learn that a rare kind is never there.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.errors import GroundingError
from grounding_jax.layers import geometry, masking
from grounding_jax.layers.scaling import Standardizer, standardize_alignment
from grounding_jax.models.batch import Batch
from grounding_jax.models.legacy.dga_beliefs.choice import Belief
from grounding_jax.models.legacy.dga_beliefs.reading import PLACE, Reading

_ALIGNMENTS = 4  # Of the name and the look, each as lone words and as pairs.
# Alignments and margins, the best of each in the photo, the steps' five values, and the box.
WIDTH = 4 * _ALIGNMENTS + 5 + geometry.BOX_FEATURE_WIDTH
FAR_BEHIND = -12  # A logit this far behind the best is ruled out, however far behind it is.
standardize_lead = Standardizer(mean=-2, std=2)  # A few logits behind is typical.


def gather(
    batch: Batch, reading: Reading, last: Belief
) -> Float[Array, "sentences shortlist evidence"]:
    objects = last.objects
    by_detector = jnp.take_along_axis(_detector(batch, reading), objects.regions[..., None], 1)
    best = by_detector.max(1, keepdims=True, where=objects.mask[..., None], initial=FAR_BEHIND)
    by_place = last.choice.logits - nnx.log_sigmoid(objects.logits)
    leads = [
        objects.logits,
        objects.shortlisted(objects.fit),
        masking.subtract_max(last.choice.logits, objects.mask),
        by_place - (last.of_regions * by_place).sum(-1, keepdims=True),
    ]
    parts = [
        by_detector,
        jnp.broadcast_to(best, by_detector.shape),
        standardize_lead(jnp.stack(leads, -1).clip(FAR_BEHIND, -FAR_BEHIND)),
        1.0 * (last.of_objects > 0)[..., None],  # It is not a copy of a likelier region.
        geometry.compute_box_features(objects.boxes),
    ]
    return jnp.concatenate(parts, -1)


def of_words(batch: Batch) -> Float[Array, "sentences 2 words regions"]:
    """Returns how well each word and each pair fit each region, or with no detector, zeros."""
    words = batch.words
    pairs = words.queries if words.pair_queries is None else words.pair_queries
    return _alignments(batch, words.queries, pairs)


def of_prompts(batch: Batch) -> Float[Array, "sentences 2 words regions"]:
    """Returns the same for each in the detector's usual prompt."""
    if batch.regions.keys is not None and batch.words.prompts is None:
        raise GroundingError("model.verifier needs features.word_prompts")
    return _alignments(batch, batch.words.prompts, batch.words.pair_prompts)


def of_queries(
    batch: Batch, queries: Float[Array, "sentences texts dim"]
) -> Float[Array, "sentences texts regions"]:
    """Returns the same for queries that a head has made."""
    found = batch.compute_alignment(queries, jnp.ones(queries.shape[:2], bool))
    return jnp.zeros((*queries.shape[:2], batch.regions.mask.shape[1])) if found is None else found


def _alignments(
    batch: Batch, *queries: Float[Array, "sentences words dim"] | None
) -> Float[Array, "sentences kinds words regions"]:
    is_word = batch.words.mask
    none = jnp.zeros((*is_word.shape, batch.regions.mask.shape[1]))
    found = (batch.compute_alignment(each, is_word) for each in queries)
    return jnp.stack([none if alignment is None else alignment for alignment in found], 1)


def objectness(batch: Batch) -> Float[Array, "sentences regions"]:
    objectness = batch.regions.objectness
    return (0.0 * batch.regions.mask if objectness is None else objectness)[batch.image]


def _detector(batch: Batch, reading: Reading) -> Float[Array, "sentences regions 8"]:
    """Returns how well the last step's words fit each region, also beside its objectness.

    That is the fit of the region's best name, so a region that is a "dog" tells against "cat".
    """
    if batch.regions.objectness is None:
        return jnp.zeros((len(batch.image), batch.regions.mask.shape[1], 2 * _ALIGNMENTS))
    attended = reading.attention[:, -1:, :PLACE] @ of_words(batch)
    alignments = jax.lax.collapse(attended, 1, 3).mT
    margins = alignments - batch.regions.objectness[batch.image, :, None]
    return jnp.concatenate([standardize_alignment(alignments), standardize_lead(margins)], -1)
