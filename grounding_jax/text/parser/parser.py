"""Loads, runs and saves the phrase parser, and decodes its output into spans and relations."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from etils import epath
from jaxtyping import Float, Int

from grounding_jax.errors import GroundingError
from grounding_jax.io import files
from grounding_jax.runtime import weights
from grounding_jax.runtime.compilation import round_up_to_bucket
from grounding_jax.text import spans
from grounding_jax.text.parser import tagger
from grounding_jax.text.spans import Span

FORMAT_VERSION = 1
SHIPPED = "shipped"
_MANIFEST_NAME = "parser.json"
_BATCH_SIZE, _MIN_PADDED_WORDS = 64, 32


class Parse(NamedTuple):
    words: list[Span]
    tags: Int[np.ndarray, " words"]
    links: Float[np.ndarray, "words words"]

    def decode_phrases(self) -> list[Span]:
        phrases: list[Span] = []
        for (start, end), tag, previous_tag in zip(
            self.words, self.tags, [tagger.OUTSIDE, *self.tags], strict=False
        ):
            if tag == tagger.INSIDE and previous_tag != tagger.OUTSIDE:
                start = phrases.pop()[0]
            if tag != tagger.OUTSIDE:
                phrases.append((start, end))
        return phrases

    def decode_relations(self, phrases: Sequence[Span]) -> list[tuple[int, int]]:
        """Returns (subject, object) index pairs into `phrases`, whether parsed or user-marked."""
        heads = find_head_words(self.words, phrases)
        return [
            (i, j)
            for i, source in heads.items()
            for j, target in heads.items()
            if source != target and self.links[source, target] > 0
        ]

    def assign_constituents(self, span: Span) -> Int[np.ndarray, " words"]:
        """Returns the constituent index of each word in `span`.

        A constituent runs from one phrase to the start of the next:
        "the cup left of | the plate on | the table" has the constituents 0, 1 and 2.
        """
        starts = [start for start, _ in self.decode_phrases() if start >= span[0]][1:]
        words = self.words[slice(*spans.find_word_range(self.words, span))]
        return np.searchsorted(starts, [start for start, _ in words], side="right")


def find_head_words(words: list[Span], phrases: Sequence[Span]) -> dict[int, int]:
    """Maps each non-empty phrase's index to that of its last word: its head, in English."""
    word_ranges = enumerate(spans.find_word_range(words, span) for span in phrases)
    return {index: end - 1 for index, (first, end) in word_ranges if first < end}


class Parser:
    """Parses sentences on the CPU, so that batch collation never waits for an accelerator."""

    def __init__(self, arrays: weights.Weights) -> None:
        self._weights = jax.device_put(arrays, jax.local_devices(backend="cpu")[0])

    def __call__(self, sentences: Sequence[str]) -> list[Parse]:
        texts = [spans.blank_brackets(sentence) for sentence in sentences]
        hashes, parses = [tagger.hash_words(sentence) for sentence in texts], {}
        order = sorted(range(len(texts)), key=lambda index: len(hashes[index]))
        row_count = _BATCH_SIZE if len(order) > 1 else 1
        for start in range(0, len(order), row_count):
            batch_indices = order[start : start + row_count]
            word_count = round_up_to_bucket(len(hashes[batch_indices[-1]]), _MIN_PADDED_WORDS)
            tokens = tagger.pad_sentences(
                [hashes[index] for index in batch_indices], row_count, word_count
            )
            logits = jax.device_get(_run_tagger(self._weights, tokens))
            for index, tags, links in zip(batch_indices, *logits, strict=False):
                word_spans = spans.find_word_spans(texts[index])
                parses[index] = Parse(word_spans, tags[: len(word_spans)].argmax(-1), links)
        return [parses[index] for index in range(len(texts))]

    def save(self, output_directory: epath.Path) -> None:
        with files.write_atomically(output_directory) as directory:
            weights.save_weights(directory, self._weights)
            files.write_json(directory / _MANIFEST_NAME, {"format_version": FORMAT_VERSION})


@functools.cache
def get_tagger_def() -> weights.ModuleDef[tagger.Tagger]:
    return weights.ModuleDef(tagger.Tagger)


@jax.jit
def _run_tagger(arrays: weights.Weights, tokens: tagger.HashedWords) -> tagger.TaggerLogits:
    return get_tagger_def().bind(arrays)(tokens)


@functools.cache
def load_parser(name: str) -> Parser:
    """Loads a trained parser.

    Args:
        name: "shipped", or a directory that `train-parser` wrote.

    Returns:
        The parser, which is cached by `name`.

    Raises:
        GroundingError: If the directory is missing, or does not hold a compatible parser.
    """
    directory = epath.Path(
        Path(__file__).parents[2] / "pretrained/parser" if name == SHIPPED else name
    )
    if not directory.exists():
        raise GroundingError(f"{name}: no such directory")
    if not (directory / _MANIFEST_NAME).exists():
        raise GroundingError(
            f"{name}: is not a parser, as it has no {_MANIFEST_NAME}; `train-parser` makes one"
        )
    files.read_versioned_json(directory / _MANIFEST_NAME, FORMAT_VERSION)
    arrays = weights.load_weights(directory)
    if mismatch := get_tagger_def().find_first_mismatch(arrays):
        raise GroundingError(f"{name}: the weights do not fit the parser, at {mismatch}")
    return Parser(arrays)
