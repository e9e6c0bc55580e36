"""Generates a synthetic task that requires the edges of both graphs, to test DIGN's layers.

python -m benchmarks.linked OUT.jsonl

A scene is six linked pairs of labelled boxes, and each label occurs twice. A caption names the two
labels of one pair, so a model without edges has an accuracy of 50%.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from grounding_jax.io import files

_LABELS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen"]
_PAIR_COUNT = 6
_SCENE_COUNTS = {"train": 2_000, "val": 200, "test": 200}


def _create_record(rng: np.random.Generator, split: str) -> dict[str, Any]:
    ring = rng.permutation(_LABELS)[:_PAIR_COUNT].tolist()
    labels = [ring[(pair + end) % _PAIR_COUNT] for pair in range(_PAIR_COUNT) for end in (0, 1)]
    positions = rng.permutation(len(labels)).tolist()
    boxes = [[10 * position, 0, 10 * position + 10, 10] for position in positions]
    pairs = [(2 * pair, 2 * pair + 1) for pair in range(_PAIR_COUNT)]
    sentences = [
        {
            "text": f"{labels[i]} by {labels[j]}",
            "phrases": [
                {"span": span, "boxes": [boxes[region]], "region": region}
                for span, region in [((0, 3), i), ((7, 10), j)]
            ],
            "relations": [(0, 1)],
        }
        for i, j in pairs
    ]
    regions = [{"box": box, "label": label} for box, label in zip(boxes, labels, strict=True)]
    image_fields = {"split": split, "width": 10 * len(labels), "height": 10}
    return image_fields | {"sentences": sentences, "regions": regions, "relations": pairs}


def main(output_path: str) -> None:
    rng = np.random.default_rng(0)
    records = (
        _create_record(rng, split) for split, count in _SCENE_COUNTS.items() for _ in range(count)
    )
    files.write_bytes(
        Path(output_path), "".join(json.dumps(record) + "\n" for record in records).encode()
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
