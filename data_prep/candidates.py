"""Attaches an external detector's regions, features or relations to annotation records."""

import collections
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.formats import annotations, image_directory
from grounding_jax.formats.annotations import Record
from grounding_jax.io import validation
from grounding_jax.ops import boxes as box_ops

Size = tuple[int, int]

log = logging.getLogger("grounding_jax.data_prep")


class Detections(NamedTuple):
    """An external detector's output for one image."""

    boxes: Float[np.ndarray, "regions 4"]
    labels: list[str]
    # Maps the record's size to the size of the coordinate frame of `boxes`.
    get_frame_size: Callable[[Size], Size] = tuple  # type: ignore[assignment]
    features: Path | None = None
    relations: Int[np.ndarray, "relations 2"] | None = None


# Takes the image keys to load, and yields (image key, detections).
DetectionLoader = Callable[[Collection[str]], Iterable[tuple[str, Detections]]]


def normalise_image_key(name: str | int) -> str:
    """Maps "coco/42", "000000000042.jpg" and "x/COCO_train2014_000000000042.jpg" to one key."""
    base_name = PurePosixPath(str(name).strip().lower().replace("\\", "/")).name
    base_name = re.sub(r"\.(jpe?g|png|webp|bmp|tiff?)$", "", base_name)
    return re.sub(r"^(coco_[a-z]+\d{4}_)?0*(?=\d+$)", "", base_name)


def attach_detections(
    path: Path, load_detections: DetectionLoader, source: Path, output_path: Path
) -> Iterator[Record]:
    """Attaches detections to the records of an annotation file.

    Args:
        path: The input annotation file.
        load_detections: Loads the detections for the given image keys.
        source: The detector's output, for error messages.
        output_path: The output annotation file, for which image and feature paths are rewritten.

    Yields:
        Every record. One that `source` lacks has no regions, so that it scores as a miss.

    Raises:
        GroundingError: `source` has none of the images, an image key is ambiguous, or a box is
            invalid.
    """
    image_keys = {
        key for line in annotations.iter_lines(path) for key in _get_image_keys(line.parse_record())
    }
    detections_by_key: dict[str, Detections] = {}
    for name, image_detections in load_detections(image_keys):
        if detections_by_key.setdefault(name, image_detections) is not image_detections:
            raise GroundingError(f"{source}: two images are called {name}; give each its own name")
    if image_keys and not detections_by_key:
        raise GroundingError(
            f"{source}: has none of the images of {path}, such as {min(image_keys)}"
        )
    missing_counts: collections.Counter[str] = collections.Counter()
    image_by_key: dict[str, object] = {}
    for line in annotations.iter_lines(path):
        record = line.parse_record()
        matched_keys = sorted(detections_by_key.keys() & _get_image_keys(record))
        image = record.image or record.id
        if len(matched_keys) > 1:
            raise GroundingError(
                f"{line.location}: {source} has both its id and its image, as two images"
            )
        if matched_keys and image_by_key.setdefault(matched_keys[0], image) != image:
            raise GroundingError(
                f"{line.location}: {image} and {image_by_key[matched_keys[0]]} are both "
                f"{matched_keys[0]} in {source}; give each image its own name"
            )
        detections = detections_by_key[matched_keys[0]] if matched_keys else None
        missing_counts[record.split] += detections is None
        features = line.resolve_path(record.features)
        with prefix_errors(line.location):
            fields = _build_updated_fields(
                record, detections, line.read_frame_size(record), features
            )
        fields["image"] = line.get_image_path(record)
        for name in ("image", "features"):
            fields[name] = fields[name] and image_directory.format_image_path(
                output_path, fields[name]
            )
        yield validation.parse_value(
            Record, record.model_dump(exclude_unset=True) | fields, line.location
        )
    for split, count in (+missing_counts).items():
        log.warning("%d %s records are not in %s, and now have no regions", count, split, source)


def _get_image_keys(record: Record) -> list[str]:
    return [normalise_image_key(name) for name in (record.id, record.image) if name is not None]


def _build_updated_fields(
    record: Record, detections: Detections | None, size: Size, features: Path | None
) -> dict[str, Any]:
    fields: dict[str, Any] = {"width": size[0], "height": size[1], "features": None}
    if detections is None:
        record.drop_regions()
        return fields | {"regions": []}
    boxes = _rescale_boxes(detections.boxes, detections.get_frame_size(size), size)
    record_boxes = np.array([region.box for region in record.regions or ()]).reshape(-1, 4)
    if detections.relations is not None and features and len(record_boxes):
        return fields | {
            "features": features,
            "relations": _map_relations(record_boxes, boxes, detections.relations),
        }
    fields["features"] = detections.features
    if (
        detections.features
        and record_boxes.shape == boxes.shape
        and np.allclose(record_boxes, boxes, atol=1.5)
    ):
        return fields  # The features match the record's regions, so its targets stay valid.
    record.drop_regions()
    regions = zip(boxes.round(2).tolist(), detections.labels, strict=True)
    fields["regions"] = [{"box": box, "label": label} for box, label in regions]
    return fields | {
        "relations": None if detections.relations is None else detections.relations.tolist()
    }


def _rescale_boxes(
    boxes: Float[np.ndarray, "regions 4"], frame_size: Size, size: Size
) -> Float[np.ndarray, "regions 4"]:
    """Scales `boxes` from `frame_size` to `size`, and clips them to the image.

    Detectors output degenerate boxes at the border. These are widened to 2 pixels, not dropped, so
    that the boxes stay aligned with their features.
    """
    if len(boxes) and boxes.max() < 1.5:
        raise GroundingError("the source's boxes look like normalised coordinates, not pixels")
    is_invalid = (boxes[:, 2:] < boxes[:, :2].clip(0) - 1) | (boxes[:, :2] > np.add(frame_size, 1))
    for box in boxes[is_invalid.any(1)]:
        raise GroundingError(
            f"the source's box {annotations.format_box(box)}, as x1, y1, x2, y2, is reversed or "
            f"lies outside its {frame_size[0]} x {frame_size[1]} frame"
        )
    boxes = boxes * np.tile(np.divide(size, frame_size), 2)
    top_left = boxes[:, :2].clip(0, np.subtract(size, 2))
    return np.concatenate([top_left, boxes[:, 2:].clip(top_left + 2, size)], axis=1)


def _map_relations(
    regions: Float[np.ndarray, "regions 4"],
    boxes: Float[np.ndarray, "boxes 4"],
    relations: Int[np.ndarray, "relations 2"],
) -> list[tuple[int, int]]:
    """Re-indexes `relations` from `boxes` to the `regions` that those boxes match by IoU."""
    ious = box_ops.iou(boxes[:, None], regions)
    region_indices = np.where(ious.max(1) >= box_ops.MATCH_IOU_THRESHOLD, ious.argmax(1), -1)
    pairs = ((i, j) for i, j in region_indices[relations].tolist() if i != j and min(i, j) >= 0)
    return list(dict.fromkeys(pairs))
