"""Vocabularies of the words and labels that a model embeds, and GloVe initialisation."""

import collections
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from grounding_jax.config.schema import InputConfig
from grounding_jax.errors import GroundingError
from grounding_jax.io import files
from grounding_jax.text import spans

_UNKNOWN_TOKEN = ""  # Has id 0.

log = logging.getLogger(__name__)


class Vocabulary:
    """Maps strings to ids. An unknown string has id 0."""

    def __init__(self, entries: Sequence[str] = ()) -> None:
        self.entries = list(entries)
        self._ids = {entry: index for index, entry in enumerate(entries)}

    def __len__(self) -> int:
        return len(self.entries)

    def get_ids(self, entries: Iterable[str]) -> list[int]:
        return [self._ids.get(entry, 0) for entry in entries]

    def merge_entries(self, entries: Iterable[str]) -> "Vocabulary":
        """Returns a vocabulary extended with `entries`. Existing ids are kept, for the weights."""
        return Vocabulary(list(dict.fromkeys([_UNKNOWN_TOKEN, *self.entries, *sorted(entries)])))


def build_vocabularies(
    outlines: Iterable[Any], inputs: InputConfig, words: Vocabulary, labels: Vocabulary
) -> tuple[Vocabulary, Vocabulary]:
    """Extends `words` and `labels` from `outlines`. A vocabulary that `inputs` omits is empty."""
    word_counts: collections.Counter[str] = collections.Counter()
    label_names: set[str] = set()
    for outline in outlines if inputs.labels or inputs.text == "vocabulary" else ():
        label_names.update(outline.labels)
        for sentence in outline.sentences if inputs.text == "vocabulary" else ():
            word_counts.update(spans.split_words(sentence.text))
    frequent_words = [word for word, count in word_counts.items() if count >= inputs.min_word_count]
    return (
        words.merge_entries(frequent_words) if inputs.text == "vocabulary" else Vocabulary(),
        labels.merge_entries(label_names) if inputs.labels else Vocabulary(),
    )


def load_glove_embeddings(
    path: Path, words: Vocabulary, table: Float[np.ndarray, "words dim"]
) -> Float[np.ndarray, "words dim"]:
    """Returns a copy of `table` with the GloVe vector of each of `words` that `path` contains.

    Raises:
        GroundingError: If a vector is malformed or differs in width from `table`, or if the file
            contains none of `words`.
    """
    table, width, loaded_ids = table.copy(), table.shape[1], set()
    with files.wrap_read_errors(path), path.open(encoding="utf-8-sig") as file:
        for line_number, line in enumerate(file, start=1):
            word, *values = line.split(maxsplit=1) or [""]
            [index] = words.get_ids([spans.normalize_text(word)])
            # A cased file lists its most common spelling first.
            if not index or index in loaded_ids or not values:
                continue
            try:
                vector = np.array(values[0].split(), np.float32)
            except ValueError:
                if len(values[0].split()) > width:  # Some GloVe tokens contain a space.
                    continue
                raise GroundingError(f"{path}:{line_number}: not a word and its numbers") from None
            if line_number == 1 and len(vector) == 1:  # The header of a word2vec file.
                continue
            if len(vector) != width or not np.isfinite(vector).all():
                raise GroundingError(
                    f"{path}:{line_number}: has {np.isfinite(vector).sum()} numbers, "
                    f"and the model's words have {width}"
                )
            table[index] = vector
            loaded_ids.add(index)
    if not loaded_ids:
        raise GroundingError(f"{path}: has none of the {len(words) - 1} words of the vocabulary")
    log.info("%d of %d words start from %s", len(loaded_ids), len(words) - 1, path)
    return table
