"""Linear probe inference: scores and refines an image's proposals for each custom class."""

from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Float

from grounding_jax.few_shot.detections import Detections, suppress_and_vote
from grounding_jax.few_shot.proposals import ImageProposals
from grounding_jax.models.custom_classes import LinearProbeWeights
from grounding_jax.ops import boxes as box_ops

GEOMETRY_FEATURE_COUNT = 12  # The number of trailing features that are not appearance features.
_MIN_SIDE = 1e-3  # About one pixel. Keeps the logarithms finite.
# A box within this distance of the image's edge may belong to a truncated object.
_EDGE_MARGIN = 0.01


def build_features(image_proposals: ImageProposals) -> Float[np.ndarray, "proposals features"]:
    """Returns each proposal's appearance features, followed by its geometry features.

    These are size, aspect ratio, edge contact, objectness and tile level. The squared terms let a
    linear model prefer one size over both smaller and larger ones.
    """
    boxes = image_proposals.boxes
    log_sides = np.log(box_ops.xyxy_to_cxcywh(boxes)[:, 2:] + _MIN_SIDE)
    geometry_features = [
        log_sides,
        np.square(log_sides),
        np.abs(np.diff(log_sides)),
        np.square(np.diff(log_sides)),
        np.abs(boxes - (0, 0, 1, 1)) < _EDGE_MARGIN,
        image_proposals.objectness[:, None],
        image_proposals.tile_level[:, None],
    ]
    return np.concatenate([image_proposals.features, *geometry_features], 1, dtype=np.float32)


def predict_candidates(
    heads: Sequence[LinearProbeWeights],
    tile_levels: Sequence[int],
    image_proposals: ImageProposals,
    zero_shot_logits: Float[np.ndarray, "proposals classes"],
) -> tuple[Float[np.ndarray, "classes proposals 4"], Float[np.ndarray, "classes proposals"]]:
    """Returns each class's refined box and probability for each proposal.

    `zero_shot_logits` are the detector's logits for the queries of `heads`. Each head ignores
    proposals above its entry in `tile_levels`, the finest level that it was trained on.
    """
    features = build_features(image_proposals)
    # A head that was fitted with no auxiliary encoder skips its leading features.
    inputs = [features[:, -len(head.weights) :] for head in heads]
    logits = np.array(
        [
            x @ head.weights + head.query_weight * class_logits + head.bias
            for head, x, class_logits in zip(heads, inputs, zero_shot_logits.T, strict=True)
        ]
    )
    is_trained_level = image_proposals.tile_level <= np.array(tile_levels)[:, None]
    logits = np.where(is_trained_level, logits, np.finfo(np.float32).min)
    # Classes are mutually exclusive, so the softmax lowers a score if another logit is higher.
    scores = scipy.special.expit(logits) * scipy.special.softmax(logits, 0)
    boxes = [
        box_ops.apply_offsets(image_proposals.boxes, x @ head.box_weights + head.box_bias)
        for head, x in zip(heads, inputs, strict=True)
    ]
    return np.array(boxes), scores


def detect_objects(
    heads: Sequence[LinearProbeWeights],
    tile_levels: Sequence[int],
    image_proposals: ImageProposals,
    zero_shot_logits: Float[np.ndarray, "proposals classes"],
) -> list[Detections]:
    """Returns the detections of each of `heads`, after NMS and box voting."""
    return list(
        map(
            suppress_and_vote,
            *predict_candidates(heads, tile_levels, image_proposals, zero_shot_logits),
        )
    )
