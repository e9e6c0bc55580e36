"""Parses the class queries of `find` and `label`: texts, class lists and custom classes."""

import collections
import difflib
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from grounding_jax.errors import GroundingError
from grounding_jax.features.scene import Sentence
from grounding_jax.few_shot.custom_detector import CustomDetector
from grounding_jax.inference import phrases
from grounding_jax.inference.engine import check_threshold
from grounding_jax.models.custom_classes import CustomClass
from grounding_jax.text import class_lists, counts, spans
from grounding_jax.text.class_names import make_queries, make_query
from grounding_jax.text.nouns import NOUNS, singularize
from grounding_jax.text.spans import Span

MAX_CLASSES = 2_000  # LVIS, the largest list in common use, has 1,203.
# A name with at least this similarity to a custom class's name is treated as a typo.
_TYPO_SIMILARITY = 0.8

# One threshold for all classes, or a mapping by class name with the key None for all other classes.
Thresholds = float | Mapping[str | None, float] | None

log = logging.getLogger(__name__)


class ClassQuery(NamedTuple):
    """A text query for detection, and the label that its boxes are given."""

    label: str
    span: Span
    sentence: Sentence
    threshold: float | None = None  # If None, that of the custom class or of the model applies.
    custom_class: CustomClass | None = None

    @property
    def has_probe(self) -> bool:
        return self.custom_class is not None and self.custom_class.has_head


def parse_text_queries(text: str, detector: CustomDetector) -> list[ClassQuery]:
    """Parses one expression, or a list of class names such as "cat, remote"."""
    return _remove_counts(_parse_items(text, detector), detector)


def build_class_queries(classes: Any, detector: CustomDetector) -> list[ClassQuery]:
    """Builds queries from class names, or from names and phrases as a mapping or as pairs.

    The name of a custom class selects that class, and its phrase is ignored. The flags that
    labelled the first images therefore also work with the model that was fitted to them.
    """
    class_queries, class_phrases = [], parse_class_phrases(classes)
    default_phrases = make_queries(name for name, _ in class_phrases)
    for name, phrase in class_phrases:
        if detector.lookup_class(name):
            query_text = name
        elif phrase is None:
            _check_spelling(name, detector)
            query_text = default_phrases[name]
        else:
            query_text = phrase
        phrase_queries = _parse_items(query_text, detector)
        class_queries += [
            query._replace(label=name, span=(0, len(name))) for query in phrase_queries
        ]
    return _remove_counts(class_queries, detector)


def parse_class_phrases(classes: Any) -> list[tuple[str, str | None]]:
    """Validates `classes`, and returns (name, phrase) pairs. A missing phrase is None."""
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        raise GroundingError(
            f'classes must be a list of names, such as ["cup"], not {classes!r:.60}'
        )
    entries = list(classes.items() if isinstance(classes, Mapping) else classes)
    if not 0 < len(entries) <= MAX_CLASSES:
        raise GroundingError(f"there must be 1 to {MAX_CLASSES:,} classes, not {len(entries):,}")
    pairs = [
        entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, None)
        for entry in entries
    ]
    for name, _ in pairs:
        if not isinstance(name, str) or not name.strip() or not spans.is_single_line(name):
            raise GroundingError(f"a class needs a name of printable characters, not {name!r:.60}")
    return [(name.strip(), phrase) for name, phrase in pairs]


def build_custom_class_queries(detector: CustomDetector, error_prefix: str) -> list[ClassQuery]:
    """Returns a query per custom class. If there are none, raises with `error_prefix`."""
    if not detector.custom_classes.classes:
        raise GroundingError(f"{error_prefix}, since the model has no custom classes")
    return build_class_queries(
        [custom_class.name for custom_class in detector.custom_classes.classes], detector
    )


def warn_about_zero_shot_classes(
    class_queries: Sequence[ClassQuery], detector: CustomDetector
) -> None:
    zero_shot_labels = list_labels(query for query in class_queries if not query.custom_class)
    if zero_shot_labels and (custom_classes := detector.custom_classes.classes):
        log.warning(
            "%.200s will be detected zero-shot; the model's custom classes are %.200s",
            *(
                ", ".join(map(repr, zero_shot_labels)),
                ", ".join(repr(custom_class.name) for custom_class in custom_classes),
            ),
        )


def list_labels(class_queries: Iterable[ClassQuery]) -> list[str]:
    """Returns the distinct labels in order. Several queries may have the same label."""
    return list(dict.fromkeys(query.label for query in class_queries))


def apply_thresholds(
    class_queries: Sequence[ClassQuery], thresholds: Thresholds
) -> list[ClassQuery]:
    """Overrides the queries' thresholds. Class names match in any case, singular or plural."""
    labels, thresholds_by_label = list_labels(class_queries), dict[str | None, float | None]()
    labels_by_normal_form = {singularize(spans.normalize_text(label)): label for label in labels}
    thresholds_by_name = thresholds if isinstance(thresholds, Mapping) else {None: thresholds}
    for name, threshold in thresholds_by_name.items():
        check_threshold(threshold)
        label = (
            name
            if name in (None, *labels)
            else labels_by_normal_form.get(singularize(spans.normalize_text(str(name))))
        )
        if name is not None and label is None:
            raise GroundingError(
                f"a threshold is given for {name!r}, which is none of the classes "
                f"{', '.join(map(repr, labels)):.200}"
            )
        thresholds_by_label[label] = threshold
    overrides = (
        thresholds_by_label.get(query.label, thresholds_by_label.get(None))
        for query in class_queries
    )
    return [
        query if override is None else query._replace(threshold=override)
        for query, override in zip(class_queries, overrides, strict=True)
    ]


def _parse_items(text: str, detector: CustomDetector) -> list[ClassQuery]:
    """Returns a query per item. One with no space, such as "traffic_light", is a class name."""
    full_sentence = phrases.parse_sentence(text, caption=False)
    item_spans = (
        [full_sentence.phrases[0].span]
        if detector.lookup_class(text)
        else _split_class_list(text, detector)
    )
    class_queries = []
    for span in item_spans:
        item = text[slice(*span)]
        query_text = item if " " in item else make_query(item) or item
        is_full_text = span == full_sentence.phrases[0].span and query_text == item
        sentence = (
            full_sentence if is_full_text else phrases.parse_sentence(query_text, caption=False)
        )
        custom_class = detector.lookup_class(item) or detector.lookup_class(query_text)
        class_queries.append(_attach_custom_class(ClassQuery(item, span, sentence), custom_class))
    return class_queries


def _remove_counts(
    class_queries: Sequence[ClassQuery], detector: CustomDetector
) -> list[ClassQuery]:
    """Strips counts, except one that is in a custom class's name or distinguishes two labels."""
    query_texts = [
        counts.remove_count(class_query.sentence.text.strip()) for class_query in class_queries
    ]
    labels_by_query = collections.defaultdict(set)
    for class_query, query_text in zip(class_queries, query_texts, strict=True):
        if query_text != class_query.sentence.text.strip():
            labels_by_query[spans.normalize_text(query_text)].add(class_query.label)

    def replace_query(class_query: ClassQuery, query_text: str) -> ClassQuery:
        original_text = class_query.sentence.text.strip()
        if (
            class_query.custom_class
            or query_text == original_text
            or len(labels_by_query[spans.normalize_text(query_text)]) > 1
        ):
            return class_query
        if any(
            mention.span[0] < len(original_text) - len(query_text)
            for mention in detector.find_mentions(original_text)
        ):
            return class_query
        class_query = class_query._replace(
            sentence=phrases.parse_sentence(query_text, caption=False)
        )
        return _attach_custom_class(class_query, detector.lookup_class(query_text))

    return list(map(replace_query, class_queries, query_texts))


def _split_class_list(text: str, detector: CustomDetector) -> list[Span]:
    """Splits `text` into items. A list of custom classes may have any wording."""
    for item_spans in (
        class_lists.split_with_conjunctions(text),
        class_lists.split_at_commas(text),
    ):
        if item_spans and all(detector.lookup_class(text[slice(*span)]) for span in item_spans):
            return item_spans
    return class_lists.split_class_list(text)


def _attach_custom_class(class_query: ClassQuery, custom_class: CustomClass | None) -> ClassQuery:
    if custom_class is None:
        return class_query
    sentence = phrases.parse_sentence(custom_class.phrase, caption=False)
    return class_query._replace(
        sentence=sentence, threshold=custom_class.threshold, custom_class=custom_class
    )


def _check_spelling(name: str, detector: CustomDetector) -> None:
    class_names = {
        spans.normalize_text(custom_class.name): custom_class.name
        for custom_class in detector.custom_classes.classes
    }
    normalised_name = spans.normalize_text(name)
    if singularize(normalised_name) in NOUNS or any(detector.find_mentions(name)):
        return
    for close_match in difflib.get_close_matches(
        normalised_name, class_names, n=1, cutoff=_TYPO_SIMILARITY
    ):
        raise GroundingError(
            f"the model has no custom class {name!r}; did you mean {class_names[close_match]!r}? "
            f"To search for this exact text, also pass it as the class's phrase"
        )
