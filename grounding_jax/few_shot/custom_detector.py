"""Detects custom classes with their linear probes, and finds mentions of them in a query."""

import collections
import functools
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.scene import Scene
from grounding_jax.few_shot import linear_probe, proposals
from grounding_jax.few_shot.detections import Detections
from grounding_jax.models.custom_classes import CustomClass, CustomClasses
from grounding_jax.text import spans
from grounding_jax.text.class_names import tokenize_name
from grounding_jax.text.nouns import DETERMINERS, MODIFIERS, NOUNS, is_plural, singularize
from grounding_jax.text.query_nouns import strip_request_prefix
from grounding_jax.text.spans import Span

Words = tuple[str, ...]


class ClassMention(NamedTuple):
    span: Span
    custom_class: CustomClass
    is_plural: bool


class CustomDetector:
    def __init__(self, custom_classes: CustomClasses, encoders: EncoderSet) -> None:
        self.custom_classes, self._encoders = custom_classes, encoders
        self._detection_cache = weakref.WeakKeyDictionary[Scene, dict[str, Detections]]()

    def lookup_class(self, text: str) -> CustomClass | None:
        """Returns the class whose name or phrase is `text`, ignoring case and plurals, or None."""
        exact_matches = (
            x
            for x in self.custom_classes.classes
            if spans.normalize_text(x.name) == spans.normalize_text(text)
        )
        if custom_class := next(exact_matches, None):
            return custom_class
        candidates = self._classes_by_words.get(make_name_key(text), [])
        return _select_class(candidates, text, (0, len(text)))[0]

    def find_mentions(self, text: str) -> Iterator[ClassMention]:
        """Yields the class mentions in `text`, preferring the longest where names overlap."""
        token_spans, tokens = tokenize_name(text)
        lengths, start = sorted(set(map(len, self._classes_by_words)), reverse=True), 0
        while start < len(tokens):
            ends = (start + length for length in lengths if start + length <= len(tokens))
            end = next((end for end in ends if self._is_mention(tokens, start, end)), None)
            if end:
                candidates = self._classes_by_words[_singularise_words(tokens[start:end])]
                custom_class, span = _select_class(
                    candidates, text, (token_spans[start][0], token_spans[end - 1][1])
                )
                if custom_class:
                    yield ClassMention(span, custom_class, is_plural(tokens[end - 1]))
            start = end or start + 1

    def __call__(self, scene: Scene, image: Image.Image | None = None) -> dict[str, Detections]:
        """Returns the detections of each class with a linear probe, cached per `scene`."""
        if scene not in self._detection_cache:
            classes = [
                custom_class
                for custom_class in self.custom_classes.classes
                if custom_class.has_head
            ]
            heads = [self.custom_classes.heads[custom_class.name] for custom_class in classes]
            image_proposals = proposals.extract_proposals(
                self._encoders,
                scene,
                self.custom_classes.tile_levels,
                image,
                self.custom_classes.auxiliary_encoder,
            )
            queries = np.array([head.query for head in heads])
            zero_shot_logits = proposals.compute_match_logits(
                self._encoders, image_proposals, queries
            )
            class_detections = linear_probe.detect_objects(
                heads, [x.tile_levels for x in classes], image_proposals, zero_shot_logits
            )
            self._detection_cache[scene] = {
                custom_class.name: detections.restrict_to_user_boxes(scene)
                for custom_class, detections in zip(classes, class_detections, strict=True)
            }
        return self._detection_cache[scene]

    @functools.cached_property
    def _classes_by_words(self) -> dict[Words, list[CustomClass]]:
        """Maps each key to the classes with that name, or else to those with that phrase."""
        by_phrase, zero_shot_logits = collections.defaultdict(list), collections.defaultdict(list)
        for custom_class in self.custom_classes.classes:
            by_phrase[make_name_key(custom_class.phrase)].append(custom_class)
            zero_shot_logits[make_name_key(custom_class.name)].append(custom_class)
        return {key: classes for key, classes in (by_phrase | zero_shot_logits).items() if key}

    def _is_mention(self, tokens: Words, start: int, end: int) -> bool:
        """Returns whether `tokens[start:end]` refers to a custom class.

        Compound nouns and modifiers are excluded: "dog" in "hot dog", and "red" in "red shirt".
        """
        name = _singularise_words(tokens[start:end])
        extended_names = {
            _singularise_words(tokens[max(start - 1, 0) : end]),
            _singularise_words(tokens[start : end + 1]),
        }
        is_in_compound = any(" ".join(words) in NOUNS for words in extended_names - {name})
        is_modifier = " ".join(name) in MODIFIERS | DETERMINERS
        return name in self._classes_by_words and not is_in_compound and not is_modifier


def _select_class(
    candidates: Sequence[CustomClass], query: str, span: Span
) -> tuple[CustomClass | None, Span]:
    """Returns the class that `span` of `query` refers to, and the span with any punctuation.

    `candidates` have equal keys, as "1.5" and "1/5" do. Of several, the longest name that occurs
    verbatim is selected. If none occurs, the reference is ambiguous and the class is None.
    """
    for custom_class in sorted(candidates, key=lambda candidate: -len(candidate.name)):
        for match in re.finditer(re.escape(custom_class.name), query, re.IGNORECASE):
            if match.start() < span[1] and span[0] < match.end():
                return custom_class, (min(match.start(), span[0]), max(match.end(), span[1]))
    return (candidates[0] if len(candidates) == 1 else None), span


def _singularise_words(words: Words) -> Words:
    return tuple(singularize(" ".join(words)).split())


def make_name_key(name: str) -> Words:
    """Returns the tokens of `name` after any "the" or "find all the", in the singular."""
    tokens = tokenize_name(strip_request_prefix(name))[1]
    first_index = next((i for i, token in enumerate(tokens) if token not in DETERMINERS), -1)
    return _singularise_words(tokens[first_index:])
