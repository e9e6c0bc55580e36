"""Time and peak memory of `prepare`, `train` and `predict`, for n records and for ten times n."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[1]
_RECORD_COUNTS = (100, 2_000, 20_000)  # The first shows the start-up cost.


def _measure_process(*arguments: object) -> tuple[float, float]:
    """Runs Python with `arguments`, and returns its seconds and its peak memory in gigabytes."""
    with tempfile.TemporaryDirectory() as cache:  # Every size compiles the same programs.
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=_ROOT,
            env=os.environ | {"GROUNDING_JAX_CACHE": cache},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"failed: {arguments}")
    return seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def scaling() -> dict[str, Any]:
    """Runs on `shapes` with labels and boxes, so that no encoder's linear cost hides ours."""
    results: dict[str, Any] = {"records": _RECORD_COUNTS}
    with tempfile.TemporaryDirectory() as scratch_directory:
        source_path = Path(scratch_directory, "all.jsonl")
        _measure_process(
            "-m", "data_prep", "shapes", "--out", source_path, "--count", _RECORD_COUNTS[1]
        )
        lines = [
            line for line in source_path.read_text().splitlines(True) if '"split":"train"' in line
        ]
        for count in _RECORD_COUNTS:
            path, data_directory, run_directory, output_path = (
                Path(scratch_directory, f"{name}{count}")
                for name in ("lines", "data", "run", "out")
            )
            path.write_text("".join(lines[i % len(lines)] for i in range(count)))
            config = "--config", "dga_shapes", "--config.train.epochs=1"
            for command in [
                ("prepare", path, *config, "--out", data_directory),
                ("train", *config, "--data", data_directory, "--workdir", run_directory),
                ("predict", path, "--model", run_directory, "--out", output_path),
            ]:
                seconds, gigabytes = _measure_process("launch.py", *command)
                results.setdefault(f"{command[0]}_seconds", []).append(round(seconds, 1))
                results.setdefault(f"{command[0]}_gigabytes", []).append(round(gigabytes, 2))
    return results
