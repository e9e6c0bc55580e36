"""Validates the arguments of `Grounder` methods, and broadcasts images against texts."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.features.scene import Query
from grounding_jax.few_shot import labelled_images
from grounding_jax.formats import annotations
from grounding_jax.formats.annotations import AnnotatedRegion, Record
from grounding_jax.io import validation
from grounding_jax.visualization.groundings import Groundings, GroundingsBatch


def is_list(value: object) -> TypeGuard[list[Any] | tuple[Any, ...]]:
    return isinstance(value, list | tuple)


def wrap_results(
    results: list[Groundings], images: Any, texts: Any
) -> Groundings | GroundingsBatch:
    """Returns a `GroundingsBatch` if `images` or `texts` is a list, else the only result."""
    if is_list(images) or is_list(texts):
        return GroundingsBatch(results, is_single_image=not is_list(images))
    return results[0]


def broadcast_texts(images: Any, texts: Any) -> Sequence[Any]:
    """Returns one text per image-text pair. A single image or a single text is broadcast."""
    if not is_list(texts):
        return [texts] * (len(images) if is_list(images) else 1)
    if is_list(images) and len(images) != len(texts):
        raise GroundingError(f"{len(images)} images, but {len(texts)} texts")
    return texts


def build_record(
    boxes: ArrayLike | None, labels: Sequence[str] | None, image_size: tuple[int, int]
) -> Record:
    """Validates `boxes` and `labels` as an annotation, and returns a clipped `Record`."""
    regions = None
    if boxes is None and labels is not None:
        raise GroundingError("labels need boxes")
    if boxes is not None:
        box_list = np.atleast_1d(np.asarray(boxes, object)).tolist()
        labels = [""] * len(box_list) if labels is None else labels
        if not box_list:
            raise GroundingError("boxes is empty; omit it to use the detector's proposals")
        if len(labels) != len(box_list):
            raise GroundingError(f"{len(box_list)} boxes, but {len(labels)} labels")
        regions = [
            {"box": box, "label": label} for box, label in zip(box_list, labels, strict=True)
        ]
    record = validation.parse_value(Record, {"sentences": [], "regions": regions}, "boxes")
    record.clip_to_frame(image_size)
    return record


def validate_box(box: ArrayLike, image_size: tuple[int, int]) -> annotations.Box:
    """Validates one pixel box as an annotation, and clips it to `image_size`."""
    region = validation.parse_value(AnnotatedRegion, {"box": np.asarray(box, object).tolist()}, "")
    return annotations.clip_box(region.box, image_size)


def attach_targets(query: Query, boxes: ArrayLike, index: int) -> Query:
    """Returns `query` with a validated target box for each phrase whose box is not None."""
    (scene, sentence, _), location = query, f"targets[{index}]"
    box_list = np.atleast_1d(np.asarray(boxes, object)).tolist()
    if box_list and all(
        isinstance(coordinate, numbers.Real) for coordinate in box_list
    ):  # A single box.
        box_list = [box_list]
    if len(box_list) != len(sentence.phrases):
        raise GroundingError(
            f"{location}: has {len(box_list)} boxes, and its text {len(sentence.phrases)} phrases"
        )
    annotated_phrases = []
    for phrase, box in zip(sentence.phrases, box_list, strict=True):
        if box is not None:
            with prefix_errors(location):
                phrase = phrase._replace(boxes=[list(validate_box(box, scene.size))])
        annotated_phrases.append(phrase)
    return Query(scene, sentence._replace(phrases=annotated_phrases))


def validate_exemplars(like: Any) -> list[tuple[Any, Any]]:
    pairs = list(like) if is_list(like) else []
    if not pairs or not all(is_list(pair) and len(pair) == 2 for pair in pairs):
        raise GroundingError(
            "like must be a list of (image, box) pairs, such as [(image, [x1, y1, x2, y2])]"
        )
    return pairs


def zip_labelled_images(images: Any, boxes: Any, labels: Any) -> list[tuple[Any, Any, Any]]:
    if not all(
        is_list(argument) or isinstance(argument, np.ndarray)
        for argument in (images, boxes, labels)
    ):
        raise GroundingError(
            "photos, boxes and labels must be lists, each with one entry per image"
        )
    if not len(images) == len(boxes) == len(labels):
        raise GroundingError(
            f"{len(images)} images, but {len(boxes)} lists of boxes and {len(labels)} of labels"
        )
    return list(zip(images, boxes, labels, strict=True))


def build_ground_truth_image(
    image: Any, boxes: Any, labels: Any, location: str
) -> labelled_images.GroundTruthImage:
    with prefix_errors(location):
        lazy_image = labelled_images.LazyImage.from_image(image)
        if isinstance(labels, str) or (len(labels) and not len(boxes)):
            raise GroundingError("needs a list of boxes, and a list with a name for each")
        boxes, labels = (boxes, labels) if len(boxes) else (None, None)
        record = build_record(boxes, labels, lazy_image.size)
    return labelled_images.convert_record(record, lazy_image, location)
