"""Converter for MDETR's JSON (Kamath et al., 2021): COCO with a caption per entry of `images`."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
from pydantic import NonNegativeInt

from grounding_jax.errors import GroundingError
from grounding_jax.formats import coco, detections, image_directory, json_streams
from grounding_jax.formats.annotations import Record
from grounding_jax.io import validation
from grounding_jax.text import spans

from . import odvg


class _Image(coco.CocoImage):
    caption: str
    dataset_name: str = ""


class _Annotation(pydantic.BaseModel, allow_inf_nan=False):
    image_id: coco.CocoId
    bbox: tuple[float, float, float, float]
    tokens_positive: list[tuple[NonNegativeInt, NonNegativeInt]] = []


def convert_dataset(path: Path, directory: image_directory.ImageDirectory) -> Iterator[Record]:
    """Yields one record per image file, with the captions of all its entries in `path`."""
    images, annotations = coco.load_images_by_id(path, _Image), collections.defaultdict(list)
    for index, annotation in enumerate(
        json_streams.iter_field_items(path, "annotations", _Annotation)
    ):
        if annotation.image_id not in images:
            raise GroundingError(
                f"{path}: annotations[{index}]: the file lists no image_id {annotation.image_id}"
            )
        annotations[annotation.image_id].append(annotation)
    entries_by_file = collections.defaultdict(list)
    for image in images.values():
        entries_by_file[image.file_name].append(image)
    skipped: dict[str, list[str]] = collections.defaultdict(list)
    for file_name, (split, match) in coco.match_images(path, entries_by_file, directory).items():
        entries = entries_by_file[file_name]
        first, location = entries[0], f"{path}: image {entries[0].id}"
        skipped["blank captions"] += [location for entry in entries if not entry.caption.strip()]
        fields = {
            **detections.resolve_id_and_image(
                file_name, match, directory, f"{first.dataset_name} {path.name}"
            ),
            "split": split,
            "width": first.width,
            "height": first.height,
            "sentences": [
                _build_sentence(entry, annotations[entry.id], location, skipped)
                for entry in entries
                if entry.caption.strip()
            ],
        }
        yield validation.parse_value(Record, fields, location)
    detections.warn_about_skipped(skipped)


def _build_sentence(
    image: _Image, annotations: list[_Annotation], location: str, skipped: dict[str, list[str]]
) -> dict[str, Any]:
    """Builds the sentence of one entry of `images`.

    In a referring expression, `tokens_positive` marks only the head, but the whole text refers to
    the box.
    """
    caption = image.caption
    boxes_by_span = collections.defaultdict[spans.Span, list[list[float]]](list)
    full_spans = [spans.trim_span(caption, (0, len(caption)))]
    is_expression = image.dataset_name.lower().startswith(("refcoco", "refexp"))
    for annotation in annotations:
        x, y, width, height = annotation.bbox
        box = [round(side, 2) for side in (x, y, x + width, y + height)]
        phrase_spans = (
            full_spans
            if is_expression
            else odvg.merge_token_spans(annotation.tokens_positive, caption)
        )
        has_area = box[0] < box[2] and box[1] < box[3]
        skipped["boxes that mark no words"] += [] if phrase_spans else [location]
        skipped["boxes with no area"] += [] if has_area else [location]
        for span in phrase_spans:
            boxes_by_span[span] += [box] if has_area else []
    return {
        "text": caption,
        "phrases": [{"span": span, "boxes": boxes_by_span[span]} for span in sorted(boxes_by_span)],
    }
