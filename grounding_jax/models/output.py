"""`Output`, a model's predictions, and their postprocessing: calibration and ranking with NMS."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from grounding_jax.layers.masking import MASKED_LOGIT
from grounding_jax.models.batch import Batch
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops.boxes import ArrayT
from grounding_jax.ops.nms import non_maximum_suppression

_SCORE_RANGE = 1e-12, 1 - 1e-6  # Clipping to this range keeps the log odds finite in float32.
_NO_SUPPRESSION_IOU = jnp.inf  # No IoU exceeds this threshold, so NMS keeps every box.


class Output(struct.PyTreeNode):
    """A model's predictions for each phrase-region pair."""

    scores: Float[Array, "sentences phrases regions"]  # From 0 to 1, and 0 on padding.
    logits: Float[Array, "sentences phrases regions"]  # For ranking: scores can round to a tie.
    # Optional. Defaults to the input regions' boxes.
    boxes: Float[Array, "sentences phrases regions 4"] = None  # type: ignore[assignment]
    # Arrays for explanations, each with the sentences as its first axis.
    attention: dict[str, Array] = struct.field(default_factory=dict)
    # The indices of the regions to rerank, padded with `NO_BOX`. Defaults to the top-ranked ones.
    finalists: Int[Array, "sentences phrases finalists"] | None = None


class Calibration(NamedTuple):
    """Platt scaling: an affine map from the raw log odds to the reported log odds."""

    slope: float
    shift: float


def compute_log_odds(scores: Float[ArrayT, "*scores"]) -> Float[ArrayT, "*scores"]:
    scores = scores.clip(*_SCORE_RANGE)
    return scores.__array_namespace__().log(scores / (1 - scores))


def postprocess_output(output: Output, batch: Batch, calibration: Calibration | None) -> Output:
    """Clips the boxes to the image, calibrates the scores, and ranks the padding last."""
    boxes = batch.regions.boxes[batch.image, None] if output.boxes is None else output.boxes
    low, high = boxes[..., :2].clip(0, 1), boxes[..., 2:].clip(0, 1)
    boxes = jnp.concatenate([jnp.minimum(low, high), jnp.maximum(low, high)], -1)
    scores = output.scores
    if calibration:
        scores = jax.nn.sigmoid(calibration.slope * compute_log_odds(scores) + calibration.shift)
    return output.replace(
        scores=jnp.where(batch.candidates, scores, 0),
        logits=jnp.where(batch.candidates, output.logits, MASKED_LOGIT),
        boxes=jnp.broadcast_to(boxes, (*scores.shape, 4)),
    )


def rank_regions(
    output: Output, batch: Batch, count: int | Int[Array, ""]
) -> Int[Array, "sentences phrases regions"]:
    """Returns the indices of each phrase's top `count` regions, in order, padded with `NO_BOX`.

    Detected regions pass through NMS, since a detector often boxes one object twice. User-supplied
    regions all count as distinct.
    """
    max_iou = jnp.where(batch.is_detected, box_ops.MATCH_IOU_THRESHOLD, _NO_SUPPRESSION_IOU)
    suppress_per_phrase = functools.partial(non_maximum_suppression, count=count)
    suppress_per_sentence = jax.vmap(suppress_per_phrase, in_axes=(0, 0, 0, None))
    return jax.vmap(suppress_per_sentence)(output.boxes, output.logits, batch.candidates, max_iou)
