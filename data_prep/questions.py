"""Converts Flickr30K's captions into user-style queries, for `--as-questions`."""

import collections
import random
import re
from collections.abc import Iterator

from grounding_jax.formats.annotations import (
    AnnotatedMention,
    AnnotatedPhrase,
    AnnotatedSentence,
    Box,
    Record,
)
from grounding_jax.text.nouns import MODIFIERS, singularize
from grounding_jax.text.spans import normalize_text

from . import caption_regions, expressions
from .caption_regions import NON_NOUNS, NamedPhrase
from .compose import sentences
from .compose.held_out_wording import HOLDOUT_WORDING
from .compose.training_wording import TRAINING_WORDING

_HYPERNYMS = {"people": "person", "animals": "animal"}  # Each matches its whole phrase type.
_MAX_TRUNCATED_CAPTIONS = 3  # Of an image's five captions, which are mostly redundant.
_MAX_NAME_WORDS = 3  # As in "ice cream cone".
# The most frequent ones in Flickr30K's captions, matched by suffix or as whole words.
_ADJECTIVE_OR_NUMBER = re.compile(
    r"\W|\d|..(ed|ing|ful|ish|ian|an|ous|[^ae]y|est|less)$|^(one|two|three|four|five|six|seven|eight"
    r"|nine|ten|several|many|few|some|both|of|and|older|younger|male|female|adult|teenage|plaid|gold"
    r"|maroon|navy|khaki|teal|neon|camouflage|floral|chinese|japanese|giant|nice|high|same)$"
)
_FORMS = ("question", "question", "request", "request", "sentence")


def convert_captions(record: Record) -> Record:
    """Returns a copy of `record` with queries instead of captions, and with labelled regions."""
    rng = random.Random(str(record.id))
    named_phrases = caption_regions.list_named_phrases(record)
    queries = [
        *_generate_name_queries(named_phrases, record.split, rng),
        *_generate_plural_queries(named_phrases, rng),
        *_generate_subject_queries(record.sentences, rng),
    ]
    regions = caption_regions.build_regions(named_phrases)
    return record.model_copy(update={"sentences": queries, "regions": regions})


def _generate_name_queries(
    named_phrases: list[NamedPhrase], split: str, rng: random.Random
) -> Iterator[AnnotatedSentence]:
    """Yields queries for each object that a noun identifies uniquely.

    The train split samples half of each object's variants. It also gets every description of
    clothing with no surrounding sentence: RefCOCO's annotators use those words for the wearer,
    whereas a user means the clothing.
    """
    boxes_by_noun, names_by_box = collections.defaultdict(set), collections.defaultdict(list)
    for named_phrase in named_phrases:
        boxes_by_noun[singularize(named_phrase.noun)].update(named_phrase.phrase.boxes)
        if hypernym := _HYPERNYMS.get(named_phrase.phrase.types[0]):
            boxes_by_noun[hypernym].update(named_phrase.phrase.boxes)
    for named_phrase in named_phrases:
        is_unique = (
            len(boxes_by_noun[singularize(named_phrase.noun)])
            == len(named_phrase.phrase.boxes)
            == 1
        )
        if is_unique and named_phrase.noun not in NON_NOUNS:
            names_by_box[named_phrase.phrase.boxes[0]].append(named_phrase)
    for box, names in names_by_box.items():
        named_phrase, form = rng.choice(names), rng.choice(_FORMS)
        variants = [("noun", named_phrase.noun, ""), ("noun_in_request", named_phrase.noun, form)]
        if " " in named_phrase.text:
            variants += [
                ("description", named_phrase.text, ""),
                ("description_in_request", named_phrase.text, form),
            ]
        if split == "train":
            variants = rng.sample(variants, len(variants) // 2)
        for phrase_type, text, variant_form in variants:
            yield _build_query(
                text, box, [phrase_type, *named_phrase.phrase.types[:1]], variant_form, split, rng
            )
    for named_phrase in named_phrases if split == "train" else ():
        if (
            named_phrase.phrase.types[0] == "clothing"
            and " " in named_phrase.text
            and len(named_phrase.phrase.boxes) == 1
        ):
            yield _build_query(
                named_phrase.text, named_phrase.phrase.boxes[0], ["description"], "", split, rng
            )


def _generate_plural_queries(
    named_phrases: list[NamedPhrase], rng: random.Random
) -> Iterator[AnnotatedSentence]:
    """Yields at most one query: the unchanged text of a phrase that has one box per object."""
    plurals = [
        plural
        for plural in named_phrases
        if len(plural.phrase.boxes) > 1 and plural.noun not in NON_NOUNS
    ]
    for plural in rng.sample(plurals, min(len(plurals), 1)):
        span = 0, len(plural.text)
        phrase = AnnotatedPhrase(
            span=span,
            boxes=plural.phrase.boxes,
            types=["written_plural"],
            bare_name=_extract_bare_name(plural.text),
        )
        yield AnnotatedSentence(text=plural.text, phrases=[phrase])


def _build_query(
    name: str, box: Box, types: list[str], form: str, split: str, rng: random.Random
) -> AnnotatedSentence:
    name_segment = sentences.Segment(name)
    segments = [name_segment]
    if form:
        wording = TRAINING_WORDING if split == "train" else HOLDOUT_WORDING
        segments = sentences.wrap_noun_phrase(
            [sentences.Segment("the "), name_segment], form, wording, rng
        )
    name_index = next(index for index, segment in enumerate(segments) if segment is name_segment)
    start = sum(len(segment.text) for segment in segments[:name_index])
    text = "".join(segment.text for segment in segments)
    mention = AnnotatedMention(span=(start, start + len(name)), box=box)
    phrase = AnnotatedPhrase(
        span=(0, len(text)),
        boxes=[box],
        types=types,
        mentions=[mention],
        bare_name=_extract_bare_name(name),
    )
    return AnnotatedSentence(text=text, phrases=[phrase])


def _extract_bare_name(text: str) -> str:
    """Returns the singular of a noun or compound ("tennis ball"), or else "" ("yellow ball")."""
    *modifiers, _ = normalize_text(text).split()
    is_name = len(modifiers) < _MAX_NAME_WORDS and all(map(_is_compound_modifier, modifiers))
    return singularize(normalize_text(text)) if is_name else ""


def _is_compound_modifier(word: str) -> bool:
    return word not in MODIFIERS | NON_NOUNS and not _ADJECTIVE_OR_NUMBER.search(word)


def _generate_subject_queries(
    captions: list[AnnotatedSentence], rng: random.Random
) -> Iterator[AnnotatedSentence]:
    """Truncates sampled captions after their second or third phrase; the first is the target."""
    usable = [
        caption
        for caption in captions
        if len(caption.effective_phrases) > 1 and len(caption.effective_phrases[0].boxes) == 1
    ]
    for caption in rng.sample(usable, min(len(usable), _MAX_TRUNCATED_CAPTIONS)):
        sentence = expressions.extract_expression(
            caption, caption.effective_phrases[: rng.choice((2, 2, 3))]
        )
        sentence.effective_phrases[0].types = ["caption"]
        yield sentence
