"""The losses: one for the answer, and one for each thing that the annotations say of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.errors import GroundingError
from grounding_jax.layers import masking
from grounding_jax.models import losses
from grounding_jax.models.batch import MENTION_SLOTS, NO_PEER, Batch
from grounding_jax.models.legacy.dga_beliefs.choice import Belief
from grounding_jax.models.legacy.dga_beliefs.heads.namer import Name, Named
from grounding_jax.models.legacy.dga_beliefs.objects import Objects
from grounding_jax.models.legacy.dga_beliefs.reading import NAME, Reading
from grounding_jax.models.losses import LossTerm
from grounding_jax.ops import boxes as box_ops

# Beside the answer's 1. These are means to it, and the objects' term is a sum over a shortlist.
_ANCHOR_WEIGHT, _SHORTLIST_WEIGHT, _OBJECT_WEIGHT, _READING_WEIGHT = 0.5, 0.3, 0.2, 0.3
_MEMBER_WEIGHT = 0.3  # A sum over the shortlist too.
_RANKING_WEIGHT = 1.0  # `ground` shows the best region, however low its score is.
_NAME_RANKING_WEIGHT = 0.15  # More sharpens the scores, and `find` then loses the second of a kind.
_LONE_RANKING_WEIGHT = 0.5  # Where not all of a kind are boxed, only the ranking teaches.
_STEP_COST = 0.02  # Where nobody has said what an expression names, a step must earn its place.
_TINY = 1e-6


class Mentions(NamedTuple):
    """The annotations of each step. Where an expression has none, `is_known` is False."""

    is_known: Bool[Array, " sentences"]
    is_needed: Bool[Array, "sentences steps"]
    words: Int[Array, "sentences steps 2"]
    boxes: Float[Array, "sentences steps 4"]
    peer: Int[Array, "sentences steps regions"]

    @classmethod
    def of(cls, batch: Batch, steps: int) -> "Mentions":
        targets, (sentences, _, regions) = batch.targets, batch.candidates.shape

        def by_step(x: Array | None, dtype: type, *axes: int) -> Array:
            if x is None:
                return jnp.zeros((sentences, steps, *axes), dtype)
            spare = [(0, 0), (max(steps - MENTION_SLOTS, 0), 0), *[(0, 0)] * len(axes)]
            return jnp.pad(x[:, 0, -steps:], spare)

        is_needed = by_step(targets.is_mention, bool)
        words, boxes = (
            by_step(targets.mention_words, int, 2),
            by_step(targets.mention_boxes, float, 4),
        )
        return cls(is_needed[:, -1], is_needed, words, boxes, by_step(targets.peer, int, regions))


def of_beliefs(batch: Batch, mentions: Mentions, beliefs: Sequence[Belief]) -> dict[str, LossTerm]:
    boxes, is_region = batch.regions.boxes[batch.image], batch.regions.mask[batch.image]
    terms: dict[str, list[LossTerm]] = {"anchors": [], "shortlist": [], "objects": []}
    for step, belief in enumerate(beliefs):
        is_last, peer = step == len(beliefs) - 1, mentions.peer[:, step]
        wanted = batch.targets.box[:, 0] if is_last else mentions.boxes[:, step]
        overlap = box_ops.iou(wanted[:, None], boxes)
        is_right = (
            batch.targets.hits[:, 0]
            if is_last
            else is_region & (overlap >= box_ops.MATCH_IOU_THRESHOLD)
        )
        if is_last and (member := batch.targets.member) is not None:  # One of a set will do.
            is_member = batch.targets.is_group & (member[:, 0] != NO_PEER)
            is_right, overlap = is_right | is_member, jnp.where(is_member, 1, overlap)
        quality = losses.compute_iou_weights(overlap, is_right)
        terms.setdefault("answer" if is_last else "anchors", []).append(_belief(belief, quality))

        fitting = losses.normalize_weights(1.0 * (is_right | (peer != NO_PEER)))
        surprise = -(fitting * masking.log_softmax(belief.objects.fit, is_region)).sum(-1)
        terms["shortlist"].append(LossTerm.from_values(surprise, fitting.any(-1)))
        terms["objects"].append(_objects(belief.objects, peer))
    weights = {"anchors": _ANCHOR_WEIGHT, "shortlist": _SHORTLIST_WEIGHT, "objects": _OBJECT_WEIGHT}
    return {
        name: _per_sentence(batch, sum(term.total for term in own)).scale_by(weights.get(name, 1))
        for name, own in terms.items()
        if own
    }


def of_reading(batch: Batch, mentions: Mentions, reading: Reading) -> dict[str, LossTerm]:
    word = jnp.arange(batch.words.mask.shape[1])
    is_name = (mentions.words[..., :1] <= word) & (word < mentions.words[..., 1:])
    on_name = (reading.attention[:, :, NAME] * is_name).sum(-1)
    names = LossTerm.from_values(-jnp.log(on_name + _TINY), is_name.any(-1)).total

    error = optax.sigmoid_binary_cross_entropy(reading.need, mentions.is_needed[:, :-1])
    cost = jnp.where(
        mentions.is_known[:, None], _READING_WEIGHT * error, _STEP_COST * nnx.sigmoid(reading.need)
    )
    return {
        "names": _per_sentence(batch, names).scale_by(_READING_WEIGHT),
        "steps": LossTerm.from_values(cost.sum(-1), batch.targets.mask[:, 0]),
    }


def of_members(
    batch: Batch, objects: Objects, logits: Float[Array, "sentences shortlist"]
) -> LossTerm:
    """Each of the phrase's things is one region. For an absent phrase, no region is."""
    targets = batch.targets
    if targets.member is None:
        raise GroundingError("model.members needs inputs.sets")
    member = objects.shortlisted(targets.member[:, 0])
    error = _set_error(logits, member, objects.mask)
    return LossTerm.from_values(error, (targets.mask | targets.is_absent)[:, 0]).scale_by(
        _MEMBER_WEIGHT
    )


def of_scores(
    name: str,
    batch: Batch,
    objects: Objects,
    boxes: Float[Array, "sentences 1 regions 4"],
    logits: Float[Array, "sentences shortlist"],
) -> dict[str, LossTerm]:
    """Each of the phrase's things is one region, which beats the others. An absent one is none."""
    member = objects.shortlisted(_members(batch, boxes))
    member = jnp.where(objects.mask, member, NO_PEER)
    error = _set_error(logits, member, objects.mask)
    ranking = LossTerm.from_values(_surprise(logits, member, objects.mask), member.any(-1))
    return {
        name: LossTerm.from_values(error, (batch.targets.mask | batch.targets.is_absent)[:, 0]),
        f"{name}_ranking": ranking.scale_by(_RANKING_WEIGHT),
    }


def of_naming(
    batch: Batch,
    mentions: Mentions,
    name: Name,
    named: Named,
) -> dict[str, LossTerm]:
    """Every text teaches the namer to read, and only a bare name teaches it to score.

    One of the named things has to come first. Where nobody has boxed all things of the kind,
    another region may be right too, and so nothing more is asked.
    """
    is_bare, (first, end) = batch.targets.is_bare[:, 0], mentions.words[:, -1].T
    is_head = mentions.is_known[:, None] & (jnp.arange(name.is_head.shape[1]) == end[:, None] - 1)
    pairing = optax.sigmoid_binary_cross_entropy(name.is_paired, (end - first > 1)[:, None])
    misreading = jnp.where(is_head, pairing - nnx.log_softmax(name.is_head), 0).sum(1)
    bareness = optax.sigmoid_binary_cross_entropy(name.is_bare, is_bare)
    logits, boxes = named.logits, named.boxes[:, None]
    is_region, member = batch.candidates[:, 0], _members(batch, boxes)
    member = jnp.where(is_region, member, NO_PEER)
    if batch.targets.has_peers is None:
        raise GroundingError("model.namer needs inputs.mentions")
    is_complete = (batch.targets.is_absent | batch.targets.has_peers)[:, 0]
    error = _set_error(logits, member, is_region)
    weight = jnp.where(is_complete, _NAME_RANKING_WEIGHT, _LONE_RANKING_WEIGHT)
    ranking = weight * _surprise(logits, member, is_region)
    return {
        "namer": LossTerm.from_values(error, is_bare & is_complete),
        "namer_ranking": LossTerm.from_values(ranking, is_bare & member.any(-1)),
        "namer_boxes": of_boxes(batch, boxes, where=is_bare[:, None]),
        "namer_reading": LossTerm.from_values(misreading, is_head.any(1)),
        "is_bare": LossTerm.from_values(bareness, batch.phrases.mask[:, 0]),
    }


def of_boxes(
    batch: Batch,
    boxes: Float[Array, "sentences 1 regions 4"],
    where: Bool[Array, "sentences 1"] | bool = True,
) -> LossTerm:
    """The box around several things teaches nothing of where one of them ends."""
    targets = batch.targets.replace(mask=batch.targets.mask & ~batch.targets.is_group & where)
    return losses.compute_box_loss(batch.replace(targets=targets), boxes).scale_by(
        losses.BOX_WEIGHT
    )


def of_glance(batch: Batch, logits: Float[Array, "sentences regions"]) -> dict[str, LossTerm]:
    """Every right region says yes, copies too. Texts that say only what and where teach nothing."""
    targets = batch.targets
    describes = ~(targets.is_plain | targets.is_bare | targets.is_group)
    error = optax.sigmoid_binary_cross_entropy(logits[:, None], targets.hits)
    is_judged = describes & (losses.has_positive_region(batch) | targets.is_absent)
    described = batch.replace(targets=targets.replace(hits=targets.hits & describes[..., None]))
    return {
        "glance": LossTerm.from_values((error * batch.candidates).sum(-1), is_judged).scale_by(
            _MEMBER_WEIGHT
        ),
        "glance_ranking": losses.cross_entropy(described, logits[:, None], soft=True),
    }


def _members(
    batch: Batch, boxes: Float[Array, "sentences 1 regions 4"]
) -> Int[Array, "sentences regions"]:
    """A lone target is judged on the box that would be shown."""
    targets = batch.targets
    if targets.member is None:
        raise GroundingError("model.verifier needs inputs.sets")
    is_hit = (
        box_ops.iou(jax.lax.stop_gradient(boxes), targets.box[:, :, None])
        >= box_ops.MATCH_IOU_THRESHOLD
    )
    is_lone = (targets.mask & ~targets.is_group & batch.is_detected[:, None])[..., None]
    return jnp.where(is_lone, is_hit, targets.member)[:, 0]


def _set_error(
    logits: Float[Array, "sentences shortlist"],
    member: Int[Array, "sentences shortlist"],
    mask: Bool[Array, "sentences shortlist"],
) -> Float[Array, " sentences"]:
    return jnp.where(mask, _one_region_each(logits, member), 0).sum(-1)


def _surprise(
    logits: Float[Array, "sentences shortlist"],
    member: Int[Array, "sentences shortlist"],
    mask: Bool[Array, "sentences shortlist"],
) -> Float[Array, " sentences"]:
    """How surprising it is that one of the phrase's things comes first."""
    return -jnp.log((masking.softmax(logits, mask) * (member != NO_PEER)).sum(-1) + _TINY)


def of_describing(batch: Batch, logits: Float[Array, " sentences"]) -> LossTerm:
    error = optax.sigmoid_binary_cross_entropy(logits, ~batch.targets.is_plain[:, 0])
    return LossTerm.from_values(error, batch.phrases.mask[:, 0])


def _belief(belief: Belief, quality: Float[Array, "sentences regions"]) -> LossTerm:
    """Any right region may take the belief, and the tightest counts most."""
    quality = belief.objects.shortlisted(quality)
    quality /= quality.max(-1, keepdims=True).clip(_TINY)
    return LossTerm.from_values(
        -jnp.log((belief.of_regions * quality).sum(-1) + _TINY), quality.any(-1)
    )


def _objects(objects: Objects, peer_of_regions: Int[Array, "sentences regions"]) -> LossTerm:
    peer = objects.shortlisted(peer_of_regions)
    is_known = (peer != NO_PEER).any(-1, keepdims=True)
    return LossTerm.from_values(_one_region_each(objects.logits, peer), objects.mask & is_known)


def _one_region_each(
    logits: Float[Array, "sentences shortlist"], peer: Int[Array, "sentences shortlist"]
) -> Float[Array, "sentences shortlist"]:
    """Of the regions that box one peer, the likeliest should say yes, and every other region no."""
    fixed = jax.lax.stop_gradient(logits)
    is_beaten = ((peer[:, None] == peer[..., None]) & (fixed[:, None] > fixed[..., None])).any(-1)
    return optax.sigmoid_binary_cross_entropy(logits, (peer != NO_PEER) & ~is_beaten)


def _per_sentence(batch: Batch, total: Float[Array, ""] | int) -> LossTerm:
    """A term that few sentences have is divided by all, so that those few do not weigh more."""
    return LossTerm(jnp.asarray(total), batch.targets.mask.sum(dtype=jnp.float32))
