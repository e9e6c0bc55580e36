"""Narrative for a caption: the model's strongest links between the phrases that it found."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from grounding_jax.results import Trace
from grounding_jax.visualization import margins, wording
from grounding_jax.visualization.narrative import outcome
from grounding_jax.visualization.panel import MIN_DISPLAYED_WEIGHT, Highlight, Panel, build_arrow
from grounding_jax.visualization.ranking import PhraseRanking
from grounding_jax.visualization.wording import quote_spans

_TITLES = ("The strongest link", "The next strongest link")  # The motif panels show the others.


class _Link(NamedTuple):
    strength: float
    receiver: int  # Indexes the phrases of the trace, as `sender` does.
    sender: int
    evidence: str  # Describes `strength`.


def build_panels(text: str, trace: Trace, rankings: Sequence[PhraseRanking]) -> list[Panel]:
    has_link_terms = any(term.source == "link" for term in trace.terms)
    iter_links = _iter_scored_links if has_link_terms else _iter_routed_links
    links_by_pair: dict[frozenset[int], _Link] = {}  # The stronger direction of each pair.
    for link in sorted(iter_links(trace, rankings), key=lambda link: -link.strength):
        is_found = rankings[link.receiver].predictions and rankings[link.sender].predictions
        if is_found and link.strength >= MIN_DISPLAYED_WEIGHT:
            links_by_pair.setdefault(frozenset((link.receiver, link.sender)), link)
    return [
        _build_link_panel(title, text, rankings[link.receiver], rankings[link.sender], link)
        for title, link in zip(_TITLES, links_by_pair.values(), strict=False)
    ]


def _iter_scored_links(trace: Trace, rankings: Sequence[PhraseRanking]) -> Iterator[_Link]:
    """A link's strength is its term for the answer, minus the term's mean over the candidates."""
    for receiver, ranking in enumerate(rankings):
        terms = margins.get_phrase_terms(trace, ranking.span)
        for prediction in ranking.predictions[:1]:
            logits = margins.compute_candidate_logits(trace, terms, prediction)
            for term, logit in zip(terms, logits, strict=True):
                if term.source == "link" and term.index is not None and not np.isnan(logit):
                    strength = float(logit - np.nanmean(term.logits))
                    evidence = (
                        f"It raises that box's logit by {strength:.2f}, relative to the average "
                        "candidate."
                    )
                    yield _Link(strength, receiver, term.index, evidence)


def _iter_routed_links(trace: Trace, rankings: Sequence[PhraseRanking]) -> Iterator[_Link]:
    """A link is an edge of the phrase graph, and its strength is its largest routing weight."""
    for receiver, sender in itertools.permutations(range(len(rankings)), 2) if trace.motifs else ():
        weights = [float(x.phrase_routing[:, receiver, sender].mean()) for x in trace.motifs]
        evidence = (
            f"The phrase graph has this edge, and {max(weights):.0%} of it is routed to motif "
            f"{np.argmax(weights) + 1}."
        )
        yield _Link(max(weights), receiver, sender, evidence)


def _build_link_panel(
    title: str, text: str, receiver: PhraseRanking, sender: PhraseRanking, link: _Link
) -> Panel:
    candidate, anchor = receiver.predictions[0], sender.predictions[0]
    receiver_text, sender_text = quote_spans(text, receiver.span), quote_spans(text, sender.span)
    is_same_region = candidate.region == anchor.region
    position_text = (
        "the same region"
        if is_same_region
        else f"{wording.describe_relation(candidate.box, anchor.box)} it"
    )
    return Panel(
        title,
        f"This link leads from {sender_text} to {receiver_text}, whose box is {position_text}. "
        f"{link.evidence}",
        sorted(Highlight(ranking.span, 1, ranking.phrase_index) for ranking in (receiver, sender)),
        [mark for x in (receiver, sender) for mark in outcome.build_prediction_marks(text, x)],
        [] if is_same_region else [build_arrow(anchor.box, candidate.box, 1)],
    )
