"""Tests of the ridge regression that fits `dga`'s translator, in recipes/translate.py."""

import numpy as np

from recipes import translate


def test_fit_recovers_each_words_contribution_to_phrase_embeddings():
    rng = np.random.default_rng(0)
    vocabulary, word_vectors = rng.normal(size=(6, 8)), rng.normal(size=(6, 5))
    phrases = [rng.integers(6, size=rng.integers(1, 5)) for _ in range(3000)]
    word_vectors -= word_vectors[np.concatenate(phrases)].mean(0)
    phrase_embeddings = np.array(
        [7 + word_vectors[words].sum(0) / len(words) ** 0.5 for words in phrases]
    )
    kernel, bias = translate.fit_translator(
        [vocabulary[words] for words in phrases], phrase_embeddings
    )
    np.testing.assert_allclose(vocabulary @ kernel + bias, word_vectors, atol=0.05)
