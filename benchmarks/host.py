"""The host's CPU time in `predict` and `label`, with a simulated device that takes no time."""

import functools
import gc
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.replay import ProgramReplay
from benchmarks.workloads import Workload
from grounding_jax.inference.engine import Engine

_DEFAULT_BATCH_SIZE = 16  # One batch really runs. An H100's batch of 64 takes a CPU minutes.
_DEFAULT_IMAGE_COUNT = 2048
_ROUNDS = 3
_COMMANDS = {"predict": Workload.run_predict, "label": Workload.run_label}


def host(
    batch_size: int | None = None,
    images: Path | None = None,
    image_count: int | None = None,
    replay: ProgramReplay | None = None,
) -> dict[str, Any]:
    """Runs both commands with the default models, on the code path of an accelerator.

    The times cover a whole command except for loading the models, and are medians over rounds.
    """
    batch_size, image_count = batch_size or _DEFAULT_BATCH_SIZE, image_count or _DEFAULT_IMAGE_COUNT
    replay, results = replay or ProgramReplay(), dict[str, Any]()
    gc.set_threshold(100_000)  # As the command line does.
    with tempfile.TemporaryDirectory() as name, replay.patch_programs():
        engine = Engine(None, batch_size=batch_size)
        first_batch = Workload.create(Path(name, "first"), batch_size, images)
        workload = Workload.create(Path(name, "all"), image_count, images)
        is_recording = replay.is_recording
        for command, run_command in _COMMANDS.items():
            replay.is_recording = is_recording
            run_command(first_batch, engine)
            replay.is_recording = False
            run_workload = functools.partial(run_command, workload, engine)
            with replay.count_traffic() as traffic:
                run_workload()
            measurements = _measure_rounds(run_workload, workload, replay)
            measurements |= {
                f"{key}_per_batch": total * batch_size / image_count
                for key, total in traffic.items()
            }
            results |= {f"{command}_{key}": value for key, value in measurements.items()}
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_gigabytes = max_rss / (1e9 if sys.platform == "darwin" else 1e6)
    sizes = {"batch_size": batch_size, "image_count": image_count}
    return sizes | results | {"peak_gigabytes": peak_gigabytes}


def _measure_rounds(
    run_workload: Callable[[], None], workload: Workload, replay: ProgramReplay
) -> dict[str, float]:
    """Alternates the workload with bare decoding. A round in which a program ran is repeated."""

    def decode_images() -> None:
        for path, _ in workload.queries:
            with Image.open(path) as image:
                image.load()

    rounds, scale = list[dict[str, float]](), 1000 / len(workload.queries)
    while len(rounds) < _ROUNDS:
        workload.remove_outputs()
        execution_count = replay.execution_count
        decoding_seconds, _ = _measure_cpu_seconds(decode_images)
        seconds, main_thread_seconds = _measure_cpu_seconds(run_workload)
        if replay.execution_count == execution_count:
            rounds.append(
                {
                    "over_decoding": seconds / decoding_seconds,
                    "decoding_ms": scale * decoding_seconds,
                    "cpu_ms": scale * seconds,
                    "main_thread_ms": scale * main_thread_seconds,
                }
            )
    return {key: statistics.median(values[key] for values in rounds) for key in rounds[0]}


def _measure_cpu_seconds(workload: Callable[[], None]) -> tuple[float, float]:
    """Returns the CPU time of all threads, and that of the calling thread."""
    process_start, thread_start = time.process_time(), time.thread_time()
    workload()
    return time.process_time() - process_start, time.thread_time() - thread_start
