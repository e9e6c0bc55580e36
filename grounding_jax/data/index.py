"""Row index of a split, built from its outlines to plan batches before reading features."""

import array
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from grounding_jax.data.collation import Batcher, Row
from grounding_jax.data.store import Split


class RowIndex(NamedTuple):
    """The source and the size of each row that has ground truth."""

    record: Int[np.ndarray, " rows"]
    sentence: Int[np.ndarray, " rows"]
    first_phrase: Int[np.ndarray, " rows"]
    first_word: Int[np.ndarray, " rows"]
    regions: Int[np.ndarray, " rows"]
    words: Int[np.ndarray, " rows"]
    phrases: Int[np.ndarray, " rows"]

    @classmethod
    def from_split(cls, split: Split, batcher: Batcher) -> "RowIndex":
        values = array.array("i")
        for record_index, outline in enumerate(split.iter_outlines()):
            region_count = batcher.count_regions(len(outline.labels), detected=outline.detected)
            for sentence_index, sentence in enumerate(outline.sentences):
                for phrases, words in batcher.split_sentence(sentence, scored_only=True):
                    values.extend(
                        (record_index, sentence_index, phrases.start, words.start, region_count)
                    )
                    values.extend((words.stop - words.start, phrases.stop - phrases.start))
        return cls(*np.array(values, np.int32).reshape(-1, len(cls._fields)).T)

    def filter_records(self, is_kept: Bool[np.ndarray, " records"]) -> "RowIndex":
        """Returns the rows of the kept records, whose indices in the split do not change."""
        return RowIndex(*(column[is_kept[self.record]] for column in self))

    @property
    def sizes(self) -> Int[np.ndarray, "rows 3"]:
        return np.stack([self.regions, self.words, self.phrases], axis=1)

    def read_rows(
        self, row_indices: Int[np.ndarray, " selected"], split: Split, batcher: Batcher
    ) -> list[Row]:
        """Returns the rows at `row_indices`, reading each of their records once."""
        row_entries = np.transpose([column[row_indices] for column in self]).tolist()
        config = batcher.config.features
        examples = split.read_examples(self.record[row_indices].tolist())
        queries_by_record = {
            record: example.build_queries(config) for record, example in examples.items()
        }
        queries = batcher.encode_queries(
            [queries_by_record[record][sentence] for record, sentence, *_ in row_entries]
        )
        return [
            Row(
                query,
                slice(first_phrase, first_phrase + phrase_count),
                slice(first_word, first_word + word_count),
            )
            for query, (_, _, first_phrase, first_word, _, word_count, phrase_count) in zip(
                queries, row_entries, strict=True
            )
        ]
