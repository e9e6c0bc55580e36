"""Target assignment: matches ground-truth boxes to an image's regions by IoU, for the losses."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from grounding_jax.features.scene import Phrase, Scene
from grounding_jax.models.batch import MENTION_SLOTS, NO_PEER, Targets
from grounding_jax.ops import boxes as box_ops
from grounding_jax.text import spans
from grounding_jax.text.spans import Span

_SAME_BOX_IOU = 0.99  # A user-supplied region matches a mention only if the boxes are identical.


def build_targets(phrases: Sequence[Phrase], scene: Scene, region_count: int) -> Targets:
    """Returns each phrase's target: the box enclosing its boxes, or its `region` if it has one."""
    mask, is_group = np.zeros((2, len(phrases)), bool)
    box, best = np.zeros((len(phrases), 4)), np.zeros(len(phrases), np.int32)
    hits = np.zeros((len(phrases), region_count), bool)
    for index, phrase in enumerate(phrases):
        if not (phrase.boxes and region_count):
            continue
        mask[index], is_group[index] = True, len(phrase.boxes) > 1
        box[index] = box_ops.compute_enclosing_box(np.array(phrase.boxes)) / (scene.size * 2)
        if phrase.region is None:
            ious = box_ops.iou(box[index], np.asarray(scene.regions.boxes[:region_count]))
            best[index], hits[index] = ious.argmax(), ious >= box_ops.MATCH_IOU_THRESHOLD
        else:
            best[index], hits[index, phrase.region] = phrase.region, True
    return Targets.from_arrays(
        mask=mask,
        box=box,
        best=best,
        hits=hits,
        is_group=is_group,
        is_absent=np.array([phrase.absent for phrase in phrases], bool),
        is_plain=np.array([phrase.plain or phrase.bare_name != "" for phrase in phrases], bool),
        is_bare=np.array([phrase.bare_name != "" for phrase in phrases], bool),
    )


def add_member_targets(
    targets: Targets, phrases: Sequence[Phrase], scene: Scene, region_count: int
) -> Targets:
    """Adds `member`: the 1-based index of the phrase's box that each region matches."""
    member = np.where(targets.hits, 1, NO_PEER)
    for index in np.flatnonzero(targets.is_group).tolist():
        boxes = np.array(phrases[index].boxes) / (scene.size * 2)
        member[index] = _match_regions_to_peers(boxes, scene, region_count)
    return targets.replace(member=member)


def add_mention_targets(
    targets: Targets,
    phrases: Sequence[Phrase],
    scene: Scene,
    region_count: int,
    word_spans: list[Span],
) -> Targets:
    """Adds each phrase's last `MENTION_SLOTS` mentions, with its target in the last slot."""
    slot_shape = len(phrases), MENTION_SLOTS
    is_mention, word_range = np.zeros(slot_shape, bool), np.zeros((*slot_shape, 2), np.int32)
    boxes, peer = (
        np.zeros((*slot_shape, 4)),
        np.full((*slot_shape, region_count), NO_PEER, np.int32),
    )
    frame_size = np.array(scene.size * 2)
    for index, phrase in enumerate(phrases):
        mentions = (phrase.mentions or [])[-MENTION_SLOTS:]
        for slot, mention in enumerate(mentions, MENTION_SLOTS - len(mentions)):
            is_mention[index, slot], boxes[index, slot] = True, mention.box / frame_size
            word_range[index, slot] = spans.find_word_range(word_spans, mention.span)
            if mention.peers:
                peer[index, slot] = _match_regions_to_peers(
                    mention.peers / frame_size, scene, region_count
                )
    has_peers = np.array(
        [bool(phrase.mentions and phrase.mentions[-1].peers) for phrase in phrases], bool
    )
    return targets.replace(
        has_peers=has_peers,
        is_mention=is_mention,
        mention_words=word_range,
        mention_boxes=boxes,
        peer=peer,
    )


def _match_regions_to_peers(
    peers: Float[np.ndarray, "peers 4"], scene: Scene, region_count: int
) -> np.ndarray:
    """Returns the 1-based index of each region's highest-IoU match in `peers`, or `NO_PEER`."""
    ious = box_ops.iou(np.asarray(scene.regions.boxes[:region_count, None]), peers)
    is_match = ious.max(1) >= (box_ops.MATCH_IOU_THRESHOLD if scene.is_detected else _SAME_BOX_IOU)
    return np.where(is_match, 1 + ious.argmax(1), NO_PEER)
