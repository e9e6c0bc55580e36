"""Splits the logit margin between two candidates of a phrase into the terms of the trace."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from grounding_jax.ops import boxes as box_ops
from grounding_jax.results import LogitTerm, Trace
from grounding_jax.text.spans import Span
from grounding_jax.visualization.ranking import Candidate


class TermMargin(NamedTuple):
    term: LogitTerm
    best_logit: float
    runner_up_logit: float

    @property
    def margin(self) -> float:
        return self.best_logit - self.runner_up_logit


def get_phrase_terms(trace: Trace, span: Span) -> list[LogitTerm]:
    return [term for term in trace.terms if trace.phrases[term.phrase_index] == span]


def compute_candidate_logits(
    trace: Trace, terms: list[LogitTerm], candidate: Candidate
) -> Float[np.ndarray, " terms"]:
    """Returns each term's value for `candidate`.

    A box that the head pooled from several regions takes the terms of the best region that matches
    it, and the "head" term takes the remainder. If no region matches it, those terms are NaN.
    """
    logits = np.array([term.logits for term in terms], float)
    candidate_logits = logits[:, candidate.output_index]
    is_head = np.array([term.source == "head" for term in terms])
    is_match = box_ops.iou(np.array(candidate.box), trace.regions) > box_ops.MATCH_IOU_THRESHOLD
    region_indices = np.flatnonzero(is_match & ~np.isnan(logits).any(0))
    if not (np.isnan(candidate_logits).any() and len(region_indices)):
        return candidate_logits
    region_logits = logits[:, max(region_indices, key=lambda index: logits[~is_head, index].sum())]
    return region_logits + is_head * (np.nansum(candidate_logits) - region_logits.sum())


def compute_term_margins(
    trace: Trace, span: Span, best: Candidate, runner_up: Candidate
) -> list[TermMargin]:
    """Returns the terms that scored both candidates. The "head" term includes all the others."""
    if not (terms := get_phrase_terms(trace, span)):
        return []
    logits = np.array([compute_candidate_logits(trace, terms, x) for x in (best, runner_up)])
    is_shared = ~np.isnan(logits).any(0)
    remainders = np.nansum(logits[:, ~is_shared], 1)
    return [
        TermMargin(term, *(term_logits + remainders * (term.source == "head")).tolist())
        for term, term_logits, is_term_shared in zip(terms, logits.T, is_shared, strict=True)
        if is_term_shared
    ]
