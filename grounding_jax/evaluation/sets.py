"""Set-prediction metrics for `find`, as in gRefCOCO (He et al., 2023) but with plain IoU.

docs/reference/formats.md defines each metric.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from grounding_jax.ops.average_precision import mark_true_positives

_COLUMNS = (
    "count",
    "exact",
    "absent",
    "absent_correct",
    "present_correct",
    "predicted",
    "targets",
    "matched",
)


class SetMetricAccumulator:
    """Accumulates the metrics at each threshold as sums, which can be added across hosts."""

    def __init__(self, categories: Iterable[str], thresholds: Sequence[float]) -> None:
        self._category_rows = {name: index for index, name in enumerate(sorted(categories), 1)}
        self._thresholds = np.array(thresholds)
        self.counts = np.zeros(
            (1 + len(self._category_rows), len(_COLUMNS), len(thresholds)), np.int32
        )

    def add_prediction(
        self,
        boxes: Float[np.ndarray, "predictions 4"],
        scores: Float[np.ndarray, " predictions"],
        target_boxes: Sequence[Sequence[float]],
        categories: Iterable[str],
    ) -> None:
        """Counts one phrase, which is absent if `target_boxes` is empty.

        `boxes` must be sorted by descending score.
        """
        is_kept = scores >= self._thresholds[:, None]
        is_true_positive = mark_true_positives(boxes, np.reshape(target_boxes, (-1, 4)))
        predicted_counts, matched_counts, is_absent = (
            is_kept.sum(1),
            (is_kept & is_true_positive).sum(1),
            not target_boxes,
        )
        is_exact = (predicted_counts == matched_counts) & (matched_counts == len(target_boxes))
        columns = (
            1,
            is_exact,
            is_absent,
            is_absent & (predicted_counts == 0),
            (not is_absent) & (predicted_counts > 0),
            predicted_counts,
        )
        row_indices = [0, *(self._category_rows[name] for name in set(categories))]
        self.counts[row_indices] += np.stack(
            np.broadcast_arrays(*columns, len(target_boxes), matched_counts)
        )

    def compute_metrics(self) -> list[dict[str, Any]]:
        """Returns one metrics dictionary for each threshold."""
        return [
            _summarise_counts(counts[0])
            | {
                "threshold": threshold,
                "categories": {
                    name: _summarise_counts(counts[row])
                    for name, row in self._category_rows.items()
                },
            }
            for threshold, counts in zip(
                self._thresholds.tolist(), np.moveaxis(self.counts, -1, 0).tolist(), strict=True
            )
        ]


def _summarise_counts(row: list[int]) -> dict[str, Any]:
    def compute_fraction(numerator: int, denominator: int) -> float | None:
        return numerator / denominator if denominator else None

    counts = dict(zip(_COLUMNS, row, strict=True))
    present_count = counts["count"] - counts["absent"]
    return {
        "count": counts["count"],
        "absent": counts["absent"],
        "exact": compute_fraction(counts["exact"], counts["count"]),
        "exact_when_present": compute_fraction(
            counts["exact"] - counts["absent_correct"], present_count
        ),
        "absent_accuracy": compute_fraction(counts["absent_correct"], counts["absent"]),
        "present_accuracy": compute_fraction(counts["present_correct"], present_count),
        "f1": compute_fraction(2 * counts["matched"], counts["predicted"] + counts["targets"]),
    }
