"""Model selection on held-out images: linear probe or zero-shot, and the score threshold."""

from collections.abc import Sequence

import numpy as np
import scipy

from grounding_jax.ops import average_precision
from grounding_jax.ops.average_precision import ImageDetections
from grounding_jax.text.nouns import NOUNS, singularize
from grounding_jax.text.spans import normalize_text

# The prior threshold. A probe's soft targets are below 1 for most objects.
DEFAULT_PROBE_THRESHOLD = 0.3
# A probe fitted on a single image gives low scores in other images.
UNVALIDATED_THRESHOLD = 0.15
_THRESHOLD_GRID = np.arange(3, 96) / 100
# In logits. With few images the F1 curve is noisy, and so is its maximum.
_SMOOTHING_BANDWIDTH = 0.3
# The maximum ratio of the full model's zero-shot AP50 to that of its detector.
_MAX_GAIN_OVER_DETECTOR = 3
# Zero-shot detection replaces an unvalidated probe only above this near-perfect AP50.
_MIN_ZERO_SHOT_AP50 = 0.95
# The margin by which a probe must exceed zero-shot detection of a common noun, which has many
# training images, and by which zero-shot detection of any other phrase must exceed a probe. Each is
# a fraction of 1 - probe AP50, for one validation image.
_PROBE_MARGIN, _ZERO_SHOT_MARGIN = 1.2, 0.6
# The F1 penalty per logit of distance from the default threshold, for one target. The zero-shot
# default is more reliable. Like sampling noise, the penalties and margins scale with 1 /
# sqrt(count).
_PROBE_THRESHOLD_PENALTY, _ZERO_SHOT_THRESHOLD_PENALTY = 0.25, 0.8


def should_evaluate_zero_shot(
    phrase: str,
    probe_detections: Sequence[ImageDetections] | None,
    detector_detections: Sequence[ImageDetections],
) -> bool:
    """Returns whether the detector's AP50 is high enough that zero-shot could be selected."""
    if not _count_targets(detector_detections):
        return False
    return _MAX_GAIN_OVER_DETECTOR * average_precision.compute_average_precision(
        detector_detections
    )[1] > _compute_required_ap50(phrase, probe_detections)


def should_use_zero_shot(
    phrase: str,
    probe_detections: Sequence[ImageDetections] | None,
    zero_shot_detections: Sequence[ImageDetections],
) -> bool:
    return average_precision.compute_average_precision(zero_shot_detections)[
        1
    ] > _compute_required_ap50(phrase, probe_detections)


def select_threshold(
    detections: Sequence[ImageDetections], zero_shot_threshold: float | None = None
) -> float:
    """Returns the threshold with the best smoothed F1, regularised towards a default.

    The regularisation is stronger with fewer targets. The default is `zero_shot_threshold`, the
    model's threshold, for a zero-shot class, and `DEFAULT_PROBE_THRESHOLD` if that is None.
    """
    default_threshold, penalty_weight = (
        (DEFAULT_PROBE_THRESHOLD, _PROBE_THRESHOLD_PENALTY)
        if zero_shot_threshold is None
        else (zero_shot_threshold, _ZERO_SHOT_THRESHOLD_PENALTY)
    )
    if not (target_count := _count_targets(detections)):
        return default_threshold
    detection_counts, true_positive_counts = average_precision.count_detections(
        detections, _THRESHOLD_GRID
    )
    logits = scipy.special.logit(_THRESHOLD_GRID)
    kernel = np.exp(-0.5 * np.square((logits[:, None] - logits) / _SMOOTHING_BANDWIDTH))
    f1 = kernel @ (2 * true_positive_counts / (detection_counts + target_count)) / kernel.sum(1)
    penalty = (
        penalty_weight * np.abs(logits - scipy.special.logit(default_threshold)) / target_count**0.5
    )
    return float(_THRESHOLD_GRID[(f1 - penalty).argmax()])


def _compute_required_ap50(
    phrase: str, probe_detections: Sequence[ImageDetections] | None
) -> float:
    """Returns the AP50 that zero-shot detection must exceed to replace the probe."""
    if probe_detections is None:
        return _MIN_ZERO_SHOT_AP50
    margin = -_PROBE_MARGIN if singularize(normalize_text(phrase)) in NOUNS else _ZERO_SHOT_MARGIN
    probe_ap50, image_count = (
        average_precision.compute_average_precision(probe_detections)[1],
        sum(len(x.targets) > 0 for x in probe_detections),
    )
    return probe_ap50 + margin * (1 - probe_ap50) / image_count**0.5


def _count_targets(detections: Sequence[ImageDetections]) -> int:
    return sum(len(image_detections.targets) for image_detections in detections)
