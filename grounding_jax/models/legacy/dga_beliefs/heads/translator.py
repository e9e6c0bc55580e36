"""Turns the detector's queries for a word into a direction among the crops' vectors (eq. B13).

The crops' encoder has a text tower of its own, but that costs as much as a crop does, and gives one
vector for a whole phrase. `recipes/translate.py` fits this linear map so that a phrase's words add
up to that vector. Each word can then be checked by itself.
"""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.models.batch import InputSizes, Words
from grounding_jax.ops.boxes import ArrayT

CROPS = "crops"  # The name of the set in `features.encoders`.


def queries(
    words: Float[ArrayT, "*words dim"], pairs: Float[ArrayT, "*words dim"]
) -> Float[ArrayT, "*words in"]:
    """Returns what the map reads: each word alone, and with the one before it."""
    return words.__array_namespace__().concatenate([words, pairs], axis=-1)


class Translator(Linear):
    def __init__(self, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        zeros = nnx.initializers.zeros
        super().__init__(2 * sizes.query, sizes.width(CROPS), kernel_init=zeros, rngs=rngs)

    def of_words(self, words: Words) -> Float[Array, "sentences words dim"]:
        """Padding gets zeros."""
        alone = jnp.asarray(words.queries)
        pairs = alone if words.pair_queries is None else words.pair_queries
        return masking.zero_padding(self(queries(alone, pairs)), words.mask)
