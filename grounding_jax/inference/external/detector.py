"""`ExternalDetector`: calls a detection function, and validates and caches its results."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.features.scene import Scene
from grounding_jax.few_shot.detections import Detections
from grounding_jax.ops import boxes as box_ops
from grounding_jax.text import query_nouns
from grounding_jax.text.query_nouns import NounMention
from grounding_jax.text.spans import Span

# Maps an image and nouns to (boxes, scores, name_indices), or to `supervision.Detections`.
DetectFunction = Callable[[Image.Image, list[str]], Any]

_MAX_BOXES = 20_000  # For one call. A detector with no NMS returns about 10,000.
_MAX_NORMALISED_COORDINATE, _MIN_PIXEL_FRAME_SIDE = 1.001, 32


class ExternalDetector:
    """A detector beside the model's own. Thread-safe, even if `detect` is not.

    Args:
        name: Identifies the detector in explanations and errors.
        detect: Returns pixel boxes as x1, y1, x2, y2, and scores whose usual threshold is 0.5.
        vocabulary: The only names that `detect` knows, or None if it takes any noun.
        version: Changes whenever the results may, for the journals of resumable jobs.
    """

    def __init__(
        self,
        name: str,
        detect: DetectFunction,
        vocabulary: Iterable[str] | None = None,
        version: object = None,
    ) -> None:
        self.name, self.version, self._detect = name, version, detect
        self._vocabulary = None if vocabulary is None else frozenset(vocabulary)
        self._cache = weakref.WeakKeyDictionary[Scene, dict[str, Detections]]()
        self._lock = threading.Lock()

    def find_nouns(self, text: str, span: Span) -> list[NounMention]:
        return query_nouns.extract_nouns(text, span, self._vocabulary or frozenset())

    def resolve_name(self, noun: str) -> str | None:
        """Returns the name under which the detector finds `noun` or its superclass, or None."""
        if noun in query_nouns.GENERIC_NOUNS:
            return None
        if self._vocabulary is None:
            return noun
        names = noun, *query_nouns.list_synonyms(noun), query_nouns.get_hypernym(noun)
        return next((name for name in names if name in self._vocabulary), None)

    def resolve_class_name(self, text: str) -> str | None:
        """Returns the detector's name for `text`, if `text` says no more than that name does."""
        noun = query_nouns.parse_bare_noun(text, self._vocabulary or frozenset())
        name = self.resolve_name(noun) if noun else None
        return name if noun and name != query_nouns.get_hypernym(noun) else None

    def knows_any_noun(self, text: str) -> bool:
        return any(self.resolve_name(x.noun) for x in self.find_nouns(text, (0, len(text))))

    def __call__(self, scene: Scene, names: Sequence[str]) -> dict[str, Detections]:
        """Returns the detections of each of `names`. One call detects all that are not cached."""
        with self._lock:
            cached = self._cache.setdefault(scene, {})
            if new_names := [name for name in dict.fromkeys(names) if name not in cached]:
                if scene.image is None:
                    raise GroundingError(
                        f"the detector {self.name} needs pixels, and the scene has none; "
                        f"encode the image with the Grounder that has this detector"
                    )
                result = self._detect(scene.image.copy(), list(new_names))
                with prefix_errors(f"the detector {self.name}"):
                    cached |= _group_detections(result, new_names, scene.image.size)
            return {name: cached[name] for name in names}


def _group_detections(
    result: Any, names: Sequence[str], size: tuple[int, int]
) -> dict[str, Detections]:
    boxes, scores, name_indices = _validate_result(result, len(names), size)
    boxes = (boxes / (size * 2)).clip(0, 1).astype(np.float32)
    order = np.argsort(-scores, kind="stable")
    order = order[box_ops.area(boxes[order]) > 0]
    indices_by_name = (order[name_indices[order] == index] for index in range(len(names)))
    return {
        name: Detections(boxes[indices], scores[indices])
        for name, indices in zip(names, indices_by_name, strict=True)
    }


def _validate_result(result: Any, name_count: int, size: tuple[int, int]) -> list[np.ndarray]:
    if hasattr(result, "xyxy"):  # `supervision.Detections`, whose other fields are optional.
        ones = np.ones(len(result.xyxy))
        has_indices = result.class_id is not None or (name_count > 1 and len(ones) > 0)
        result = (
            result.xyxy,
            ones if result.confidence is None else result.confidence,
            result.class_id if has_indices else 0 * ones,
        )
    elif isinstance(result, list | tuple) and not result:
        result = [], [], []
    try:
        # `tolist` also reads a PyTorch tensor that is on a GPU or has a gradient.
        boxes, scores, name_indices = (
            np.array(x.tolist() if hasattr(x, "tolist") else x, float) for x in result
        )
    except (TypeError, ValueError):
        raise GroundingError(
            f"must return the numeric arrays (boxes, scores, name_indices), not {result!r:.80}"
        ) from None
    boxes = boxes if boxes.size else boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,) or not scores.shape == name_indices.shape == boxes.shape[:1]:
        raise GroundingError(
            f"returned shapes {boxes.shape}, {scores.shape} and {name_indices.shape}; "
            f"expected (n, 4), (n,) and (n,)"
        )
    if len(boxes) > _MAX_BOXES:
        raise GroundingError(f"returned {len(boxes):,} boxes, past the limit of {_MAX_BOXES:,}")
    for is_valid, values, requirement in [
        (
            np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1),
            boxes,
            "a box must be x1, y1, x2, y2",
        ),
        ((scores >= 0) & (scores <= 1), scores, "a score must lie between 0 and 1"),
        (
            np.isin(name_indices, range(name_count)),
            name_indices,
            f"a name index must point into the {name_count} names that it was given",
        ),
    ]:
        if not is_valid.all():
            raise GroundingError(f"returned {values[is_valid.argmin()].tolist()}; {requirement}")
    if (
        0 < boxes.max(initial=0) <= _MAX_NORMALISED_COORDINATE
        and min(size) >= _MIN_PIXEL_FRAME_SIDE
    ):
        raise GroundingError("returned boxes from 0 to 1; expected pixels of the image")
    return [boxes, scores, name_indices]
