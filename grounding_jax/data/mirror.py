"""Horizontal flip augmentation. No encoder is rerun: the regions keep their features."""

import dataclasses
import re
from typing import Any

import numpy as np
from PIL import ImageOps

from grounding_jax.features.scene import Mention, Phrase, Scene, Sentence
from grounding_jax.io.images import decode_image, encode_preview_jpeg
from grounding_jax.text.spans import Span

_LEFT_RIGHT_PATTERN = re.compile(r"\b(left|right)(?=(most|hand|side|ish|wards?)?\b)", re.IGNORECASE)
# "At 3 o'clock" and "right behind" would become false if mirrored.
_UNMIRRORABLE_PATTERN = re.compile(
    r"clock|(?<!the )(?<!on )\bright (behind|next|by|under|above|below|in front)"
)


def mirror_scene(original: Scene) -> Scene:
    """Returns `original` with its boxes and pixels flipped, and no image reference or crops."""

    def flip_group(group: Any) -> Any:
        x1, y1, x2, y2 = np.moveaxis(group.boxes, -1, 0)
        return group.replace(boxes=np.stack([1 - x2, y1, 1 - x1, y2], axis=-1))

    preview = original.preview and encode_preview_jpeg(
        ImageOps.mirror(decode_image(original.preview, ""))
    )
    return dataclasses.replace(
        original,
        regions=flip_group(original.regions),
        patches=original.patches and flip_group(original.patches),
        preview=preview,
        pixels=original.pixels and ImageOps.mirror(original.pixels),
        image_reference=None,
        crops={},
    )


def mirror_sentences(originals: list[Sentence], width: int) -> list[Sentence]:
    """Swaps "left" and "right", and flips boxes in an image that is `width` pixels wide.

    Sentences that match `_UNMIRRORABLE_PATTERN` are dropped.
    """
    return [
        _mirror_sentence(sentence, width)
        for sentence in originals
        if not _UNMIRRORABLE_PATTERN.search(sentence.text.lower())
    ]


def _mirror_sentence(original: Sentence, width: int) -> Sentence:
    length_changes = [
        (match.end(), 1 if match[0].lower() == "left" else -1)
        for match in _LEFT_RIGHT_PATTERN.finditer(original.text)
    ]

    def shift_span(span: Span) -> Span:
        start, end = (
            offset + sum(delta for word_end, delta in length_changes if word_end <= offset)
            for offset in span
        )
        return start, end

    def flip_boxes(boxes: list[list[float]]) -> list[list[float]]:
        return [[width - x2, y1, width - x1, y2] for x1, y1, x2, y2 in boxes]

    def mirror_phrase(phrase: Phrase) -> Phrase:
        mentions = [
            Mention(
                shift_span(mention.span), flip_boxes([mention.box])[0], flip_boxes(mention.peers)
            )
            for mention in phrase.mentions or ()
        ]
        return phrase._replace(
            span=shift_span(phrase.span), boxes=flip_boxes(phrase.boxes), mentions=mentions or None
        )

    phrases = list(map(mirror_phrase, original.phrases))
    text = _LEFT_RIGHT_PATTERN.sub(
        lambda match: "right" if match[0].lower() == "left" else "left", original.text
    )
    return Sentence(text, phrases, original.relations)
