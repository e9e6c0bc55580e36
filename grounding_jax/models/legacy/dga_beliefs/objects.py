"""Finds the objects that a step's words name, each once, among the regions (eq. B4-B6).

A detector boxes one object several times, and also its parts and the groups that it is in.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Shaped

from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import (
    PROBABILITY_SCALE,
    exponentiate_margin,
    standardize_alignment,
    standardize_features,
    standardize_objectness,
)
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models.batch import InputSizes, Regions
from grounding_jax.models.legacy.dga_beliefs.config import BeliefConfig
from grounding_jax.ops import boxes as box_ops

# The name's and the look's alignments, their and the fit's closeness to the best, and `parts`.
_FIT_WIDTH = 2 + 3 + 4
RIVALS_WIDTH = 2 * geometry.OVERLAP_FEATURE_WIDTH  # With the better regions, and with the worse.
_FIRST_OBJECT_LOGIT = 1.0  # Before training, the best fit is more likely an object than not.
_RIVALRY_SHARPNESS = 4  # Of two regions, one that leads by half a logit is clearly the better.
_RIVALRY_GAIN = 3  # Overlaps are shares, and one duplicate should be able to rule a region out.
_TINY_AREA = 1e-6  # Keeps the share of an empty box finite.
_LEAST_FIT = -20  # A region this far behind the best is ruled out, however far behind it is.


class Objects(NamedTuple):
    """One step's shortlist of regions."""

    regions: Int[Array, "sentences shortlist"]  # Their indexes.
    mask: Bool[Array, "sentences shortlist"]
    boxes: Float[Array, "sentences shortlist 4"]
    states: Float[Array, "sentences shortlist dim"]
    logits: Float[Array, "sentences shortlist"]  # That it is the one box of an object so named.
    fit: Float[Array, "sentences regions"]  # What the shortlist was chosen by.

    def shortlisted(
        self, values: Shaped[Array, "sentences regions"]
    ) -> Shaped[Array, "sentences shortlist"]:
        return jnp.take_along_axis(values, self.regions, 1)

    def by_region(
        self, values: Float[Array, "sentences shortlist"]
    ) -> Float[Array, "sentences regions"]:
        """A region outside the shortlist gets 0."""
        return (nnx.one_hot(self.regions, self.fit.shape[1]) * values[..., None]).sum(1)


class RegionEncoder(nnx.Module):
    """Gives each region a state, which depends on the image alone."""

    def __init__(self, config: BeliefConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        width, self.dropout = config.memory_width, config.visual_dropout
        self.visual = Linear(sizes.visual, width, rngs=rngs) if sizes.visual else None
        self.labels = nnx.Embed(sizes.labels, config.box_width, rngs=rngs) if sizes.labels else None
        described = geometry.BOX_FEATURE_WIDTH + 1 + sizes.alignment
        self.rest = Linear(described + config.box_width * bool(sizes.labels), width, rngs=rngs)
        self.mix = Linear(width, width, rngs=rngs)

    def __call__(
        self, regions: Regions, training: TrainingContext | None
    ) -> Float[Array, "images regions dim"]:
        known = [geometry.compute_box_features(regions.boxes), 1.0 * regions.is_detected[..., None]]
        if regions.objectness is not None:
            known.append(standardize_objectness(regions.objectness)[..., None])
        if self.labels is not None and regions.labels is not None:
            known.append(self.labels(regions.labels) * self.labels.features**0.5)
        x = self.rest(jnp.concatenate(known, -1))
        if self.visual is not None and regions.features is not None:
            x += self.visual(standardize_features(regions.features, self.dropout, training))
        return self.mix(nnx.relu(x))


class ObjectFinder(nnx.Module):
    def __init__(self, config: BeliefConfig, rngs: nnx.Rngs) -> None:
        width, zeros = config.memory_width, nnx.initializers.zeros
        self.query = Linear(config.attention_width, width + 2, kernel_init=zeros, rngs=rngs)
        self.modulate = Linear(config.attention_width, 2 * width, rngs=rngs)
        self.from_fit = Linear(_FIT_WIDTH, width, use_bias=False, rngs=rngs)
        self.match = Linear(width, 1, kernel_init=zeros, rngs=rngs)
        self.mix = Linear(width, width, rngs=rngs)
        self.from_rivals = Linear(RIVALS_WIDTH, width, use_bias=False, rngs=rngs)
        self.keep = Linear(width, 1, kernel_init=zeros, rngs=rngs)

    def __call__(
        self,
        regions: Regions,
        states: Float[Array, "sentences regions dim"],
        alignment: Float[Array, "sentences 2 regions"],
        description: Float[Array, "sentences dim"],
        count: int,
    ) -> Objects:
        """`regions` has a row for each sentence. `alignment` is the name's, and the look's."""
        mask, width = regions.mask, states.shape[-1]
        behind = masking.subtract_max(alignment, mask[:, None])
        query, weights = jnp.split(self.query(description), [width], axis=-1)
        weights += jnp.array([1, 0])  # Before training, the fit is the detector's for the name.
        fit = (states * query[:, None]).sum(-1) / width**0.5 + (weights[..., None] * behind).sum(1)
        fit = masking.subtract_max(fit, mask)  # Eq. B4

        index = masking.select_top_k_indices(fit, mask, count)
        closeness = exponentiate_margin(jnp.concatenate([behind, fit[:, None]], 1))
        levels = jnp.concatenate([standardize_alignment(alignment), closeness], 1).mT
        # A product with one-hot rows, because the gradient of a gather is slow on a CPU.
        chosen = nnx.one_hot(index, mask.shape[1])
        boxes = jnp.take_along_axis(regions.boxes, index[..., None], 1)
        inside = parts(boxes, regions.boxes, masking.softmax(alignment, mask[:, None]))
        evidence = self.from_fit(jnp.concatenate([chosen @ levels, PROBABILITY_SCALE * inside], -1))
        gain, shift = jnp.split(self.modulate(description)[:, None], 2, axis=-1)
        x = nnx.relu(chosen @ states * (1 + gain) + shift + evidence)
        match = (chosen * fit[:, None]).sum(-1).clip(_LEAST_FIT) + self.match(x)[..., 0]
        match += _FIRST_OBJECT_LOGIT  # Eq. B5

        mask = jnp.take_along_axis(mask, index, 1)
        is_detected = regions.is_detected.any(1, keepdims=True)  # A user's own are all distinct.
        x += nnx.relu(self.mix(x) + self.from_rivals(rivals(boxes, match, mask & is_detected)))
        return Objects(index, mask, boxes, x, match + self.keep(x)[..., 0], fit)  # Eq. B6


def parts(
    wholes: Float[Array, "sentences shortlist 4"],
    boxes: Float[Array, "sentences regions 4"],
    shares: Float[Array, "sentences texts regions"],
) -> Float[Array, "sentences shortlist 2*texts"]:
    """Returns how much of what fits the words lies in each box, and how much of it fills the box.

    So "striped" counts for the person whose shirt it is, and more than for one who stands behind.
    """
    shared = box_ops.intersection(wholes[:, :, None], boxes[:, None])
    inside = shared / (box_ops.area(boxes)[:, None] + _TINY_AREA)
    filling = inside * jnp.sqrt(shared / (box_ops.area(wholes)[..., None] + _TINY_AREA))
    return jnp.concatenate([jnp.square(inside) @ shares.mT, filling @ shares.mT], -1)


def rivals(
    boxes: Float[Array, "sentences shortlist 4"],
    match: Float[Array, "sentences shortlist"],
    mask: Bool[Array, "sentences shortlist"],
    most: int | None = None,
) -> Float[Array, "sentences shortlist 2*overlaps"]:
    """Returns how each region overlaps the matching regions that are better, and those worse.

    A copy overlaps a better one, a part lies in one, and a group holds several. With `most`,
    only so many of the best matches count as rivals.
    """
    own = jnp.arange(mask.shape[1])
    index = (
        masking.select_top_k_indices(match, mask, most)
        if most
        else jnp.broadcast_to(own, mask.shape)
    )
    theirs, is_real = (jnp.take_along_axis(x, index, 1)[:, None] for x in (match, mask))
    others = jnp.where(is_real & (index[:, None] != own[:, None]), nnx.sigmoid(theirs), 0)
    better = others * nnx.sigmoid(_RIVALRY_SHARPNESS * (theirs - match[..., None]))
    weights = jnp.stack([better, others - better], 2)
    overlaps = geometry.compute_overlap_features(
        boxes, jnp.take_along_axis(boxes, index[..., None], 1)
    )
    overlaps = jax.lax.collapse(weights @ overlaps, 2)
    return _RIVALRY_GAIN * jnp.log1p(overlaps.clip(0))
