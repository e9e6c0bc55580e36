"""Word embeddings for the models `dga` and `dga_beliefs`."""

from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.models.batch import InputSizes, Words

_EMBEDDING_STD = 0.5  # Close to that of GloVe embeddings, which may replace these.


def create_embedding_layer(sizes: InputSizes, width: int, rngs: nnx.Rngs) -> nnx.Embed | Linear:
    """Returns an embedding table for a vocabulary, or else a projection of frozen embeddings."""
    if not sizes.words:
        return Linear(sizes.text, width, rngs=rngs)
    initializer = nnx.initializers.normal(_EMBEDDING_STD)
    return nnx.Embed(sizes.words, width, embedding_init=initializer, rngs=rngs)


def embed_words(layer: nnx.Embed | Linear, words: Words) -> Float[Array, "sentences words dim"]:
    if words.ids is not None:
        return layer(words.ids)
    assert words.embeddings is not None
    return layer(masking.l2_normalize(words.embeddings) * words.embeddings.shape[-1] ** 0.5)
