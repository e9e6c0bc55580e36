"""Saves and loads a job's candidate boxes, so that new thresholds need no new inference."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core

from grounding_jax.config import migrations
from grounding_jax.errors import GroundingError
from grounding_jax.formats import annotations
from grounding_jax.formats.categories import Category, append_missing, make_categories
from grounding_jax.formats.labelled_dataset import LabelledObject
from grounding_jax.inference import phrases
from grounding_jax.inference.candidates import Candidates, CandidateSelector
from grounding_jax.inference.class_queries import ClassQuery, list_labels
from grounding_jax.inference.journal import RAW_KEY, Result
from grounding_jax.inference.labelling import review
from grounding_jax.io import validation
from grounding_jax.models.custom_classes import CustomClass
from grounding_jax.results import Box

FILE_NAME = "candidates.jsonl"
MIN_SCORE = 0.03  # Boxes with lower scores are numerous, and below any useful threshold.
JOURNAL_VERSION = 2  # Of the fields that `ResultBuilder` builds. Other journals are not resumed.
_YOLO_BOX_COLUMNS = 5  # A line with more columns is a polygon.


class _StoredClassQuery(validation.StrictModel):
    label: str
    text: str
    threshold: float
    taught: CustomClass | None


class _Header(validation.StrictModel):
    format_version: int
    sought: Sequence[_StoredClassQuery]
    categories: Sequence[Category] = ()
    has_masks: bool | None = None  # None if the file is from a release that stored no masks.


class _StoredMask(validation.StrictModel):
    size: tuple[int, int]
    counts: str


class _StoredImageResult(validation.StrictModel):
    image: str
    size: tuple[int, int]
    is_turned: bool
    has_more_frames: bool
    digest: str
    candidates: Sequence[tuple[int, Box, float]]  # The int is an index into `_Header.sought`.
    masks: Sequence[tuple[Box, _StoredMask]] = ()  # COCO RLE, for the boxes that were segmented.


class ResultBuilder:
    """Derives the fields of journal results from candidates."""

    def __init__(self, selector: CandidateSelector) -> None:
        class_ids = {label: index for index, label in enumerate(list_labels(selector.queries))}
        self._selector = selector
        self._class_ids = np.array([class_ids[query.label] for query in selector.queries])

    def build_results(self, candidate_lists: Sequence[Candidates]) -> Iterator[Result]:
        """Yields each image's objects, review statistics and candidates.

        The candidates are serialised here, because the writers read the journal several times and
        none of them needs to parse it.
        """
        object_lists = self._selector.select_objects(candidate_lists)
        for candidates, objects in zip(candidate_lists, object_lists, strict=True):
            rows = objects._replace(query_indices=self._class_ids[objects.query_indices]).to_rows()
            yield {
                "objects": [
                    LabelledObject(class_id, tuple(box), round(score, 4), None)
                    for class_id, box, score in rows
                ],
                "uncertainty": review.compute_uncertainty(
                    candidates.scores,
                    self._selector.thresholds[candidates.query_indices],
                    self._class_ids[candidates.query_indices],
                ),
                "max_score": float(candidates.scores.max(initial=0)),
                RAW_KEY: pydantic_core.to_json(candidates.to_rows()),  # Faster than `json`.
            }


def save_candidates(
    output_directory: Path,
    class_queries: Sequence[ClassQuery],
    categories: Sequence[Category],
    results: Iterable[Result],
    *,
    has_masks: bool,
) -> None:
    stored_queries = [
        _StoredClassQuery(
            label=query.label,
            text=query.sentence.text,
            threshold=query.threshold or 0,
            taught=query.custom_class,
        )
        for query in class_queries
    ]
    field_names = [name for name in _StoredImageResult.model_fields if name != "candidates"]
    with (output_directory / FILE_NAME).open("w") as file:
        header = _Header(
            format_version=migrations.FORMAT_VERSION,
            sought=stored_queries,
            categories=categories,
            has_masks=has_masks,
        )
        print(json.dumps(header.model_dump()), file=file)
        for result in results:
            fields = json.dumps({name: result[name] for name in field_names})
            file.write(f'{fields[:-1]}, "candidates": {result[RAW_KEY].decode()}}}\n')


def _read_header(job_directory: Path) -> _Header:
    if not (path := job_directory / FILE_NAME).is_file():
        raise GroundingError(
            f"{job_directory}: is not a finished --out directory of `label`; it has no {FILE_NAME}"
        )
    if (line := next(annotations.iter_lines(path), None)) is None:
        raise GroundingError(f"{path}: is empty")
    header = validation.parse_value(_Header, line.parse_json(), line.location)
    if header.format_version > migrations.FORMAT_VERSION:
        raise GroundingError(f"{path}: a later release wrote it; upgrade grounding-jax")
    return header


def has_masks(job_directory: Path) -> bool:
    """Returns whether the job in `job_directory` ran with --masks."""
    if (stored_flag := _read_header(job_directory).has_masks) is not None:
        return stored_flag
    yolo_lines = (
        line
        for path in job_directory.glob("labels/*/*.txt")
        for line in annotations.iter_lines(path)
    )
    return (job_directory / "polygons.json").exists() or any(
        len(line.content.split()) > _YOLO_BOX_COLUMNS for line in yolo_lines
    )


def read_categories(job_directory: Path) -> list[Category]:
    """Returns the stored categories of a job, or if it stored none, its query labels."""
    header = _read_header(job_directory)
    labels = dict.fromkeys(query.label for query in header.sought)
    return append_missing(header.categories or make_categories(labels), make_categories(labels))


def read_class_queries(job_directory: Path) -> list[ClassQuery]:
    """Returns the class queries of the job in `job_directory`, with their thresholds."""
    header = _read_header(job_directory)
    return [
        ClassQuery(
            query.label,
            (0, 0),
            phrases.parse_sentence(query.text, caption=False),
            query.threshold,
            query.taught,
        )
        for query in header.sought
    ]


def check_thresholds(
    job_directory: Path,
    stored_queries: Sequence[ClassQuery],
    requested_queries: Sequence[ClassQuery],
) -> None:
    """Raises GroundingError if a requested threshold is below the stored score range."""
    for stored, requested in zip(stored_queries, requested_queries, strict=True):
        if (requested.threshold or 0) < (min_stored_score := min(stored.threshold or 0, MIN_SCORE)):
            raise GroundingError(
                f"{job_directory}: has only boxes with scores of at least {min_stored_score:g}; "
                f"for a lower threshold, omit --from"
            )


def read_results(job_directory: Path, query_count: int) -> Iterator[Result]:
    """Yields each image's stored fields. `query_count` bounds the candidates' query indices."""
    lines = annotations.iter_lines(job_directory / FILE_NAME)
    next(lines)
    for line in lines:
        result: dict[str, Any] = validation.parse_value(
            _StoredImageResult, line.parse_json(), line.location
        ).model_dump()
        if not all(0 <= index < query_count for index, *_ in result["candidates"]):
            raise GroundingError(
                f"{line.location}: a candidate's class index is not in the header line"
            )
        yield result
