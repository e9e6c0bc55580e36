"""Tests of cross-class matching and of the confusion matrix."""

import numpy as np

from grounding_jax.evaluation import confusion
from grounding_jax.evaluation.confusion import Match
from grounding_jax.ops.average_precision import ImageDetections, build_detection_report


def test_confusion_matrix_agrees_with_precision_and_recall():
    rng, thresholds = np.random.default_rng(0), {"ant": 0.2, "bee": 0.5, "cat": 0.7}

    def sample_boxes(count):
        return rng.integers(0, 3, (count, 1)) * 10.0 + [0, 0, 8, 8]

    images = [
        [
            ImageDetections(name, sample_boxes(3), np.sort(rng.random(3))[::-1], sample_boxes(2))
            for name in thresholds
        ]
        for _ in range(10)
    ]
    matches = [match for image in images for match in confusion.match_detections(image, thresholds)]
    counts = np.array(confusion.build_confusion_matrix(matches, list(thresholds)).counts)
    metrics = build_detection_report([x for image in images for x in image], thresholds)["classes"]
    for key, actual in {
        "objects": counts.sum(1),
        "found": counts.sum(0),
        "right": counts.diagonal(),
    }.items():
        assert actual[:-1].tolist() == [row[key] for row in metrics.values()]
    assert counts[:-1, :-1].sum() > counts.trace() and counts[-1, -1] == 0


def test_large_confusion_matrix_merges_the_classes_with_the_fewest_errors():
    names = [f"class {index}" for index in range(40)]
    matches = [Match(name, name, (0, 0, 1, 1)) for name in names[:-1]]
    matrix = confusion.build_confusion_matrix(
        [*matches, Match(names[38], None, (0, 0, 1, 1))], names
    )
    assert matrix.class_names == [*names[:29], names[38], "9 more"]
    assert matrix.counts[29][-1] == 1 and matrix.counts[30][30] == 9 and np.sum(matrix.counts) == 40
