"""Finds phrases with distractors (other objects of their category), where a graph could matter."""

from collections.abc import Iterator

import numpy as np

from grounding_jax.data.example import Outline
from grounding_jax.features.scene import Phrase, Sentence
from grounding_jax.ops import boxes as box_ops
from grounding_jax.text import spans

# An object of these types may be "a man" in one caption and "a chef" in the next.
_TYPES_WITH_SYNONYMS = ("people", "animals")


def find_phrases_with_distractors(outline: Outline) -> Iterator[tuple[int, int]]:
    """Yields (sentence index, phrase index) for each phrase that has a distractor.

    If the phrase names a given region, its category is that region's label. Otherwise a distractor
    is a box that the image's sentences assign to a phrase with the same final noun or, for people
    and animals, to any other phrase of that type.
    """
    boxed_phrases = {
        (sentence_index, phrase_index): (_get_phrase_category(sentence, phrase), phrase)
        for sentence_index, sentence in enumerate(outline.sentences)
        for phrase_index, phrase in enumerate(sentence.phrases)
        if phrase.boxes
    }
    boxes_by_category: dict[str, set[tuple[float, ...]]] = {}
    for category, phrase in boxed_phrases.values():
        boxes_by_category.setdefault(category, set()).update(map(tuple, phrase.boxes))
    for indices, (category, phrase) in boxed_phrases.items():
        if phrase.region is not None:
            has_distractor = outline.labels.count(outline.labels[phrase.region]) > 1
        else:
            category_boxes = np.array(list(boxes_by_category[category]))[:, None]
            ious = box_ops.iou(category_boxes, np.array(phrase.boxes))
            has_distractor = bool((ious.max(1) < box_ops.MATCH_IOU_THRESHOLD).any())
        if has_distractor:
            yield indices


def _get_phrase_category(sentence: Sentence, phrase: Phrase) -> str:
    if phrase.types and phrase.types[0] in _TYPES_WITH_SYNONYMS:
        return f"type {phrase.types[0]}"
    return "".join(spans.split_words(sentence.text[slice(*phrase.span)])[-1:]).removesuffix("s")
