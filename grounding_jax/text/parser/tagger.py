"""The parser's network: a BiLSTM over hashed words, which predicts BIO tags and pairwise links."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.layers.linear import Linear
from grounding_jax.layers.recurrence import BiLSTM
from grounding_jax.layers.training import TrainingContext, dropout
from grounding_jax.text import spans

OUTSIDE, BEGIN, INSIDE = range(3)  # The BIO tags of a word.

# The weight shapes of saved parsers depend on these.
_HASH_BUCKET_COUNT, _HASHES_PER_WORD, _WIDTH = 2**14, 6, 64
_IS_WHOLE_WORD_HASH = np.arange(_HASHES_PER_WORD) < 2  # The first two hashes are of the whole word.
_LINK_PRIOR = -1  # Added to every link's logit, since most pairs of phrases are not related.
_DROPOUT, _WORD_DROPOUT = 0.2, 0.1


class HashedWords(NamedTuple):
    hashes: Int[Array | np.ndarray, "sentences words hashes"]
    mask: Bool[Array | np.ndarray, "sentences words"]


class TaggerLogits(NamedTuple):
    tags: Float[Array, "sentences words 3"]
    links: Float[Array, "sentences words words"]  # From one phrase's last word to another's.


def hash_words(sentence: str) -> Int[np.ndarray, "words hashes"]:
    """Hashes each word twice, its affixes and the punctuation before it. Needs no vocabulary."""
    hashes, previous_end = [], 0
    for start, end in spans.find_word_spans(sentence):
        word, punctuation = (
            spans.normalize_text(sentence[start:end]),
            sentence[previous_end:start].strip() if previous_end else "",
        )
        features = word, word[::-1], word[:3], word[-3:], word[-1], punctuation
        hashes += [
            zlib.crc32(f"{i}{feature}".encode()) % _HASH_BUCKET_COUNT
            for i, feature in enumerate(features)
        ]
        previous_end = end
    return np.array(hashes, np.int32).reshape(-1, _HASHES_PER_WORD)


def pad_sentences(
    sentences: Sequence[Int[np.ndarray, "words hashes"]], row_count: int, word_count: int
) -> HashedWords:
    tokens = HashedWords(
        np.zeros((row_count, word_count, _HASHES_PER_WORD), np.int32),
        np.zeros((row_count, word_count), bool),
    )
    for row, hashes in enumerate(sentences):
        tokens.hashes[row, : len(hashes)], tokens.mask[row, : len(hashes)] = hashes, True
    return tokens


class Tagger(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.pieces = nnx.Embed(_HASH_BUCKET_COUNT, _WIDTH, rngs=rngs)
        self.layers = nnx.List(
            BiLSTM(input_width, _WIDTH, rngs) for input_width in (_WIDTH, 2 * _WIDTH)
        )
        self.hidden = Linear(4 * _WIDTH, 2 * _WIDTH, rngs=rngs)
        self.tag = Linear(2 * _WIDTH, 3, rngs=rngs)
        self.ends = Linear(2 * _WIDTH, 2 * _WIDTH, rngs=rngs)

    def __call__(
        self, tokens: HashedWords, training: TrainingContext | None = None
    ) -> TaggerLogits:
        mask, hash_embeddings = jnp.asarray(tokens.mask), self.pieces(jnp.asarray(tokens.hashes))
        # Word dropout masks the whole-word hashes, which trains the tagger for unseen words.
        is_known = dropout(jnp.ones((*mask.shape, 1)), _WORD_DROPOUT, training) > 0
        x, states = (hash_embeddings * (is_known | ~_IS_WHOLE_WORD_HASH)[..., None]).sum(2), []
        for layer in self.layers:
            x, _ = layer(dropout(x, _DROPOUT, training), mask)
            states.append(x)
        hidden = nnx.relu(self.hidden(jnp.concatenate(states, -1)))
        source, target = jnp.split(self.ends(hidden), 2, axis=-1)
        return TaggerLogits(self.tag(hidden), source @ target.mT + _LINK_PRIOR)
