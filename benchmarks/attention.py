"""Measures how often DGA's node attention selects the objects of a two-hop `shapes` expression.

python -m benchmarks.attention SHAPES.jsonl SPLIT MODEL

A step attends to the region with its largest node weight. "chance" is the random baseline.
"""

import collections
import json
import sys
from pathlib import Path

import numpy as np

from data_prep import shapes
from grounding_jax.features import image, sources
from grounding_jax.features.scene import Query, Sentence
from grounding_jax.formats import annotations
from grounding_jax.inference.engine import Engine

_ROLES = ("anchor", "middle", "target")


def main(path: str, split: str, model: str) -> None:
    engine, rows_by_role = Engine(model), collections.defaultdict(list)
    for line in annotations.iter_lines(Path(path)):
        if (record := line.parse_record()).split != split:
            continue
        sources.clip_record(line, record, engine.config.features)
        [scene] = image.encode_scenes(
            engine.encoders, [sources.load_source(line, record, engine.config.features)]
        )
        for sentence_index, annotation in enumerate(record.sentences):
            if len(mentioned_regions := shapes.get_mentioned_regions(record, sentence_index)) < len(
                _ROLES
            ):
                continue
            sentence = Sentence.from_annotation(annotation)
            _, [trace] = engine.trace_query(Query(scene, sentence), 1)
            attended = [step.node_weights.argmax() for step in trace.steps]
            all_mentioned = sorted({region for group in mentioned_regions for region in group})
            for role, regions in zip(
                (*_ROLES, "any"), (*mentioned_regions, all_mentioned), strict=True
            ):
                chance_rate = len(regions) / len(trace.regions)
                rows_by_role[role].append([*np.isin(attended, regions), chance_rate])
    for role, rows in rows_by_role.items():
        *steps, chance_rate = np.mean(rows, 0).round(4).tolist()
        print(json.dumps({"role": role, "steps": steps, "chance": chance_rate, "count": len(rows)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
