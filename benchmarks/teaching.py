"""Evaluates few-shot detection, by `teach` against class names alone.

python -m benchmarks.teaching DIR (--photos N | --per-class N) [--classes A,B] [--unrelated DIR]

DIR has train.json beside train/, and val.json beside val/. The training images are sampled from
the first, `--draws` times, and each model is evaluated on all of the second. `--unrelated` also
gives the percentage of another directory's images in which the model finds nothing.
"""

import argparse
import collections
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grounding_jax.evaluation import detection
from grounding_jax.few_shot import fitting, labelled_images
from grounding_jax.few_shot.labelled_images import GroundTruthImage, LazyImage
from grounding_jax.few_shot.plan import FitPlan
from grounding_jax.inference.detection import ObjectDetector
from grounding_jax.inference.engine import Engine


def _summarize_report(report: dict[str, Any]) -> dict[str, Any]:
    by_class = {
        name: round(100 * (row.get("ap50") or 0), 1) for name, row in report["classes"].items()
    }
    return {name: round(100 * (report[name] or 0), 1) for name in ("ap50", "f1")} | by_class


def _sample_images(
    train: Sequence[GroundTruthImage], args: argparse.Namespace, seed: int
) -> list[GroundTruthImage]:
    rng = random.Random(seed)
    images = rng.sample(train, len(train))
    if args.photos:
        images = images[: args.photos]
    else:
        by_class = collections.defaultdict(list)
        for image in images:
            by_class[image.labels[0]].append(image)
        images = [
            image for class_images in by_class.values() for image in class_images[: args.per_class]
        ]
    for index, image in enumerate(images):
        kept_indices = [i for i in range(len(image.labels)) if rng.random() >= args.unboxed]
        images[index] = image._replace(
            boxes=image.boxes[kept_indices], labels=[image.labels[i] for i in kept_indices]
        )
    return images


def _evaluate_custom_classes(
    train: list[GroundTruthImage], val: list[GroundTruthImage], args: argparse.Namespace
) -> Iterator[Any]:
    engine = Engine(None, captions=False)
    names = (
        args.classes.split(",")
        if args.classes
        else sorted({label for image in train for label in image.labels})
    )
    yield {
        "names alone": _summarize_report(
            detection.evaluate_detection(engine, val, dict.fromkeys(names), None).report
        )
    }
    for seed in range(args.draws):
        images = _sample_images(train, args, seed)
        counts = collections.Counter(label for image in images for label in image.labels)
        plan = FitPlan.from_images(
            images, dict.fromkeys(name for name in names if counts[name] > 1)
        )
        custom_classes, held_out_report = fitting.fit_custom_classes(ObjectDetector(engine), plan)
        taught_engine = engine.with_custom_classes(custom_classes)
        report = detection.evaluate_detection(taught_engine, val, dict.fromkeys(names), None).report
        row = {
            "photos": len(images),
            "heads": len(custom_classes.heads),
            "held out": _summarize_report(held_out_report),
            "taught": _summarize_report(report),
        }
        if args.unrelated:
            row["empty"] = _measure_empty_percentage(taught_engine, args.unrelated)
        yield row


def _measure_empty_percentage(engine: Engine, directory: Path) -> float:
    images = [
        GroundTruthImage(LazyImage.from_image(path), np.zeros((0, 4)), [], str(path))
        for path in sorted(directory.glob("*.jpg"))
    ]
    thresholds = {x.name: x.threshold for x in engine.custom_detector.custom_classes.classes}
    evaluation = detection.evaluate_detection(engine, images, dict.fromkeys(thresholds), None)
    is_empty = [
        not any((x.scores >= thresholds[x.label]).any() for x in image_detections)
        for image_detections in evaluation.image_detections
    ]
    return round(100 * sum(is_empty) / len(is_empty), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--photos", type=int)
    source.add_argument("--per-class", type=int, help="where each image has one class")
    parser.add_argument("--classes", help="default: all")
    parser.add_argument("--unboxed", type=float, default=0, help="drop this fraction of the boxes")
    parser.add_argument("--unrelated", type=Path, help="JPEG files with none of the classes")
    parser.add_argument("--draws", type=int, default=3)
    args = parser.parse_args()
    train, val = (
        labelled_images.load_ground_truth(args.directory / f"{split}.json", args.directory / split)
        for split in ("train", "val")
    )
    for row in _evaluate_custom_classes(train, val, args):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
