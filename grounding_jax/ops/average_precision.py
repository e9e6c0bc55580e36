"""Detection metrics: COCO average precision (mAP), precision, recall and F1, by class."""

import collections
import contextlib
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from grounding_jax.ops import boxes as box_ops

NO_TARGET = -1
# For each class and image. COCO's limit is 100, which a microscope slide of cells can exceed.
_MAX_DETECTIONS = 1_000


class ImageDetections(NamedTuple):
    """The predictions and ground truth of one class in one image, in any one coordinate frame."""

    label: str
    boxes: Float[np.ndarray, "predictions 4"]  # In descending order of score.
    scores: Float[np.ndarray, " predictions"]
    targets: Float[np.ndarray, "targets 4"]
    # The number of targets that some candidate box matches, regardless of its score.
    reachable_count: int | None = None

    @classmethod
    def from_lists(
        cls, label: str, boxes: ArrayLike, scores: ArrayLike, targets: ArrayLike
    ) -> "ImageDetections":
        return cls(
            label, np.reshape(boxes, (-1, 4)), np.array(scores), np.reshape(targets, (-1, 4))
        )


def assign_targets(
    predictions: Float[np.ndarray, "predictions 4"], targets: Float[np.ndarray, "targets 4"]
) -> Int[np.ndarray, " predictions"]:
    """Greedily matches `predictions`, in descending order of score, to `targets`.

    Returns:
        For each prediction, the index of the unmatched target with the highest IoU, or `NO_TARGET`
            if that IoU is below `MATCH_IOU_THRESHOLD`.
    """
    ious, target_indices = (
        box_ops.iou(predictions[:, None], targets),
        np.full(len(predictions), NO_TARGET),
    )
    for index, row in enumerate(ious):
        if row.max(initial=0) >= box_ops.MATCH_IOU_THRESHOLD:
            target_indices[index] = row.argmax()
            ious[:, target_indices[index]] = 0
    return target_indices


def mark_true_positives(
    predictions: Float[np.ndarray, "predictions 4"], targets: Float[np.ndarray, "targets 4"]
) -> Bool[np.ndarray, " predictions"]:
    """Returns whether `assign_targets` matches each prediction to a target."""
    return assign_targets(predictions, targets) != NO_TARGET


def count_reachable_targets(
    boxes: Float[np.ndarray, "boxes 4"], targets: Float[np.ndarray, "targets 4"]
) -> int:
    """Returns the number of `targets` that at least one of `boxes` matches by IoU."""
    return int((box_ops.iou(targets[:, None], boxes) >= box_ops.MATCH_IOU_THRESHOLD).any(1).sum())


def build_detection_report(
    detections: Iterable[ImageDetections], thresholds: Mapping[str, float]
) -> dict[str, Any]:
    """Returns overall detection metrics, and those of each class under "classes".

    AP is macro-averaged over the classes that have targets. Precision, recall and F1 are
    micro-averaged over all boxes.

    Args:
        detections: One entry for each class and image.
        thresholds: The score threshold of each class, for precision, recall and F1.
    """
    by_class = collections.defaultdict(list)
    for image in detections:
        by_class[image.label].append(image)
    class_metrics = {
        label: _compute_class_metrics(images, thresholds[label])
        for label, images in by_class.items()
    }
    nonempty_classes = [metrics for metrics in class_metrics.values() if metrics["objects"]]
    totals = (
        sum(metrics[name] for metrics in class_metrics.values())
        for name in ("objects", "found", "right")
    )
    means = {
        name: float(np.mean([metrics[name] for metrics in nonempty_classes]))
        if nonempty_classes
        else None
        for name in ("ap", "ap50")
    }
    return _compute_precision_recall(*totals) | means | {"classes": class_metrics}


def count_detections(
    detections: Sequence[ImageDetections], thresholds: Float[np.ndarray, " thresholds"]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the counts of predictions and of true positives at each score threshold."""
    scores = np.concatenate([image.scores for image in detections])
    is_true_positive = np.concatenate(
        [mark_true_positives(image.boxes, image.targets) for image in detections]
    )
    is_kept = scores >= thresholds[:, None]
    return is_kept.sum(1), (is_kept & is_true_positive).sum(1)


def compute_average_precision(detections: Sequence[ImageDetections]) -> tuple[float, float]:
    """Returns AP@[0.5:0.95] and AP@0.5 of one class, which must have at least one target."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def build_coco_dataset(objects: Iterable[tuple[int, np.ndarray, float]]) -> COCO:
        annotations = [
            {"id": annotation_id, "image_id": image_id, "category_id": 1, "score": float(score)}
            | {"bbox": [*box[:2], *box[2:] - box[:2]], "area": box_ops.area(box), "iscrowd": 0}
            for annotation_id, (image_id, box, score) in enumerate(objects, start=1)
        ]
        coco, images = COCO(), [{"id": image_id} for image_id in range(len(detections))]
        coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        targets = build_coco_dataset(
            (index, box, 1) for index, image in enumerate(detections) for box in image.targets
        )
        predictions = build_coco_dataset(
            (index, box, score)
            for index, image in enumerate(detections)
            for box, score in zip(image.boxes, image.scores, strict=True)
        )
        evaluator = COCOeval(targets, predictions, "bbox")
        evaluator.params.areaRng, evaluator.params.maxDets = [[0, np.inf]], [_MAX_DETECTIONS]
        evaluator.evaluate()
        evaluator.accumulate()
    ap_by_iou = evaluator.eval["precision"].mean((1, 2, 3, 4))
    return float(ap_by_iou.mean()), float(ap_by_iou[0])


def _compute_class_metrics(
    detections: Sequence[ImageDetections], threshold: float
) -> dict[str, Any]:
    target_count = sum(len(image.targets) for image in detections)
    [prediction_count], [true_positive_count] = count_detections(detections, np.array([threshold]))
    ap, ap50 = compute_average_precision(detections) if target_count else (None, None)
    reachable_counts = [
        image.reachable_count for image in detections if image.reachable_count is not None
    ]
    return _compute_precision_recall(
        target_count, int(prediction_count), int(true_positive_count)
    ) | {
        "ap": ap,
        "ap50": ap50,
        "ceiling": sum(reachable_counts) / target_count
        if target_count and reachable_counts
        else None,
        "threshold": threshold,
    }


def _compute_precision_recall(
    target_count: int, prediction_count: int, true_positive_count: int
) -> dict[str, Any]:
    def compute_ratio(numerator: int, denominator: int) -> float | None:
        return numerator / denominator if denominator else None

    return {
        "objects": target_count,
        "found": prediction_count,
        "right": true_positive_count,
        "precision": compute_ratio(true_positive_count, prediction_count),
        "recall": compute_ratio(true_positive_count, target_count),
        "f1": compute_ratio(2 * true_positive_count, prediction_count + target_count),
    }
