"""Rewrites a query's scene, so that an external detector's boxes are its regions.

The model's own detector still describes each box. The external score then sets its logit for the
noun, so any model that reads the detector's logits can use the box with no retraining.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from grounding_jax.features import text as text_features
from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.features.scene import Query, Scene
from grounding_jax.few_shot.detections import Detections
from grounding_jax.few_shot.placeholder_classes import RewrittenQuery, embed_labels
from grounding_jax.inference.external.detector import ExternalDetector
from grounding_jax.models.batch import DETECTOR_KEYS
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops import nms
from grounding_jax.text.nouns import is_plural
from grounding_jax.text.query_nouns import NounMention

_CONFIDENT_SCORE = 0.5  # From here on a detection is full evidence for its noun.
_MIN_SCORE = 0.25  # Below it, only a noun's best detection becomes a region.
_MAX_OBJECTS, _MAX_CONTEXT_REGIONS = 256, 24
_SAME_OBJECT_IOU = 0.7
_DETECTED_LOGIT = 0.0  # Above nearly all of OWL-ViT's own logits.
_NEUTRAL_WORDS = (
    "red",
    "blue",
    "white",
    "black",
    "left",
    "small",
    "wearing",
    "holding",
    "standing",
    "the",
)
_MIN_SLOPE, _EPSILON = 0.1, 1e-9  # The slope is about 1, unless a noun resembles a neutral word.
_REGIONS_PER_UNDETECTED_NOUN = 6
_SAME_CATEGORY_MARGIN = 1.0  # A region is of a noun if that logit is this close to its objectness.


class _Objects(NamedTuple):
    boxes: Float[np.ndarray, "objects 4"]
    scores: Float[np.ndarray, "objects names"]  # 0 for a name that the object was not given.


def insert_detections(
    query: Query, detector: ExternalDetector, encoders: EncoderSet
) -> RewrittenQuery:
    """Returns `query` on a scene of the detections of its nouns, and of some of its own regions.

    A scene of user-supplied boxes, or one in which no noun is detected, keeps its regions.
    """
    scene, sentence, _ = query
    if not scene.is_detected:
        return RewrittenQuery(query)
    mention_lists = [detector.find_nouns(sentence.text, phrase.span) for phrase in sentence.phrases]
    is_expression = len(sentence.phrases) == 1
    class_name = detector.resolve_class_name(sentence.text) if is_expression else None
    names_by_noun = {x.noun: detector.resolve_name(x.noun) for xs in mention_lists for x in xs}
    names = [class_name] if class_name else list(filter(None, names_by_noun.values()))
    detections = {name: x for name, x in detector(scene, names).items() if len(x.scores)}
    if not detections:
        weights = np.zeros((1, len(scene.labels))) if class_name else None
        return RewrittenQuery(query, score_weights=weights)

    objects = _merge_detections(detections, min_score=0 if class_name else _MIN_SCORE)
    undetected_nouns = [noun for noun, name in names_by_noun.items() if name not in detections]
    context_indices = _select_context(scene, objects, [*detections], undetected_nouns, encoders)
    new_scene = _build_scene(scene, objects, [*detections], context_indices, encoders)
    scores = np.pad(objects.scores, [(0, len(context_indices)), (0, 0)])
    rewritten = RewrittenQuery(
        Query(new_scene, sentence), proposers=[detector.name] * len(objects.boxes)
    )
    if class_name:  # The model has nothing to add to a name, so the scores are the detector's.
        # `ground` gives a plural one box. `find` takes a name's boxes directly.
        if is_plural(sentence.text.lower().strip()):
            is_member = objects.scores[:, 0] >= min(_CONFIDENT_SCORE, objects.scores[0, 0])
            new_scene.regions.boxes[0] = box_ops.compute_enclosing_box(objects.boxes[is_member])  # type: ignore[index]
        return rewritten._replace(fixed_scores=scores.T)

    def compute_weights(mentions: Sequence[NounMention]) -> Float[np.ndarray, " regions"]:
        """A phrase's answer is a detection of one of its nouns, unless one has no detection."""
        phrase_names = {names_by_noun[mention.noun] for mention in mentions}
        if not phrase_names or not phrase_names <= detections.keys():
            return np.ones(len(scores))
        is_named = [name in phrase_names for name in detections]
        return (scores[:, is_named].max(1) / _CONFIDENT_SCORE).clip(max=1)

    return rewritten._replace(score_weights=np.array(list(map(compute_weights, mention_lists))))


def _merge_detections(detections: Mapping[str, Detections], min_score: float) -> _Objects:
    """Returns one box for each object, which several names may have detected."""
    rows = [
        (score, name_index, box)
        for name_index, (boxes, scores) in enumerate(detections.values())
        for box, score in zip(boxes[:_MAX_OBJECTS], scores, strict=False)
        if score >= min(min_score, scores[0])
    ]
    boxes, scores = np.zeros((len(rows), 4), np.float32), np.zeros((len(rows), len(detections)))
    object_count = 0
    for score, name_index, box in sorted(rows, key=lambda row: -row[0]):
        ious = box_ops.iou(box, boxes[:object_count])
        if ious.max(initial=0) > _SAME_OBJECT_IOU:
            index = int(ious.argmax())
        else:
            index, boxes[object_count], object_count = object_count, box, object_count + 1
        scores[index, name_index] = max(scores[index, name_index], score)
    object_count = min(object_count, _MAX_OBJECTS)
    return _Objects(boxes[:object_count], scores[:object_count])


def _select_context(
    scene: Scene,
    objects: _Objects,
    detected_names: Sequence[str],
    undetected_nouns: Sequence[str],
    encoders: EncoderSet,
) -> list[int]:
    """Returns the indices of the scene's regions that show other things, such as attributes."""
    regions: Any = scene.regions
    ious = box_ops.iou(objects.boxes[:, None], regions.boxes)
    is_distinct: Bool[np.ndarray, " regions"] = ious.max(0) < box_ops.MATCH_IOU_THRESHOLD
    indices, is_other = list[int](), is_distinct
    if encoders.config.detector_queries:
        nouns = [*detected_names, *undetected_nouns]
        queries = text_features.embed_strings(encoders, DETECTOR, nouns)
        logits = text_features.match_queries(encoders, queries, regions.sets[DETECTOR_KEYS])
        detected_logits, undetected_logits = np.split(logits, [len(detected_names)])
        is_other = is_distinct & (
            detected_logits.max(0) < regions.objectness - _SAME_CATEGORY_MARGIN
        )
        for noun_logits in undetected_logits:
            order = np.argsort(-noun_logits)
            indices += _deduplicate(
                regions, order[is_distinct[order]], _REGIONS_PER_UNDETECTED_NOUN
            )
        is_other &= box_ops.iou(regions.boxes[indices, None], regions.boxes).max(0, initial=0) < (
            box_ops.MATCH_IOU_THRESHOLD
        )
    indices += _deduplicate(regions, np.flatnonzero(is_other), _MAX_CONTEXT_REGIONS)
    return list(dict.fromkeys(indices))


def _deduplicate(regions: Any, sorted_indices: np.ndarray, max_count: int) -> list[int]:
    return sorted_indices[nms.suppress_duplicates(regions.boxes[sorted_indices])][
        :max_count
    ].tolist()


def _build_scene(
    scene: Scene,
    objects: _Objects,
    names: Sequence[str],
    context_indices: Sequence[int],
    encoders: EncoderSet,
) -> Scene:
    own_boxes, count = np.asarray(scene.regions.boxes), len(objects.boxes)
    distances = np.abs(objects.boxes[:, None] - own_boxes).mean(-1)
    closest = (box_ops.iou(objects.boxes[:, None], own_boxes) - distances).argmax(1)
    regions: Any = scene.regions.take(np.array([*closest, *context_indices]))
    regions.boxes[:count] = objects.boxes
    labels = [names[index] for index in objects.scores.argmax(1)]
    if encoders.config.detector_queries:
        detected_regions = regions.take(slice(count))
        regions.sets[DETECTOR_KEYS][:count], regions.objectness[:count] = _add_evidence(
            detected_regions, objects.scores, names, encoders
        )
    labels += [scene.labels[index] for index in context_indices]
    return dataclasses.replace(
        scene, regions=regions, labels=labels, is_detected=False, relations=None, crops={}
    )


def _add_evidence(
    regions: Any,
    scores: Float[np.ndarray, "objects names"],
    names: Sequence[str],
    encoders: EncoderSet,
) -> tuple[Float[np.ndarray, "objects key_width"], Float[np.ndarray, " objects"]]:
    """Returns keys and objectness with which a confident detection has `_DETECTED_LOGIT`.

    The keys move along the difference between the noun and `_NEUTRAL_WORDS`, which leaves the
    logits of other words, such as colours, about unchanged.
    """
    evidence = (scores / _CONFIDENT_SCORE).clip(max=1)
    name_weights = evidence / evidence.sum(1, keepdims=True).clip(min=_EPSILON)
    queries = text_features.embed_strings(encoders, DETECTOR, names)

    def compute_logits(keys: np.ndarray) -> Float[np.ndarray, " objects"]:
        return (text_features.match_queries(encoders, queries, keys).T * name_weights).sum(1)

    name_keys, name_objectness = embed_labels(encoders, names)
    directions = name_weights @ name_keys - embed_labels(encoders, _NEUTRAL_WORDS)[0].mean(0)
    keys, strength = regions.sets[DETECTOR_KEYS].astype(np.float32), evidence.max(1)
    logits = compute_logits(keys)
    slopes = (compute_logits(keys + directions) - logits).clip(min=_MIN_SLOPE)
    return (
        keys + (strength * (_DETECTED_LOGIT - logits) / slopes)[:, None] * directions,
        regions.objectness + strength * (name_weights @ name_objectness - regions.objectness),
    )
