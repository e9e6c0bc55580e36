"""Lists of groundings that display in a notebook, and convert to `supervision.Detections`."""

import io
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from grounding_jax.features.scene import Scene
from grounding_jax.io.images import encode_preview_jpeg
from grounding_jax.results import Grounding
from grounding_jax.visualization import draw


class Groundings(list[Grounding]):
    """The predictions for one query: a list, which a notebook displays as boxes on the image."""

    def __init__(
        self, groundings: Iterable[Grounding], scene: Scene, classes: Sequence[str] = ()
    ) -> None:
        """`classes` are the queried labels, including those with no prediction."""
        super().__init__(groundings)
        self._preview, self._size, self._classes = scene.preview, scene.size, classes

    def to_supervision(self) -> Any:
        """Converts the list to the detection type of the supervision package.

        Returns:
            A `supervision.Detections`, with one class id for each distinct label.

        Raises:
            ImportError: If supervision is not installed.
        """
        return _to_supervision_detections(self, _collect_class_names([self]))

    def _repr_jpeg_(self) -> bytes:
        return encode_preview_jpeg(draw_groundings(Image.open(io.BytesIO(self._preview)), self))


class GroundingsBatch(list[Groundings]):
    """The predictions for several images, or for several texts on one image."""

    def __init__(self, batch: Iterable[Groundings], *, is_single_image: bool) -> None:
        super().__init__(batch)
        self._is_single_image = is_single_image

    def to_supervision(self) -> Any:
        """Converts the batch to the detection type of the supervision package.

        Returns:
            One `supervision.Detections` for a single image, or else a list with one for each image.
                Class ids are shared across the batch.

        Raises:
            ImportError: If supervision is not installed.
        """
        classes = _collect_class_names(self)
        if self._is_single_image:
            return _to_supervision_detections(
                [grounding for groundings in self for grounding in groundings], classes
            )
        return [_to_supervision_detections(groundings, classes) for groundings in self]


def draw_groundings(image: Image.Image, groundings: Groundings) -> Image.Image:
    """Returns a copy of `image` with boxes and masks. `image` may be smaller than the scene."""
    # The boxes of one class, or else of one phrase, share a colour.
    keys = [grounding.label if groundings._classes else grounding.span for grounding in groundings]
    colour_keys = list(dict.fromkeys([*groundings._classes, *keys]))
    marks = [
        draw.Mark(grounding.box, f"{grounding.label} {grounding.score:.2f}", colour_keys.index(key))
        for grounding, key in zip(groundings, keys, strict=True)
    ]
    masks = [
        (grounding.mask, mark.colour_index)
        for grounding, mark in zip(groundings, marks, strict=True)
        if grounding.mask is not None
    ]
    return draw.draw_boxes(image, marks, frame_size=groundings._size, masks=masks)


def _collect_class_names(batch: Iterable[Groundings]) -> list[str]:
    labels = (
        (*groundings._classes, *(grounding.label for grounding in groundings))
        for groundings in batch
    )
    return list(dict.fromkeys(itertools.chain(*labels)))


def _to_supervision_detections(groundings: Sequence[Grounding], classes: list[str]) -> Any:
    import supervision

    labels = [grounding.label for grounding in groundings]
    masks = [grounding.mask for grounding in groundings if grounding.mask is not None]
    return supervision.Detections(
        xyxy=np.array([grounding.box for grounding in groundings], np.float32).reshape(-1, 4),
        mask=np.stack(masks) if masks else None,
        confidence=np.array([grounding.score for grounding in groundings], np.float32),
        class_id=np.array([classes.index(label) for label in labels], int),
        data={"class_name": np.array(labels, str)},
    )
