"""Compares query latency with another checkout of the code, each with its shipped models.

python -m benchmarks.costs ANNOTATIONS.jsonl --checkout DIR [--precision float32]

It uses human-written expressions and real images, since the text determines the number of crops to
rerank. Each version runs in a separate process, and the two alternate image by image.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from PIL import Image

_WARM_UP_IMAGE_COUNT, _TIMED_IMAGE_COUNT = 8, 24
_WARM_UP_WORD_COUNTS = 1, 1, 2, 3, 5, 8, 13, 21  # Compiles every text length before timing.


def _run_worker(options: dict[str, str], class_names: list[str]) -> None:
    """Prints the latencies of each record on stdin. Uses only the API that all versions have."""
    from grounding_jax import Grounder

    grounder = Grounder.from_pretrained(**options)

    def time_call(function: Any, *arguments: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        return function(*arguments), time.perf_counter() - start

    blank_scene, warm_up_words = (
        grounder.encode(Image.new("RGB", (64, 64))),
        iter(class_names[::-1] * 2),
    )
    for word_count in _WARM_UP_WORD_COUNTS:
        grounder.ground(blank_scene, " ".join(itertools.islice(warm_up_words, word_count)))

    for record in map(json.loads, sys.stdin):
        scene, encode_seconds = time_call(grounder.encode, record["image"])
        first, *later = (
            time_call(grounder.ground, scene, sentence["text"])[1]
            for sentence in record["sentences"]
        )
        seconds = {
            "a new photo with one expression": [encode_seconds + first],
            "a further question": later,
            "a new photo with COCO's 80 names": [
                encode_seconds + time_call(grounder.find, scene, class_names)[1]
            ],
        }
        print(json.dumps(seconds), flush=True)


def _start_worker(checkout: Path, options: dict[str, str]) -> subprocess.Popen[str]:
    from grounding_jax.text.nouns import COCO_NOUNS

    command = sys.executable, "-P", __file__, "--worker", json.dumps([options, COCO_NOUNS])
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path, help="32 records or more, with absolute paths")
    parser.add_argument("--checkout", type=Path, required=True)
    parser.add_argument(
        "--precision", default="auto", help="of this version; the other has its default"
    )
    args = parser.parse_args()
    if not (args.checkout / "grounding_jax").is_dir():  # Python would import this version.
        parser.error(f"--checkout {args.checkout} has no grounding_jax directory")
    with (
        _start_worker(Path(__file__).parents[1], {"precision": args.precision}) as ours,
        _start_worker(args.checkout, {}) as baseline,
        args.annotations.open() as lines,
    ):
        timings: dict[Any, list[dict[str, list[float]]]] = {ours: [], baseline: []}
        for line in itertools.islice(lines, _WARM_UP_IMAGE_COUNT + _TIMED_IMAGE_COUNT):
            for worker, image_timings in timings.items():
                worker.stdin.write(line)
                image_timings.append(json.loads(worker.stdout.readline()))
    for job in timings[ours][0]:
        seconds, baseline_seconds = (
            statistics.mean(
                x for timing in image_timings[_WARM_UP_IMAGE_COUNT:] for x in timing[job]
            )
            for image_timings in timings.values()
        )
        ratio = seconds / baseline_seconds
        print(f"{job}: {seconds:.3f} s beside {baseline_seconds:.3f} s, {ratio:.2f} times")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        _run_worker(*json.loads(sys.argv[2]))
    else:
        main()
