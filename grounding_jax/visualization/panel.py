"""`Panel`: one stage of an explanation, which both the HTML page and the figure render."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from grounding_jax.results import Box
from grounding_jax.text.spans import Span
from grounding_jax.visualization.draw import Arrow, Mark

MIN_DISPLAYED_WEIGHT = 0.005  # A lower weight would be formatted as 0.00.
LOW_STRENGTH = 0.3  # For a box that is not a prediction. The page draws it dashed.
ARROW_LEGEND = (
    "An arrow leads from the thing that the model looked from, to the thing that it placed."
)


class Highlight(NamedTuple):
    span: Span
    strength: float  # From 0 to 1, on the same scale in every panel.
    colour_index: int
    weight_label: str = ""  # Displayed below the highlighted words.


class Table(NamedTuple):
    heading: str
    rows: list[tuple[str, float]]  # Labels and values. A negative value's bar has another colour.
    full_scale: float = 1  # The absolute value that fills a bar.


@dataclasses.dataclass(frozen=True)
class Panel:
    title: str
    summary: str  # Describes the stage in a few sentences. A newline starts a paragraph.
    lit: list[Highlight]
    marks: list[Mark]
    arrows: Sequence[Arrow] = ()
    tables: Sequence[Table] = ()
    note: str = ""  # How to read the panel.
    spotlight: bool = True  # Whether to dim the image outside the marks.


def to_box_tuple(coordinates: Float[np.ndarray, "4"]) -> Box:
    return tuple(coordinates.tolist())


def build_arrow(sender: Box, receiver: Box, strength: float) -> Arrow:
    """Returns an arrow between box centres, from `sender` to `receiver` as on every page."""
    centres = np.reshape([sender, receiver], (2, 2, 2)).mean(1)
    return Arrow(to_box_tuple(centres.ravel()), min(float(strength), 1))


def select_top_indices(weights: Float[np.ndarray, " items"], max_count: int) -> list[int]:
    order = np.argsort(-weights, kind="stable")[:max_count]
    return order[weights[order] >= MIN_DISPLAYED_WEIGHT].tolist()


def select_top_pairs(
    weights: Float[np.ndarray, "receivers senders"], max_count: int
) -> list[tuple[int, int]]:
    return [
        divmod(index, weights.shape[1]) for index in select_top_indices(weights.ravel(), max_count)
    ]
