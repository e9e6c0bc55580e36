"""Converter for ODVG, mmdetection's JSON Lines of one caption or one image's objects per line."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic
from pydantic import NonNegativeInt

from grounding_jax.errors import GroundingError
from grounding_jax.formats import annotations, detections
from grounding_jax.formats.annotations import Box, Record
from grounding_jax.io import files, validation
from grounding_jax.text.spans import Span


class _Region(pydantic.BaseModel):
    bbox: list[tuple[float, float, float, float]]
    phrase: str | list[str] = ""
    tokens_positive: list[tuple[NonNegativeInt, NonNegativeInt]] | None = None

    @pydantic.field_validator("bbox", mode="before")
    @classmethod
    def _wrap_single_box(cls, value: Any) -> Any:
        is_box_list = isinstance(value, list) and all(
            isinstance(element, list) for element in value
        )
        return value if is_box_list else [value]


class _Grounding(pydantic.BaseModel):
    caption: str
    regions: list[_Region]


class _Instance(pydantic.BaseModel):
    bbox: tuple[float, float, float, float]
    label: int | None = None
    category: str = ""


class _Detection(pydantic.BaseModel):
    instances: list[_Instance]


class _Line(pydantic.BaseModel):
    filename: str
    width: int
    height: int
    grounding: _Grounding | None = None
    detection: _Detection | None = None


def convert_annotations(path: Path, split: str, label_map: Path | None = None) -> Iterator[Record]:
    """Converts an ODVG file.

    Args:
        path: The JSON Lines file.
        split: The split of every record.
        label_map: A JSON file that maps integer labels to category names.

    Yields:
        One record per run of consecutive lines with the same image and size.

    Raises:
        GroundingError: A line is invalid, an instance has no category name, or a phrase without
            `tokens_positive` does not occur in its caption exactly once.
    """
    label_names = {}
    if label_map:
        schema = pydantic.RootModel[dict[int, str]]
        label_names = validation.parse_value(
            schema, files.read_json(label_map), str(label_map)
        ).root
    skipped: dict[str, list[str]] = collections.defaultdict(list)
    records = (
        _parse_record(line, split, label_names, skipped) for line in annotations.iter_lines(path)
    )
    for _, group in itertools.groupby(records, lambda record: (record.image, record.size)):
        first, *remaining = group
        first.sentences += [sentence for record in remaining for sentence in record.sentences]
        if regions := [region for record in (first, *remaining) for region in record.regions or ()]:
            first.regions = regions
        yield first
    detections.warn_about_skipped(skipped)


def _parse_record(
    line: annotations.AnnotationLine,
    split: str,
    label_names: dict[int, str],
    skipped: dict[str, list[str]],
) -> Record:
    entry = validation.parse_value(_Line, line.parse_json(), line.location)
    if entry.grounding:
        fields: dict[str, Any] = {
            "id": detections.derive_image_id(entry.filename, line.path.name),
            "image": entry.filename,
        }
        fields |= {"split": split, "width": entry.width, "height": entry.height}
        sentence = _build_sentence(entry.grounding, line.location, skipped)
        return validation.parse_value(Record, fields | {"sentences": [sentence]}, line.location)
    if not entry.detection:
        raise GroundingError(f"{line.location}: has neither `grounding` nor `detection`")
    objects: list[tuple[str, Sequence[float]]] = []
    for index, instance in enumerate(entry.detection.instances):
        if not (
            name := label_names.get(-1 if instance.label is None else instance.label)
            or instance.category
        ):
            raise GroundingError(
                f"{line.location}: instances[{index}] has no `category`, and its label "
                f"{instance.label} is in no --label-map"
            )
        objects.append((name, instance.bbox))
    image = detections.ImageAnnotations(
        entry.filename, (entry.width, entry.height), objects, split, line.location
    )
    [record] = detections.build_records([image])
    return record


def _build_sentence(
    grounding: _Grounding, location: str, skipped: dict[str, list[str]]
) -> dict[str, Any]:
    caption, boxes_by_span = grounding.caption, dict[Span, list[Box]]()
    for index, region in enumerate(grounding.regions):
        spans = merge_token_spans(region.tokens_positive or [], caption) or _find_phrase_spans(
            region.phrase, caption
        )
        if not spans and region.tokens_positive is None:
            raise GroundingError(
                f"{location}: regions[{index}] has no tokens_positive, "
                f"and {region.phrase!r} is not in the caption exactly once"
            )
        # An empty list is how GoldG keeps a box that its caption does not name.
        skipped["regions that mark no words"] += [location] * (not spans)
        valid_boxes = [box for box in region.bbox if box[0] != box[2] and box[1] != box[3]]
        skipped["boxes with no area"] += [location] * (len(region.bbox) - len(valid_boxes))
        for span in spans:
            boxes_by_span.setdefault(span, []).extend(valid_boxes)
    return {
        "text": caption,
        "phrases": [{"span": span, "boxes": boxes_by_span[span]} for span in sorted(boxes_by_span)],
    }


def merge_token_spans(tokens: list[Span], caption: str) -> list[Span]:
    """Merges the spans in `tokens` that overlap or that only whitespace in `caption` separates."""
    spans: list[Span] = []
    # Some of MDETR's own spans run a character past the caption.
    for start, end in sorted(
        (token_start, min(token_end, len(caption)) if token_start < len(caption) else token_end)
        for token_start, token_end in tokens
    ):
        if spans and not caption[spans[-1][1] : start].strip():
            start, end = spans[-1][0], max(spans.pop()[1], end)
        spans.append((start, end))
    return spans


def _find_phrase_spans(phrase: str | list[str], caption: str) -> list[Span]:
    """Locates `phrase` in `caption`, for files that give no offsets.

    Returns [] unless each part of `phrase` occurs exactly once: a repeated one is ambiguous.
    """
    parts = [phrase] if isinstance(phrase, str) else phrase
    patterns = [r"\s+".join(map(re.escape, part.split())) for part in parts if part.strip()]
    matches = [
        [match.span() for match in re.finditer(rf"(?i)(?<!\w){pattern}(?!\w)", caption)]
        for pattern in patterns
    ]
    return [spans[0] for spans in matches] if all(len(spans) == 1 for spans in matches) else []
