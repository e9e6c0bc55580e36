"""Uncertainty sampling for active learning: ranks images to review, and suggests next steps."""

import collections
import csv
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from grounding_jax.inference.journal import Result

FILE_NAME = "counts.csv"
_MIN_OBJECTS_PER_IMAGE = 0.1  # Below this mean, the text queries have probably failed.
_MAX_NAMES_PER_MESSAGE = 3  # Image or class names in one log message.
# With up to this many classes, a user expects each to be detected, unlike with COCO's 80.
_MAX_CLASSES_FOR_WARNING = 20
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # Spreadsheets evaluate cells with these.

log = logging.getLogger(__name__)


class ImageSummary(NamedTuple):
    image_name: str
    uncertainty: float
    class_counts: collections.Counter[int]  # By class index.
    max_score: float  # The highest score of any candidate.


def rank_by_uncertainty(results: Iterable[Result]) -> list[ImageSummary]:
    """Returns a summary per image by descending uncertainty, most useful to correct first."""
    summaries = [
        ImageSummary(
            result["image"],
            result["uncertainty"],
            collections.Counter(class_id for class_id, *_ in result["objects"]),
            result["max_score"],
        )
        for result in results
    ]
    return sorted(summaries, key=lambda summary: (-summary.uncertainty, summary.image_name))


def save_counts(
    output_directory: Path, summaries: Sequence[ImageSummary], class_names: Sequence[str]
) -> None:
    # The byte order mark makes Excel read the file as UTF-8.
    with (output_directory / FILE_NAME).open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(["photo", "doubt", "objects", *map(_escape_formula, class_names)])
        for image_name, uncertainty, counts, _ in summaries:
            class_counts = ["0"] * len(class_names)
            for index, count in counts.items():
                class_counts[index] = str(count)
            writer.writerow(
                [_escape_formula(image_name), f"{uncertainty:.2f}", counts.total(), *class_counts]
            )


def log_suggestions(
    output_directory: Path, summaries: Sequence[ImageSummary], class_names: Sequence[str]
) -> None:
    counts = collections.Counter[int]()
    for summary in summaries:
        counts.update(summary.class_counts)
    missing_classes = [name for index, name in enumerate(class_names) if not counts[index]]
    if counts.total() < _MIN_OBJECTS_PER_IMAGE * len(summaries):
        max_score = max(summary.max_score for summary in summaries)
        log.warning(
            "found almost nothing%s. If the objects are present, try a simpler phrase, as in "
            "--class 'NAME=a white round cell'; --tile, for small objects; or a lower --threshold, "
            "with --from %s. If no phrase works, annotate five images and run `teach`",
            *(f", and the best score was {max_score:.2f}" if max_score else "", output_directory),
        )
    elif missing_classes and len(class_names) <= _MAX_CLASSES_FOR_WARNING:
        log.warning(
            "found no object of %s. "
            "Try a lower --threshold or another phrase, or `teach` more examples",
            ", ".join(map(repr, missing_classes)),
        )
    if uncertain_images := [
        summary.image_name for summary in summaries[:_MAX_NAMES_PER_MESSAGE] if summary.uncertainty
    ]:
        log.info(
            "%s ranks the images to correct, starting with %s",
            output_directory / FILE_NAME,
            ", ".join(uncertain_images),
        )


def compute_uncertainty(
    scores: Float[np.ndarray, " candidates"],
    thresholds: Float[np.ndarray, " candidates"],
    class_ids: Int[np.ndarray, " candidates"],
) -> float:
    """Sums over classes log(1 + n), where n is a soft count of the boxes near the threshold.

    The logarithm gives each additional box of a class a diminishing weight.
    """
    with np.errstate(invalid="ignore"):  # A score and a threshold may both be 0 or 1.
        distances = scipy.special.logit(scores) - scipy.special.logit(thresholds)
    weights = np.where(np.isfinite(distances), np.exp(-np.square(distances)), 0)
    return float(np.log1p(np.bincount(class_ids, weights)).sum())


def _escape_formula(cell: str) -> str:
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell
