"""Standardises logits, probabilities and features to about unit scale, for linear layers.

A linear layer trains best from inputs of that scale. Trained weights depend on these constants,
so a new scale needs a new name.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from grounding_jax.layers import masking
from grounding_jax.layers.training import TrainingContext, dropout


class Standardizer(NamedTuple):
    """Subtracts a fixed `mean`, and divides by a fixed `std`."""

    mean: float
    std: float

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return (x - self.mean) / self.std


# OWL-ViT's logits are nearly all negative. These are rounded statistics of an image's regions.
# For another detector they are a rougher approximation, which training compensates for.
standardize_alignment = Standardizer(mean=-6, std=3)
standardize_objectness = Standardizer(mean=-4, std=2)

# A softmax spreads over the duplicates of an object, so one probability is seldom near 1.
PROBABILITY_SCALE = 3
_MARGIN_TEMPERATURE = 2  # Duplicates of one object tend to score within about this margin.


def exponentiate_margin(margin: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Maps `margin`, a logit minus the maximum, to 2 at the maximum and towards 0 far below it."""
    return 2 * jnp.exp(margin / _MARGIN_TEMPERATURE)


def standardize_features(
    features: Float[Array, "images regions dim"], rate: float, training: TrainingContext | None
) -> Float[Array, "images regions dim"]:
    """Scales `features` to unit RMS, and applies dropout with probability `rate`.

    The regions of an image share one channel mask, which needs few random numbers.
    """
    image_count, _, width = features.shape
    dropout_mask = dropout(jnp.ones((image_count, 1, width)), rate, training)
    return masking.l2_normalize(features) * (dropout_mask * width**0.5)


_QUERY_STD = 4  # The standard deviation of a unit query's entries, multiplied by sqrt(dim).


def standardize_query(query: Float[Array, "*queries dim"]) -> Float[Array, "*queries dim"]:
    return query * query.shape[-1] ** 0.5 / _QUERY_STD
