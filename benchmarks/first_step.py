"""Measures the time to the first training step, with an empty compilation cache."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import timing

_ROOT = Path(__file__).parents[1]
_CONFIG = "dga_shapes"  # The config of `make shapes`. It needs no encoder.
_IMAGE_COUNT = 60  # Enough for a full batch. More would add data loading to the time.


def first_step(checkout: Path | None) -> dict[str, Any]:
    """Times a whole run of one step, with its checkpoint and no validation."""
    with tempfile.TemporaryDirectory() as name:
        scratch_directory = Path(name)
        annotation_path, data_directory = (
            scratch_directory / "shapes.jsonl",
            scratch_directory / "data",
        )

        def run_python(*arguments: object, cache: str = "unused") -> None:
            environment = os.environ | {"GROUNDING_JAX_CACHE": str(scratch_directory / cache)}
            command = [sys.executable, *map(str, arguments)]
            subprocess.run(
                command, cwd=checkout or _ROOT, env=environment, stdout=sys.stderr, check=True
            )

        def time_training(run_name: str) -> float:
            flags = "--config", _CONFIG, "--config.train.steps=1", "--data", data_directory
            command = "launch.py", "train", *flags, "--workdir", scratch_directory / run_name
            return timing.measure_seconds(lambda: run_python(*command, cache="cache"))

        run_python("-m", "data_prep", "shapes", "--count", _IMAGE_COUNT, "--out", annotation_path)
        records = map(json.loads, annotation_path.read_text().splitlines())
        annotation_path.write_text(
            "".join(json.dumps(record | {"split": "train"}) + "\n" for record in records)
        )
        run_python(
            "launch.py", "prepare", annotation_path, "--config", _CONFIG, "--out", data_directory
        )
        return {
            "seconds": time_training("first"),
            "seconds_with_a_full_cache": time_training("second"),
        }
