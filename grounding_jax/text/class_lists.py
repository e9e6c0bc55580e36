"""Splits the text given to `find` into class names, and compares the meanings of two names."""

import functools
import itertools
import re
from typing import NamedTuple

from grounding_jax.text import spans
from grounding_jax.text.nouns import (
    DETERMINERS,
    LINKING_WORDS,
    MODIFIERS,
    NOUNS,
    is_plural,
    singularize,
)
from grounding_jax.text.spans import Span

_MAX_NAME_WORDS = 4  # Including the article. A longer segment is a description.
_CACHE_SIZE = 4_096  # Over twice the maximum class count. Every image looks up each class.

_SEPARATOR = re.compile(r"\s\.(?!\d)|[;|\n]")  # These occur only between list items.
_PUNCTUATION = re.compile(r",(?!\d)|\.(?!\d)")  # These also occur inside one description.
_ABBREVIATION = re.compile(r"\b(?i:st|mr|mrs|ms|dr|mt|jr|sr|vs)\.|\b[A-Z]\.")
_CONJUNCTION = re.compile(r"\b(?i:and|or)\s")
_COMMA_OR_CONJUNCTION = re.compile(rf",(?!\d)|{_CONJUNCTION.pattern}")

_KNOWN_NOUNS = frozenset(NOUNS)


class NameSemantics(NamedTuple):
    categories: frozenset[str]  # The candidate head nouns: "person" in "a person in a vest".
    words: frozenset[str]

    def shares_category(self, other: "NameSemantics") -> bool:
        return not self.categories.isdisjoint(other.categories)

    @property
    def is_bare_noun(self) -> bool:
        """Whether it has no modifier: True for "the hot dogs", and False for "the left dog"."""
        return any(self.words == set(category.split()) for category in self.categories)

    def is_more_specific(self, other: "NameSemantics") -> bool:
        """Returns whether it has a category of `other` and a strict superset of its words."""
        return self.words > other.words and self.shares_category(other)


def split_class_list(query: str) -> list[Span]:
    """Returns the item spans of "cat, remote", "cat . remote ." or "cats and remotes".

    Any other text is one item.
    """
    full_span = spans.trim_span(spans.validate_text(query), (0, len(query)))
    masked_text = _ABBREVIATION.sub(lambda match: "x" * len(match[0]), query)
    item_spans = [
        span
        for segment in _split_span(masked_text, full_span, _SEPARATOR)
        for span in _split_at_punctuation(masked_text, segment)
    ]
    return item_spans or [full_span]


def split_with_conjunctions(query: str) -> list[Span]:
    """Also splits "RBC and WBC", which only custom class names distinguish from a phrase."""
    return [
        segment
        for span in split_class_list(query)
        for segment in _split_span(query, span, _CONJUNCTION) or [span]
    ]


def split_at_commas(query: str) -> list[Span]:
    """Returns the items of "A+, A- and B+", whether or not they look like names."""
    return _split_span(query, (0, len(query)), _COMMA_OR_CONJUNCTION)


def _split_at_punctuation(masked_text: str, span: Span) -> list[Span]:
    """Splits `span` at commas, full stops and conjunctions, if every segment is a class name."""
    segments = _split_span(masked_text, span, _PUNCTUATION)
    if len(segments) < 2:
        conjuncts = _split_span(masked_text, span, _CONJUNCTION)
        is_list = len(conjuncts) > 1 and all(_is_noun(masked_text[slice(*x)]) for x in conjuncts)
        return conjuncts if is_list else [span]
    for last_segments in (_split_span(masked_text, segments[-1], _CONJUNCTION), segments[-1:]):
        item_spans = segments[:-1] + last_segments
        if last_segments and all(
            _is_class_name(spans.split_words(masked_text[start:end])) for start, end in item_spans
        ):
            return item_spans
    return [span]


def _split_span(masked_text: str, span: Span, separator: re.Pattern[str]) -> list[Span]:
    separator_offsets = (
        offset for match in separator.finditer(masked_text, *span) for offset in match.span()
    )
    offsets = [span[0], *separator_offsets, span[1]]
    segments = zip(offsets[::2], offsets[1::2], strict=True)
    return [
        spans.trim_span(masked_text, segment)
        for segment in segments
        if spans.split_words(masked_text[slice(*segment)])
    ]


def _is_noun(text: str) -> bool:
    """Accepts a known noun or a plural, with no modifier: "cups", but not "black" or "red cups"."""
    words = list(itertools.dropwhile(DETERMINERS.__contains__, spans.split_words(text)))
    name = " ".join(words)
    return singularize(name) in _KNOWN_NOUNS or (len(words) == 1 and is_plural(name))


def _is_class_name(words: list[str]) -> bool:
    """Rejects fragments of a description, as in "tall, dark man" or "man, far left"."""
    subject = _extract_subject(words)
    if not subject or len(words) > _MAX_NAME_WORDS:
        return False
    has_verb = subject[0].endswith("ing") and (subject != words or len(words) == 1)
    return " ".join(subject) in _KNOWN_NOUNS or not (has_verb or subject[-1] in MODIFIERS)


@functools.lru_cache(_CACHE_SIZE)
def parse_semantics(phrase: str) -> NameSemantics:
    words = spans.split_words(phrase)
    subject = list(map(singularize, _extract_subject(words)))
    # The head of "hot dog" is not "dog". In "person wearing vest" the subject ends before the verb.
    head = bigram if (bigram := " ".join(subject[-2:])) in _KNOWN_NOUNS else "".join(subject[-1:])
    verb_subjects = (
        word for word, next_word in itertools.pairwise(subject) if next_word.endswith("ing")
    )
    categories = (
        {*verb_subjects}
        if head.endswith("ing") and head not in _KNOWN_NOUNS
        else {head, *verb_subjects}
    )
    content_words = (singularize(word) for word in words if word not in DETERMINERS)
    return NameSemantics(frozenset(categories - {""}), frozenset(content_words))


def _extract_subject(words: list[str]) -> list[str]:
    """Returns the words after any leading determiners, up to a linking word or a determiner."""
    remaining_words = itertools.dropwhile(DETERMINERS.__contains__, words)
    return list(
        itertools.takewhile(lambda word: word not in LINKING_WORDS | DETERMINERS, remaining_words)
    )
