"""A drop-in replacement for the zero-shot-object-detection pipeline of transformers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from grounding_jax.api.grounder import Grounder
from grounding_jax.errors import GroundingError
from grounding_jax.io.files import PathLike
from grounding_jax.io.images import ImageLike
from grounding_jax.text.class_names import make_query

_TASK = "zero-shot-object-detection"

Labels = str | Sequence[str]
PipelineDetections = list[dict[str, Any]]


def pipeline(
    task: str = _TASK, model: PathLike | None = None, *, device: object = None
) -> "Pipeline":
    """Creates a zero-shot object detection pipeline, as `transformers.pipeline` does.

    Args:
        task: Must be "zero-shot-object-detection".
        model: Any model that `Grounder.from_pretrained` accepts.
        device: Ignored. JAX uses the accelerators that are visible to it.

    Returns:
        A callable `Pipeline`.

    Raises:
        GroundingError: If `task` is another task, or `model` cannot be loaded.
    """
    if task != _TASK:
        raise GroundingError(f"the only task is {_TASK!r}, not {task!r}")
    return Pipeline(Grounder.from_pretrained(model))


class Pipeline:
    """Wraps `Grounder.find` in the arguments and result format of transformers."""

    def __init__(self, grounder: Grounder) -> None:
        self._grounder = grounder

    def __call__(
        self,
        image: ImageLike | Mapping[str, Any] | Iterable[Any],
        candidate_labels: Labels | Sequence[Labels] | None = None,
        *,
        threshold: float = 0.1,
        top_k: int | None = None,
        text_queries: Labels | None = None,
        batch_size: int | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Detects the objects that match each of `candidate_labels`, independently per label.

        Args:
            image: A path, a PIL image, an array, a mapping with the keys "image" and
                "candidate_labels", or an iterable of these. Arrays must be in RGB order. For
                OpenCV's BGR, pass `cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)`.
            candidate_labels: A list of labels or a comma-separated string. With several images,
                it may also be one list of labels per image.
            threshold: The minimum score, from 0 to 1.
            top_k: The maximum number of detections per image. None applies no limit.
            text_queries: An older name of `candidate_labels`.
            batch_size: Ignored.
            timeout: Ignored, since URLs are not fetched.

        Returns:
            For one image, a list of dictionaries by descending score. Each has "score", "label"
            and "box", which maps "xmin", "ymin", "xmax" and "ymax" to integer pixel coordinates.
            For several images, one such list per image.

        Raises:
            GroundingError: If there are no labels, the numbers of images and label lists differ,
                or an image, a label or `threshold` is invalid.
        """
        candidate_labels = text_queries if candidate_labels is None else candidate_labels
        if isinstance(candidate_labels, np.ndarray):
            candidate_labels = candidate_labels.tolist()

        def detect_item(item: Any, labels: Any) -> PipelineDetections:
            if isinstance(item, Mapping):
                item, labels = item.get("image"), item.get("candidate_labels")
            return self._detect_objects(item, labels, threshold)[: top_k or None]

        if isinstance(image, str | Mapping | np.ndarray) or not isinstance(image, Iterable):
            return detect_item(image, candidate_labels)
        if not candidate_labels or isinstance(candidate_labels[0], str):
            return [detect_item(item, candidate_labels) for item in image]
        if len(items := list(image)) != len(candidate_labels):
            raise GroundingError(
                f"{len(items)} images, but {len(candidate_labels)} lists of labels"
            )
        return list(map(detect_item, items, candidate_labels))

    def _detect_objects(
        self, image: ImageLike, labels: Labels | None, threshold: float
    ) -> PipelineDetections:
        if not labels:
            raise GroundingError("candidate_labels must contain at least one label")
        labels = labels.split(",") if isinstance(labels, str) else list(labels)
        custom_classes = self._grounder.classes
        queries = [
            make_query(label) if isinstance(label, str) and label not in custom_classes else label
            for label in labels
        ]
        results = self._grounder.find(image, queries, threshold=threshold)
        coordinate_names = "xmin", "ymin", "xmax", "ymax"
        detections: PipelineDetections = [
            {
                "score": grounding.score,
                "label": label,
                "box": dict(zip(coordinate_names, map(int, grounding.box), strict=True)),
            }
            for label, groundings in zip(labels, results, strict=True)
            for grounding in groundings
        ]
        return sorted(detections, key=lambda detection: -detection["score"])
