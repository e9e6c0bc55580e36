"""Measures accuracy for each type of query, and the faithfulness of the explanations.

python -m benchmarks.reasoning --data DATA --split val [--explanations] MODEL...

DATA is prepared from the output of `compose`, or of any converter, and may be repeated. Each metric
is a percentage and a count. `--explanations` uses the queries that have one anchor.
"""

import argparse
import collections
import dataclasses
import json
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from grounding_jax.data.store import Dataset, Split
from grounding_jax.evaluation.evaluator import Evaluator
from grounding_jax.evaluation.scoring import PhraseOutcome
from grounding_jax.features.scene import Query, Scene
from grounding_jax.inference.engine import Engine
from grounding_jax.models import storage
from grounding_jax.ops import boxes as box_ops
from grounding_jax.runtime.compilation import enable_compilation_cache
from grounding_jax.text.parser import parser

_MAX_TRACED_QUERIES = 300  # Each is a separate pass. This gives a standard error under 3 points.
_REQUEST_TYPES = {"question", "request"}


def _is_same_box(box: Sequence[float], other: Sequence[float]) -> bool:
    return bool(box_ops.iou(np.array(box), np.array(other)) >= box_ops.MATCH_IOU_THRESHOLD)


def _iter_categories(outcome: PhraseOutcome, parse: parser.Parse) -> Iterator[str]:
    phrase = outcome.phrase
    phrase_type, *other_types = phrase.types or ["written by people"]
    yield (
        "side as a request"
        if phrase_type == "side" and _REQUEST_TYPES & set(other_types)
        else phrase_type
    )
    if phrase_type in ("nearest", "farthest"):
        yield "nearest or farthest"
    if len(phrase.mentions or ()) > 1:
        yield "with an anchor"
    if not phrase.types and len(parse.decode_phrases()) > 1:
        yield "written by people, with a second thing"


def _remove_region(scene: Scene, region: int) -> Scene:
    """Returns `scene` without `region` and its duplicates, any of which could replace it."""
    kept_indices = np.flatnonzero(
        box_ops.iou(scene.regions.boxes[region], scene.regions.boxes) < 0.5
    )
    labels = [scene.labels[index] for index in kept_indices]
    return dataclasses.replace(
        scene, regions=scene.regions.take(kept_indices), labels=labels, crops={}
    )


def _measure_faithfulness(engine: Engine, queries: list[Query]) -> dict[str, list[bool]]:
    """Ablates the anchor step's top region and, as a control, another of the 12 best regions."""
    rng, outcomes, removals = np.random.default_rng(0), collections.defaultdict(list), []
    for index in rng.permutation(len(queries))[:_MAX_TRACED_QUERIES]:
        scene, sentence, _ = query = queries[index]
        [grounding], [trace] = engine.trace_query(query, 1)
        anchor = sentence.phrases[0].mentions[0].box
        top_regions = [step.node_weights.argmax() for step in trace.steps[:-1]]
        outcomes["an earlier step is on the anchor"].append(
            any(_is_same_box(trace.regions[top], anchor) for top in top_regions)
        )
        outcomes["the trace has two steps"].append(len(trace.steps) == 2)
        if not top_regions or _is_same_box(trace.regions[top_regions[-1]], grounding.box):
            continue
        excluded_boxes = (
            trace.regions[top_regions[-1]],
            trace.regions[trace.steps[-1].node_weights.argmax()],
        )
        control_regions = [
            region
            for region, box in enumerate(trace.regions[:12])
            if not any(_is_same_box(box, excluded) for excluded in excluded_boxes)
        ]
        for name, region in [
            ("that region", top_regions[-1]),
            ("another", rng.choice(control_regions)),
        ]:
            removals.append((name, grounding, Query(_remove_region(scene, region), sentence)))
    predictions = engine.ground_queries([query for *_, query in removals], 1)
    for (name, before, _), [after] in zip(removals, predictions, strict=True):
        outcomes[f"removing {name} changes the answer"].append(
            not _is_same_box(before.box, after.box)
        )
    return outcomes


def _measure_accuracy(model: str, split: Split) -> dict[str, list[bool]]:
    trained, outcomes, outcomes_by_category = (
        storage.load_trained_model(model),
        list[PhraseOutcome](),
        collections.defaultdict(list),
    )
    Evaluator(trained.spec, split)(trained.weights, outcomes.append)
    parses = parser.load_parser(parser.SHIPPED)([outcome.text for outcome in outcomes])
    for outcome, parse in zip(outcomes, parses, strict=True):
        for category in _iter_categories(outcome, parse):
            outcomes_by_category[category].append(outcome.is_correct)
    return dict(sorted(outcomes_by_category.items()))


def _get_one_hop_queries(split: Split) -> list[Query]:
    examples = [split[index] for index, _ in enumerate(split.iter_outlines())]
    queries = [
        Query(example.scene, sentence) for example in examples for sentence in example.sentences
    ]
    return [query for query in queries if len(query.sentence.phrases[0].mentions or ()) == 2]


def main() -> None:
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("models", nargs="+")
    argument_parser.add_argument("--data", action="append", required=True)
    argument_parser.add_argument("--split", default="val")
    argument_parser.add_argument("--explanations", action="store_true")
    args = argument_parser.parse_args()
    enable_compilation_cache()
    split = Split([Dataset(epath.Path(directory)) for directory in args.data], args.split)
    for model in args.models:
        outcomes = _measure_accuracy(model, split)
        if args.explanations:
            outcomes |= _measure_faithfulness(Engine(model), _get_one_hop_queries(split))
        metrics = {
            name: [round(100 * np.mean(values), 1), len(values)]
            for name, values in outcomes.items()
        }
        print(json.dumps({"model": model, **metrics}), flush=True)


if __name__ == "__main__":
    main()
