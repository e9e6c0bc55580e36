"""Generates negative captions, by replacing one phrase with a phrase from another image.

The absence of the new object is unverified, and rests on one of three heuristics. The object is
rare, and no caption of the image mentions it. Or it is a person or an animal, and no caption of the
image has any. Or it is the same object in a colour that the captions contradict.
"""

import collections
import random
from collections.abc import Iterable, Iterator

from grounding_jax.formats.annotations import AnnotatedPhrase, AnnotatedSentence, Record
from grounding_jax.text import spans

from . import claims, sentences
from .claims import CaptionFacts, Claim

# A noun in a larger fraction of the images, such as "shirt", is often present but unmentioned.
_MAX_IMAGE_FRACTION = 0.02
# Body parts and scenes are also often unmentioned, and many nouns describe one person or animal.
_UNSWAPPABLE_TYPES = {"people", "animals", "bodyparts", "scene", "notvisual"}
_ANIMATE_TYPES = ("people", "animals")  # If present, at least one of five captions has them.
_MAX_COLOUR_ATTEMPTS = 20  # Captions with many colours may contradict none of the samples.

PhrasePools = dict[tuple[str, bool], list[str]]  # Keyed by (phrase type, is_training).
# Keyed by (noun, is_training). Duplicates are kept, so sampling follows the caption frequencies.
ColourClaimPools = dict[tuple[str, bool], list[Claim]]


def collect_replacement_phrases(records: Iterable[Record]) -> PhrasePools:
    """Returns the phrases of `records` that name a rare object, a person or an animal."""
    pools, image_counts, record_count = collections.defaultdict(set), collections.Counter[str](), 0
    for record in records:
        swappable = [
            (caption.text[slice(*phrase.span)], phrase)
            for caption in record.sentences
            for phrase in _list_swappable_phrases(caption)
        ]
        for text, phrase in swappable:
            pools[_get_pool_key(phrase, record)].add(spans.normalize_text(text))
        image_counts.update({_stem_last_word(text) for text, _ in swappable})
        record_count += 1
        for caption in record.sentences:
            for phrase in (
                phrase
                for phrase in caption.effective_phrases
                if phrase.boxes and _get_pool_key(phrase, record)[0] in _ANIMATE_TYPES
            ):
                pools[_get_pool_key(phrase, record)].add(
                    spans.normalize_text(caption.text[slice(*phrase.span)])
                )
    max_image_count = max(1, _MAX_IMAGE_FRACTION * record_count)
    return {
        key: sorted(
            text
            for text in texts
            if image_counts[_stem_last_word(text)] <= max_image_count or key[0] in _ANIMATE_TYPES
        )
        for key, texts in pools.items()
    }


def generate_swapped_captions(
    record: Record, pools: PhrasePools, count: int, rng: random.Random
) -> Iterator[AnnotatedSentence]:
    """Yields up to `count` captions of `record`, each with one phrase swapped for a rare object.

    Also yields one for each of people and animals that no caption has. The new phrase is absent.
    """
    candidates = [
        (caption, phrase)
        for caption in record.sentences
        for phrase in _list_swappable_phrases(caption)
    ]
    caption_stems = {
        _stem_last_word(word)
        for caption in record.sentences
        for word in spans.split_words(caption.text)
    }
    for caption, phrase in rng.sample(candidates, min(count, len(candidates))):
        pool = pools.get(_get_pool_key(phrase, record))
        if pool and _stem_last_word(text := rng.choice(pool)) not in caption_stems:
            yield _replace_phrase(caption, phrase, text, "swapped")
    phrase_types = {
        phrase_type
        for caption in record.sentences
        for phrase in caption.effective_phrases
        for phrase_type in phrase.types
    }
    for animate_type in (
        phrase_type
        for phrase_type in _ANIMATE_TYPES
        if count and candidates and phrase_type not in phrase_types
    ):
        if pool := pools.get((animate_type, record.split == "train")):
            yield _replace_phrase(
                *rng.choice(candidates), rng.choice(pool), f"swapped_{animate_type}"
            )


def collect_colour_claims(records: Iterable[Record]) -> ColourClaimPools:
    """Returns the claims in `records` that state an object's colour."""
    pools = collections.defaultdict(list)
    for record in records:
        for _, _, claim in _iter_colour_claims(record):
            pools[claim.object_noun, record.split == "train"].append(claim)
    return pools


def generate_recoloured_captions(
    record: Record, pools: ColourClaimPools, count: int, rng: random.Random
) -> Iterator[AnnotatedSentence]:
    """Yields up to `count` captions of `record`, each with one object in a wrong colour."""
    if not count:
        return
    candidates, facts = list(_iter_colour_claims(record)), CaptionFacts.from_record(record)
    for caption, phrase, claim in rng.sample(candidates, min(count, len(candidates))):
        sampled = rng.choices(
            pools[claim.object_noun, record.split == "train"], k=_MAX_COLOUR_ATTEMPTS
        )
        if false_claim := next(filter(facts.contradicts_claim, sampled), None):
            has_article = spans.split_words(caption.text[slice(*phrase.span)])[0] in ("a", "an")
            text = sentences.add_article(false_claim.text) if has_article else false_claim.text
            yield _replace_phrase(caption, phrase, text, "recoloured")


def _iter_colour_claims(
    record: Record,
) -> Iterator[tuple[AnnotatedSentence, AnnotatedPhrase, Claim]]:
    for caption in record.sentences:
        for phrase in caption.effective_phrases:
            if claim := claims.extract_colour_claim(caption, phrase):
                yield caption, phrase, claim


def _list_swappable_phrases(caption: AnnotatedSentence) -> list[AnnotatedPhrase]:
    phrases = caption.phrases or []
    if len(phrases) < 2 or any(phrase.mentions for phrase in phrases):
        return []
    return [
        phrase for phrase in phrases if phrase.boxes and not _UNSWAPPABLE_TYPES & set(phrase.types)
    ]


def _get_pool_key(phrase: AnnotatedPhrase, record: Record) -> tuple[str, bool]:
    return "".join(phrase.types[:1]), record.split == "train"


def _stem_last_word(text: str) -> str:
    return "".join(spans.split_words(text)[-1:]).removesuffix("s")


def _replace_phrase(
    caption: AnnotatedSentence, old_phrase: AnnotatedPhrase, replacement: str, phrase_type: str
) -> AnnotatedSentence:
    start, end = old_phrase.span
    length_change, phrases = len(replacement) - (end - start), []
    for phrase in caption.effective_phrases:
        if phrase is old_phrase:
            span = start, end + length_change
            phrases.append(AnnotatedPhrase(span=span, types=[phrase_type], absent=True))
        elif phrase.span[1] <= start:
            phrases.append(phrase)
        elif phrase.span[0] >= end:
            span = phrase.span[0] + length_change, phrase.span[1] + length_change
            phrases.append(phrase.model_copy(update={"span": span}))
    text = caption.text[:start] + replacement + caption.text[end:]
    return AnnotatedSentence(text=text, phrases=phrases)
