"""The losses of `dga_joint`: for the answer, and for each step that the annotations describe."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.errors import GroundingError
from grounding_jax.layers import masking
from grounding_jax.models import losses
from grounding_jax.models.batch import MENTION_SLOTS, NO_PEER, Batch
from grounding_jax.models.dga.joint.steps import StepOutput
from grounding_jax.models.dga.joint.text import CATEGORY, AnalyzerOutput
from grounding_jax.models.losses import LossTerm
from grounding_jax.ops import boxes as box_ops

# Relative to the ranking's 1. The first three terms are sums over regions.
_WEIGHTS = {
    "scores": 0.3,
    "selection": 0.1,
    "matches": 0.05,
    "ranking": 1.0,
    "anchors": 0.5,
    "names": 0.3,
    "gates": 0.3,
}
_GATE_COST = 0.05  # Of a step for which a text has no annotation, relative to a wrong gate.
_MIN_NEGATIVE_IOU = 0.1  # A box that overlaps an annotated object this much is of no other object.
_EPSILON = 1e-6

PerSentence = Float[Array, " sentences"]


class _Mentions(NamedTuple):
    """The annotated object of each step. The last step's is the target."""

    is_present: Bool[Array, "sentences steps"]
    words: Int[Array, "sentences steps 2"]
    boxes: Float[Array, "sentences steps 4"]
    peer: Int[Array, "sentences steps regions"]


def compute_losses(
    batch: Batch,
    text: AnalyzerOutput,
    steps: Sequence[StepOutput],
    boxes: Float[Array, "sentences regions 4"],
) -> dict[str, LossTerm]:
    """Returns each term as a mean over all scored sentences, so that a rare term weighs little."""
    targets, mentions = batch.targets, _align_mentions(batch, len(steps))
    terms = _compute_answer_losses(batch, steps[-1], boxes)
    terms |= _compute_step_losses(batch, steps, mentions) | _compute_word_losses(text, mentions)
    is_scored, is_single = (
        (targets.mask | targets.is_absent)[:, 0],
        targets.mask & ~targets.is_group,
    )
    # The box that encloses a group says nothing about the sides of one member.
    box_loss = losses.compute_box_loss(
        batch.replace(targets=targets.replace(mask=is_single)), boxes[:, None]
    )
    return {
        name: LossTerm.from_values(terms[name], is_scored).scale_by(weight)
        for name, weight in _WEIGHTS.items()
    } | {"boxes": box_loss.scale_by(losses.BOX_WEIGHT)}


def _compute_answer_losses(
    batch: Batch, step: StepOutput, boxes: Float[Array, "sentences regions 4"]
) -> dict[str, PerSentence]:
    targets: Any = batch.targets
    is_region, is_member = batch.candidates[:, 0], targets.member[:, 0] != NO_PEER
    # A single target is compared with the refined box, which is the one that a user gets.
    iou = box_ops.iou(jax.lax.stop_gradient(boxes), targets.box)
    is_refined = targets.mask & ~targets.is_group & batch.is_detected[:, None]
    is_correct = is_region & jnp.where(is_refined, iou >= box_ops.MATCH_IOU_THRESHOLD, is_member)
    # A name whose objects are not all annotated may also fit an unlabelled region.
    is_complete = targets.is_absent | targets.has_peers | ~targets.is_bare
    is_labelled = is_region & (is_complete | is_member | (iou >= _MIN_NEGATIVE_IOU))
    quality = step.gather_nodes(is_correct * jnp.where(is_refined, iou**2, 1))
    return {
        "scores": _sum_binary_losses(
            step.logits, step.gather_nodes(is_correct), step.gather_nodes(is_labelled)
        ),
        "selection": _sum_binary_losses(step.region_logits, is_member, is_labelled)
        + _compute_ranking_loss(step.region_logits, 1.0 * is_member, is_region),
        "ranking": _compute_ranking_loss(step.logits, quality, step.mask),
    }


def _compute_step_losses(
    batch: Batch, steps: Sequence[StepOutput], mentions: _Mentions
) -> dict[str, PerSentence]:
    boxes, is_region = batch.regions.boxes[batch.image], batch.candidates[:, 0]
    matches = anchors = jnp.zeros(len(boxes))
    for index, step in enumerate(steps):
        is_peer = mentions.peer[:, index] != NO_PEER
        is_labelled = step.mask & is_peer.any(-1, keepdims=True)
        matches += _sum_binary_losses(step.match_logits, step.gather_nodes(is_peer), is_labelled)
        if index < len(steps) - 1:
            iou = box_ops.iou(mentions.boxes[:, index, None], boxes)
            quality = (is_region & (iou >= box_ops.MATCH_IOU_THRESHOLD)) * iou**2
            anchors += _compute_ranking_loss(step.logits, step.gather_nodes(quality), step.mask)
            anchors += _compute_ranking_loss(step.region_logits, quality + is_peer, is_region) / 2
    return {"matches": matches, "anchors": anchors}


def _compute_word_losses(text: AnalyzerOutput, mentions: _Mentions) -> dict[str, PerSentence]:
    positions = jnp.arange(text.mask.shape[1])
    is_name = (mentions.words[..., :1] <= positions) & (positions < mentions.words[..., 1:])
    name_attention = (text.attention[:, :, CATEGORY] * is_name).sum(-1)
    gate_logits = text.gate_logits[:, :-1]
    gate_losses = jnp.where(
        mentions.is_present[:, -1:],
        optax.sigmoid_binary_cross_entropy(gate_logits, mentions.is_present[:, :-1]),
        _GATE_COST * nnx.sigmoid(gate_logits),
    )
    return {
        "names": jnp.where(is_name.any(-1), -jnp.log(name_attention + _EPSILON), 0).sum(-1),
        "gates": gate_losses.sum(-1),
    }


def _align_mentions(batch: Batch, step_count: int) -> _Mentions:
    """Assigns the last mention slots to the last steps."""
    targets = batch.targets
    if targets.member is None or targets.peer is None:
        raise GroundingError("the model 'dga_joint' trains with inputs.sets and inputs.mentions")

    def align_slots(x: Any) -> Array:
        padding = [(0, 0), (max(step_count - MENTION_SLOTS, 0), 0), *[(0, 0)] * (x.ndim - 3)]
        return jnp.pad(x[:, 0, -step_count:], padding)

    fields = targets.is_mention, targets.mention_words, targets.mention_boxes, targets.peer
    return _Mentions(*map(align_slots, fields))


def _sum_binary_losses(
    logits: Float[Array, "sentences n"],
    labels: Bool[Array, "sentences n"],
    mask: Bool[Array, "sentences n"],
) -> PerSentence:
    return jnp.where(mask, optax.sigmoid_binary_cross_entropy(logits, labels), 0).sum(-1)


def _compute_ranking_loss(
    logits: Float[Array, "sentences n"],
    quality: Float[Array, "sentences n"],
    mask: Bool[Array, "sentences n"],
) -> PerSentence:
    """Returns -log of the expected `quality` under the softmax, relative to the best possible."""
    quality /= quality.max(-1, keepdims=True).clip(_EPSILON)
    log_terms = masking.log_softmax(logits, mask) + jnp.log(quality.clip(_EPSILON))
    log_expectation = jax.nn.logsumexp(jnp.where(quality > 0, log_terms, masking.MASKED_LOGIT), -1)
    return jnp.where(quality.any(-1), -log_expectation, 0)
