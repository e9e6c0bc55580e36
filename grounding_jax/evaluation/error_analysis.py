"""Error analysis: classifies incorrect predictions by type, and keeps a reservoir sample."""

import collections
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grounding_jax.data.example import Outline
from grounding_jax.evaluation.scoring import PhraseOutcome
from grounding_jax.ops import boxes as box_ops
from grounding_jax.text.spans import Span
from grounding_jax.visualization.draw import WHITE_INDEX, Mark
from grounding_jax.visualization.panel import LOW_STRENGTH, to_box_tuple

_MIN_LOOSE_BOX_IOU = 0.25
_PREDICTION_COLOUR, _TARGET_COLOUR = 0, 1  # Indices into `draw.COLOURS`.
ERROR_TYPES = {
    "wrong object": "A right candidate was there, and the model chose another",
    "one of several": "The model boxed one of the phrase's objects, and the target is all of them",
    "loose box": (
        f"The model's box is near the target, with an IoU from {_MIN_LOOSE_BOX_IOU} to 0.5"
    ),
    "no candidate": "No region reaches the target, so no choice could be right",
    "false find": "The thing is absent, and a box reaches the threshold",
}
_MAX_ERRORS_PER_GROUP = 30
_MAX_DISPLAYED_ERRORS = 180  # Each adds an image of about 40 kB to the page.
_NO_CATEGORY = None
_CROWD_TYPE = "crowd"  # The converters' type for a class with unboxed instances, not a category.


class ErrorCase(NamedTuple):
    kind: str
    outline: Outline
    text: str
    span: Span
    categories: list[str]
    score: float
    verdict: str  # Why the prediction is incorrect under the matching rule that applied.
    marks: list[Mark]


def get_categories(outcome: PhraseOutcome) -> list[str]:
    """Returns the phrase's types, or its name for a COCO, YOLO or VOC class, which has no type."""
    phrase = outcome.phrase
    if phrase.bare_name and not set(phrase.types) - {_CROWD_TYPE}:
        return [phrase.bare_name]
    return sorted(set(phrase.types))


def classify_error(outcome: PhraseOutcome) -> str:
    """Returns a key of `ERROR_TYPES`. A choice among given regions is never a "loose box"."""
    if not outcome.phrase.boxes:
        return "false find"
    if outcome.box is None:
        return "no candidate"
    is_scored_by_iou = outcome.phrase.region is None
    if is_scored_by_iou and _compute_max_iou(outcome) >= box_ops.MATCH_IOU_THRESHOLD:
        return "one of several"
    if not outcome.is_reachable:
        return "no candidate"
    is_near = box_ops.iou(outcome.box, outcome.target_box) >= _MIN_LOOSE_BOX_IOU
    return "loose box" if is_near and is_scored_by_iou else "wrong object"


class ErrorSampler:
    """Samples each (category, error type) pair separately, so that rare categories appear too."""

    def __init__(self) -> None:
        self.counts_by_error_type: collections.Counter[str] = collections.Counter()
        self.counts_by_group: collections.Counter[tuple[str | None, str]] = collections.Counter()
        self._reservoirs: dict[tuple[str | None, str], dict[int, ErrorCase]] = {}
        self._rng = random.Random(0)

    def add_outcome(self, outcome: PhraseOutcome) -> None:
        error = _build_error_case(outcome)
        self.counts_by_error_type[error.kind] += 1
        for category in error.categories or [_NO_CATEGORY]:  # type: ignore[list-item]
            group = category, error.kind
            self.counts_by_group[group] += 1
            count = self.counts_by_group[group]  # Reservoir sampling.
            slot = count - 1 if count <= _MAX_ERRORS_PER_GROUP else self._rng.randrange(count)
            if slot < _MAX_ERRORS_PER_GROUP:
                self._reservoirs.setdefault(group, {})[slot] = error

    def sample_errors(self, categories: Sequence[str]) -> list[ErrorCase]:
        """Returns sampled errors in the order of `categories`.

        If there are more than `_MAX_DISPLAYED_ERRORS` groups, only the first ones are sampled.
        """
        group_order = [
            (name, error_type) for name in [*categories, _NO_CATEGORY] for error_type in ERROR_TYPES
        ]
        groups = [group for group in group_order if group in self._reservoirs][
            :_MAX_DISPLAYED_ERRORS
        ]
        errors_by_category: dict[str | None, list[ErrorCase]] = {}
        for group in groups:
            group_errors = list(self._reservoirs[group].values())
            sample_size = min(len(group_errors), _MAX_DISPLAYED_ERRORS // len(groups))
            errors_by_category.setdefault(group[0], []).extend(
                self._rng.sample(group_errors, sample_size)
            )
        sorted_errors = (
            sorted(errors, key=lambda error: -error.score) for errors in errors_by_category.values()
        )
        return list({id(error): error for errors in sorted_errors for error in errors}.values())


def _build_error_case(outcome: PhraseOutcome) -> ErrorCase:
    return ErrorCase(
        kind=classify_error(outcome),
        outline=outcome.outline,
        text=outcome.text,
        span=outcome.phrase.span,
        categories=get_categories(outcome),
        score=outcome.score,
        verdict=_describe_error(outcome),
        marks=_build_marks(outcome),
    )


def _compute_max_iou(outcome: PhraseOutcome) -> float:
    """Returns the highest IoU of the predicted box with any ground-truth box."""
    assert outcome.box is not None
    return float(box_ops.iou(outcome.box, np.array(outcome.phrase.boxes)).max())


def _describe_error(outcome: PhraseOutcome) -> str:
    if outcome.box is None:
        return "The photo has no region."
    if not (box_count := len(outcome.phrase.boxes)):
        return f"The thing is absent, and this box scores {outcome.score:.2f}."
    if outcome.phrase.region is not None:
        return "It is not the region that the phrase names."
    iou_text = f"IoU {_format_iou(float(box_ops.iou(outcome.box, outcome.target_box)))}"
    if box_count == 1:
        return f"{iou_text}."
    return (
        f"{iou_text} with the target around all {box_count} true boxes, "
        f"and {_format_iou(_compute_max_iou(outcome))} with one."
    )


def _format_iou(iou: float) -> str:
    """Rounds down, so that an IoU below a threshold is never displayed as reaching it."""
    return f"{math.floor(100 * iou) / 100:.2f}"


def _build_marks(outcome: PhraseOutcome) -> list[Mark]:
    """Returns the boxes to draw. Labels only the first ground-truth box: there may be dozens."""
    boxes = [to_box_tuple(np.array(box)) for box in outcome.phrase.boxes]
    marks = [
        Mark(box, "true" * (not index), _TARGET_COLOUR, "true" * (not index), LOW_STRENGTH)
        for index, box in enumerate(boxes)
    ]
    if len(boxes) > 1:
        marks.append(
            Mark(
                to_box_tuple(outcome.target_box),
                "target, around all",
                WHITE_INDEX,
                "target",
                LOW_STRENGTH,
            )
        )
    if outcome.box is not None:
        marks.append(
            Mark(
                to_box_tuple(outcome.box), f"found {outcome.score:.2f}", _PREDICTION_COLOUR, "found"
            )
        )
    return marks
