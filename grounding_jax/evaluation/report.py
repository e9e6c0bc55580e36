"""HTML error report of `evaluate --report`: accuracy by category, with sampled errors."""

import bisect
import collections
import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from grounding_jax.data.example import Outline
from grounding_jax.errors import GroundingError
from grounding_jax.evaluation.error_analysis import (
    ERROR_TYPES,
    ErrorCase,
    ErrorSampler,
    get_categories,
)
from grounding_jax.evaluation.scoring import PhraseOutcome
from grounding_jax.io import files
from grounding_jax.io.images import encode_preview_jpeg, load_image
from grounding_jax.ops import boxes as box_ops
from grounding_jax.text import spans
from grounding_jax.visualization import pages, zoom

_THUMBNAIL_SIZE = 480  # In pixels. A card is narrower, but can be enlarged.
# Each dictionary maps a bin's lower bound to its label.
_PHRASE_LENGTH_BINS = {
    0: "1 or 2 words",
    3: "3 or 4 words",
    5: "5 to 8 words",
    9: "9 words or more",
}
_TARGET_AREA_BINS = {0: "under 1%", 0.01: "1% to 5%", 0.05: "5% to 20%", 0.2: "20% or more"}


class _CategoryRow(NamedTuple):
    name: str
    right: int
    count: int  # type: ignore[assignment]
    cause: str  # The error counts by error type, formatted for display.
    has_cards: bool


class ErrorReport:
    """Accumulates phrase outcomes, and stores only counts and a sample of the errors."""

    def __init__(self) -> None:
        self._total_counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._correct_counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._error_sampler = ErrorSampler()

    def add_outcome(self, outcome: PhraseOutcome) -> None:
        phrase, outline = outcome.phrase, outcome.outline
        rule = "absent" if not phrase.boxes else "box" if phrase.region is None else "region"
        groups = [("rule", rule), *(("category", name) for name in get_categories(outcome))]
        if phrase.boxes:
            word_count = len(spans.find_word_spans(outcome.text[slice(*phrase.span)]))
            area = box_ops.area(outcome.target_box) / np.prod(outline.size)
            groups += [
                ("length", _get_bin_label(_PHRASE_LENGTH_BINS, word_count)),
                ("area", _get_bin_label(_TARGET_AREA_BINS, area)),
            ]
        self._total_counts.update(groups)
        if outcome.is_correct:
            self._correct_counts.update(groups)
        else:
            self._error_sampler.add_outcome(outcome)

    def write_html(
        self, path: Path, summary: dict[str, Any], *, model: str, data: str, prepared_at: float
    ) -> None:
        """Writes the report as a self-contained HTML page.

        Args:
            path: The output file.
            summary: The split's metrics, as `evaluate_splits` returns them.
            model: The model name to display.
            data: The dataset name to display.
            prepared_at: The Unix time at which the dataset was prepared, in seconds.
        """
        category_names = sorted(
            name for grouping, name in self._total_counts if grouping == "category"
        )
        rows = sorted(
            self._build_accuracy_rows("category", category_names), key=lambda row: row[1] / row[2]
        )
        category_indices = {name: index for index, (name, _, _) in enumerate(rows)}
        errors = self._error_sampler.sample_errors(list(category_indices))
        cards = [_build_error_card(error, category_indices, prepared_at) for error in errors]
        displayed_categories = {name for error in errors for name in error.categories}
        page = pages.render_template(
            "report.html",
            data={"cards": cards},
            model=model,
            dataset=data,
            summary=summary,
            rules={rule: self._total_counts["rule", rule] for rule in ("box", "region", "absent")},
            refused=self._correct_counts["rule", "absent"],
            categories=[
                _CategoryRow(
                    *row, self._format_error_counts(row[0]), row[0] in displayed_categories
                )
                for row in rows
            ],
            tables={
                "Accuracy by the phrase's length": self._build_accuracy_rows(
                    "length", _PHRASE_LENGTH_BINS.values()
                ),
                "Accuracy by the target's share of the photo": self._build_accuracy_rows(
                    "area", _TARGET_AREA_BINS.values()
                ),
            },
            kinds=[
                (error_type, self._error_sampler.counts_by_error_type[error_type], description)
                for error_type, description in ERROR_TYPES.items()
            ],
            missed=self._error_sampler.counts_by_error_type.total(),
            misses=errors,
            lost=sum(card["photo"] is None and not card["has_changed"] for card in cards),
            changed=sum(card["has_changed"] for card in cards),
        )
        files.write_bytes(path, page.encode(errors="replace"))

    def _build_accuracy_rows(self, grouping: str, names: Any) -> list[tuple[str, int, int]]:
        nonempty_names = [name for name in names if self._total_counts[grouping, name]]
        return [
            (name, self._correct_counts[grouping, name], self._total_counts[grouping, name])
            for name in nonempty_names
        ]

    def _format_error_counts(self, category: str) -> str:
        counts = collections.Counter(
            {
                error_type: self._error_sampler.counts_by_group[category, error_type]
                for error_type in ERROR_TYPES
            }
        )
        return ", ".join(
            f"{error_type} {count:,}" for error_type, count in counts.most_common() if count
        )


def _get_bin_label(bins: dict[Any, str], value: float) -> str:
    return list(bins.values())[bisect.bisect_right(list(bins), value) - 1]


def _build_error_card(
    error: ErrorCase, category_indices: dict[str, int], prepared_at: float
) -> dict[str, Any]:
    outline, windows = error.outline, zoom.select_windows(error.marks, error.outline.size)
    image: Image.Image | None = None
    has_changed = _has_image_changed(outline, prepared_at)
    if outline.photo and not has_changed:
        with contextlib.suppress(GroundingError):
            image = load_image(outline.photo, min_side=None if windows else _THUMBNAIL_SIZE)
    return {
        "photo": image and pages.encode_data_url(encode_preview_jpeg(image, _THUMBNAIL_SIZE)),
        "close_ups": [
            zoom.render_window(image, outline.size, error.marks, window) for window in windows
        ],
        "has_changed": has_changed,
        "size": outline.size,
        "marks": error.marks,
        "kind": error.kind,
        "categories": [category_indices[name] for name in error.categories],
    }


def _has_image_changed(outline: Outline, prepared_at: float) -> bool:
    """Compares digests, or modification times for earlier data formats, which have no digest."""
    if not outline.photo or not (digest := files.compute_digest(path := Path(outline.photo))):
        return False
    if outline.photo_digest:
        return digest != outline.photo_digest
    return path.stat().st_mtime > prepared_at
