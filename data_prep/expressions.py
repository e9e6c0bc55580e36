"""Extracts referring expressions from grounded captions, to train on long expressions."""

import itertools
import re
from collections.abc import Iterator, Sequence

from grounding_jax.formats.annotations import (
    AnnotatedMention,
    AnnotatedPhrase,
    AnnotatedSentence,
    Record,
)

_FOLLOWING_PHRASE_COUNTS = (2, 1, 3, 0)  # Successive expressions cycle through these.
_DETERMINER = re.compile(r"((an?|the|his|her|its|their|one|another|some) +(?=\S))?", re.IGNORECASE)


def convert_captions(record: Record) -> Record:
    """Returns a copy of `record` with referring expressions instead of captions.

    Each phrase with one box starts an expression, which extends over the following phrases.
    """
    return record.model_copy(update={"sentences": list(_iter_expressions(record.sentences))})


def extract_expression(
    caption: AnnotatedSentence, phrases: Sequence[AnnotatedPhrase]
) -> AnnotatedSentence:
    """Returns the text of `caption` that spans `phrases`, with the first phrase as the target.

    The mentions are in reverse phrase order, and are set only if every phrase has one box.
    """
    target, start = phrases[0], phrases[0].span[0]
    text = caption.text[start : phrases[-1].span[1]]
    expression = AnnotatedPhrase(span=(0, len(text)), boxes=target.boxes, types=target.types)
    if all(len(phrase.boxes) == 1 for phrase in phrases):
        expression.mentions = [
            AnnotatedMention(
                span=(
                    phrase.span[1] - start - len(strip_determiner(caption, phrase)),
                    phrase.span[1] - start,
                ),
                box=phrase.boxes[0],
            )
            for phrase in reversed(phrases)
        ]
    return AnnotatedSentence(text=text, phrases=[expression])


def strip_determiner(caption: AnnotatedSentence, phrase: AnnotatedPhrase) -> str:
    """Returns the text of `phrase` without a leading determiner such as "a" or "his"."""
    return _DETERMINER.sub("", caption.text[slice(*phrase.span)], count=1)


def _iter_expressions(captions: list[AnnotatedSentence]) -> Iterator[AnnotatedSentence]:
    following_counts = itertools.cycle(_FOLLOWING_PHRASE_COUNTS)
    for caption in captions:
        phrases = caption.effective_phrases
        for index, target in enumerate(phrases):
            if len(target.boxes) == 1:
                yield extract_expression(
                    caption, phrases[index : index + 1 + next(following_counts)]
                )
