"""`evaluate-parser`: precision, recall and F1 of the phrases and relations that a parser finds."""

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from grounding_jax.errors import GroundingError
from grounding_jax.formats import annotations
from grounding_jax.formats.annotations import AnnotatedSentence
from grounding_jax.text import spans
from grounding_jax.text.parser.parser import Parser
from grounding_jax.text.spans import Span

_SENTENCE_BATCH_SIZE = 4096


def load_annotated_sentences(paths: Sequence[Path], split: str) -> list[AnnotatedSentence]:
    """Returns the split's sentences that have `phrases`."""
    records = (
        line.parse_record(targets=False) for path in paths for line in annotations.iter_lines(path)
    )
    sentences = [
        sentence
        for record in records
        if record.split == split
        for sentence in record.sentences
        if sentence.phrases is not None
    ]
    if not sentences:
        path_list = ", ".join(map(str, paths))
        raise GroundingError(f"{path_list}: no sentence of the split {split!r} has `phrases`")
    return sentences


def score_parser(parser: Parser, sentences: Sequence[AnnotatedSentence]) -> dict[str, Any]:
    """Returns the metrics for phrases, and for relations if any sentence is annotated with them.

    Phrase spans must match exactly. Relations are compared as unordered pairs of head words.
    """
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def update_counts(task: str, predictions: set[Any], targets: set[Any]) -> None:
        counts[task].update(
            predicted_count=len(predictions),
            target_count=len(targets),
            correct_count=len(predictions & targets),
        )

    for start in range(0, len(sentences), _SENTENCE_BATCH_SIZE):
        batch = sentences[start : start + _SENTENCE_BATCH_SIZE]
        for sentence, parse in zip(
            batch, parser([sentence.text for sentence in batch]), strict=True
        ):
            predicted_spans, target_spans = (
                parse.decode_phrases(),
                [phrase.span for phrase in sentence.effective_phrases],
            )
            update_counts("phrases", set(predicted_spans), set(target_spans))
            if sentence.relations is not None:
                predicted_pairs = _get_head_word_pairs(
                    sentence.text, predicted_spans, parse.decode_relations(predicted_spans)
                )
                update_counts(
                    "relations",
                    predicted_pairs,
                    _get_head_word_pairs(sentence.text, target_spans, sentence.relations),
                )
    return {task: _compute_metrics(**task_counts) for task, task_counts in counts.items()}


def _get_head_word_pairs(
    sentence: str, phrases: Sequence[Span], pairs: Iterable[tuple[int, int]]
) -> set[frozenset[str]]:
    head_words = ["".join(spans.split_words(sentence[start:end])[-1:]) for start, end in phrases]
    return {frozenset([head_words[i], head_words[j]]) for i, j in pairs}


def _compute_metrics(
    predicted_count: int, target_count: int, correct_count: int
) -> dict[str, float]:
    return {
        "f1": 2 * correct_count / max(predicted_count + target_count, 1),
        "precision": correct_count / max(predicted_count, 1),
        "recall": correct_count / max(target_count, 1),
        "count": target_count,
    }
