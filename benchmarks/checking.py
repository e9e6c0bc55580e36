"""Evaluates models on positive and negative texts: is the target returned, and nothing if absent?

python -m benchmarks.checking --data DATA [--threshold T] MODEL...

DATA is prepared from the output of `compose`, and may be repeated. Each type of text gets a
percentage and a count. "words alone" is the upper bound on the accuracy of a model with no image,
even one that memorised these texts.
"""

import argparse
import collections
import json
from collections.abc import Iterator

import numpy as np
from etils import epath

from grounding_jax.data.store import Dataset, Split
from grounding_jax.evaluation.passes import PhrasePrediction, SplitPredictor
from grounding_jax.formats.annotations import MAX_REGIONS
from grounding_jax.models import storage
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops.average_precision import mark_true_positives
from grounding_jax.runtime.compilation import enable_compilation_cache

_PERSON_TEXTS = {"person", "people"}
_MIN_PROMINENT_AREA = 0.03  # As a fraction of the image. Such a person is an obvious miss.


def _iter_outcomes(prediction: PhrasePrediction, threshold: float) -> Iterator[tuple[str, bool]]:
    phrase_type, targets = (
        [*prediction.phrase.types, "written"][0],
        np.reshape(prediction.phrase.boxes, (-1, 4)),
    )
    boxes = prediction.boxes[
        prediction.ranked_indices[prediction.scores[prediction.ranked_indices] >= threshold]
    ]
    for name in (phrase_type, "all"):
        if len(targets):
            yield f"returns the thing: {name}", bool(mark_true_positives(boxes, targets).any())
            yield f"returns something: {name}", bool(len(boxes))
        else:
            yield f"returns nothing: {name}", not len(boxes)
    for box in targets if prediction.text in _PERSON_TEXTS else ():
        if box_ops.area(box) > _MIN_PROMINENT_AREA * np.prod(prediction.outline.size):
            yield (
                "prominent people",
                bool((box_ops.iou(box, boxes) >= box_ops.MATCH_IOU_THRESHOLD).any()),
            )


def _compute_metrics(model: str, split: Split, threshold: float | None) -> dict[str, list[float]]:
    trained = storage.load_trained_model(model)
    outcomes = collections.defaultdict(list)
    presence_by_text = collections.defaultdict(list)
    for prediction in SplitPredictor(trained.spec, split)(trained.weights, MAX_REGIONS, sets=True):
        for name, is_correct in _iter_outcomes(prediction, threshold or trained.spec.threshold):
            outcomes[name].append(is_correct)
        presence_by_text[prediction.text[slice(*prediction.phrase.span)]].append(
            bool(prediction.phrase.boxes)
        )
    outcomes["words alone"] = [
        is_present == (np.mean(values) >= 0.5)
        for values in presence_by_text.values()
        for is_present in values
    ]
    return {
        name: [round(100 * np.mean(values), 1), len(values)]
        for name, values in sorted(outcomes.items())
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", action="append", required=True)
    parser.add_argument("--threshold", type=float, help="default: each model's threshold")
    args = parser.parse_args()
    enable_compilation_cache()
    split = Split([Dataset(epath.Path(directory)) for directory in args.data], "val")
    for model in args.models:
        print(
            json.dumps({"model": model, **_compute_metrics(model, split, args.threshold)}),
            flush=True,
        )


if __name__ == "__main__":
    main()
