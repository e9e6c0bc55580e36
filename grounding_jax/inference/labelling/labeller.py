"""Detects classes in a stream of images, and produces one journal result per image."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from grounding_jax.errors import GroundingError
from grounding_jax.features import image as image_features
from grounding_jax.inference.class_queries import ClassQuery, Thresholds
from grounding_jax.inference.detection import ObjectDetector
from grounding_jax.inference.journal import Result
from grounding_jax.inference.labelling import stored_masks
from grounding_jax.inference.labelling.candidates import MIN_SCORE, ResultBuilder
from grounding_jax.io import files, images
from grounding_jax.runtime import prefetch
from grounding_jax.text import spans

_IMAGES_PER_CHUNK = 16  # Images whose results are appended to the journal at once.

log = logging.getLogger(__name__)


class LabellingOptions(NamedTuple):
    classes: Sequence[tuple[str, str | None]] | None  # Each name, and its phrase if it has one.
    format: str
    val: float | None
    threshold: Thresholds
    tile: bool | None
    masks: bool
    most: int | None  # The number of images to keep, by descending uncertainty.


class Labeller:
    """Encodes the class queries once, and then labels any number of images."""

    def __init__(
        self,
        image_directory: Path,
        object_detector: ObjectDetector,
        class_queries: Sequence[ClassQuery],
        options: LabellingOptions,
    ) -> None:
        self._image_directory, self._detector = image_directory, object_detector
        self._plan, self._options = object_detector.build_plan(class_queries), options
        self._result_builder = ResultBuilder(self._plan.selector)
        self._keeps_pixels = object_detector.needs_pixels(tile=options.tile) or options.masks

    def label_images(self, names: Iterable[str]) -> Iterator[list[Result]]:
        """Yields the results in chunks. Each thread takes one batch from files to results."""
        encoders = self._detector.encoders
        results = image_features.map_batches(
            encoders, self._label_batch, names, full_resolution=self._keeps_pixels
        )
        chunk_size = 1 if self._keeps_pixels else max(_IMAGES_PER_CHUNK, encoders.batch_size)
        for chunk in prefetch.iter_chunks(results, chunk_size):
            for result in chunk:
                if "error" in result:
                    log.warning("%s", result["error"])
            yield chunk

    def _label_batch(self, names: list[str]) -> list[Result]:
        results: list[Result] = [{"image": name} for name in names]
        loaded_images = [image for result in results if (image := self._load_image(result))]
        if not (loaded_results := [result for result in results if "error" not in result]):
            return results
        scenes = self._detector.encode_images(loaded_images, [x["size"] for x in loaded_results])
        candidate_lists = self._detector.collect_candidates(
            self._plan, scenes, loaded_images, tile=self._options.tile, min_score=MIN_SCORE
        )
        for result, fields in zip(
            loaded_results, self._result_builder.build_results(candidate_lists), strict=True
        ):
            result.update(fields, masks=[])
        if self._options.masks:
            for result, image in zip(loaded_results, loaded_images, strict=True):
                result |= self._attach_masks(result, image)
        return results

    def _attach_masks(self, result: Result, image: Image.Image) -> Result:
        return stored_masks.attach_masks(
            result, lambda: image, lambda: self._detector.mask_predictor
        )

    def _load_image(self, result: Result) -> Image.Image | None:
        """Loads the image and adds its metadata to `result`, or adds "error" and returns None."""
        path = self._image_directory / result["image"]
        min_side = None if self._keeps_pixels else self._detector.encoders.config.max_image_size
        try:
            if not spans.is_single_line(result["image"]):
                raise GroundingError(
                    f"{os.fsencode(path)!r}: a dataset cannot hold this name; rename it"
                )
            image, size, is_transposed, has_frames = images.load_image_file(path, min_side=min_side)
        except GroundingError as error:
            result["error"] = str(error)
            return None
        result.update(size=size, is_turned=is_transposed, has_more_frames=has_frames)
        result["digest"] = files.compute_digest(path)
        return image
