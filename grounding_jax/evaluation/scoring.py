"""Grounding metrics: accuracy, recall@k and expected calibration error (ECE).

docs/reference/formats.md defines each metric.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from grounding_jax.data.example import Outline
from grounding_jax.features.scene import Phrase
from grounding_jax.ops import boxes as box_ops

RECALL_KS = (1, 5, 10)
_COLUMNS = ("count", *RECALL_KS, "any_box", "ceiling", "named")
# The usual bin count for the expected calibration error (Guo et al., 2017).
_CALIBRATION_BIN_COUNT = 15
_SUBSETS = ("all", "one_box", "several_boxes", "with_rivals")


class PhraseOutcome(NamedTuple):
    """The top prediction for one phrase, and whether it is correct."""

    outline: Outline
    text: str
    phrase: Phrase
    box: Float[np.ndarray, "4"] | None  # The top box, in pixels. None if there is no region.
    score: float
    is_reachable: bool
    is_correct: bool

    @property
    def target_box(self) -> Float[np.ndarray, "4"]:
        return box_ops.compute_enclosing_box(np.array(self.phrase.boxes))


class MetricAccumulator:
    """Accumulates the metrics as sums, which can be added across hosts."""

    def __init__(self, categories: Iterable[str]) -> None:
        self._category_rows = {
            name: len(_SUBSETS) + index for index, name in enumerate(sorted(categories))
        }
        self.counts = np.zeros((len(_SUBSETS) + len(self._category_rows), len(_COLUMNS)), np.int32)
        # For each bin, the sum of the scores minus the number of correct predictions.
        self.calibration_residuals = np.zeros(_CALIBRATION_BIN_COUNT, np.float32)

    def add_prediction(
        self,
        phrase: Phrase,
        ranked_indices: Int[np.ndarray, " top_k"],
        scores: Float[np.ndarray, " regions"],
        pixel_boxes: Float[np.ndarray, "regions 4"],
        is_reachable: bool,
        has_distractors: bool = False,
    ) -> bool:
        """Counts a phrase's ranked regions, and returns whether the top one is correct."""
        if phrase.region is not None:
            hits = ranked_indices == phrase.region
            matches_any_box = hits[:1].any()
        else:
            target_boxes = np.array(phrase.boxes)
            hits = (
                box_ops.iou(
                    pixel_boxes[ranked_indices], box_ops.compute_enclosing_box(target_boxes)
                )
                >= box_ops.MATCH_IOU_THRESHOLD
            )
            matches_any_box = (
                box_ops.iou(pixel_boxes[ranked_indices[:1], None], target_boxes)
                >= box_ops.MATCH_IOU_THRESHOLD
            ).any()
        for score, hit in zip(scores[ranked_indices[:1]], hits, strict=False):
            self.calibration_residuals[
                min(int(score * _CALIBRATION_BIN_COUNT), _CALIBRATION_BIN_COUNT - 1)
            ] += score - hit
        row_indices = [0, 1 if len(phrase.boxes) == 1 else 2, *[3] * has_distractors]
        row_indices += [self._category_rows[name] for name in set(phrase.types)]
        hits_at_k = [hits[:k].any() for k in RECALL_KS]
        self.counts[row_indices] += np.array(
            [1, *hits_at_k, matches_any_box, is_reachable, phrase.region is not None]
        )
        return bool(hits_at_k[0])

    def compute_metrics(self) -> dict[str, Any]:
        rows = [dict(zip(_COLUMNS, row, strict=True)) for row in self.counts.tolist()]

        def summarise_row(row: dict[Any, int]) -> dict[str, Any]:
            return {"accuracy": row[1] / row["count"], "count": row["count"]}

        total = rows[0]
        count = total["count"]
        return summarise_row(total) | {
            "protocol": {0: "merged", count: "object"}.get(total["named"], "mixed"),
            "ceiling": total["ceiling"] / count,
            "calibration_error": round(float(np.abs(self.calibration_residuals).sum()) / count, 4),
            "any_box_accuracy": total["any_box"] / count,
            "recall": {str(k): total[k] / count for k in RECALL_KS},
            "boxes": {
                name: summarise_row(row)
                for name, row in zip(_SUBSETS[1:3], rows[1:], strict=False)
                if row["count"]
            },
            "with_rivals": summarise_row(rows[3]) if rows[3]["count"] else None,
            "categories": {
                name: summarise_row(rows[index]) for name, index in self._category_rows.items()
            },
        }
