"""Packing of several texts into one row of tokens."""

import jax
import numpy as np

from grounding_jax.encoders.tokens import TokenRow, pack_rows
from grounding_jax.features import text
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.inference.phrases import parse_sentence
from tests import tiny


def test_texts_packed_in_one_row_do_not_attend_to_each_other(encoders):
    config = tiny.make_config("dign", **encoders).features
    sentences = [
        parse_sentence(caption, caption=True)
        for caption in ("[a red] dog", "the [man]", "a red [dog]")
    ]

    def encode_batch(batch):
        return text.encode_sentences(EncoderSet(config), config, batch, words=True)

    for packed, sentence in zip(encode_batch(sentences), sentences, strict=True):
        unpacked = jax.tree.leaves(encode_batch([sentence]))
        for actual, expected in zip(jax.tree.leaves(packed), unpacked, strict=True):
            np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_prefix_sharing_preserves_text_embeddings(encoders):
    config, rng = tiny.make_config("dga", **encoders).features, np.random.default_rng(0)
    # With a three-word vocabulary, many texts share a prefix, and some are a prefix of another.
    words = [rng.choice(["a", "red", "dog"], rng.integers(1, 7)) for _ in range(60)]
    strings, encoder_set = [*map(" ".join, words)], EncoderSet(config)
    actual = text.embed_strings(EncoderSet(config), "detector", strings)
    expected = [text.embed_strings(encoder_set, "detector", [string])[0] for string in strings]
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_a_shared_prefix_is_packed_once_in_each_row():
    texts = [TokenRow(ids, [0, 1, 2], [(0, 3)]) for ids in ([1, 2, 9], [1, 3, 9], [1, 3, 9])]
    first_row, second_row = pack_rows(texts, 5, share_prefixes=True)
    assert first_row[:3] == ([1, 2, 9, 3, 9], [0, 1, 2, 1, 2], [(0, 3), (3, 5)])
    assert second_row[:3] == texts[2][:3]


def test_detector_embeds_each_word_as_a_bigram(encoders):
    config = tiny.make_config("dga", **encoders).features
    [actual] = text.encode_sentences(
        EncoderSet(config), config, [parse_sentence("the red dog", caption=False)], words=True
    )
    expected = text.embed_strings(EncoderSet(config), "detector", ["the", "the red", "red dog"])
    np.testing.assert_allclose(actual.words.sets["detector.pairs"], expected, atol=2e-3)
    assert "detector" not in actual.phrases.sets
