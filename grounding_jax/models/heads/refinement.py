"""The refinement head: box regression, a group box, confidence scores and box voting.

It is in neither paper. Any model can apply it on top of its logits.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import geometry, masking
from grounding_jax.layers.attention import TransformerLayer
from grounding_jax.layers.linear import Linear
from grounding_jax.models import losses
from grounding_jax.models.batch import Batch
from grounding_jax.models.heads import evidence
from grounding_jax.models.losses import LossTerm
from grounding_jax.models.output import Output
from grounding_jax.ops import boxes as box_ops

_ATTENTION_HEADS = 2
# A group box needs larger corrections, so its errors are larger.
_GROUP_WEIGHT = losses.BOX_WEIGHT / 2

# The readout layers are zero-initialised and grow slowly. These gains set the range that each
# reaches in a short run.
_POINTER_GAIN = 3
_SELECTION_GAIN = 2
_OVERLAP_GAIN = 3

# The initial value: about 1/7, the fraction of phrases that are groups.
_GROUP_LOG_PROBABILITY = -2
_MIN_SUPPORT, _MAX_SUPPORT = 1e-6, 0.99  # These keep the support logit finite.
_MIN_SIDE = 1e-3
# The exponent of a box's probability. With a lower one, many poor boxes outweigh a few good ones.
_VOTE_POWER = 4


class Candidates(NamedTuple):
    """One candidate per region, followed by the group candidate."""

    mask: Bool[Array, "sentences phrases candidates"]
    boxes: Float[Array, "sentences phrases candidates 4"]
    # The logits of a softmax over the candidates.
    selection_logits: Float[Array, "sentences phrases candidates"]
    # Each candidate's independent logit of being correct.
    confidence: Float[Array, "sentences phrases candidates"]


class ReadoutHead(nnx.Module):
    """Predicts boxes and scores from the state of each phrase-region pair."""

    def __init__(self, width: int, groups: bool, rngs: nnx.Rngs) -> None:
        self.groups = groups
        self.box = Linear(geometry.BOX_FEATURE_WIDTH, width, use_bias=False, rngs=rngs)
        # Four offsets, four pointers for the group's sides, and two scores.
        self.read_region = Linear(width, 10, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.group = Linear(4 * width, width, rngs=rngs)
        self.read_group = Linear(width, 2, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.support_weight = nnx.Param(jnp.ones(()))

    def predict_candidates(
        self,
        states: Float[Array, "sentences phrases regions width"],
        logits: Float[Array, "sentences phrases regions"],
        mask: Bool[Array, "sentences phrases regions"],
        boxes: Float[Array, "sentences #phrases regions 4"],
        is_detected: Bool[Array, "sentences 1 1"],
    ) -> Candidates:
        offsets, pointers, scores = jnp.split(self.read_region(states), [4, 8], axis=-1)
        boxes, log_probabilities = (
            geometry.refine_detected_boxes(boxes, offsets, is_detected),
            masking.log_softmax(logits, mask),
        )
        # Each side of the group box is an attention-weighted mean of that side of the regions.
        pointers = masking.softmax(_POINTER_GAIN * pointers, mask[..., None], axis=2)
        group_box = (pointers * boxes).sum(2, keepdims=True)
        group_state = self.group((pointers.mT @ states).reshape(*mask.shape[:2], 1, -1))
        group_scores = self.read_group(
            nnx.relu(
                group_state + self.box(geometry.compute_box_features(_order_corners(group_box)))
            )
        )
        has_group = self.groups & ((mask & is_detected).sum(-1, keepdims=True) > 1)

        mask = jnp.concatenate([mask, has_group], 2)
        boxes = jnp.concatenate([boxes, group_box], 2)
        adjustment, confidence_penalty = jnp.moveaxis(
            jnp.concatenate([scores, group_scores], 2), -1, 0
        )
        log_probabilities = jnp.pad(
            log_probabilities, [(0, 0), (0, 0), (0, 1)], constant_values=_GROUP_LOG_PROBABILITY
        )
        selection_logits = log_probabilities + _SELECTION_GAIN * adjustment
        support_logits = _compute_support_logits(
            masking.softmax(selection_logits, mask), boxes, is_detected.any(-1)
        )
        return Candidates(
            mask, boxes, selection_logits, self.support_weight * support_logits - confidence_penalty
        )


class RefinementHead(ReadoutHead):
    """A readout head whose pair states come from a model's final states and `evidence.py`."""

    def __init__(self, input_width: int, width: int, groups: bool, rngs: nnx.Rngs) -> None:
        super().__init__(width, groups, rngs)
        self.phrase = Linear(input_width, 2 * width, rngs=rngs)
        self.region = Linear(input_width, 2 * width, rngs=rngs)
        self.evidence = Linear(evidence.FEATURE_WIDTH, width, use_bias=False, rngs=rngs)
        self.mix = Linear(width, width, rngs=rngs)
        self.attention_bias = Linear(
            geometry.OVERLAP_FEATURE_WIDTH, _ATTENTION_HEADS, use_bias=False, rngs=rngs
        )
        self.layer = TransformerLayer(
            width, _ATTENTION_HEADS, 2 * width, norm_first=True, rngs=rngs
        )

    def __call__(
        self,
        batch: Batch,
        phrases: Float[Array, "sentences phrases dim"],
        regions: Float[Array, "sentences regions dim"],
        logits: Float[Array, "sentences phrases regions"],
    ) -> Candidates:
        states = self._compute_pair_states(batch, phrases, regions, logits)
        boxes = batch.regions.boxes[batch.image, None]
        return self.predict_candidates(
            states, logits, batch.candidates, boxes, batch.is_detected[:, None, None]
        )

    def _compute_pair_states(
        self,
        batch: Batch,
        phrases: Float[Array, "sentences phrases dim"],
        regions: Float[Array, "sentences regions dim"],
        logits: Float[Array, "sentences phrases regions"],
    ) -> Float[Array, "sentences phrases regions width"]:
        """Computes the pair states, with self-attention over the regions of each phrase."""
        overlaps = geometry.compute_overlap_features(batch.regions.boxes)
        phrase, phrase_gate = jnp.split(self.phrase(phrases)[:, :, None], 2, axis=-1)
        region, region_gate = jnp.split(self.region(regions)[:, None], 2, axis=-1)
        region += self.box(geometry.compute_box_features(batch.regions.boxes))[batch.image, None]
        evidence_states = self.evidence(
            evidence.compute_features(batch, logits, overlaps[batch.image])
        )
        states = self.mix(
            nnx.relu((phrase + region + phrase_gate * region_gate) / 2 + evidence_states)
        )

        is_region = batch.regions.mask[:, None, None]
        bias = jnp.moveaxis(_OVERLAP_GAIN * self.attention_bias(overlaps), -1, 1)
        bias = jnp.where(is_region, bias, masking.MASKED_LOGIT)[batch.image.repeat(logits.shape[1])]
        rows = jax.lax.collapse(states, 0, 2)
        return self.layer(rows, bias=bias).reshape(states.shape)


def _order_corners(boxes: Float[Array, "*boxes 4"]) -> Float[Array, "*boxes 4"]:
    """Returns `boxes` with x2 > x1 and y2 > y1, and with the gradient stopped."""
    boxes = jax.lax.stop_gradient(boxes)
    return boxes.at[..., 2:].max(boxes[..., :2] + _MIN_SIDE)


def _compute_support_logits(
    probabilities: Float[Array, "sentences phrases candidates"],
    boxes: Float[Array, "sentences phrases candidates 4"],
    is_detected: Bool[Array, "sentences 1"],
) -> Float[Array, "sentences phrases candidates"]:
    """Returns, per candidate, the logit of the total probability of its object's boxes."""
    probabilities, boxes = jax.lax.stop_gradient((probabilities, boxes))
    iou = box_ops.iou(boxes[..., None, :], boxes[..., None, :, :])
    same_object = geometry.compute_same_object_probability(iou)
    support = jnp.where(
        is_detected[..., None], (same_object * probabilities[..., None, :]).sum(-1), probabilities
    )
    return jnp.log(support + _MIN_SUPPORT) - jnp.log1p(-_MAX_SUPPORT * support)


def apply_box_voting(candidates: Candidates, is_detected: Bool[Array, " sentences"]) -> Candidates:
    """Replaces the top-scoring box with the weighted mean of the boxes that overlap it."""
    best_index = jnp.where(candidates.mask, candidates.confidence, masking.MASKED_LOGIT).argmax(
        -1, keepdims=True
    )
    is_best = best_index == jnp.arange(candidates.mask.shape[-1])
    vote_weights = masking.softmax(
        _VOTE_POWER * nnx.log_sigmoid(candidates.confidence), candidates.mask
    )
    best_box = masking.zero_padding(candidates.boxes, is_best).sum(2, keepdims=True)
    voted_box = box_ops.vote_boxes(best_box, candidates.boxes, vote_weights)
    is_replaced = is_best & candidates.mask & is_detected[:, None, None]
    return candidates._replace(boxes=jnp.where(is_replaced[..., None], voted_box, candidates.boxes))


def build_output(candidates: Candidates) -> Output:
    """Converts `candidates` to an `Output`. The group replaces the lowest-scoring region."""
    mask, logits, boxes = (
        x[:, :, :-1] for x in (candidates.mask, candidates.confidence, candidates.boxes)
    )
    worst_index = jnp.where(mask, logits, jnp.inf).argmin(-1, keepdims=True)
    is_group = candidates.mask[..., -1:] & (worst_index == jnp.arange(mask.shape[-1]))
    logits = jnp.where(is_group, candidates.confidence[..., -1:], logits)
    boxes = jnp.where(is_group[..., None], candidates.boxes[:, :, -1:], boxes)
    return Output(jnp.where(mask, nnx.sigmoid(logits), 0), logits, boxes)


def compute_loss(
    batch: Batch, candidates: Candidates, absent_odds: float = 0
) -> dict[str, LossTerm]:
    """Computes the selection, confidence, box regression and group losses.

    Absent phrases have a total weight of `absent_odds`, and present phrases of 1, whatever their
    numbers.
    """
    targets, is_detected = batch.targets, batch.is_detected
    iou = box_ops.iou(targets.box[:, :, None], jax.lax.stop_gradient(candidates.boxes))
    is_annotated = jnp.pad(targets.hits, [(0, 0), (0, 0), (0, 1)])
    is_positive = candidates.mask & jnp.where(
        is_detected[:, None, None], iou >= box_ops.MATCH_IOU_THRESHOLD, is_annotated
    )
    is_positive &= targets.mask[..., None]
    target_distribution = losses.compute_iou_weights(iou, is_positive)
    selection_loss = -(
        target_distribution * masking.log_softmax(candidates.selection_logits, candidates.mask)
    ).sum(-1)

    # Weight the confidence loss towards the top candidates, since only those are returned.
    candidate_weights = losses.normalize_weights(
        masking.softmax(jax.lax.stop_gradient(candidates.confidence), candidates.mask)
    )
    confidence_loss = (
        candidate_weights * optax.sigmoid_binary_cross_entropy(candidates.confidence, is_positive)
    ).sum(-1)

    group_loss = losses.compute_side_error(targets.box, candidates.boxes[:, :, -1])
    has_group = candidates.mask[..., -1]
    return {
        "choice": LossTerm.from_values(selection_loss, targets.mask),
        "confidence": LossTerm.from_values(confidence_loss, targets.mask),
        "doubt": LossTerm.from_values(confidence_loss, targets.is_absent).scale_by(absent_odds),
        "boxes": losses.compute_box_loss(batch, candidates.boxes[:, :, :-1]).scale_by(
            losses.BOX_WEIGHT
        ),
        "group": LossTerm.from_values(group_loss, targets.is_group & has_group).scale_by(
            _GROUP_WEIGHT
        ),
    }
