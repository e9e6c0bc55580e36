"""Character spans of words and bracketed phrases, which leave the input text intact."""

import bisect
import functools
import re
import unicodedata

from grounding_jax.errors import GroundingError

Span = tuple[int, int]

_MAX_CHARACTERS = 2_000
MAX_PHRASES = 128
_NORMALIZATION_CACHE_SIZE = 4_096  # Encoding one text normalises each of its words several times.

# A run of letters, digits and accents, or one symbol such as an emoji.
_WORD_PATTERN = re.compile(r"[\w\u0300-\u036f]+|[^\s!-~\u2010-\u2027]")
_ENGLISH_FUNCTION_WORDS = {
    "the",
    "an",
    "of",
    "on",
    "with",
    "and",
    "is",
    "at",
    "to",
    "left",
    "right",
}
_NON_ENGLISH_ARTICLES = {
    *_WORD_PATTERN.findall("le la les un une du der die das ein eine el los una il het een uma")
}


def validate_text(text: str) -> str:
    if not text.strip():
        raise GroundingError("the text is empty")
    if len(text) > _MAX_CHARACTERS:
        raise GroundingError(
            f"the text has {len(text):,} characters, past the limit of {_MAX_CHARACTERS:,}"
        )
    if re.search("[\ud800-\udfff]", text):
        raise GroundingError(f"the text {text!r:.60} is not valid UTF-8")
    return text


def find_word_spans(text: str) -> list[Span]:
    return [match.span() for match in _WORD_PATTERN.finditer(text)]


def split_words(text: str) -> list[str]:
    return list(map(normalize_text, _WORD_PATTERN.findall(text)))


def find_word_range(word_spans: list[Span], span: Span) -> Span:
    """Returns the index range of the words that `span` overlaps, with an exclusive end."""
    first = bisect.bisect_right(word_spans, span[0], key=lambda word: word[1])
    return first, max(first, bisect.bisect_left(word_spans, span[1], key=lambda word: word[0]))


@functools.lru_cache(_NORMALIZATION_CACHE_SIZE)
def normalize_text(text: str) -> str:
    """Returns `text` in Unicode NFC and lower case, with its whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


def trim_span(text: str, span: Span) -> Span:
    """Returns `span` without leading and trailing whitespace."""
    substring = text[span[0] : span[1]]
    start = span[0] + len(substring) - len(substring.lstrip())
    return start, start + len(substring.strip())


def find_bracketed_spans(text: str) -> list[Span]:
    """Returns the spans inside square brackets."""
    matches = list(re.finditer(r"\[([^\[\]]*)\]", text))
    if text.count("[") + text.count("]") != 2 * len(matches):
        raise GroundingError(f"square brackets must come in pairs, and not nest: {text!r:.80}")
    if any(not match[1].strip() for match in matches):
        raise GroundingError(f"a pair of square brackets is empty: {text!r:.80}")
    return [trim_span(text, match.span(1)) for match in matches]


def blank_brackets(text: str) -> str:
    """Replaces square brackets with spaces, so that every character keeps its offset."""
    return text.replace("[", " ").replace("]", " ")


def is_probably_english(text: str) -> bool:
    """Returns False for a non-Latin script, or foreign articles with no English function word."""
    letters = () if text.isascii() else filter(str.isalpha, text)
    letter_names = [unicodedata.name(letter, "") for letter in letters]
    is_latin = 2 * sum(name.startswith("LATIN") for name in letter_names) >= len(letter_names)
    words = set(split_words(text))
    return is_latin and bool(words & _ENGLISH_FUNCTION_WORDS or not words & _NON_ENGLISH_ARTICLES)


def is_single_line(name: str) -> bool:
    """Returns whether `name` is valid in a text file or XML. Any Unicode space is allowed."""
    return all(
        character.isprintable() or unicodedata.category(character) in ("Zs", "Cf")
        for character in name
    )
