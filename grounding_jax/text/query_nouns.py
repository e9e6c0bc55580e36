"""Extracts the nouns of a query, in the singular, for a detector that takes only class names."""

import functools
import itertools
import re
from typing import NamedTuple

from grounding_jax.text import counts, positions, spans
from grounding_jax.text.nouns import DETERMINERS, LINKING_WORDS, MODIFIERS, NOUNS, singularize
from grounding_jax.text.parser import parser
from grounding_jax.text.spans import Span

# These refer to an object without naming its category.
GENERIC_NOUNS = frozenset(spans.split_words("thing object item something anything everything one"))

_MAX_NOUN_WORDS = 3
_CACHE_SIZE = 4_096  # Over twice the maximum class count. Every image looks up each query.
_REQUEST_PREFIX = re.compile(
    r"(?i)^\s*(an? (photo|picture|image) of|(where|which) (is|are)|(is|are) there|find|show me)\s"
)
_NON_NOUNS = (
    DETERMINERS
    | LINKING_WORDS
    | MODIFIERS
    | frozenset(
        spans.split_words("""
            this these those some both other others another his her its their my your our me you it
            and or of s fourth fifth sixth 1st 2nd 3rd 4th 5th upper lower far most edge end
            photo photograph picture image frame camera distance view viewer size area i we us he
            she they them what where neither nor please
        """)
    )
)
# A participle or a superlative. Its stem has a vowel, unlike those of "string", "shed" and "vest".
_INFLECTED_WORD = re.compile(r".*[aeiouy].*(ing|(?<!e)ed|est)")
# These name a purpose or a thing, so they are part of a name. Other such words describe an action.
_NOMINAL_WORDS = frozenset(
    spans.split_words("""
        baking bowling boxing building ceiling charging chopping clothing cooking cutting dining
        diving filing fishing frying ironing loading measuring mixing operating packing parking
        rocking rolling sewing shipping shopping steering swimming vending washing watering wedding
        welding wrapping armrest backrest footrest headrest forest
    """)
)
# Each group has the usual name first, and then its names in other datasets and in everyday use.
_SYNONYM_GROUPS = [
    group.split(", ")
    for group in (
        "airplane, aeroplane, plane, aircraft",
        "bicycle, bike",
        "cell phone, cellphone, mobile phone, phone, smartphone",
        "couch, sofa",
        "dining table, diningtable, table",
        "donut, doughnut",
        "fire hydrant, hydrant",
        "hair drier, hair dryer",
        "handbag, purse",
        "hot dog, hotdog",
        "motorcycle, motorbike",
        "person, human",
        "potted plant, pottedplant, houseplant",
        "refrigerator, fridge",
        "remote, remote control",
        "sports ball, ball",
        "tennis racket, racket",
        "tie, necktie",
        "tv, television, tvmonitor",
    )
]
_SYNONYMS = {name: group for group in _SYNONYM_GROUPS for name in group}
_HYPERNYMS = {
    noun: hypernym
    for hypernym, nouns in [
        ("person", "man woman boy girl child kid baby guy lady adult teenager player pedestrian"),
        ("dog", "puppy"),
        ("cat", "kitten"),
        ("car", "taxi suv"),
        ("cup", "mug"),
    ]
    for noun in nouns.split()
}
_KNOWN_NOUNS = frozenset([*map(singularize, NOUNS), *_SYNONYMS, *_HYPERNYMS])
_ANIMATE_NOUNS = frozenset(
    ["person", "dog", "cat", "horse", "cow", "bird"]
    + [noun for noun, hypernym in _HYPERNYMS.items() if hypernym in ("person", "dog", "cat")]
)


class NounMention(NamedTuple):
    noun: str  # In lower case and in the singular.
    span: Span


def strip_request_prefix(text: str) -> str:
    """Removes a prefix such as "find" or "a photo of", which does not describe the object."""
    return _REQUEST_PREFIX.sub("", text)


def normalize_noun(text: str) -> str:
    return singularize(" ".join(spans.split_words(text)))


def list_synonyms(noun: str) -> list[str]:
    return _SYNONYMS.get(noun, [])


def get_hypernym(noun: str) -> str | None:
    return _HYPERNYMS.get(noun)


@functools.lru_cache(_CACHE_SIZE)
def parse_bare_noun(text: str, vocabulary: frozenset[str]) -> str | None:
    """Returns "dog" for "find all the dogs", and None for a text that says more, as "red dog" does.

    `vocabulary` adds to the known nouns.
    """
    words = spans.split_words(strip_request_prefix(counts.remove_count(text.strip())))
    while words[1:] and words[0] in DETERMINERS:
        words.pop(0)
    if (noun := normalize_noun(" ".join(words))) in vocabulary | _KNOWN_NOUNS:
        return noun
    is_name = 0 < len(words) <= _MAX_NOUN_WORDS and _NON_NOUNS.isdisjoint(words)
    is_described = len(words) > 1 and (
        words[-1].endswith("ing") or not all(map(_is_compound_modifier, words[:-1]))
    )
    return noun if is_name and not (is_described or _has_verb(words)) else None


def _has_verb(words: list[str]) -> bool:
    """Returns True for a clause, such as "woman holds helmet" or "the woman smiles"."""
    return any(
        singularize(word) in _ANIMATE_NOUNS and next_word.endswith(("s", "ing"))
        for word, next_word in itertools.pairwise(words)
    )


def _find_subject_end(words: list[str]) -> int:
    """Returns the number of words before the first linking word, if an article starts them."""
    end = next((index for index, word in enumerate(words) if word in LINKING_WORDS), 0)
    end -= end > 2 and words[end - 1] in MODIFIERS  # As in "the camera left of the keyboard".
    return end if end > 1 and words[0] in DETERMINERS else 0


def _is_compound_modifier(word: str) -> bool:
    """Returns whether `word` may be part of a name, as "solar" is and "sleeping" is not."""
    return word not in _NON_NOUNS and word != "orange" and not _is_inflected(word)


def _is_inflected(word: str) -> bool:
    return word not in _NOMINAL_WORDS and bool(_INFLECTED_WORD.fullmatch(word))


@functools.lru_cache(_CACHE_SIZE)
def extract_nouns(text: str, span: Span, vocabulary: frozenset[str]) -> list[NounMention]:
    """Returns the nouns within `span`: the known ones, and the head of each other noun phrase.

    A noun that only modifies the next one, as in "baby elephant", is omitted.
    """
    text = spans.blank_brackets(text)
    all_word_spans = spans.find_word_spans(text)
    word_spans = all_word_spans[slice(*spans.find_word_range(all_word_spans, span))]
    words = [spans.normalize_text(text[slice(*word_span)]) for word_span in word_spans]
    [parse] = parser.load_parser(parser.SHIPPED)([text])
    phrase_starts = {
        end: start
        for start, end in parse.decode_phrases()
        if not positions.is_position_phrase(text, (start, end))
    }
    known_nouns = (vocabulary | _KNOWN_NOUNS | GENERIC_NOUNS) - (_NON_NOUNS - vocabulary)
    mentions, end = list[NounMention](), len(words)
    while end:
        nouns = {
            start: singularize(" ".join(words[start:end]))
            for start in range(max(end - _MAX_NOUN_WORDS, 0), end)
        }
        end_offset, head = word_spans[end - 1][1], words[end - 1]
        compound_starts = [
            start
            for start in nouns
            if word_spans[start][0] >= phrase_starts.get(end_offset, end_offset)
            and head not in _NON_NOUNS
            and not (head.endswith("est") and _is_inflected(head))
            and all(map(_is_compound_modifier, words[start : end - 1]))
        ]
        # An open-vocabulary detector tells a washing machine from other machines.
        nominal_starts = [
            x for x in compound_starts if words[x] in _NOMINAL_WORDS and not vocabulary
        ]
        known_starts = [start for start, noun in nouns.items() if noun in known_nouns]
        starts = sorted(known_starts + nominal_starts) if known_starts else compound_starts
        if starts and _has_verb(words[starts[0] : end]):
            starts = []
        is_modifier = bool(mentions) and text[end_offset : mentions[0].span[0]] == " "
        if starts and not is_modifier:
            mentions.insert(
                0, NounMention(nouns[starts[0]], (word_spans[starts[0]][0], end_offset))
            )
        end = min(starts, default=end - 1)
    # The subject may be a word that is no noun elsewhere, as in "the camera next to the keyboard".
    subject_end = _find_subject_end(words)
    if subject_end and not any(x.span[0] < word_spans[subject_end - 1][1] for x in mentions):
        subject = NounMention(singularize(words[subject_end - 1]), word_spans[subject_end - 1])
        mentions.insert(0, subject)
    # "One" stands for another noun if it follows that noun, or is followed by "of".
    return [
        mention
        for index, mention in enumerate(mentions)
        if mention.noun != "one" or not (index or text[mention.span[1] :].startswith(" of "))
    ]
