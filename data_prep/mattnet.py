"""Loads MAttNet's detections (Yu et al., 2018): one JSON list of boxes."""

import collections
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pydantic

from grounding_jax.formats import json_streams

from .candidates import Detections, normalise_image_key


class _Detection(pydantic.BaseModel, allow_inf_nan=False):
    image_id: int | str
    box: tuple[float, float, pydantic.NonNegativeFloat, pydantic.NonNegativeFloat]
    category_name: str = ""
    score: float = 0


def load_detections(path: Path, image_keys: Collection[str]) -> Iterator[tuple[str, Detections]]:
    """Yields (image key, detections by descending score) for each of `image_keys` in `path`."""
    detections_by_key = collections.defaultdict(list)
    for detection in json_streams.iter_array_items(path, _Detection):
        if (key := normalise_image_key(detection.image_id)) in image_keys:
            detections_by_key[key].append(detection)
    for key, detections in detections_by_key.items():
        detections.sort(key=lambda detection: -detection.score)
        boxes = np.array([detection.box for detection in detections])
        boxes[:, 2:] += boxes[:, :2]
        yield key, Detections(boxes, [detection.category_name for detection in detections])
