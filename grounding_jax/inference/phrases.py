"""Phrase extraction: parses input text into a `Sentence` with the spans to ground."""

import logging

from grounding_jax.errors import GroundingError
from grounding_jax.features.scene import Phrase, Sentence
from grounding_jax.text import class_lists, positions, spans
from grounding_jax.text.parser import parser as phrase_parser
from grounding_jax.text.parser import verbs
from grounding_jax.text.spans import Span

_MAX_NAME_WORDS = 4  # The maximum word count of an item in a class list.
_MAX_UNPARSED_NAME_WORDS = 2  # Items up to this length, such as "remote control", skip the parser.

log = logging.getLogger(__name__)


def parse_sentence(text: str, *, caption: bool, parser: str = "") -> Sentence:
    """Validates `text`, and marks its phrases.

    Args:
        text: A referring expression or a caption.
        caption: If False, the whole text is one phrase. If True, the phrases are those in square
            brackets, or else those that the parser extracts, or else the whole text.
        parser: The phrase parser to load. Defaults to the shipped one.

    Raises:
        GroundingError: If `text` is not a valid string, or has more than `MAX_PHRASES` phrases.
    """
    if not isinstance(text, str):
        raise GroundingError(f"the text must be one string, not {type(text).__name__}")
    phrase_spans = [spans.trim_span(spans.validate_text(text), (0, len(text)))]
    if caption:
        phrase_spans = (
            spans.find_bracketed_spans(text)
            or _extract_object_phrases(text, parser or phrase_parser.SHIPPED)
            or phrase_spans
        )
    elif "[" in text and "]" in text:
        log.warning("square brackets mark phrases only in a caption; this is one expression")
    if len(phrase_spans) > spans.MAX_PHRASES:
        raise GroundingError(
            f"the text has {len(phrase_spans)} phrases, past the limit of {spans.MAX_PHRASES}"
        )
    return Sentence(text, [Phrase(span, [], [], None) for span in phrase_spans], None)


def _extract_object_phrases(caption: str, parser: str) -> list[Span]:
    """Returns the parser's phrase spans, excluding those that only describe a position."""
    item_spans, phrase_spans = _split_list_items(caption), []
    for start, end in item_spans or [(0, len(caption))]:
        segment = caption[start:end]
        is_name = item_spans and len(spans.find_word_spans(segment)) <= _MAX_UNPARSED_NAME_WORDS
        parsed_spans = (
            [] if is_name else phrase_parser.load_parser(parser)([segment])[0].decode_phrases()
        )
        segment_spans = [
            verbs.trim_trailing_verb(caption, (start + phrase_start, start + phrase_end))
            for phrase_start, phrase_end in parsed_spans
        ]
        phrase_spans += segment_spans or [(start, end)] * bool(item_spans)
    return [span for span in phrase_spans if not positions.is_position_phrase(caption, span)]


def _split_list_items(caption: str) -> list[Span]:
    """Returns the item spans of a class list such as "cat . remote control .", or else []."""
    item_spans = class_lists.split_class_list(caption)
    max_word_count = max(len(spans.find_word_spans(caption[slice(*span)])) for span in item_spans)
    return item_spans if len(item_spans) > 1 and max_word_count <= _MAX_NAME_WORDS else []
