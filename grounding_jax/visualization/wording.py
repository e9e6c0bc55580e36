"""Text formatting for explanations: attended spans, quotations, labels, lists and relations."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from grounding_jax.models import spatial_relations
from grounding_jax.results import Box, Step, Trace
from grounding_jax.text import nouns
from grounding_jax.text.spans import Span, find_word_range

# A word is quoted from this fraction of a role's attention. A location spans several words.
_MIN_CATEGORY_WEIGHT, _MIN_LOCATION_WEIGHT = 0.2, 0.12
# In a step without roles, a word is quoted from this multiple of the uniform weight.
_MIN_RATIO_TO_UNIFORM = 1.25
_MAX_WORD_GAP = 3  # In words. "Woman" and "suit" are quoted as "woman in an orange suit".
_ARTICLES = ("a", "an", "the")
_FUNCTION_WORDS = nouns.LINKING_WORDS | nouns.DETERMINERS | {"and", "or"}
# In characters: of a quotation in a sentence, and of a box label.
_MAX_QUOTE_LENGTH, _MAX_LABEL_LENGTH = 80, 24
_MAX_LIST_ITEMS = 6  # About as many as fit in a sentence.


class AttendedSpans(NamedTuple):
    """The words that a step attends to. Either list may be empty."""

    category_spans: list[Span]  # The words that name the object's category.
    location_spans: list[Span]  # The words that select an instance of that category.


def extract_attended_spans(text: str, trace: Trace) -> list[AttendedSpans]:
    category_words_by_step = [_select_category_words(step) for step in trace.steps]
    all_category_words = set(itertools.chain(*category_words_by_step))
    articles = {
        index
        for index, word_span in enumerate(trace.words)
        if text[slice(*word_span)].lower() in _ARTICLES
    }
    attended_spans = []
    for step, category_words in zip(trace.steps, category_words_by_step, strict=True):
        weights = np.zeros(0) if step.place_weights is None else step.place_weights
        category_spans = _merge_words_into_spans(
            trace, category_words, all_category_words - category_words
        )
        quoted_words = {
            index for span in category_spans for index in range(*find_word_range(trace.words, span))
        }
        location_words = (
            set(np.flatnonzero(weights >= _MIN_LOCATION_WEIGHT).tolist())
            - all_category_words
            - quoted_words
            - articles
        )
        attended_spans.append(
            AttendedSpans(
                category_spans, _merge_words_into_spans(trace, location_words, all_category_words)
            )
        )
    return attended_spans


def select_penalised_spans(
    text: str, trace: Trace, penalties: Float[np.ndarray, " words"], min_penalty: float
) -> list[Span]:
    """Returns the content words whose penalty reaches `min_penalty` and half of the largest."""
    is_content = np.array([word not in _FUNCTION_WORDS for word in _list_words(text, trace)], bool)
    max_penalty = penalties.max(where=is_content, initial=0)
    is_selected = is_content & (penalties >= max(min_penalty, max_penalty / 2))
    return _merge_words_into_spans(
        trace,
        np.flatnonzero(is_selected).tolist(),
        np.flatnonzero(is_content & ~is_selected).tolist(),
    )


def quote_complete_spans(text: str, trace: Trace, spans: Sequence[Span]) -> str:
    """Quotes sorted `spans`, and extends each one that ends in a function word to its object."""
    words, completed_spans = _list_words(text, trace), list[Span]()
    for span in spans:
        start, end = (
            span[0],
            trace.words[_find_last_word(words, find_word_range(trace.words, span)[1] - 1)][1],
        )
        if completed_spans and start < completed_spans[-1][1]:
            start, previous_end = completed_spans.pop()
            end = max(end, previous_end)
        completed_spans.append((start, end))
    return quote_spans(text, *completed_spans)


def quote_location(text: str, trace: Trace, attended_spans: Sequence[AttendedSpans]) -> str:
    """Quotes the last step's location, extended to its anchor if that follows closely."""
    *spans, (start, end) = attended_spans[-1].location_spans
    for previous_step in attended_spans[-2:-1]:
        for anchor_start, anchor_end in previous_step.category_spans[:1]:
            gap = sum(end <= word_start < anchor_start for word_start, _ in trace.words)
            end = anchor_end if end <= anchor_start and gap <= _MAX_WORD_GAP else end
    return quote_complete_spans(text, trace, [*spans, (start, end)])


def isolate_bidi_text(text: str) -> str:
    """Wraps `text` in Unicode bidi isolates, so its direction is independent of its context."""
    return f"\N{FIRST STRONG ISOLATE}{text}\N{POP DIRECTIONAL ISOLATE}"


def quote_spans(text: str, *spans: Span) -> str:
    return format_list([f"“{_truncate(text[slice(*span)], _MAX_QUOTE_LENGTH)}”" for span in spans])


def format_label(text: str, *spans: Span) -> str:
    """Returns the text of `spans`, truncated for use as a box label."""
    label = ", ".join(text[slice(*span)] for span in spans)
    return _truncate(label, _MAX_LABEL_LENGTH) if spans else "box"


def format_list(items: Sequence[str]) -> str:
    if len(items) > _MAX_LIST_ITEMS:
        items = [*items[: _MAX_LIST_ITEMS - 1], f"{len(items) - _MAX_LIST_ITEMS + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def describe_relation(box: Box, other_box: Box) -> str:
    """Returns the spatial relation that completes "`box` is ... `other_box`"."""
    return format_relation(
        str(spatial_relations.classify_relations(np.array([box, other_box]))[0, 1])
    )


def format_relation(relation: str) -> str:
    return relation.replace("above ", "above and ").replace("below ", "below and ")


def _list_words(text: str, trace: Trace) -> list[str]:
    return [text[slice(*span)].lower() for span in trace.words]


def _find_last_word(words: Sequence[str], index: int) -> int:
    """Returns `index` for a content word, and otherwise the end of the next noun phrase."""
    if words[index] not in _FUNCTION_WORDS:
        return index
    start = next((i for i in range(index, len(words)) if words[i] not in _FUNCTION_WORDS), index)
    for stop in range(start + 1, len(words)):
        if words[stop] in nouns.LINKING_WORDS:
            return stop - 1
        if words[stop] in nouns.DETERMINERS:  # A verb or a conjunction precedes it.
            return max(stop - 2, start)
    return len(words) - 1


def _select_category_words(step: Step) -> set[int]:
    if step.name_weights is not None:
        return set(np.flatnonzero(step.name_weights >= _MIN_CATEGORY_WEIGHT).tolist())
    word_count = len(step.word_weights)
    return set(
        np.flatnonzero(
            (step.word_weights * word_count >= _MIN_RATIO_TO_UNIFORM) | (word_count == 1)
        ).tolist()
    )


def _merge_words_into_spans(
    trace: Trace, word_indices: Collection[int], excluded_indices: Collection[int]
) -> list[Span]:
    """Merges nearby words into spans, unless one of `excluded_indices` lies between them."""
    spans: list[Span] = []
    for previous_index, word_index in itertools.pairwise([None, *sorted(word_indices)]):
        assert word_index is not None
        gap = None if previous_index is None else range(previous_index + 1, word_index)
        is_joined = (
            gap is not None and len(gap) <= _MAX_WORD_GAP and set(gap).isdisjoint(excluded_indices)
        )
        start, end = trace.words[word_index]
        spans.append((spans.pop()[0] if is_joined else start, end))
    return spans


def _truncate(text: str, max_length: int) -> str:
    is_too_long = len(text) > max_length
    return isolate_bidi_text(f"{text[: max_length - 1].rstrip()}…" if is_too_long else text)
