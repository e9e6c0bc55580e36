"""Converts one row's attention arrays to the fields of a `Trace`."""

import numpy as np

from grounding_jax.models.legacy.dga_beliefs.reading import NAME, PLACE
from grounding_jax.ops.nms import NO_BOX
from grounding_jax.results import Check, LogitTerm, Step, TermSource


def steps(attention: dict[str, np.ndarray], words: int, regions: int) -> tuple[Step, ...]:
    """Returns the steps that ran. They have no gates, edge types or weight per edge."""
    return tuple(
        Step(
            word_weights=attention["roles"][step, :, :words].mean(0),
            node_weights=attention["belief"][step, :regions],
            name_weights=attention["roles"][step, NAME, :words],
            place_weights=attention["roles"][step, PLACE, :words],
            matches=attention["match"][step, :regions],
        )
        for step in np.flatnonzero(attention["runs"] > 0)
    )


def extract_terms(
    attention: dict[str, np.ndarray], word_count: int, region_count: int
) -> tuple[LogitTerm, ...]:
    """Returns the addends of the logits, or none for a model without a verifier."""
    if "verifier_terms" not in attention:
        return ()
    head_logits, attention_logits, *word_logits = attention["verifier_terms"][:, :region_count]
    optional_sources: dict[str, TermSource] = {"glance": "features", "change": "crop"}
    return (
        LogitTerm("head", 0, head_logits),
        LogitTerm("attention", 0, attention_logits),
        *(LogitTerm("word", 0, word_logits[index], index) for index in range(word_count)),
        *(
            LogitTerm(source, 0, attention[key][:region_count])
            for key, source in optional_sources.items()
            if key in attention
        ),
    )


def kind(attention: dict[str, np.ndarray], words: int) -> range | None:
    """Returns the words of a bare name. The namer scores such a text, and the steps do not."""
    if not words or attention.get("is_bare", 0) <= 0:
        return None
    head = int(attention["is_head"][:words].argmax())
    return range(max(head - int(attention["is_paired"][head] > 0), 0), head + 1)


def check(attention: dict[str, np.ndarray], words: int) -> Check | None:
    """Returns None where there was no closer look."""
    finalists = attention.get("finalists", np.array([NO_BOX]))
    if not (is_seen := finalists != NO_BOX).any() or not words:
        return None
    return Check(
        name=int(attention["name"][:words].argmax()),
        regions=finalists[is_seen],
        odds_ratios=np.exp(attention["change"][finalists[is_seen]]),
        objections=attention["objections"][is_seen, :words],
    )
