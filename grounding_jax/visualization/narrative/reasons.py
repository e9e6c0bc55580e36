"""Describes why a runner-up scored lower, and why a best guess scored low, from the trace alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from grounding_jax.ops import boxes as box_ops
from grounding_jax.results import Check, Step, Trace
from grounding_jax.text.spans import Span, find_word_range
from grounding_jax.visualization import margins, wording
from grounding_jax.visualization.margins import TermMargin
from grounding_jax.visualization.narrative import steps
from grounding_jax.visualization.panel import to_box_tuple
from grounding_jax.visualization.ranking import Candidate
from grounding_jax.visualization.wording import quote_spans

_MIN_MARGIN = 0.25  # In logits. A term with a smaller margin is not reported as a reason.
_MIN_MARGIN_FRACTION = 0.25  # A second reason needs this fraction of the largest one's margin.
_MIN_PENALTY = 0.7  # In logits. On its own, this penalty would halve the odds.
_EPSILON = 1e-9  # Keeps the ratio of two weights finite.


class _Reason(NamedTuple):
    margin: float  # In logits.
    sentence: str
    is_specific: bool = True  # Whether it names some of the words, and not only the whole phrase.


def explain_runner_up(
    text: str, trace: Trace, span: Span, best: Candidate, runner_up: Candidate
) -> str:
    """Describes the terms with the largest margin, and the largest that name particular words."""
    comparison = _Comparison(text, trace, span, best, runner_up)
    if trace.kind:
        return f"It fits the name {quote_spans(text, steps.get_category_span(trace))} less well."
    if not trace.terms:
        if not trace.steps:
            return "This model's trace does not attribute the difference to any words."
        if comparison.compute_attention_margin() >= _MIN_MARGIN:
            return comparison.describe_attention()
        return "The last step did not favour the best box: the final scoring layers did."
    largest, *others = reasons = sorted(comparison.list_reasons(), reverse=True)
    if largest.margin < _MIN_MARGIN:
        return "The final scoring layers decided, and the trace does not attribute that to words."
    min_margin = max(_MIN_MARGIN, _MIN_MARGIN_FRACTION * largest.margin)
    specific_reasons = [x for x in others if x.is_specific and x.margin >= min_margin]
    reported = sorted([largest, *specific_reasons[:1]], key=lambda reason: not reason.is_specific)
    sentences = [reason.sentence for reason in reported]
    if comparison.sum_margins("head") > sum(max(reason.margin, 0) for reason in reasons):
        sentences.append("Most of the difference comes from the final scoring layers.")
    return " ".join(sentences)


def explain_low_score(text: str, trace: Trace, span: Span, candidate: Candidate) -> str:
    """Names the words with the largest penalties on `candidate`, or returns "" if none is large."""
    penalties = np.zeros(len(trace.words))
    for term in margins.get_phrase_terms(trace, span):
        if term.source == "word":
            penalties[term.index] -= term.logits[candidate.output_index]
    if trace.check and (crop_index := steps.find_crop_index(trace, candidate)) is not None:
        penalties += trace.check.objections[crop_index] * (trace.check.odds_ratios[crop_index] < 1)
    word_spans = wording.select_penalised_spans(text, trace, penalties, _MIN_PENALTY)
    return f"What counts most against it is {quote_spans(text, *word_spans)}." if word_spans else ""


class _Comparison:
    """Compares a phrase's best candidate with its runner-up, which each sentence calls "it"."""

    def __init__(
        self, text: str, trace: Trace, span: Span, best: Candidate, runner_up: Candidate
    ) -> None:
        self._text, self._trace, self._span = text, trace, span
        self._candidates = best, runner_up
        self._margins = margins.compute_term_margins(trace, span, best, runner_up)

    def sum_margins(self, *sources: str) -> float:
        return sum(margin.margin for margin in self._select_margins(*sources))

    def list_reasons(self) -> list[_Reason]:
        """Returns one reason for each group of terms, except the "head" term."""
        feature_text = f"Its features fit {quote_spans(self._text, self._span)} less well."
        reasons = [
            self._build_detector_reason(),
            _Reason(self.sum_margins("features"), feature_text, is_specific=False),
        ]
        penalties = np.zeros(len(self._trace.words))
        for margin in self._select_margins("word"):
            penalties[margin.term.index] = margin.margin
        if failed_text := self._quote_penalised_words(penalties):
            reasons.append(_Reason(self.sum_margins("word"), f"It fails {failed_text}."))
        for margin in self._select_margins("link"):
            assert margin.term.index is not None
            sender_text = quote_spans(self._text, self._trace.phrases[margin.term.index])
            link_text = f"Its link to {sender_text} fits the words less well."
            reasons.append(_Reason(margin.margin, link_text))
        if self._trace.steps:
            reasons.append(_Reason(self.sum_margins("attention"), self.describe_attention()))
        if self._trace.check:
            reasons.append(self._build_crop_reason(self._trace.check))
        return reasons

    def compute_attention_margin(self) -> float:
        step = self._trace.steps[-1]
        return _compute_log_ratio(*step.node_weights[self._find_attended_regions(step)])

    def describe_attention(self) -> str:
        """Names the words of the last step, or its category if that explains most of the margin."""
        text, trace, step = self._text, self._trace, self._trace.steps[-1]
        attended_spans = wording.extract_attended_spans(text, trace)
        regions, (category_spans, location_spans) = (
            self._find_attended_regions(step),
            attended_spans[-1],
        )
        category_text = wording.quote_complete_spans(text, trace, category_spans)
        if step.matches is not None and category_spans:
            best_match, runner_up_match = step.matches[regions]
            match_margin = _compute_log_ratio(best_match, runner_up_match)
            if match_margin > self.compute_attention_margin() / 2:
                return (
                    f"It matches {category_text} less well: "
                    f"{runner_up_match:.2f}, against {best_match:.2f}."
                )
        words_text = category_text if step.name_weights is None else ""
        if location_spans:
            words_text = wording.quote_location(text, trace, attended_spans)
        best_weight, runner_up_weight = step.node_weights[regions]
        return (
            f"{f'It lost on {words_text}: the' if words_text else 'The'} last step gave it "
            f"{runner_up_weight:.0%} of its attention, against {best_weight:.0%}."
            f"{self._describe_positions(attended_spans, regions[0])}"
        )

    def _describe_positions(
        self, attended_spans: Sequence[wording.AttendedSpans], best_region: int
    ) -> str:
        """Contrasts both boxes' relations to the best box's anchor, if they differ."""
        if not (anchor := steps.find_anchor(self._trace, len(attended_spans) - 1, best_region)):
            return ""
        anchor_box = to_box_tuple(self._trace.regions[anchor.region])
        best_relation, relation = (
            wording.describe_relation(candidate.box, anchor_box) for candidate in self._candidates
        )
        anchor_text = steps.describe_anchor(self._text, self._trace, attended_spans, anchor)
        if relation == best_relation:
            return ""
        return f" It is {relation} {anchor_text}, whereas the best box is {best_relation} it."

    def _build_detector_reason(self) -> _Reason:
        margin = self.sum_margins("noun", "phrase")
        sentence = f"The detector matches it less well with {quote_spans(self._text, self._span)}"
        for noun in self._select_margins("noun"):
            start, stop = find_word_range(self._trace.words, self._span)
            if noun.term.index is not None and stop - start > 1 and noun.margin < _MIN_MARGIN / 2:
                noun_text = quote_spans(self._text, self._trace.words[noun.term.index])
                return _Reason(margin, f"{sentence}, though {noun_text} alone does not decide.")
        return _Reason(margin, f"{sentence}.", is_specific=False)

    def _build_crop_reason(self, check: Check) -> _Reason:
        margin = self.sum_margins("crop")
        best_index, index = (steps.find_crop_index(self._trace, x) for x in self._candidates)
        if index is None or best_index is None or best_index == index:
            return _Reason(margin, "It lost in the closer look.", is_specific=False)
        penalties = check.objections[index] - check.objections[best_index]
        if failed_text := self._quote_penalised_words(penalties):
            return _Reason(margin, f"Its crop fails {failed_text}.")
        sentence = f"Its crop fits {quote_spans(self._text, self._span)} less well."
        return _Reason(margin, sentence, is_specific=False)

    def _quote_penalised_words(self, penalties: Float[np.ndarray, " words"]) -> str:
        word_spans = wording.select_penalised_spans(self._text, self._trace, penalties, _MIN_MARGIN)
        return quote_spans(self._text, *word_spans)

    def _select_margins(self, *sources: str) -> list[TermMargin]:
        return [margin for margin in self._margins if margin.term.source in sources]

    def _find_attended_regions(self, step: Step) -> list[int]:
        """Returns each candidate's region. A step may give an object's weight to one duplicate."""
        regions, region_indices = self._trace.regions, []
        for candidate in self._candidates:
            ious = box_ops.iou(regions[candidate.region], regions)
            weights = (ious > box_ops.MATCH_IOU_THRESHOLD) * step.node_weights
            is_merged = weights.any() and not step.node_weights[candidate.region]
            region_indices.append(int(weights.argmax()) if is_merged else candidate.region)
        return region_indices


def _compute_log_ratio(numerator: float, denominator: float) -> float:
    return float(np.log((numerator + _EPSILON) / (denominator + _EPSILON)))
