"""Loads Scene-Graph-Benchmark's (Tang, 2020) predictions for custom images.

They are the boxes and relations of a scene graph model such as Neural Motifs.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Self

import numpy as np
import pydantic
from pydantic import NonNegativeInt

from grounding_jax.errors import GroundingError
from grounding_jax.formats import json_streams
from grounding_jax.io import files, validation

from .candidates import Detections, Size, normalise_image_key

_SHORT_SIDE, _MAX_LONG_SIDE = 600, 1000


class _Info(pydantic.BaseModel):
    idx_to_files: list[str]
    ind_to_classes: list[str] = []


class _Prediction(pydantic.BaseModel, allow_inf_nan=False):
    bbox: list[tuple[float, float, float, float]]
    bbox_labels: list[NonNegativeInt]
    bbox_scores: list[float]
    rel_pairs: list[tuple[NonNegativeInt, NonNegativeInt]]
    rel_scores: list[float]

    @pydantic.model_validator(mode="after")
    def _validate_lists(self) -> Self:
        if not len(self.bbox) == len(self.bbox_labels) == len(self.bbox_scores):
            raise ValueError("bbox, bbox_labels and bbox_scores differ in length")
        if len(self.rel_pairs) != len(self.rel_scores):
            raise ValueError("rel_pairs and rel_scores differ in length")
        if max(map(max, self.rel_pairs), default=-1) >= len(self.bbox):
            raise ValueError("rel_pairs has an index that is out of range for bbox")
        return self


def load_detections(
    source: Path, image_keys: Collection[str], max_relations: int
) -> Iterator[tuple[str, Detections]]:
    """Yields (image key, detections) for each of `image_keys` that `source` has.

    Keeps the top `max_relations` relations, by the product of the subject, predicate and object
    scores.
    """
    info_path, path = source / "custom_data_info.json", source / "custom_prediction.json"
    info = validation.parse_value(_Info, files.read_json(info_path), str(info_path))
    key_by_index = {
        str(index): normalise_image_key(name) for index, name in enumerate(info.idx_to_files)
    }
    classes = dict(enumerate(info.ind_to_classes))
    for index, prediction in json_streams.iter_object_entries(path, _Prediction):
        if index not in key_by_index:
            raise GroundingError(f"{path}: {index} is not in the idx_to_files of {info_path.name}")
        if key_by_index[index] in image_keys:
            pairs = np.array(prediction.rel_pairs, np.int32).reshape(-1, 2)
            scores = np.array(prediction.bbox_scores)[pairs].prod(1) * prediction.rel_scores
            top_pairs = pairs[np.argsort(-scores, kind="stable")[:max_relations]]
            labels = [classes.get(label, "") for label in prediction.bbox_labels]
            boxes = np.array(prediction.bbox).reshape(-1, 4)
            yield (
                key_by_index[index],
                Detections(boxes, labels, _compute_resized_size, relations=top_pairs),
            )


def _compute_resized_size(size: Size) -> Size:
    """Returns the size of the resized image, which is the coordinate frame of the boxes."""
    short_side, long_side = sorted(size)
    resized_short_side = min(_SHORT_SIDE, round(_MAX_LONG_SIDE * short_side / long_side))
    return int(resized_short_side * size[0] / short_side), int(
        resized_short_side * size[1] / short_side
    )
