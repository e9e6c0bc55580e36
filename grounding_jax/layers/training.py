"""Training-only state and operations: PRNG keys, cross-device sums, dropout and word mixing."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

_MAX_MIX_FRACTION = 0.7  # The maximum weight of the added word, which remains the smaller term.


class TrainingContext:
    """Models take this in training and None in inference, so they store no mode or RNG state."""

    def __init__(self, key: PRNGKeyArray, axis: str | None = None) -> None:
        self._key = key
        self._axis = axis

    def key(self) -> PRNGKeyArray:
        """Returns a new random key each time."""
        self._key, key = jax.random.split(self._key)
        return key

    def clone(self) -> Self:
        """Returns a copy that will draw the same keys, and so drop out the same units."""
        return type(self)(self._key, self._axis)

    def sum_over_devices(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Sums over all devices."""
        return x if self._axis is None else jax.lax.psum(x, self._axis)


def dropout(
    x: Float[Array, "*shape"], rate: float, training: TrainingContext | None
) -> Float[Array, "*shape"]:
    if training is None or not rate:
        return x
    return jnp.where(jax.random.bernoulli(training.key(), 1 - rate, x.shape), x / (1 - rate), 0)


def mix_word_embeddings(
    embeddings: Float[Array, "sentences words dim"], training: TrainingContext | None
) -> Float[Array, "sentences words dim"]:
    """Adds to each word a fraction of a word from another sentence, to simulate unseen words."""
    if training is None:
        return embeddings
    fraction = _MAX_MIX_FRACTION * jax.random.uniform(training.key(), (*embeddings.shape[:2], 1))
    other_embeddings = jnp.roll(embeddings, (len(embeddings) // 2, 1), (0, 1))
    return embeddings + fraction * jax.lax.stop_gradient(other_embeddings)
