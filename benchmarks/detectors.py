"""Measures accuracy on generated questions with an external detector, and of that detector alone.

python -m benchmarks.detectors ANNOTATIONS.jsonl --detector NAME [--model M] [--split val]

ANNOTATIONS is the output of `compose`. NAME is a Hugging Face detector, `truth` for a function that
returns the records' labelled regions, or `none`. The detector alone answers with its best box for
the target's true category. Each metric is a percentage and a count.
"""

import argparse
import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data_prep.compose.held_out_wording import HOLDOUT_WORDING
from data_prep.compose.training_wording import TRAINING_WORDING
from grounding_jax import Grounder
from grounding_jax.formats import annotations
from grounding_jax.formats.annotations import Record
from grounding_jax.io.images import load_image
from grounding_jax.ops import boxes as box_ops
from grounding_jax.text import query_nouns

_QUESTION_TYPES = "side", "negation", "ordinal", "nearest", "farthest"
_LABEL_BY_SYNONYM = {
    query_nouns.normalize_noun(synonym): query_nouns.normalize_noun(label)
    for wording in (TRAINING_WORDING, HOLDOUT_WORDING)
    for label, synonyms in wording.synonyms.items()
    for synonym in synonyms
}


class _TrueBoxes:
    """A detection function that returns the regions of `record`, under any name of a label."""

    record: Record

    def __call__(self, image: Image.Image, names: list[str]) -> tuple[Any, Any, Any]:
        scale = np.tile(np.divide(image.size, self.record.size), 2)
        rows = [
            (region.box * scale, 1.0, index)
            for index, name in enumerate(names)
            for region in self.record.regions or ()
            if query_nouns.normalize_noun(region.label)
            in (name, _LABEL_BY_SYNONYM.get(name), query_nouns.get_hypernym(name))
        ]
        return tuple(zip(*rows, strict=True)) or ([], [], [])


def _iter_outcomes(
    grounder: Grounder, record: Record, image: Image.Image
) -> Iterator[tuple[str, bool]]:
    scene, scale = grounder.encode(image), np.tile(np.divide(record.size, image.size), 2)
    questions = [
        (sentence.text, phrase)
        for sentence in record.sentences
        for phrase in sentence.effective_phrases
        if phrase.region is not None and [*phrase.types, _QUESTION_TYPES[0]][0] in _QUESTION_TYPES
    ]
    labels = [record.regions[phrase.region].label for _, phrase in questions]
    if labels:  # The scene caches these detections, so most images need one call of the detector.
        grounder.find(scene, classes=set(labels), tile=False)
    texts = [text for text, _ in questions]
    for suffix, queries in [("", texts), (", by its name alone", labels)]:
        for (_, phrase), groundings in zip(questions, grounder.ground(scene, queries), strict=True):
            ious = [box_ops.iou(x.box * scale, np.array(phrase.boxes[0])) for x in groundings]
            question_type = [*phrase.types, "written by people"][0]
            yield question_type + suffix, max(ious, default=0) >= box_ops.MATCH_IOU_THRESHOLD


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--detector", required=True)
    parser.add_argument("--model", default="dga")
    parser.add_argument("--split", default="val")
    args = parser.parse_args()
    true_boxes, outcomes = _TrueBoxes(), collections.defaultdict(list)
    detector = {"truth": true_boxes, "none": None}.get(args.detector, args.detector)
    grounder = Grounder(args.model, detector=detector)
    for line in annotations.iter_lines(args.annotations):
        record = true_boxes.record = line.parse_record()
        if record.split == args.split and record.sentences:
            image = load_image(line.get_image_path(record))
            for name, is_correct in _iter_outcomes(grounder, record, image):
                outcomes[name].append(is_correct)
    metrics = {name: [round(100 * np.mean(x), 1), len(x)] for name, x in sorted(outcomes.items())}
    print(json.dumps({"model": args.model, "detector": args.detector, **metrics}))


if __name__ == "__main__":
    main()
