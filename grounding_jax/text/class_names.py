"""Converts a dataset's spelling of a class name to a query, and tokenizes names for matching."""

import collections
import re
from collections.abc import Iterable

from grounding_jax.text import spans
from grounding_jax.text.nouns import LINKING_WORDS, MODIFIERS
from grounding_jax.text.spans import Span

# Pascal VOC writes these without their space.
_VOC_COMPOUNDS = {
    "diningtable": "dining table",
    "pottedplant": "potted plant",
    "tvmonitor": "tv monitor",
}
_QUALIFIED_NAME = re.compile(r"([^()]+) \(([^()]+)\)( [^()]+)?")
_PREPOSITION_PREFIX = re.compile(r"(?i)^(.* )?(for|of|at|on) ((an?|the) )?")
_SYNONYMS = re.compile(r"([^\W\d_][\w '-]+[^\W\d_]|tv)(/[^\W\d_][\w '-]+)+", re.IGNORECASE)
# Symbols are part of a token, as in "CD4+". Punctuation and a hyphen inside a word separate tokens.
_TOKEN = re.compile(r"""(?:[^\s_.,;:!?'"`()\[\]{}/\u2014-\u2027-]|(?<![^\W_])-|-(?![^\W_]))+""")
_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"))


def make_query(class_name: str) -> str:
    """Returns the English noun phrase for `class_name`, as LVIS, VOC or Open Images spells it.

    A qualifier in parentheses becomes a modifier, because the models treat the last noun as the
    object: "mouse_(computer_equipment)" gives "computer equipment mouse".
    """
    query = _replace_underscores(class_name)
    if match := _QUALIFIED_NAME.fullmatch(query):
        query = _apply_qualifier(match[1], match[2].strip(), (match[3] or "").strip())
    if (match := _SYNONYMS.fullmatch(query)) and spans.split_words(match[1])[-1] not in MODIFIERS:
        query = match[1]
    return _VOC_COMPOUNDS.get(query.lower(), query)


def make_queries(class_names: Iterable[str]) -> dict[str, str]:
    """Maps each of `class_names` to its query, without merging distinct classes.

    Names that `make_query` would conflate, such as "helmet/head" and "helmet/hand", stay whole.
    """
    plain_names = {name: _replace_underscores(name) for name in class_names}
    name_counts = collections.Counter(map(make_query, set(plain_names.values())))
    return {
        name: query if name_counts[query := make_query(name)] == 1 else plain_name
        for name, plain_name in plain_names.items()
    }


def _replace_underscores(class_name: str) -> str:
    return " ".join(class_name.replace("_", " ").split())


def _apply_qualifier(noun: str, qualifier: str, suffix: str) -> str:
    """Joins the parts of "noun (qualifier) suffix". `qualifier` and `suffix` may be empty."""
    if suffix:  # In LVIS it is a synonym: "monitor (computer equipment) computer monitor".
        return suffix if suffix.endswith(noun) else f"{noun} {qualifier} {suffix}"
    modifier = _PREPOSITION_PREFIX.sub("", qualifier)
    first_word, _, remainder = qualifier.lower().partition(" ")
    is_participle = first_word.endswith("ing") and bool(remainder)
    if is_participle or first_word in (LINKING_WORDS | {"no"}) - {"at", "of", "on"}:
        return f"{noun} {qualifier}"
    return f"{modifier} {noun}".strip()


def tokenize_name(name: str) -> tuple[list[Span], tuple[str, ...]]:
    """Returns the spans and the case-folded tokens of `name`, or of a text that contains names."""
    matches = list(_TOKEN.finditer(name.translate(_DASHES)))
    return [match.span() for match in matches], tuple(
        spans.normalize_text(match[0]) for match in matches
    )
