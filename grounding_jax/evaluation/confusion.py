"""Matches an image's detections to its objects across classes, and counts the confusions."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from grounding_jax.ops.average_precision import NO_TARGET, ImageDetections, assign_targets
from grounding_jax.results import Box

_MAX_MATRIX_CLASSES = 30  # A larger matrix is unreadable, and LVIS's would have 1.4 million cells.


class Match(NamedTuple):
    """A prediction, a ground-truth object, or a pair of them. A missing side's class is None."""

    true_class: str | None
    predicted_class: str | None
    box: Box  # The prediction's, or else the object's.
    score: float = 0

    @property
    def is_error(self) -> bool:
        return self.true_class != self.predicted_class

    @property
    def class_names(self) -> list[str]:
        return [name for name in (self.true_class, self.predicted_class) if name is not None]


class ConfusionMatrix(NamedTuple):
    class_names: list[str]
    # Indexed by true class and then by predicted class. The last index stands for no class.
    counts: list[list[int]]


def match_detections(
    image_detections: Sequence[ImageDetections], thresholds: Mapping[str, float]
) -> list[Match]:
    """Matches the predictions that reach `thresholds` within each class, then across classes.

    The first pass is that of precision and recall, so the counts agree with those metrics.
    """
    matches, false_positives, false_negatives = list[Match](), list[Match](), list[Match]()
    for detections in image_detections:
        label, is_kept = detections.label, detections.scores >= thresholds[detections.label]
        boxes, scores = detections.boxes[is_kept], detections.scores[is_kept]
        target_indices = assign_targets(boxes, detections.targets).tolist()
        for box, score, target_index in zip(
            boxes.tolist(), scores.tolist(), target_indices, strict=True
        ):
            if target_index == NO_TARGET:
                false_positives.append(Match(None, label, tuple(box), score))
            else:
                matches.append(Match(label, label, tuple(box), score))
        false_negatives += [
            Match(label, None, tuple(box))
            for index, box in enumerate(detections.targets.tolist())
            if index not in target_indices
        ]
    false_positives.sort(key=lambda match: -match.score)
    target_indices = assign_targets(
        np.reshape([match.box for match in false_positives], (-1, 4)),
        np.reshape([match.box for match in false_negatives], (-1, 4)),
    ).tolist()
    matches += [
        match
        if index == NO_TARGET
        else match._replace(true_class=false_negatives[index].true_class)
        for match, index in zip(false_positives, target_indices, strict=True)
    ]
    return matches + [
        match for index, match in enumerate(false_negatives) if index not in target_indices
    ]


def build_confusion_matrix(matches: Iterable[Match], class_names: Sequence[str]) -> ConfusionMatrix:
    """Counts `matches`, and merges the classes beyond the `_MAX_MATRIX_CLASSES` with most errors.

    A class with no object and no prediction is omitted.
    """
    matches = list(matches)
    error_counts = collections.Counter[str]()
    for match in matches:
        error_counts.update(dict.fromkeys(match.class_names, int(match.is_error)))
    top_names = dict(error_counts.most_common(_MAX_MATRIX_CLASSES))
    names = [name for name in class_names if name in top_names]
    indices: dict[str | None, int] = {name: index for index, name in enumerate(names)}
    if merged_count := len(error_counts) - len(names):
        names.append(f"{merged_count:,} more")
    indices[None] = len(names)
    counts = np.zeros((len(names) + 1,) * 2, int)
    for true_class, predicted_class, *_ in matches:
        counts[*(indices.get(name, len(names) - 1) for name in (true_class, predicted_class))] += 1
    return ConfusionMatrix(names, counts.tolist())
