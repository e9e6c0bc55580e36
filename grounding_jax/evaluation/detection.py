"""Detection evaluation (mAP) of `find` on a labelling tool's export.

All classes compete for each object, as they do in `label`.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.features import image
from grounding_jax.few_shot.detections import MIN_SCORE
from grounding_jax.few_shot.labelled_images import GroundTruthImage
from grounding_jax.formats.categories import Category
from grounding_jax.inference import class_queries
from grounding_jax.inference.candidates import Candidates, CandidateSelector
from grounding_jax.inference.detection import ObjectDetector
from grounding_jax.inference.engine import Engine
from grounding_jax.io import console, validation
from grounding_jax.ops import average_precision
from grounding_jax.ops.average_precision import ImageDetections
from grounding_jax.results import Grounding
from grounding_jax.text import spans
from grounding_jax.text.class_names import make_queries

log = logging.getLogger(__name__)


class DetectionEvaluation(NamedTuple):
    report: dict[str, Any]  # The result of `average_precision.build_detection_report`.
    image_detections: list[list[ImageDetections]]  # Per image, with boxes normalised to [0, 1].


def resolve_classes(
    engine: Engine,
    images: Sequence[GroundTruthImage],
    categories: Sequence[Category],
    requested_classes: Mapping[str, str | None],
) -> dict[str, str | None]:
    """Maps each class to evaluate, as the export spells it, to its phrase.

    With no `requested_classes`, these are the classes with a box in `images` and all custom
    classes, in the order of `categories` and otherwise in alphabetical order.

    Raises:
        GroundingError: There is no class, or neither the export nor the model has a requested one.
    """
    names = {name for labelled_image in images for name in labelled_image.labels}
    matched_classes = set(map(engine.custom_detector.lookup_class, names))
    names |= {
        custom_class.name
        for custom_class in engine.custom_detector.custom_classes.classes
        if custom_class not in matched_classes
    }
    queries = make_queries(names)
    if requested_classes:
        known_names = [*(category.name for category in categories), *names]
        spellings = {spans.normalize_text(name): name for name in known_names}
        class_phrases = {}
        for requested_name, phrase in requested_classes.items():
            if (name := spellings.get(spans.normalize_text(requested_name))) is None:
                hint = validation.format_suggestion(requested_name, spellings.values())
                raise GroundingError(f"has no class {requested_name!r}{hint}")
            class_phrases[name] = queries.get(name) if phrase is None else phrase
        return class_phrases
    if not names:
        raise GroundingError("has no labelled box, and the model has no custom classes")
    category_indices = {
        spans.normalize_text(category.name): index for index, category in enumerate(categories)
    }
    sorted_names = sorted(
        names,
        key=lambda name: (
            category_indices.get(spans.normalize_text(name), len(category_indices)),
            name,
        ),
    )
    return {name: queries[name] for name in sorted_names}


def exclude_training_images(
    engine: Engine, images: Sequence[GroundTruthImage]
) -> Sequence[GroundTruthImage]:
    """Returns the images that no custom class was fitted on, or all if none would remain."""
    held_out_images = [
        labelled_image
        for labelled_image in images
        if labelled_image.image.digest not in engine.custom_detector.custom_classes.image_digests
    ]
    if not held_out_images:
        log.warning(
            "all %d images were used to fit the custom classes: these are training scores",
            len(images),
        )
    elif len(held_out_images) < len(images):
        log.info(
            "excluded %d images that were used to fit the custom classes",
            len(images) - len(held_out_images),
        )
    return held_out_images or images


def evaluate_detection(
    engine: Engine,
    images: Sequence[GroundTruthImage],
    class_phrases: Mapping[str, str | None],
    threshold: float | None,
    *,
    tile: bool | None = None,
) -> DetectionEvaluation:
    """Runs the detector on labelled images, and computes AP, precision and recall.

    Args:
        engine: The inference engine, with any custom classes.
        images: The images, with their ground-truth boxes.
        class_phrases: Maps each class to detect to its phrase, or to None to use its name.
        threshold: The score threshold for all classes, or None for each class's default.
        tile: Whether to also run on tiles of each image, as in `Grounder.find`.

    Returns:
        The metrics, and the detections of each image.
    """
    detector, class_names = ObjectDetector(engine), list(class_phrases)
    queries = class_queries.build_class_queries(class_phrases, engine.custom_detector)
    class_queries.warn_about_zero_shot_classes(queries, engine.custom_detector)
    queries = detector.fill_default_thresholds(class_queries.apply_thresholds(queries, threshold))
    thresholds = {query.label: query.threshold or 0 for query in queries}
    needs_pixels = detector.needs_pixels(tile=tile)
    min_side = None if needs_pixels else engine.encoders.config.max_image_size
    plan = detector.build_plan(queries)

    def detect_batch(batch: list[GroundTruthImage]) -> list[list[Grounding]]:
        loaded_images: list[Image.Image] = []
        for labelled_image in batch:
            with prefix_errors(labelled_image.location):
                loaded_images.append(labelled_image.image.load(min_side=min_side))  # type: ignore[arg-type]
        scenes = detector.encode_images(loaded_images, [x.image.size for x in batch])
        candidate_lists = detector.collect_candidates(
            plan, scenes, loaded_images, tile=tile, min_score=MIN_SCORE
        )
        return _rank_predictions(plan.selector, candidate_lists)

    image_detections = []
    with console.track_progress("scoring", len(images)) as advance:
        prediction_lists = image.map_batches(
            engine.encoders, detect_batch, images, full_resolution=needs_pixels
        )
        for labelled_image, predictions in zip(images, prediction_lists, strict=True):
            image_detections.append(
                list(_group_detections_by_class(labelled_image, class_names, predictions))
            )
            advance(1)
    return DetectionEvaluation(
        average_precision.build_detection_report(
            (class_detections for per_image in image_detections for class_detections in per_image),
            thresholds,
        ),
        image_detections,
    )


def _rank_predictions(
    selector: CandidateSelector, candidate_lists: Sequence[Candidates]
) -> list[list[Grounding]]:
    """Returns each image's predictions of `find`, followed by its boxes below their thresholds.

    The latter are not suppressed across classes. This is the usual way to validate a detector,
    since it keeps the second-best class of an object.
    """
    below_threshold = [
        candidates.take(candidates.scores < selector.thresholds[candidates.query_indices])
        for candidates in selector.deduplicate(candidate_lists, across_labels=False)
    ]
    pairs = zip(selector.select_objects(candidate_lists), below_threshold, strict=True)
    return [selector.to_groundings(Candidates.concatenate(pair)) for pair in pairs]


def _group_detections_by_class(
    labelled_image: GroundTruthImage, class_names: list[str], predictions: list[Grounding]
) -> Iterator[ImageDetections]:
    for name in (name for name in class_names if name not in labelled_image.crowd_classes):
        class_predictions = [grounding for grounding in predictions if grounding.label == name]
        boxes = np.reshape([prediction.box for prediction in class_predictions], (-1, 4)) / (
            labelled_image.image.size * 2
        )
        yield ImageDetections(
            name,
            boxes,
            np.array([prediction.score for prediction in class_predictions]),
            labelled_image.get_class_boxes(name),
        )
