"""Evaluates one-shot detection: `find` with one exemplar box from another image.

python -m benchmarks.exemplars DIR [--classes A,B] [--draws N] [--cutouts]

DIR has train.json beside train/, and val.json beside val/. For each class and draw, the exemplar is
a random training object that covers at least 1% of its image. It is searched for in up to
`--images` val images that have the class, for F1, and in as many that do not, for the number of
false boxes. No image is tiled. The default classes are those that the
similarity was not trained on.
"""

import argparse
import collections
import json
import random
from pathlib import Path
from typing import Any

import numpy as np

from grounding_jax import Grounder, GroundingError
from grounding_jax.few_shot import exemplars, labelled_images
from grounding_jax.few_shot.labelled_images import GroundTruthImage
from grounding_jax.ops import average_precision
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops.average_precision import ImageDetections
from recipes.few_shot import HELD_OUT_CLASSES, MIN_EXEMPLAR_AREA


def evaluate_exemplars(
    grounder: Grounder,
    train: list[GroundTruthImage],
    val: list[GroundTruthImage],
    args: argparse.Namespace,
) -> dict[str, Any]:
    scenes = dict[int, Any]()
    present, false_box_counts = list[ImageDetections](), list[int]()
    for name in args.classes:
        rng = random.Random(name)
        objects = [
            (sample, box)
            for sample in train
            for box in sample.get_class_boxes(name)
            if box_ops.area(box) >= MIN_EXEMPLAR_AREA
        ]
        indices = collections.defaultdict(list)
        for index, sample in enumerate(val):
            if name not in sample.crowd_classes:
                indices[name in sample.labels].append(index)
        for sample, box in rng.choices(objects, k=args.draws) if objects and indices[True] else ():
            image: Any = sample.image.load()
            pixel_box = (box * (image.size * 2)).round().astype(int).tolist()
            if args.cutouts:
                image = image.crop(pixel_box)
                pixel_box = [0, 0, *image.size]
            targets = [
                index
                for group in (indices[True], indices[False])
                for index in rng.sample(group, min(args.images, len(group)))
            ]
            scenes |= {i: grounder.encode(val[i].image.load()) for i in targets if i not in scenes}
            try:
                results = grounder.find(
                    [scenes[i] for i in targets], like=[(image, pixel_box)], tile=False
                )
            except GroundingError:  # A refused exemplar finds nothing.
                results = [[] for _ in targets]
            for index, groundings in zip(targets, results, strict=True):
                boxes, scores = [x.box for x in groundings], [x.score for x in groundings]
                expected = val[index].get_class_boxes(name) * (scenes[index].size * 2)
                if len(expected):
                    present.append(ImageDetections.from_lists(name, boxes, scores, expected))
                else:
                    false_box_counts.append(len(boxes))
    thresholds = dict.fromkeys(args.classes, exemplars.THRESHOLD)
    report = average_precision.build_detection_report(present, thresholds)
    f1_by_class = {name: round(100 * row["f1"], 1) for name, row in report["classes"].items()}
    return {name: round(100 * (report[name] or 0), 1) for name in ("f1", "precision", "recall")} | {
        "mean f1 of classes": round(float(np.mean(list(f1_by_class.values()))), 1),
        "false boxes per image": round(sum(false_box_counts) / max(len(false_box_counts), 1), 2),
        "classes": f1_by_class,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--classes", type=lambda x: x.split(","), default=HELD_OUT_CLASSES)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--images", type=int, default=10)
    parser.add_argument("--cutouts", action="store_true", help="crop each exemplar to its box")
    args = parser.parse_args()
    train, val = (
        labelled_images.load_ground_truth(args.directory / f"{split}.json", args.directory / split)
        for split in ("train", "val")
    )
    print(json.dumps(evaluate_exemplars(Grounder("dga"), train, val, args)))


if __name__ == "__main__":
    main()
