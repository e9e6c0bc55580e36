"""Derives labelled regions from the boxes of Flickr30K's captions, as input for `compose`."""

import collections
from typing import NamedTuple

import numpy as np

from grounding_jax.formats.annotations import (
    AnnotatedPhrase,
    AnnotatedRegion,
    AnnotatedSentence,
    Box,
    Record,
)
from grounding_jax.ops import boxes as box_ops
from grounding_jax.text import spans
from grounding_jax.text.nouns import singularize

from . import expressions
from .compose.layout import COLOURS
from .compose.sentences import GROUP_NOUNS

# A phrase that ends in one of these has no noun to query: "in black", "another one".
NON_NOUNS = {
    *COLOURS,
    *("grey", "one", "other", "another", "others", "something", "someone", "object", "outside"),
}
_COUNTED_TYPES = {"people", "animals", "vehicles", "instruments", "other"}
_PERSON_NOUNS = {"man", "woman", "boy", "girl", "child"}
_CLOTHING_CONNECTIVES = {"in", "wearing", "dressed in"}
_DUPLICATE_IOU_THRESHOLD = 0.6  # Two captions' boxes of one object have a higher IoU.


class NamedPhrase(NamedTuple):
    caption: AnnotatedSentence
    phrase: AnnotatedPhrase
    text: str  # Without its determiner.

    @property
    def noun(self) -> str:
        return self.text.split()[-1].lower()


def list_named_phrases(record: Record) -> list[NamedPhrase]:
    return [
        NamedPhrase(caption, phrase, expressions.strip_determiner(caption, phrase))
        for caption in record.sentences
        for phrase in caption.effective_phrases
    ]


def add_regions(record: Record) -> Record:
    """Returns a copy of `record` with regions.

    People are labelled "person", unless one noun, such as "man", describes all of them.
    """
    named_phrases = list_named_phrases(record)
    person_label = _find_shared_person_noun(named_phrases) or "person"
    return record.model_copy(update={"regions": build_regions(named_phrases, person_label)})


def build_regions(
    named_phrases: list[NamedPhrase], person_label: str = "person"
) -> list[AnnotatedRegion]:
    """Labels each box with its colour and its most frequent noun.

    Animals with differing nouns are all labelled "animal". A category is omitted if the image has
    more instances of it than boxes, as in "a crowd".
    """
    votes: dict[Box, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    incomplete_labels, animal_boxes = set(), set()
    for named_phrase in named_phrases:
        boxes, phrase_type = named_phrase.phrase.boxes, named_phrase.phrase.types[0]
        if phrase_type not in _COUNTED_TYPES or (
            named_phrase.noun in NON_NOUNS and phrase_type != "people"
        ):
            continue
        is_plural = named_phrase.noun in GROUP_NOUNS or (
            named_phrase.noun.endswith("s") and named_phrase.noun[-2:] not in ("ss", "us")
        )
        label = singularize(named_phrase.noun) if is_plural else named_phrase.noun
        label = person_label if phrase_type == "people" else label
        if len(boxes) < 1 + is_plural:
            incomplete_labels.add(label)
        if phrase_type == "animals":
            animal_boxes.update(boxes)
        for box in boxes:
            votes[box][label] += 1
    labels = {box: label_counts.most_common(1)[0][0] for box, label_counts in votes.items()}
    if len({labels[box] for box in animal_boxes}) > 1:
        incomplete_labels |= (
            {"animal"} if incomplete_labels & {labels[box] for box in animal_boxes} else set()
        )
        labels |= dict.fromkeys(animal_boxes, "animal")
    colours, regions = _infer_box_colours(named_phrases), list[AnnotatedRegion]()
    for box, label in labels.items():
        region_boxes = np.array([region.box for region in regions]).reshape(-1, 4)
        if (
            label in incomplete_labels
            or (box_ops.iou(region_boxes, np.array(box)) > _DUPLICATE_IOU_THRESHOLD).any()
        ):
            continue
        if colour := colours.get(box):
            label = f"{label} in {colour}" if label == person_label else f"{colour} {label}"
        regions.append(AnnotatedRegion(box=box, label=label))
    return regions


def _find_shared_person_noun(named_phrases: list[NamedPhrase]) -> str | None:
    people = [
        named_phrase for named_phrase in named_phrases if named_phrase.phrase.types[0] == "people"
    ]
    all_boxes = {box for person in people for box in person.phrase.boxes}
    for noun in sorted(_PERSON_NOUNS):
        inflections = noun, f"{noun}s", noun.replace("man", "men"), f"{noun}ren"
        boxes = {
            box for person in people if person.noun in inflections for box in person.phrase.boxes
        }
        if boxes and boxes == all_boxes:
            return noun
    return None


def _infer_box_colours(named_phrases: list[NamedPhrase]) -> dict[Box, str]:
    """Returns the colour of each box on which the captions agree; for a person, the clothing's."""
    colours_by_box = collections.defaultdict(set)
    for current, following in zip(named_phrases, [*named_phrases[1:], None], strict=True):
        text = current.text
        if current.phrase.types[0] == "people":
            if not following or following.caption is not current.caption:
                continue
            connective = current.caption.text[current.phrase.span[1] : following.phrase.span[0]]
            text = (
                following.text if spans.normalize_text(connective) in _CLOTHING_CONNECTIVES else ""
            )
        for box in current.phrase.boxes:
            colours_by_box[box].update(set(spans.split_words(text)) & set(COLOURS))
    return {box: min(colours) for box, colours in colours_by_box.items() if len(colours) == 1}
