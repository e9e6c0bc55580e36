"""Removes the count from a query such as "three stools".

The models score each object independently, and no single object matches "three stools".
"""

import itertools
import re

from grounding_jax.text import spans
from grounding_jax.text.nouns import DETERMINERS, LINKING_WORDS, pluralize, singularize

_NUMBER = (
    r"(\d+(,\d{3})*|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve"
    r"|(thir|four|fif|six|seven|eigh|nine)teen|(twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|dozen|hundred|thousand)"
)
_COUNT = re.compile(
    r"(((find|show me|where are|are there|there are|an? (photo|picture|image) of|all|of|the|these"
    r"|those|a|half|about|around|exactly|at least|at most|over|more than|up to)\s+)*)"
    rf"({_NUMBER}((-|\s+((and|or|to)\s+)?){_NUMBER})*|both|several|many|few|multiple|numerous"
    r"|couple|(pairs?|trio|lots?|dozens|hundreds|thousands)(?=\s+of\s))"
    r"(\s+pairs(?=\s+of\s))?(\s+of)?(\s+(the|these|those))?\s+",
    re.IGNORECASE,
)
# Before one of these a number is a measurement, as in "2 liter bottles".
_UNITS = frozenset(
    spans.split_words("""
        year month week day hour inch foot mm cm meter metre ml liter litre gallon oz ounce pound lb
        gram kg ton cent dollar euro volt watt pin door wheel seat story storey way piece
    """)
)


def remove_count(query: str) -> str:
    """Returns `query` without a leading count, if its subject is plural, and else unchanged."""
    if not (match := _COUNT.match(query)):
        return query
    if re.search(r"(?i)(^|\s)one\s+of\s", match[0]):  # It selects one object.
        return query
    remainder = query[match.end() :]
    words = spans.split_words(remainder)
    subject = list(itertools.takewhile(lambda word: word not in LINKING_WORDS | DETERMINERS, words))
    if not any(map(_is_plural, subject)) or subject[0] in _UNITS:
        return query
    return remainder


def _is_plural(word: str) -> bool:
    return singularize(word) != word or pluralize(word) == word
