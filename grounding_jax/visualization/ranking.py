"""Ranks each phrase's predictions and alternatives, and maps them to the regions of the trace."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grounding_jax.ops import boxes as box_ops
from grounding_jax.results import Box, Grounding, Trace
from grounding_jax.text.spans import Span
from grounding_jax.visualization.panel import to_box_tuple

MAX_ALTERNATIVES = 2  # More would clutter the image.


class Candidate(NamedTuple):
    box: Box
    score: float
    region: int  # The index of its node in the trace's graph.
    output_index: int  # Its index in the trace's `boxes` and `scores`.


class PhraseRanking(NamedTuple):
    span: Span
    phrase_index: int  # The phrase's index in the text, from 0. It selects the colour.
    predictions: list[Candidate]  # By descending score. Empty if the phrase is not found.
    # The next best. With no predictions, the first is the best guess.
    alternatives: list[Candidate]
    threshold: float  # The minimum score of a prediction.

    @property
    def ranked_candidates(self) -> list[Candidate]:
        return [*self.predictions, *self.alternatives]

    @property
    def runner_up(self) -> Candidate | None:
        """The best candidate after the predictions, or after the best guess if there are none."""
        return next(iter(self.alternatives[0 if self.predictions else 1 :]), None)


def build_phrase_ranking(
    trace: Trace,
    phrase_index: int,
    text_phrase_index: int,
    predictions: Sequence[Grounding],
    alternatives: Sequence[Grounding],
    threshold: float,
) -> PhraseRanking:
    """`phrase_index` indexes `trace.phrases`, and `text_phrase_index` all phrases of the text."""
    span = trace.phrases[phrase_index]

    def build_candidates(groundings: Sequence[Grounding]) -> list[Candidate]:
        return [
            Candidate(
                grounding.box,
                grounding.score,
                _find_region_index(trace, phrase_index, grounding),
                _find_output_index(trace, phrase_index, grounding),
            )
            for grounding in groundings
        ]

    return PhraseRanking(
        span,
        text_phrase_index,
        build_candidates(predictions),
        build_candidates(alternatives),
        threshold,
    )


def extend_with_alternatives(
    trace: Trace, phrase_index: int, ranked: Sequence[Grounding], *, detected: bool
) -> list[Grounding]:
    """Appends boxes that `top_k` or a threshold removed, up to `MAX_ALTERNATIVES` + 1 in total."""
    ranked, scores = list(ranked), trace.scores[phrase_index]
    used_indices = {_find_output_index(trace, phrase_index, grounding) for grounding in ranked}
    for output_index in np.argsort(-scores, kind="stable").tolist():
        if len(ranked) > MAX_ALTERNATIVES:
            break
        box, ranked_boxes = (
            trace.boxes[phrase_index, output_index],
            np.reshape([grounding.box for grounding in ranked], (-1, 4)),
        )
        is_duplicate = (
            detected and (box_ops.iou(box, ranked_boxes) > box_ops.MATCH_IOU_THRESHOLD).any()
        )
        if output_index not in used_indices and not is_duplicate:
            ranked.append(
                Grounding(
                    "", trace.phrases[phrase_index], to_box_tuple(box), float(scores[output_index])
                )
            )
    return ranked


def _find_output_index(trace: Trace, phrase_index: int, grounding: Grounding) -> int:
    """Matches by box and by score, since duplicates of an object may have the same final box."""
    box_distances = np.abs(trace.boxes[phrase_index] - grounding.box).max(1).round(1)
    return int((box_distances + np.abs(trace.scores[phrase_index] - grounding.score)).argmin())


def _find_region_index(trace: Trace, phrase_index: int, grounding: Grounding) -> int:
    """Returns the index of the grounding's region in `trace.regions`.

    A group's box overwrites the output of a low-scoring region, so the region with the highest IoU
    represents it.
    """
    output_index = _find_output_index(trace, phrase_index, grounding)
    ious = box_ops.iou(np.array(grounding.box), trace.regions)
    return output_index if ious[output_index] > box_ops.MATCH_IOU_THRESHOLD else int(ious.argmax())
