"""Distinguishes position phrases from objects: "on the left" has no box, and "a red top" has."""

from grounding_jax.text import spans
from grounding_jax.text.spans import Span


def _make_word_set(text: str) -> set[str]:
    return set(spans.split_words(text))


_SIDE_WORDS = _make_word_set("left right leftmost rightmost")  # These never denote objects.
# These denote objects in "his back" and "a top", and positions after a preposition.
_POSITION_WORDS = _make_word_set(
    "top bottom middle center centre front back rear foreground background distance"
)
# These denote positions if the phrase has no other content word: "on the side".
_CORNER_WORDS = _make_word_set("side corner")
_PREPOSITIONS = _make_word_set("on in at to from toward towards near into")
_ARTICLES = _make_word_set("the")
_POSSESSIVES = _make_word_set("his her its their my your our")
_FILLER_WORDS = _make_word_set(
    "far very extreme upper lower hand side edge corner most half part end"
)
_IMAGE_WORDS = _make_word_set("of this photo photograph picture image frame shot")


def is_position_phrase(caption: str, span: Span) -> bool:
    words = spans.split_words(caption[slice(*span)])
    preceding_words = [
        word for word in spans.split_words(caption[: span[0]])[-3:] if word not in _ARTICLES
    ]
    content_words = (
        set(words) - _ARTICLES - _FILLER_WORDS - (_IMAGE_WORDS if "of" in words else set())
    )
    if content_words & _SIDE_WORDS:  # "His left hand" is an object; "the left hand side" is not.
        return content_words <= _SIDE_WORDS | _POSITION_WORDS | _POSSESSIVES and words[-1] != "hand"
    is_position = (
        content_words <= _POSITION_WORDS if content_words else bool(_CORNER_WORDS & set(words))
    )
    return is_position and bool({*preceding_words[-1:]} & _PREPOSITIONS)
