"""Labels parts and everyday objects with the detector's confident boxes: model-labelled data.

python recipes/label_parts.py IN.jsonl --out OUT.jsonl

IN's regions must be COCO's objects. OUT has the same images, with queries for nouns that COCO does
not label. OUT must be in IN's directory, because image paths are copied unchanged.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from grounding_jax.data_prep.compose import layout, sentences
from grounding_jax.data_prep.compose.sentences import Segment
from grounding_jax.data_prep.compose.training_wording import VERB
from jaxtyping import Float
from scipy import special

from grounding_jax.config.loading import resolve_config
from grounding_jax.features import image, sources, text
from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.features.scene import Scene
from grounding_jax.formats import annotations
from grounding_jax.formats.annotations import AnnotatedSentence, AnnotationLine, Record
from grounding_jax.models.batch import DETECTOR_KEYS
from grounding_jax.ops import boxes as box_ops
from grounding_jax.runtime.compilation import enable_compilation_cache
from grounding_jax.text.nouns import COCO_NOUNS, pluralize


def _split_list(names: str) -> list[str]:
    return [name.strip() for name in names.split(",")]


_ANIMALS = "cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, teddy bear"
_PARTS_BY_LABEL = {
    label: _split_list(parts)
    for labels, parts in [
        ("person", "head, face, hair, hand, leg, foot, nose, mouth, shirt, pants, shoe"),
        (_ANIMALS, "head, ear, nose, eye, mouth, tail, leg"),
        ("bird", "head, beak, wing, tail"),
        ("car, truck, bus", "wheel, window, windshield, headlight, door, license plate"),
        ("bicycle, motorcycle", "wheel, seat, handlebar"),
        ("airplane", "wing, tail, engine"),
        ("train", "window, door"),
        ("laptop", "screen"),
        ("cup, suitcase", "handle"),
        ("bottle", "cap, label"),
    ]
    for label in _split_list(labels)
}
_OBJECTS = _split_list("""
    hat, helmet, glasses, sunglasses, jacket, dress, shorts, jeans, skirt, glove, boot, sock, belt,
    scarf, watch, necklace, apron, beard, window, door, building, tree, bush, flower, fence, pole,
    sign, flag, tent, bridge, tower, rock, mountain, cloud, stairs, trash can, lamp, pillow,
    blanket, towel, curtain, rug, mirror, picture frame, poster, shelf, cabinet, drawer, desk,
    stool, faucet, bathtub, stove, fan, speaker, printer, camera, microphone, headphones, guitar,
    pen, paper, box, basket, bucket, bag, plate, tray, napkin, pot, pan, kettle, jar, can, candle,
    straw, bread, cheese, egg, tomato, lemon, lime, strawberry, grape, pear, onion, potato, pepper,
    mushroom, lettuce, salad, rice, pasta, meat, sausage, fries, cookie, muffin, soup, toy, doll,
    balloon, statue, ladder, stroller, saddle, rope, net, cone, barrel, cart
""")
_PARTS = sorted({part for parts in _PARTS_BY_LABEL.values() for part in parts})
_NOUNS = list(dict.fromkeys([*_OBJECTS, *_PARTS, *COCO_NOUNS]))

# The detector's probabilities. A part needs less, since it must also lie in a labelled object.
_MIN_OBJECT_SCORE, _MIN_PART_SCORE, _MAX_ABSENT_SCORE = 0.15, 0.05, 0.012
_MIN_RELATIVE_SCORE = 0.6  # Of the best score of a region among nouns, and of a noun among regions.
_MAX_OVERLAP = 0.3  # The intersection of two boxes of one noun, over the smaller one's area.
_MIN_INSIDE_FRACTION, _MAX_PART_FRACTION = 0.85, 0.45
_MIN_WHOLE_AREA, _MAX_WHOLE_COUNT = 0.02, 3
_MAX_QUERIES_PER_TYPE = 4

_NAME_TEMPLATES = [
    "{x}",
    "{x}",
    "{x}",
    "{xs}",
    "(the|all the) {xs}",
    "the {x}",
    f"{VERB} the {{x}}",
]
_PART_TEMPLATES = [
    "(the |){whole}'s {x}",
    "(the |){x} of (the|a) {whole}",
    "{whole} {x}",
    f"{VERB} the ({{whole}}'s {{x}}|{{x}} of the {{whole}})",
]


class _Detections(NamedTuple):
    boxes: Float[np.ndarray, "regions 4"]  # In pixels.
    scores: dict[str, Float[np.ndarray, " regions"]]  # By noun.

    def select_boxes(self, noun: str, min_score: float, mask: Any) -> list[list[float]]:
        """Returns the distinct boxes of `noun` that `mask` allows, best first."""
        scores, boxes = self.scores[noun] * mask, list[np.ndarray]()
        for index in np.argsort(-scores):
            if scores[index] < max(min_score, _MIN_RELATIVE_SCORE * scores.max()):
                break
            box = self.boxes[index]
            if all(
                box_ops.intersection(box, kept)
                < _MAX_OVERLAP * min(box_ops.area(box), box_ops.area(kept))
                for kept in boxes
            ):
                boxes.append(box)
        return [box.round(2).tolist() for box in boxes]


def _build_name_query(noun: str, boxes: list[list[float]], rng: random.Random) -> dict[str, Any]:
    slots = {"x": [Segment(noun, noun)], "xs": [Segment(pluralize(noun), noun)]}
    query, spans = sentences.join_segments(sentences.fill_template(_NAME_TEMPLATES, slots, rng))
    phrase: dict[str, Any] = {"span": (0, len(query)), "bare_name": noun}
    if boxes:
        mentions = [{"span": spans[noun], "box": boxes[0]}]
        phrase |= {"boxes": boxes, "mentions": mentions, "types": ["detected_name"]}
    else:
        phrase |= {"absent": True, "types": ["undetected_name"]}
    return {"text": query, "phrases": [phrase]}


def _iter_part_queries(
    record: Record, detections: _Detections, rng: random.Random
) -> Iterator[dict[str, Any]]:
    """Yields a query for each part that is detected in every prominent object of a category."""
    areas = box_ops.area(detections.boxes)
    for label, peers in layout.group_by_label(layout.extract_objects(record)).items():
        wholes = [np.array(obj.pixels) for obj in peers if obj.area >= _MIN_WHOLE_AREA]
        masks = [
            (box_ops.intersection(whole, detections.boxes) >= _MIN_INSIDE_FRACTION * areas)
            & (areas <= _MAX_PART_FRACTION * box_ops.area(whole))
            for whole in wholes
        ]
        parts = _PARTS_BY_LABEL.get(label, []) if 0 < len(wholes) <= _MAX_WHOLE_COUNT else []
        # Most images have people, whose parts would otherwise outnumber all others.
        for part in rng.sample(parts, min(len(parts), 2)) if label == "person" else parts:
            boxes = [detections.select_boxes(part, _MIN_PART_SCORE, mask) for mask in masks]
            if not all(boxes):
                continue
            slots = {"x": [Segment(part, part)], "whole": [Segment(label, label)]}
            query, spans = sentences.join_segments(
                sentences.fill_template(_PART_TEMPLATES, slots, rng)
            )
            whole_mention = {"box": wholes[0].tolist(), "peers": [obj.pixels for obj in peers]}
            phrase = {
                "span": (0, len(query)),
                "boxes": list(dict.fromkeys(tuple(box) for group in boxes for box in group)),
                "types": ["detected_part"],
                "mentions": [
                    {"span": spans[label], **whole_mention},
                    {"span": spans[part], "box": boxes[0][0]},
                ],
            }
            yield {"text": query, "phrases": [phrase]}


def _label_record(record: Record, scene: Scene, queries: Float[np.ndarray, "nouns dim"]) -> Record:
    keys = np.asarray(scene.regions.sets[DETECTOR_KEYS], np.float32)
    scores = special.expit(np.pad(queries, [(0, 0), (0, 2)], constant_values=1) @ keys.T)
    is_top_noun = dict(zip(_NOUNS, scores >= _MIN_RELATIVE_SCORE * scores.max(0), strict=True))
    detections = _Detections(
        np.asarray(scene.regions.boxes, float) * (scene.size * 2),
        dict(zip(_NOUNS, scores, strict=True)),
    )
    rng, peaks = random.Random(str(record.id)), dict(zip(_NOUNS, scores.max(1), strict=True))
    new_nouns = [noun for noun in _NOUNS if noun not in COCO_NOUNS]
    groups = [
        [
            _build_name_query(noun, boxes, rng)
            for noun in new_nouns
            if (boxes := detections.select_boxes(noun, _MIN_OBJECT_SCORE, is_top_noun[noun]))
        ],
        list(_iter_part_queries(record, detections, rng)),
    ]
    absent_nouns = [noun for noun in new_nouns if peaks[noun] < _MAX_ABSENT_SCORE]
    absent_nouns = rng.sample(absent_nouns, min(len(groups[0]), len(absent_nouns)))
    groups.append([_build_name_query(noun, [], rng) for noun in absent_nouns])
    sampled = [
        x for group in groups for x in rng.sample(group, min(len(group), _MAX_QUERIES_PER_TYPE))
    ]
    return record.model_copy(
        update={"sentences": list(map(AnnotatedSentence.model_validate, sampled))}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    enable_compilation_cache()
    config = resolve_config("dga_joint").features
    encoders = EncoderSet(config, cached=True)
    queries = text.embed_strings(encoders, DETECTOR, list(map(text.format_prompt, _NOUNS)))

    def label_batch(lines: list[AnnotationLine]) -> list[Record]:
        records, image_sources = [line.parse_record() for line in lines], []
        for line, record in zip(lines, records, strict=True):
            sources.clip_record(line, record, config)
            without_regions = record.model_copy(update={"regions": None})
            image_sources.append(sources.load_source(line, without_regions, config))
        scenes = image.encode_scenes(encoders, image_sources)
        return [
            _label_record(record, scene, queries.astype(np.float32))
            for record, scene in zip(records, scenes, strict=True)
        ]

    records = image.map_batches(encoders, label_batch, annotations.iter_lines(args.annotations))
    annotations.write_records(args.out, records)


if __name__ == "__main__":
    main()
