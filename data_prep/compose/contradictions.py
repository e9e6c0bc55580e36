"""Generates hard negatives: a referring expression, copied to an image that has its category.

The other image's annotations must rule the expression out, by an attribute or by a second object
that it names. The text is unchanged, so only the image shows that it is false.
"""

import collections
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from grounding_jax.formats.annotations import AnnotatedPhrase, AnnotatedSentence, Record
from grounding_jax.text import spans
from grounding_jax.text.nouns import pluralize

from . import layout
from .claims import ACTION_BY_WORD, COLOUR_BY_SHADE
from .sets import SIMILAR_CATEGORIES, SIMILAR_COLOURS

_MAX_ATTEMPTS = 20  # Images sampled per expression.
_MIN_DESCRIBED_AREA = 0.01  # Each object of at least this fraction of the image must be described.
# For each type of attribute, the value that a word gives. An object has few values of one type.
_VALUE_BY_WORD = {
    "colour": {colour: colour for colour in layout.COLOURS} | COLOUR_BY_SHADE,
    "gender": dict.fromkeys(spans.split_words("man guy boy dude male gentleman"), "male")
    | dict.fromkeys(spans.split_words("woman lady girl female"), "female"),
    "action": {word: action for word, action in ACTION_BY_WORD.items() if word.endswith("ing")},
}
_NEGATIONS = "no", "not", "without", "t"  # The last is the second word of "isn't".
_SECOND_OBJECT = "second_object"


class _Condition(NamedTuple):
    """An expression about `label` is false for an image that has none of `values`."""

    label: str
    attribute_type: str
    values: frozenset[str]


def generate_negatives(
    records: Sequence[Record], count: int, seed: int
) -> list[list[AnnotatedSentence]]:
    """Copies up to `count` expressions of each record to other records of its split.

    Returns the new sentences of each of `records`, whose phrases are all `absent`.
    """
    # The records that have an object with a label, and all their values of an attribute type.
    values_by_record = collections.defaultdict[tuple[str, str, str], list](list)
    for index, record in enumerate(records):
        for label, attribute_type, known_values in _iter_known_values(record):
            values_by_record[record.split, label, attribute_type].append((index, known_values))

    rng, negatives = random.Random(seed), [list[AnnotatedSentence]() for _ in records]
    for record in records:
        candidates = list(_iter_conditions(record))
        rng.shuffle(candidates)
        added_count = 0
        for text, (label, attribute_type, values) in candidates:
            destinations = values_by_record[record.split, label, attribute_type]
            for index, known_values in rng.sample(
                destinations, min(_MAX_ATTEMPTS, len(destinations)) if added_count < count else 0
            ):
                if records[index] is not record and values.isdisjoint(known_values):
                    phrase = AnnotatedPhrase(
                        span=(0, len(text)), types=[f"false_{attribute_type}"], absent=True
                    )
                    negatives[index].append(AnnotatedSentence(text=text, phrases=[phrase]))
                    added_count += 1
                    break
    return negatives


def group_expressions(record: Record) -> dict[layout.Thing, list[str]]:
    """Returns the texts that people wrote for each labelled object. Generated ones have types."""
    texts = {obj: list[str]() for obj in layout.extract_objects(record)}
    object_by_region = {obj.region: obj for obj in texts}
    for sentence in record.sentences:
        phrases = sentence.effective_phrases
        if len(phrases) == 1 and not phrases[0].types and phrases[0].region in object_by_region:
            texts[object_by_region[phrases[0].region]].append(sentence.text)
    return texts


def has_conflicting_attribute(text: str, other_text: str) -> bool:
    """Returns whether the texts give dissimilar values of one attribute, and neither negates."""
    if _has_negation(text) or _has_negation(other_text):
        return False
    value_pairs = (
        (_extract_values(text, name), _extract_values(other_text, name)) for name in _VALUE_BY_WORD
    )
    return any(a and b and _add_similar_values(a).isdisjoint(b) for a, b in value_pairs)


def _has_negation(text: str) -> bool:
    return any(word in _NEGATIONS for word in spans.split_words(text))


def _extract_values(text: str, attribute_type: str) -> set[str]:
    value_by_word = _VALUE_BY_WORD[attribute_type]
    return {value_by_word[word] for word in spans.split_words(text) if word in value_by_word}


def _add_similar_values(values: set[str]) -> frozenset[str]:
    groups = (group for group in [*SIMILAR_COLOURS, *SIMILAR_CATEGORIES] if group & values)
    return frozenset(values.union(*groups))


def _iter_known_values(record: Record) -> Iterator[tuple[str, str, set[str]]]:
    """Yields a label, an attribute type and its values, where every such object has a value."""
    texts = group_expressions(record)
    labels = {layout.parse_label(region.label)[0] for region in record.regions or ()}
    for label, peers in layout.group_by_label(list(texts)).items():
        descriptions = [" ".join(texts[obj]) for obj in peers if obj.area >= _MIN_DESCRIBED_AREA]
        if not descriptions:
            continue
        yield label, _SECOND_OBJECT, labels
        for attribute_type in _VALUE_BY_WORD:
            values = [_extract_values(text, attribute_type) for text in descriptions]
            if all(values):
                yield label, attribute_type, set().union(*values)


def _iter_conditions(record: Record) -> Iterator[tuple[str, _Condition]]:
    texts = group_expressions(record)
    labels = sorted({obj.label for obj in texts})
    expressions = [(obj, text) for obj, object_texts in texts.items() for text in object_texts]
    for obj, text in expressions:
        if _has_negation(text):
            continue
        padded_text = f" {' '.join(spans.split_words(text))} "
        values_by_type = {name: _extract_values(text, name) for name in _VALUE_BY_WORD}
        values_by_type[_SECOND_OBJECT] = {
            label
            for label in labels
            if label != obj.label
            and (f" {label} " in padded_text or f" {pluralize(label)} " in padded_text)
        }
        for attribute_type, values in values_by_type.items():
            if values:
                yield text, _Condition(obj.label, attribute_type, _add_similar_values(values))
