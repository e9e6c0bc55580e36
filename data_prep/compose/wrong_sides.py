"""Generates hard negatives by swapping "left" and "right" in an expression that people wrote.

A model would otherwise learn that a side only selects among objects, and never rules one out.
"""

import re
from collections.abc import Iterator

from grounding_jax.formats.annotations import AnnotatedPhrase, AnnotatedSentence, Record

from . import contradictions, layout

_MIN_CENTRE_OFFSET = 0.1  # From the image's centre, as a fraction of its width.
_SIDE_WORD = re.compile(r"(?i)\b(left|right)\b")
# Elsewhere the word may be about another object, as in "left of the cup" or "raising left hand".
_LOCATION = re.compile(
    r"(?i)^(the )?(left|right) (?!of\b)|\b(on|at|to)( the)? (left|right)( side)?\.?$"
)


def generate_negatives(record: Record) -> Iterator[AnnotatedSentence]:
    """Yields at most one `absent` sentence for each object that is clearly on one side."""
    texts_by_object = contradictions.group_expressions(record)
    for obj, texts in texts_by_object.items():
        offset = obj.get_centre(0) - 0.5
        side, other_side = ("left", "right") if offset < 0 else ("right", "left")
        for text in texts if abs(offset) >= _MIN_CENTRE_OFFSET else ():
            is_location = _SIDE_WORD.findall(text.lower()) == [side] and _LOCATION.search(text)
            if is_location and _excludes_peers(text, obj, texts_by_object):
                swapped_text = _SIDE_WORD.sub(other_side, text)
                phrase = AnnotatedPhrase(
                    span=(0, len(swapped_text)), types=["false_side"], absent=True
                )
                yield AnnotatedSentence(text=swapped_text, phrases=[phrase])
                break


def _excludes_peers(
    text: str, target: layout.Thing, texts_by_object: dict[layout.Thing, list[str]]
) -> bool:
    """Returns whether an attribute in `text` rules out every other object of the category."""
    peer_texts = [
        " ".join(texts)
        for obj, texts in texts_by_object.items()
        if obj.label == target.label and obj != target
    ]
    return bool(peer_texts) and all(
        contradictions.has_conflicting_attribute(text, peer_text) for peer_text in peer_texts
    )
