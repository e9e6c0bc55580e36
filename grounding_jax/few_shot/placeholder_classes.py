"""Rewrites a query with placeholder classes, so that a model can ground custom classes.

In "the platelet nearest to the white cell", each class name is replaced by a common noun, and the
class's detections become regions with the detector features of that noun. The model then only has
to evaluate spatial relations, as it does for any other object.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.errors import GroundingError
from grounding_jax.features import text as text_features
from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.features.scene import Query, Scene
from grounding_jax.few_shot import detections
from grounding_jax.few_shot.custom_detector import (
    ClassMention,
    CustomDetector,
    make_name_key,
)
from grounding_jax.models.batch import DETECTOR_KEYS
from grounding_jax.models.custom_classes import CustomClass
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops import nms
from grounding_jax.text import nouns, spans
from grounding_jax.text.query_nouns import strip_request_prefix
from grounding_jax.text.spans import Span

# The models recognise these well, their plurals are regular, and the detector separates them well.
_PLACEHOLDER_CLASSES = spans.split_words(
    "zebra pizza truck kite vase chair elephant banana airplane donut clock"
)
# The maximum number of original regions kept for other mentioned objects.
_MAX_CONTEXT_REGIONS = 24


class RewrittenQuery(NamedTuple):
    """The query that is passed to the model, and the data to map its output back."""

    query: Query
    replacements: Sequence[tuple[Span, Span]] = ()  # (rewritten span, original span) pairs.
    # Score multipliers: below 1 for a detection under its class's threshold, and 0 for a region
    # that is not of the phrase's subject class.
    score_weights: Float[np.ndarray, "phrases regions"] | None = None
    fixed_scores: Float[np.ndarray, "phrases regions"] | None = None  # These replace the model's.
    proposers: Sequence[str] = ()  # The external detector of each of the first regions.

    def map_to_original_span(self, span: Span) -> Span:
        """Maps a `span` of the rewritten text to the original text."""
        return _map_span(span, self.replacements)


def rewrite_query(query: Query, detector: CustomDetector, encoders: EncoderSet) -> RewrittenQuery:
    """Replaces the custom classes in `query` with placeholders, and inserts their detections.

    Args:
        query: The scene and sentence to ground.
        detector: Finds the mentions and the objects of custom classes.
        encoders: Embed the placeholder names.

    Returns:
        The rewritten query. It wraps `query` unchanged if no custom class is mentioned.

    Raises:
        GroundingError: The text mentions more classes with a probe than there are placeholders.
    """
    scene, sentence, _ = query
    if not (mentions := list(detector.find_mentions(sentence.text))):
        return RewrittenQuery(query)
    probe_classes = list(dict.fromkeys(x.custom_class for x in mentions if x.custom_class.has_head))
    labels = _assign_placeholders(
        probe_classes, {*scene.labels, *map(nouns.singularize, spans.split_words(sentence.text))}
    )
    rewritten_text, replacements = _replace_mentions(sentence.text, mentions, labels)
    forward_spans = [(original_span, new_span) for new_span, original_span in replacements]
    phrases = [
        phrase._replace(span=_map_span(phrase.span, forward_spans)) for phrase in sentence.phrases
    ]
    subject_classes = [
        _find_subject_class(sentence.text, phrase.span, mentions) for phrase in sentence.phrases
    ]
    sentence = sentence._replace(text=rewritten_text, phrases=phrases)
    if not probe_classes:
        return RewrittenQuery(Query(scene, sentence), replacements)
    scene, score_weights = _insert_detections(scene, labels, detector(scene), encoders)
    if any(
        label not in (custom_class.name, custom_class.phrase)
        for custom_class, label in labels.items()
    ):
        # Reranking reads the pixels, which a placeholder does not describe, so it is turned off.
        scene = dataclasses.replace(scene, preview=b"")
    is_eligible = [
        [x not in labels or labels[x] == label for label in scene.labels] for x in subject_classes
    ]
    return RewrittenQuery(
        Query(scene, sentence), replacements, score_weights * np.array(is_eligible)
    )


def _find_subject_class(text: str, phrase: Span, mentions: Sequence[ClassMention]) -> Any:
    """Returns the custom class that is the subject of `phrase`: None in "the pen near the cell"."""
    for (start, end), custom_class, _ in mentions:
        if phrase[0] <= start and end <= phrase[1]:
            preceding_words = spans.split_words(strip_request_prefix(text[phrase[0] : start]))
            return custom_class if nouns.LINKING_WORDS.isdisjoint(preceding_words) else None
    return None


def _assign_placeholders(
    classes: Sequence[CustomClass], used_words: set[str]
) -> dict[CustomClass, str]:
    """Maps each class to a placeholder, or to its phrase if that is in `nouns.NOUNS`."""
    if len(classes) > len(_PLACEHOLDER_CLASSES):
        raise GroundingError(
            f"one text may name at most {len(_PLACEHOLDER_CLASSES)} custom classes"
        )
    placeholders = iter(sorted(_PLACEHOLDER_CLASSES, key=used_words.__contains__))
    return {x: x.phrase if x.phrase in nouns.NOUNS else next(placeholders) for x in classes}


def _replace_mentions(
    text: str, mentions: Sequence[ClassMention], labels: Mapping[CustomClass, str]
) -> tuple[str, list[tuple[Span, Span]]]:
    rewritten_text, replacements, offset = "", [], 0
    for (start, end), custom_class, is_plural in mentions:
        replacement = labels.get(custom_class, custom_class.phrase)
        replacement = (
            nouns.pluralize(replacement)
            if is_plural and replacement in labels.values()
            else replacement
        )
        is_phrase = make_name_key(text[start:end]) == make_name_key(custom_class.phrase)
        rewritten_text += text[offset:start]
        replacement = text[start:end] if is_phrase and not custom_class.has_head else replacement
        replacements.append(
            ((len(rewritten_text), len(rewritten_text) + len(replacement)), (start, end))
        )
        rewritten_text, offset = rewritten_text + replacement, end
    return rewritten_text + text[offset:], replacements


def _map_span(span: Span, pairs: Sequence[tuple[Span, Span]]) -> Span:
    """Maps `span` through (source, target) `pairs`. A partial overlap covers the whole target."""
    start, end = span
    for (source_start, source_end), (target_start, target_end) in pairs:
        if source_start <= span[0]:
            start = target_start if span[0] < source_end else target_end + span[0] - source_end
        if source_start < span[1]:
            end = target_end + max(span[1] - source_end, 0)
    return start, end


def _insert_detections(
    scene: Scene,
    labels: Mapping[CustomClass, str],
    detections_by_class: Mapping[str, detections.Detections],
    encoders: EncoderSet,
) -> tuple[Scene, Float[np.ndarray, " regions"]]:
    """Returns a scene of the detections and the top other regions, and each region's weight."""
    boxes, names, score_weights = [np.zeros((0, 4))], list[str](), list[float]()
    for custom_class, label in labels.items():
        class_detections = detections_by_class[custom_class.name]
        # Keeps at least one detection, because `ground` must return a box.
        count = max(len(class_detections.filter_by_score(custom_class.threshold).scores), 1)
        boxes.append(class_detections.boxes[:count])
        names += [label] * len(boxes[-1])
        score_weights += (
            (class_detections.scores[:count] / max(custom_class.threshold, 1e-6))
            .clip(max=1)
            .tolist()
        )
    custom_boxes, regions = np.concatenate(boxes).astype(np.float32), scene.regions
    ious = box_ops.iou(custom_boxes[:, None], np.asarray(regions.boxes))
    context_indices = np.flatnonzero(ious.max(0, initial=0) < box_ops.MATCH_IOU_THRESHOLD)
    context_indices = np.array(
        [i for i in context_indices if scene.labels[i] not in labels.values()], int
    )
    if scene.is_detected:
        context_indices = context_indices[
            nms.suppress_duplicates(np.asarray(regions.boxes)[context_indices])
        ][:_MAX_CONTEXT_REGIONS]

    merged_regions: Any = regions.take(np.concatenate([ious.argmax(1), context_indices]))
    merged_regions.boxes[: len(names)] = custom_boxes
    if names:
        (
            merged_regions.sets[DETECTOR_KEYS][: len(names)],
            merged_regions.objectness[: len(names)],
        ) = embed_labels(encoders, names)
    merged_labels = names + [scene.labels[index] for index in context_indices]
    rewritten_scene = dataclasses.replace(
        scene,
        regions=merged_regions,
        labels=merged_labels,
        is_detected=False,
        relations=None,
        crops={},
    )
    return rewritten_scene, np.pad(score_weights, (0, len(context_indices)), constant_values=1)


def embed_labels(
    encoders: EncoderSet, names: Sequence[str]
) -> tuple[Float[np.ndarray, "objects key_width"], Float[np.ndarray, " objects"]]:
    """Returns the detector's keys and objectness for objects with the labels `names`."""
    embed_query = encoders.compile_function(
        _embed_label_query, None, encoders.detector.head, shard_inputs=False
    )
    embeddings = {
        name: jax.device_get(embed_query(text_features.embed_strings(encoders, DETECTOR, [name])))
        for name in set(names)
    }
    keys, objectness = zip(*(embeddings[name] for name in names), strict=True)
    return np.concatenate(keys), np.concatenate(objectness)


def _embed_label_query(head: nnx.Module, query: Float[Array, "1 query_dim"]) -> tuple[Array, Array]:
    label_features = head.from_labels(np.zeros((1, 4)), query.astype(float))  # type: ignore[attr-defined]
    return label_features.keys, label_features.objectness
