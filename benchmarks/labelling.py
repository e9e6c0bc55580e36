"""Measures the detection F1 of `label`, or of transformers' OWL-ViT, on COCO's 80 classes.

python -m benchmarks.labelling --apart A,B [--peer PROMPT | --model M] [--detector D] FILE.jsonl...

It uses the val records, whose regions must be all of COCO's objects. F1 is over all boxes.
Each half of the images is scored at the best threshold of the other half. Our models are also
scored at their default threshold.
"""

import argparse
import functools
import itertools
import json
import types
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import Int
from PIL import Image

from grounding_jax import Grounder
from grounding_jax.evaluation.sets import SetMetricAccumulator
from grounding_jax.formats import annotations
from grounding_jax.formats.annotations import Record
from grounding_jax.io.images import load_image
from grounding_jax.models import storage
from grounding_jax.text.nouns import COCO_NOUNS

Detection = tuple[str, float, list[float]]  # The class, the score and the box in pixels.
_THRESHOLDS = [step / 100 for step in range(2, 100)]
_CATEGORIES = "apart", "others"


def _load_detector(model: str, detector: str | None) -> Callable[[Image.Image], list[Detection]]:
    grounder = Grounder(model, detector=detector)
    find = functools.partial(grounder.find, classes=COCO_NOUNS, threshold=_THRESHOLDS[0])
    return lambda image: [
        (grounding.label, grounding.score, list(grounding.box)) for grounding in find(image)
    ]


def _load_external_detector(name: str) -> Callable[[Image.Image], list[Detection]]:
    """Runs a detector with fixed classes by itself, through transformers' pipeline."""
    import transformers

    pipeline = transformers.pipeline("object-detection", model=name)
    return lambda image: [
        (result["label"], result["score"], list(result["box"].values()))
        for result in pipeline(image, threshold=_THRESHOLDS[0])
    ]


def _load_peer_detector(prompt: str) -> Callable[[Image.Image], list[Detection]]:
    """Runs OWL-ViT as its documentation does: all classes at once, and the best for each box."""
    import torch
    import transformers

    name = "google/owlvit-base-patch32"
    processor = transformers.OwlViTProcessor.from_pretrained(name)
    model = transformers.OwlViTForObjectDetection.from_pretrained(name).eval()

    texts = [[prompt.format(noun) for noun in COCO_NOUNS]]
    blank_inputs = processor(text=texts, images=Image.new("RGB", (8, 8)), return_tensors="pt")
    with torch.no_grad():
        queries = model(**blank_inputs).text_embeds  # The same for every image.

    @torch.no_grad()
    def detect(image: Image.Image) -> list[Detection]:
        grid = model.image_embedder(processor(images=image, return_tensors="pt").pixel_values)[0]
        patches = grid.flatten(1, 2)
        logits, boxes = (
            model.class_predictor(patches, queries)[0],
            model.box_predictor(patches, grid),
        )
        output = types.SimpleNamespace(logits=logits, pred_boxes=boxes)
        [result] = processor.post_process_grounded_object_detection(
            output, _THRESHOLDS[0], [image.size[::-1]]
        )
        columns = (result[column].tolist() for column in ("labels", "scores", "boxes"))
        return [(COCO_NOUNS[label], score, box) for label, score, box in zip(*columns, strict=True)]

    return detect


def _add_detections(
    accumulator: SetMetricAccumulator,
    record: Record,
    image: Image.Image,
    detections: list[Detection],
    held_out_classes: set[str],
) -> None:
    scale = np.tile(np.divide(record.size or image.size, image.size), 2)
    for name in COCO_NOUNS:
        class_detections = sorted(
            (detection for detection in detections if detection[0] == name),
            key=lambda detection: -detection[1],
        )
        boxes, scores = (
            np.reshape([detection[2] for detection in class_detections], (-1, 4)),
            np.array([detection[1] for detection in class_detections]),
        )
        targets = [region.box for region in record.regions or () if region.label == name]
        accumulator.add_prediction(
            boxes * scale, scores, targets, ["apart" if name in held_out_classes else "others"]
        )


def _compute_f1(counts: Int[np.ndarray, "categories columns"]) -> dict[str, float]:
    """Returns F1 in percent, overall and per category, from the counts at one threshold."""
    accumulator = SetMetricAccumulator(_CATEGORIES, [0])
    accumulator.counts[..., 0] = counts
    [report] = accumulator.compute_metrics()
    reports = {"all": report} | report["categories"]
    return {name: round(100 * metrics["f1"], 1) for name, metrics in reports.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path, nargs="+")
    parser.add_argument("--model", default="dga")
    parser.add_argument("--detector")
    parser.add_argument("--alone", action="store_true", help="run only --detector")
    parser.add_argument("--peer", metavar="PROMPT", help='such as "{}" or "a photo of a {}"')
    parser.add_argument("--apart", required=True, help="the classes held out from training")
    args = parser.parse_args()
    lines = [
        (line, line.parse_record())
        for path in args.annotations
        for line in annotations.iter_lines(path)
    ]
    images = {
        record.id: (line.get_image_path(record), record)
        for line, record in lines
        if record.split == "val"
    }
    if args.peer:
        detect = _load_peer_detector(args.peer)
    elif args.alone:
        detect = _load_external_detector(args.detector)
    else:
        detect = _load_detector(args.model, args.detector)
    first, second = halves = [SetMetricAccumulator(_CATEGORIES, _THRESHOLDS) for _ in range(2)]
    for (path, record), half in zip(images.values(), itertools.cycle(halves)):
        _add_detections(
            half, record, image := load_image(path), detect(image), set(args.apart.split(","))
        )

    best_indices = [
        int(np.argmax([report["f1"] for report in half.compute_metrics()])) for half in halves
    ]
    metrics = {
        "photos": len(images),
        "chosen thresholds": [_THRESHOLDS[index] for index in best_indices],
        "at those": _compute_f1(
            first.counts[..., best_indices[1]] + second.counts[..., best_indices[0]]
        ),
    }
    if not (args.peer or args.alone):
        default_index = _THRESHOLDS.index(storage.load_trained_model(args.model).spec.threshold)
        metrics["at the default"] = _compute_f1((first.counts + second.counts)[..., default_index])
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
