"""`Wording`, a set of sentence templates, and helpers for writing templates.

A template has alternatives, as in (a|b), and slots. {x} and {xs} are the target's noun, {a} and {b}
its anchors, {nth} an ordinal, and {the} the article, which a fragment omits.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

Templates = Sequence[str]


class Wording(NamedTuple):
    predicates: Mapping[str, Templates]  # By relation. Each completes "the cup that is ...".
    phrases: Mapping[str, Templates]  # Whole noun phrases, for the relations that have them.
    structures: Templates  # Noun phrases, made of a {predicate} or a {phrase}.
    plain_structures: Templates
    negations: Templates
    frames: Mapping[str, Templates]  # By form. Each wraps the noun phrase {it}.
    clauses: Mapping[str, Templates]  # By form. Whole sentences, made of a {predicate}.
    synonyms: Mapping[str, Sequence[str]]

    def exclude_synonyms(self, labels: Collection[str]) -> "Wording":
        """Returns a copy without the synonyms that are in `labels`, the image's object labels."""
        synonyms = {
            label: [word for word in self.synonyms[label] if word not in labels] or [label]
            for label in self.synonyms
        }
        return self._replace(synonyms=synonyms)


ORDINALS = (["first"], ["second", "second", "2nd"], ["third", "third", "3rd"], ["fourth", "4th"])
HORIZONTAL_SIDES, VERTICAL_SIDES = ("left", "right"), ("top", "bottom")


def expand_sides(name: str, sides: Sequence[str], *templates: str) -> dict[str, list[str]]:
    """Returns `templates` for each of `sides`, with SIDE and OTHER (its opposite) substituted."""
    return {
        name.replace("SIDE", side): [
            template.replace("SIDE", side).replace("OTHER", opposite) for template in templates
        ]
        for side, opposite in (sides, sides[::-1])
    }


def format_alternatives(comma_separated: str) -> str:
    """Converts "a, b" to the template alternatives "(a|b)"."""
    return f"({'|'.join(alternative.strip() for alternative in comma_separated.split(','))})"
