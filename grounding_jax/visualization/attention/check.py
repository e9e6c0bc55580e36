"""Reranking panel: the candidates whose crops were compared with the text, and their scores."""

from grounding_jax.results import Check, Trace
from grounding_jax.visualization.attention.steps import RegionLabeller
from grounding_jax.visualization.panel import Highlight, Panel, Table
from grounding_jax.visualization.wording import format_count, format_label, quote_spans

_COLOUR_INDEX = 0  # The colour of the last step's boxes.
_NOTE = (
    "The first table has each candidate's score after the look. The second has what the look alone "
    "says, as a probability: over 0.5 it speaks for the box, and under 0.5 against."
)


def build_reranking_panel(
    title: str, text: str, trace: Trace, check: Check, labeller: RegionLabeller
) -> Panel:
    candidates = zip(
        trace.scores[0, check.regions].tolist(),
        check.regions.tolist(),
        (check.odds_ratios / (1 + check.odds_ratios)).tolist(),
        strict=True,
    )
    ranked, category = sorted(candidates, reverse=True), format_label(text, trace.words[check.name])
    crop_count_text = format_count(len(ranked), "crop")
    return Panel(
        title=title,
        summary=f"It compared {crop_count_text} with {quote_spans(text, trace.phrases[0])}.",
        note=_NOTE,
        lit=[Highlight(trace.phrases[0], ranked[0][0], _COLOUR_INDEX)],
        marks=[
            labeller.build_mark(region_index, category, _COLOUR_INDEX, score, f" {score:.2f}")
            for score, region_index, _ in ranked
        ],
        tables=[
            Table(
                "After the closer look",
                [
                    (labeller.format_name(region_index, category), score)
                    for score, region_index, _ in ranked
                ],
            ),
            Table(
                "The look alone",
                [
                    (labeller.format_name(region_index, category), probability)
                    for _, region_index, probability in ranked
                ],
            ),
        ],
    )
