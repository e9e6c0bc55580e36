"""`ImageRunner`: loads and encodes the images of an API call, and runs queries on them."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from grounding_jax.api import arguments
from grounding_jax.api.arguments import is_list
from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.features import image as image_features
from grounding_jax.features.scene import Scene, Sentence
from grounding_jax.features.sources import SceneSource, validate_region_features
from grounding_jax.few_shot.exemplars import Exemplar, build_exemplar
from grounding_jax.inference.class_queries import ClassQuery
from grounding_jax.inference.detection import ObjectDetector
from grounding_jax.inference.engine import Engine
from grounding_jax.io.images import ImageLike, encode_preview_jpeg, load_image
from grounding_jax.ops import tiling
from grounding_jax.results import Grounding
from grounding_jax.visualization.groundings import Groundings

ImageOrScene = Scene | ImageLike


class FindOptions(NamedTuple):
    exemplars: Sequence[Exemplar]
    tile: bool | None
    masks: bool


class ImageRunner:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.object_detector = engine, ObjectDetector(engine)

    def encode_scene(self, image: ImageOrScene) -> Scene:
        return self.encode_scenes([image])[0]

    def encode_scenes(self, images: list[ImageOrScene]) -> list[Scene]:
        """Encodes, in one batch, the items of `images` that are not already scenes."""
        if any(map(is_list, images)):
            raise GroundingError("expected one image, not a list")
        encoded_scenes = iter(
            image_features.encode_scenes(
                self._engine.encoders,
                [self.build_source(image) for image in images if not isinstance(image, Scene)],
            )
        )
        scenes = [item if isinstance(item, Scene) else next(encoded_scenes) for item in images]
        for item in scenes:
            self._engine.config.features.check_image_features_compatible(
                item.feature_config, "the scene", detected=True
            )
        return scenes

    def build_source(
        self, image: ImageLike, boxes: Any = None, labels: Any = None, features: Any = None
    ) -> SceneSource:
        loaded_image = load_image(image)
        record = arguments.build_record(boxes, labels, loaded_image.size)
        if features is not None:
            features = validate_region_features(features, len(record.regions or ()))
        return self._engine.validate_source(
            SceneSource.from_record(record, loaded_image, features)._replace(
                keeps_intermediates=True
            )
        )

    def map_image_batches(
        self,
        process_batch: Callable[..., list[Any]],
        images: Sequence[Any],
        *other_lists: Sequence[Any],
        full_resolution: bool = False,
    ) -> list[Any]:
        """Calls `process_batch(images, *other_lists)` on batches, and concatenates the results."""
        # Pillow loads an opened file lazily, and that load is not thread-safe.
        locks = {id(item): threading.Lock() for item in images if isinstance(item, Image.Image)}

        def load_item(item: Any) -> Any:
            if is_list(item):
                raise GroundingError("expected one image, not a list")
            with locks.get(id(item), contextlib.nullcontext()):
                return item if isinstance(item, Scene) else load_image(item)

        def process_items(items: list[tuple[Any, ...]]) -> list[Any]:
            batch_images, *batch_lists = map(list, zip(*items, strict=True))
            return process_batch(list(map(load_item, batch_images)), *batch_lists)

        items = zip(images, *other_lists, strict=True)
        return list(
            image_features.map_batches(
                self._engine.encoders, process_items, items, full_resolution=full_resolution
            )
        )

    def ground_images(
        self, images: list[Image.Image], sentences: list[Sentence], top_k: int
    ) -> list[tuple[list[Grounding], Scene]]:
        batch = self.object_detector.encode_images(images, [image.size for image in images])
        queries = self._engine.encode_sentences(sentences)
        groundings = self._engine.ground_batch(batch, queries, range(len(images)), top_k)
        return list(zip(groundings, map(self._build_preview_scene, images), strict=True))

    def find_in_image(
        self, source: Any, query_lists: list[list[ClassQuery]], options: FindOptions
    ) -> list[Groundings]:
        """Scores the queries of all lists together, and then selects each list's objects."""
        detector, is_scene = self.object_detector, isinstance(source, Scene)
        if options.tile and is_scene:
            raise GroundingError(
                "tile needs full-resolution pixels, so pass an image and not a scene"
            )
        needs_pixels = detector.needs_pixels(tile=options.tile) and not is_scene
        image = load_image(source) if needs_pixels else None
        scene = self.encode_scene(image or source)
        if not query_lists:
            return []
        plan = detector.build_plan([*itertools.chain(*query_lists)], options.exemplars)
        [candidates] = detector.collect_candidates(plan, scene, [image], tile=options.tile)
        list_indices = np.repeat(range(len(query_lists)), list(map(len, query_lists)))
        object_lists = plan.selector.select_objects(
            [
                candidates.take(list_indices[candidates.query_indices] == index)
                for index in range(len(query_lists))
            ],
            detected=scene.is_detected,
        )
        results = []
        for objects, queries in zip(object_lists, query_lists, strict=True):
            groundings = plan.selector.to_groundings(objects)
            if options.masks and groundings:
                groundings = detector.mask_predictor(scene, image, groundings)
            results.append(Groundings(groundings, scene, [query.label for query in queries]))
        return results

    def find_in_images(
        self, sources: Sequence[Any], queries: list[ClassQuery], options: FindOptions
    ) -> list[Groundings]:
        detector, labels = self.object_detector, [query.label for query in queries]
        plan = detector.build_plan(queries, options.exemplars)

        def find_in_batch(images: list[Image.Image]) -> list[Groundings]:
            sizes = [image.size for image in images]
            batch = detector.encode_images(images, sizes, keeps_intermediates=bool(plan.exemplars))
            candidate_lists = detector.collect_candidates(plan, batch, images, tile=options.tile)
            results = []
            for image, objects in zip(
                images, plan.selector.select_objects(candidate_lists), strict=True
            ):
                groundings = plan.selector.to_groundings(objects)
                if options.masks and groundings:
                    groundings = detector.mask_predictor.segment_image(image, groundings)
                results.append(Groundings(groundings, self._build_preview_scene(image), labels))
            return results

        full_resolution = detector.needs_pixels(tile=options.tile) or options.masks
        return self.map_image_batches(find_in_batch, sources, full_resolution=full_resolution)

    def build_exemplars(self, pairs: Any, *, tile: bool) -> list[Exemplar]:
        encoders, exemplars = self._engine.encoders, []
        for index, (source, box) in enumerate(arguments.validate_exemplars(pairs)):
            image = None if isinstance(source, Scene) else load_image(source)
            scene = self.encode_scene(image or source)
            with prefix_errors(f"example {index + 1}"):
                pixel_box = arguments.validate_box(box, scene.size)
                tile_levels = (
                    tiling.count_levels(scene.size, encoders.config.image_size) if tile else 0
                )
                normalized_box = np.divide(pixel_box, scene.size * 2)
                exemplars.append(
                    build_exemplar(encoders, scene, normalized_box, tile_levels, image)
                )
        return exemplars

    def _build_preview_scene(self, image: Image.Image) -> Scene:
        """Returns a scene with no regions, which is all that `Groundings` needs to display."""
        empty_scene = self._engine.scorers[0].empty_scene
        return dataclasses.replace(empty_scene, size=image.size, preview=encode_preview_jpeg(image))
