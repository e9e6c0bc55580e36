"""Narrative for one referring expression: its reasoning steps and the reranking."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grounding_jax.ops import boxes as box_ops
from grounding_jax.results import Check, Trace
from grounding_jax.text.spans import Span
from grounding_jax.visualization import wording
from grounding_jax.visualization.draw import WHITE_INDEX, Mark
from grounding_jax.visualization.panel import (
    LOW_STRENGTH,
    Highlight,
    Panel,
    build_arrow,
    select_top_indices,
    to_box_tuple,
)
from grounding_jax.visualization.ranking import Candidate, PhraseRanking
from grounding_jax.visualization.wording import AttendedSpans, format_label, quote_spans

# Below this, the top box may have less than twice the weight of the next, so that is drawn too.
_MIN_DOMINANT_WEIGHT = 2 / 3
_MAX_ATTENDED_REGIONS = 3  # More would clutter the image.
_MIN_DECISIVE_RATIO = 1.25  # A smaller ratio of odds is not reported as a change.


class Anchor(NamedTuple):
    """The region of an earlier step from which a step located its own."""

    region: int
    step_index: int  # The earlier step that weighted `region` most.


def build_panels(text: str, trace: Trace, ranking: PhraseRanking) -> list[Panel]:
    attended_spans = wording.extract_attended_spans(text, trace)
    panels = [
        _build_step_panel(text, trace, index, attended_spans, ranking)
        for index in range(len(attended_spans))
    ]
    if trace.kind:
        panels.append(_build_category_panel(text, trace, ranking))
    if trace.check and ranking.ranked_candidates:
        panels.append(_build_reranking_panel(trace, trace.check, ranking))
    return panels


def find_anchor(trace: Trace, step_index: int, receiver: int) -> Anchor | None:
    """Returns the sender of the strongest edge to `receiver`, or None if it has no edge.

    A step without edge weights reads the previous step's node weights instead.
    """
    if not step_index:
        return None
    if (edges := trace.steps[step_index].edges) is None:
        return Anchor(int(trace.steps[step_index - 1].node_weights.argmax()), step_index - 1)
    if not edges[receiver].any():
        return None
    sender = int(edges[receiver].argmax())
    weights = [step.node_weights[sender] for step in trace.steps[:step_index]]
    return Anchor(sender, int(np.argmax(weights)))


def describe_anchor(
    text: str, trace: Trace, attended_spans: Sequence[AttendedSpans], anchor: Anchor
) -> str:
    is_top_region = anchor.region == trace.steps[anchor.step_index].node_weights.argmax()
    article, spans = "the" if is_top_region else "a", attended_spans[anchor.step_index][0]
    if not spans:
        return f"{article} box of step {anchor.step_index + 1}"
    return f"{article} box for {wording.quote_complete_spans(text, trace, spans)}"


def get_category_span(trace: Trace) -> Span:
    assert trace.kind
    return trace.words[trace.kind[0]][0], trace.words[trace.kind[-1]][1]


def find_crop_index(trace: Trace, candidate: Candidate) -> int | None:
    """Returns the index of the reranking crop that matches `candidate`, or None."""
    if trace.check is None:
        return None
    ious = box_ops.iou(trace.regions[candidate.region], trace.regions[trace.check.regions])
    return int(ious.argmax()) if ious.max() > box_ops.MATCH_IOU_THRESHOLD else None


def _build_step_panel(
    text: str, trace: Trace, index: int, attended_spans: list[AttendedSpans], ranking: PhraseRanking
) -> Panel:
    def get_colour_index(step_index: int) -> int:
        # The target has its phrase's colour, and each anchor has a later one.
        return ranking.phrase_index + len(attended_spans) - 1 - step_index

    def build_mark(
        step_index: int, region_index: int, strength: float, weight_label: str = ""
    ) -> Mark:
        category = format_label(text, *attended_spans[step_index].category_spans)
        box = to_box_tuple(trace.regions[region_index])
        return Mark(
            box,
            f"{category} {weight_label}".strip(),
            get_colour_index(step_index),
            weight_label or category,
            strength,
        )

    (category_spans, location_spans), weights = (
        attended_spans[index],
        trace.steps[index].node_weights,
    )
    best_region = int(weights.argmax())
    is_dominant = weights[best_region] >= _MIN_DOMINANT_WEIGHT
    distractors = [] if is_dominant else select_top_indices(weights, _MAX_ATTENDED_REGIONS)[1:]
    marks = [
        build_mark(
            index,
            region_index,
            1 if region_index == best_region else LOW_STRENGTH,
            f"{weights[region_index]:.0%}",
        )
        for region_index in [best_region, *distractors]
    ]
    anchor = find_anchor(trace, index, best_region)
    subject_text = "Then it" if index else "First it" if len(attended_spans) > 1 else "It"
    verb = "attended to" if trace.steps[index].name_weights is None else "looked for"
    category_text = (
        f"{verb} {wording.quote_complete_spans(text, trace, category_spans)}"
        if category_spans
        else "read all the words alike"
    )
    location_text = (
        f", going by {wording.quote_location(text, trace, attended_spans[: index + 1])}"
        if location_spans
        else ""
    )
    sentences = [
        f"{subject_text} {category_text}{location_text}.",
        f"This box got {weights[best_region]:.0%} of its attention."
        if is_dominant
        else "Its attention was split, "
        f"and the solid box got the most, {weights[best_region]:.0%}.",
    ]
    arrows = []
    if anchor:
        anchor_text = describe_anchor(text, trace, attended_spans, anchor)
        if anchor.region == best_region:
            sentences.append(f"It is also {anchor_text}.")
        else:
            marks.append(anchor_mark := build_mark(anchor.step_index, anchor.region, 1))
            relation = wording.describe_relation(marks[0].box, anchor_mark.box)
            edge_text = ", which sends its strongest edge" * (trace.steps[index].edges is not None)
            sentences.append(f"It is {relation} {anchor_text}{edge_text}.")
            arrows.append(build_arrow(anchor_mark.box, marks[0].box, 1))
    if not ranking.predictions and index == len(attended_spans) - 1:
        sentences.append("Some box always gets the most, also where the thing is absent.")
    highlights = [Highlight(span, 1, get_colour_index(index)) for span in category_spans]
    highlights += [
        Highlight(span, LOW_STRENGTH, get_colour_index(index)) for span in location_spans
    ]
    title = f"Step {index + 1} of {len(attended_spans)}" if trace.steps[1:] else "The search"
    return Panel(title, " ".join(sentences), sorted(highlights), marks, arrows)


def _build_category_panel(text: str, trace: Trace, ranking: PhraseRanking) -> Panel:
    category_span = get_category_span(trace)
    summary = (
        f"The text only names a kind of thing, {quote_spans(text, category_span)}. "
        "So each box was scored by how well it fits that name, wherever it lies. These fit best."
    )
    marks = [
        Mark(box, f"{score:.2f}", ranking.phrase_index, f"{score:.2f}", strength)
        for candidates, strength in [(ranking.predictions, 1), (ranking.alternatives, LOW_STRENGTH)]
        for box, score, *_ in candidates
    ]
    return Panel("The search", summary, [Highlight(category_span, 1, ranking.phrase_index)], marks)


def _build_reranking_panel(trace: Trace, check: Check, ranking: PhraseRanking) -> Panel:
    crop_count = len(check.regions)
    marks = [
        Mark(to_box_tuple(trace.regions[index]), effect, WHITE_INDEX, effect, LOW_STRENGTH)
        for index, effect in zip(
            check.regions, map(_describe_effect, check.odds_ratios), strict=True
        )
    ]
    crop_names: dict[int, str] = {}  # Two boxes may share one crop, which is then described once.
    for name, candidate in [
        ("the best box", ranking.ranked_candidates[0]),
        ("the runner-up", ranking.runner_up),
    ]:
        if candidate and (crop_index := find_crop_index(trace, candidate)) is not None:
            crop_names.setdefault(crop_index, name)
    if (best_index := find_crop_index(trace, ranking.ranked_candidates[0])) is not None:
        marks[best_index] = marks[best_index]._replace(
            colour_index=ranking.phrase_index, strength=1 if ranking.predictions else LOW_STRENGTH
        )
    sentences = [
        f"Then it cut out {wording.format_count(crop_count, 'candidate')}, and compared "
        f"{'each' if crop_count > 1 else 'it'} with the words, one by one."
    ]
    if crop_names:
        effects = (
            f"{marks[index].label} the score of {name}" for index, name in crop_names.items()
        )
        sentences.append(f"That {', and '.join(effects)}.")
    highlights = [Highlight(ranking.span, 1, ranking.phrase_index)]
    return Panel("A closer look", " ".join(sentences), highlights, marks)


def _describe_effect(odds_ratio: float) -> str:
    if odds_ratio > _MIN_DECISIVE_RATIO:
        return "raised"
    return "lowered" if odds_ratio < 1 / _MIN_DECISIVE_RATIO else "hardly changed"
