"""Post-processes scored proposals into detections, with NMS and box voting."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from grounding_jax.features.scene import Scene
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops import nms

MIN_SCORE = 0.01  # Lower-scoring boxes have a negligible effect on average precision.
_MAX_CANDIDATES = 3_000  # About 600 objects per class and image. The cost is quadratic.


class Detections(NamedTuple):
    """The detections of one class in one image, sorted by descending score."""

    boxes: Float[np.ndarray, "detections 4"]  # Normalised xyxy.
    scores: Float[np.ndarray, " detections"]

    def filter_by_score(self, threshold: float) -> "Detections":
        return Detections(*(x[self.scores >= threshold] for x in self))

    def score_boxes(self, boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, " boxes"]:
        """Returns the maximum score of the detections that match each of `boxes` by IoU, or 0."""
        is_match = box_ops.iou(boxes[:, None], self.boxes) >= box_ops.MATCH_IOU_THRESHOLD
        return (is_match * self.scores).max(1, initial=0)

    def restrict_to_user_boxes(self, scene: Scene) -> "Detections":
        """Returns the user-supplied boxes of `scene`, scored and sorted, or `self` if none."""
        if scene.is_detected:
            return self
        scores = self.score_boxes(boxes := np.asarray(scene.regions.boxes))
        order = np.argsort(-scores, kind="stable")
        return Detections(boxes[order], scores[order])


def suppress_and_vote(
    boxes: Float[np.ndarray, "proposals 4"], scores: Float[np.ndarray, " proposals"]
) -> Detections:
    """Suppresses duplicate and contained boxes (NMS), then refines the rest by box voting."""
    boxes = boxes.clip(0, 1)
    order = np.argsort(-scores, kind="stable")[:_MAX_CANDIDATES]
    order = order[(scores[order] >= MIN_SCORE) & (box_ops.area(boxes[order]) > 0)]
    boxes, scores = boxes[order], scores[order]
    kept_indices = nms.suppress_duplicates(boxes)
    voted_boxes = box_ops.vote_boxes(boxes[kept_indices], boxes, scores)
    # Voting may move two boxes onto the same object.
    distinct_indices = nms.suppress_duplicates(voted_boxes)
    return Detections(voted_boxes[distinct_indices], scores[kept_indices[distinct_indices]])
