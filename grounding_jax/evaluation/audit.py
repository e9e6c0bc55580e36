"""`check`: validates an annotation file, and samples its records for a contact sheet."""

import collections
import dataclasses
import hashlib
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from grounding_jax.errors import GroundingError
from grounding_jax.features.sources import read_features
from grounding_jax.formats import annotations
from grounding_jax.formats.annotations import AnnotationLine, Record
from grounding_jax.io import console, validation
from grounding_jax.io.images import load_image
from grounding_jax.visualization import contact_sheet, draw

_IMAGE_LEVEL_FIELDS = ("id", "image", "split")


class ValidationIssue(NamedTuple):
    category: str
    message: str


@dataclasses.dataclass
class AuditResult:
    issues: list[ValidationIssue] = dataclasses.field(default_factory=list)
    warning_counts: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )
    split_counts: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)
    sampled_records: dict[int, tuple[AnnotationLine, Record]] = dataclasses.field(
        default_factory=dict
    )


def audit_annotations(path: Path) -> AuditResult:
    """Validates every record of an annotation file, and detects images shared between splits.

    Args:
        path: The annotation file.

    Returns:
        The issues, the warning counts, the counts for each split, and a random sample of the valid
            records that have boxes.

    Raises:
        GroundingError: If the file has no records.
    """
    result, rng, drawable_count = AuditResult(), random.Random(0), 0
    splits_by_identifier: dict[tuple[str, object], set[str]] = collections.defaultdict(set)
    if not (line_count := sum(1 for _ in annotations.iter_lines(path))):
        raise GroundingError(f"{path}: has no records")
    with console.track_progress("checking", line_count) as advance:
        for line in annotations.iter_lines(path):
            advance(1)
            record, issues = _parse_record(line)
            if record:
                content_errors = _validate_record_contents(line, record, result.warning_counts)
                issues += [
                    ValidationIssue(category, f"{line.location}: {message}")
                    for category, message in content_errors
                ]
                for identifier in _iter_image_identifiers(line, record):
                    splits_by_identifier[identifier].add(record.split)
            result.issues += issues
            if issues or not record:
                continue
            _count_record(record, result)
            if any(
                phrase.boxes
                for sentence in record.sentences
                for phrase in sentence.effective_phrases
            ):
                drawable_count += 1  # Reservoir sampling.
                slot = (
                    drawable_count - 1
                    if drawable_count <= contact_sheet.MAX_CELLS
                    else rng.randrange(drawable_count)
                )
                if slot < contact_sheet.MAX_CELLS:
                    result.sampled_records[slot] = line, record
    for (identifier_type, _), splits in splits_by_identifier.items():
        for first_split, second_split in itertools.combinations(sorted(splits), 2):
            result.warning_counts[
                f"{identifier_type} are in both {first_split} and {second_split}"
            ] += 1
    return result


def _parse_record(line: AnnotationLine) -> tuple[Record | None, list[ValidationIssue]]:
    try:
        fields = line.parse_json()
    except GroundingError as error:
        return None, [ValidationIssue("unreadable lines", str(error))]
    record, messages = validation.parse_with_errors(Record, fields, line.location)
    issues = [ValidationIssue("wrong fields", message) for message in messages]
    if record is None and isinstance(fields, dict):  # The image and split can still be validated.
        image_fields = {
            key: value
            for key, value in fields.items()
            if key.strip().lower() in _IMAGE_LEVEL_FIELDS
        }
        record, _ = validation.parse_with_errors(
            Record, image_fields | {"sentences": [], "regions": []}, ""
        )
        record = record if record and record.image else None
    return record, issues


def _validate_record_contents(
    line: AnnotationLine, record: Record, warning_counts: collections.Counter[str]
) -> Iterator[tuple[str, GroundingError | str]]:
    """Yields (category, error) pairs.

    Decodes the image, which `prepare` does only on reaching it.
    """
    if path := line.get_image_path(record):
        try:
            load_image(path)
            record.width, record.height = line.read_frame_size(record)
        except GroundingError as error:
            yield "bad images", error
    elif record.regions is None or not record.size:
        yield "wrong fields", "a record with no image needs regions, width and height"
    for box in record.boxes if record.size else ():
        try:
            annotations.clip_box(box, record.size)  # type: ignore[arg-type]
        except GroundingError as error:
            yield "bad boxes", error
    if path := line.resolve_path(record.features):
        try:
            read_features(path, len(record.regions or ()))
        except GroundingError as error:
            yield "bad feature files", error


def _count_record(record: Record, result: AuditResult) -> None:
    assert record.size
    boxed_phrase_count = sum(
        bool(phrase.boxes) for sentence in record.sentences for phrase in sentence.effective_phrases
    )
    counts = result.split_counts.setdefault(record.split, collections.Counter())
    counts.update(
        {"images": 1, "sentences": len(record.sentences), "boxed phrases": boxed_phrase_count}
    )
    result.warning_counts["boxes overshoot their images, and will be clipped"] += (
        record.clip_to_frame(record.size)
    )
    result.warning_counts[
        "records have no phrase with a box, and give no training signal"
    ] += not boxed_phrase_count
    is_misnamed = record.split.lower() in ("valid", "validation", "dev", "training")
    result.warning_counts[
        f"records are in {record.split}, and `train` reads only train and val"
    ] += is_misnamed


def _iter_image_identifiers(line: AnnotationLine, record: Record) -> Iterator[tuple[str, object]]:
    if record.id is not None:
        yield "ids", record.id
    if (path := line.get_image_path(record)) and path.is_file():
        yield "byte-identical images", hashlib.sha256(path.read_bytes()).digest()


def build_sheet_cells(result: AuditResult) -> list[contact_sheet.Cell]:
    """Returns a cell for each sampled valid record, with its line number and a few phrases."""
    return [
        contact_sheet.Cell(
            f"line {line.number}, {record.split}",
            line.get_image_path(record),
            size,
            _build_marks(record),
        )
        for line, record in sorted(
            result.sampled_records.values(), key=lambda sample: sample[0].number
        )
        if (size := record.size)
    ]


def _build_marks(record: Record) -> list[draw.Mark]:
    labelled_boxes = (
        (sentence.text[slice(*phrase.span)], phrase.boxes)
        for sentence in record.sentences
        for phrase in sentence.effective_phrases
    )
    labels_by_boxes = {tuple(boxes): label for label, boxes in labelled_boxes if boxes}
    return [
        draw.Mark(box, label[:60], colour_index)
        for colour_index, (boxes, label) in enumerate(itertools.islice(labels_by_boxes.items(), 4))
        for box in boxes[:8]
    ]
