"""Step panels for DGA: the word attention, node weights and edge weights of each step."""

import string

import numpy as np

from grounding_jax.results import Trace
from grounding_jax.visualization import wording
from grounding_jax.visualization.draw import Mark
from grounding_jax.visualization.panel import (
    ARROW_LEGEND,
    Highlight,
    Panel,
    Table,
    build_arrow,
    select_top_indices,
    select_top_pairs,
    to_box_tuple,
)
from grounding_jax.visualization.wording import AttendedSpans, format_label, quote_complete_spans

_MAX_REGIONS, _MAX_EDGES = 3, 3  # More would clutter the image.
_CURRENT_STEP_COLOUR, _PREVIOUS_STEP_COLOUR = 0, 1  # Indices into `draw.COLOURS`.
_NOTE = (
    "The number under a word is its share of the step's attention. A pale word or a dashed box has "
    f"little weight. A box keeps its letter in every step. {ARROW_LEGEND}"
)


class RegionLabeller:
    """Assigns letters to regions in order of first use, consistently across panels."""

    def __init__(self, trace: Trace) -> None:
        self._boxes = trace.regions
        self._letter_indices: dict[int, int] = {}

    def format_name(self, region_index: int, category: str) -> str:
        return f"{category} {self._assign_letter(region_index)}"

    def build_mark(
        self, region_index: int, category: str, colour_index: int, strength: float, suffix: str = ""
    ) -> Mark:
        box, name = (
            to_box_tuple(self._boxes[region_index]),
            self.format_name(region_index, category) + suffix,
        )
        return Mark(
            box, name, colour_index, self._assign_letter(region_index), min(float(strength), 1)
        )

    def _assign_letter(self, region_index: int) -> str:
        cycle_count, letter_index = divmod(
            self._letter_indices.setdefault(region_index, len(self._letter_indices)), 26
        )
        return string.ascii_uppercase[letter_index] * (cycle_count + 1)


def build_panels(prefix: str, text: str, trace: Trace, labeller: RegionLabeller) -> list[Panel]:
    attended_spans = wording.extract_attended_spans(text, trace)
    return [
        _build_step_panel(prefix, text, trace, step_index, attended_spans, labeller)
        for step_index in range(len(attended_spans))
    ]


def _build_step_panel(
    prefix: str,
    text: str,
    trace: Trace,
    step_index: int,
    attended_spans: list[AttendedSpans],
    labeller: RegionLabeller,
) -> Panel:
    def get_sender_label(region_index: int) -> str:
        """Returns the category label of the earlier step that weighted this region most."""
        weights = [
            previous_step.node_weights[region_index] for previous_step in trace.steps[:step_index]
        ]
        return (
            format_label(text, *attended_spans[int(np.argmax(weights))].category_spans)
            if weights
            else format_label(text)
        )

    step, (category_spans, location_spans) = trace.steps[step_index], attended_spans[step_index]
    category, weights = format_label(text, *category_spans), step.node_weights
    top_regions = select_top_indices(weights, _MAX_REGIONS)
    marks = {
        region_index: labeller.build_mark(
            region_index,
            category,
            _CURRENT_STEP_COLOUR,
            weights[region_index],
            f" {weights[region_index]:.2f}",
        )
        for region_index in top_regions
    }
    # Each message is scaled by its receiver's node weight in this step.
    edge_weights = np.zeros((len(weights),) * 2) if step.edges is None else step.edges
    message_weights = np.zeros_like(edge_weights)
    message_weights[top_regions] = (edge_weights * weights[:, None])[top_regions]
    np.fill_diagonal(message_weights, 0)
    edges = select_top_pairs(message_weights, _MAX_EDGES)
    for _, sender in edges:
        marks.setdefault(
            sender,
            labeller.build_mark(
                sender,
                get_sender_label(sender),
                _PREVIOUS_STEP_COLOUR,
                edge_weights[top_regions, sender].max(),
            ),
        )
    edge_rows = []
    for receiver, sender in edges:
        relation = wording.describe_relation(marks[receiver].box, marks[sender].box)
        # The paper's edge types, which its gates read, are stricter than everyday usage.
        edge_type = "" if step.relations is None else step.relations[receiver, sender]
        is_type_different = bool(edge_type) and wording.format_relation(edge_type) != relation
        description = (
            f"From {labeller.format_name(sender, get_sender_label(sender))} "
            f"to {labeller.format_name(receiver, category)}, which is {relation}"
        )
        type_text = f" (its edge type is “{edge_type}”)" * is_type_different
        edge_rows.append((f"{description} it{type_text}", float(message_weights[receiver, sender])))
    verb = "attends to" if step.name_weights is None else "looks for"
    category_text = (
        f"It {verb} {quote_complete_spans(text, trace, category_spans)}"
        if category_spans
        else "It reads all the words alike"
    )
    location_text = f", going by {quote_complete_spans(text, trace, location_spans)}" * bool(
        location_spans
    )
    tables = [
        Table(
            "The boxes with the most weight",
            [
                (labeller.format_name(region_index, category), weights[region_index])
                for region_index in top_regions
            ],
        )
    ]
    if step.matches is not None:
        rows = [
            (labeller.format_name(region_index, category), step.matches[region_index])
            for region_index in top_regions
        ]
        tables.append(Table("How well each matches the name, wherever it is", rows))
    tables.append(Table("The strongest edges that lead to them", edge_rows))
    return Panel(
        title=f"{prefix}Step {step_index + 1}"
        + f": {category}" * bool(category_spans and not prefix),
        summary=f"{category_text}{location_text}. "
        f"The most weight on one box is {weights.max():.2f}.",
        note=_NOTE,
        lit=[
            Highlight(span, float(weight), _CURRENT_STEP_COLOUR, f"{weight:.2f}")
            for span, weight in zip(trace.words, step.word_weights, strict=True)
        ],
        marks=list(marks.values()),
        arrows=[
            build_arrow(marks[sender].box, marks[receiver].box, message_weights[receiver, sender])
            for receiver, sender in edges
        ],
        tables=[
            Table(heading, [(label, float(value)) for label, value in rows])
            for heading, rows, _ in tables
        ],
    )
