"""Command line of the speed benchmarks. Each is the function of the same name in its module."""

import argparse
import importlib
import inspect
import json
import os
import sys
from pathlib import Path

from benchmarks.h100 import command as h100
from grounding_jax.runtime import allocator

_BENCHMARK_MODULES = {
    "dga_train": "training",
    "dign_train": "training",
    "loader": "loader",
    "encode": "inference",
    "follow_up": "inference",
    "cold_start": "inference",
    "scaling": "scaling",
    "batch_inference": "batches",
    "batch_labelling": "batches",
    "host": "host",
    "typing": "serving",
    "first_answer": "serving",
    "first_step": "first_step",
}
_FUNCTION_OPTIONS = ("batch_size", "images", "image_count", "checkout")


def _parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    def resolve_path(name: str) -> Path:
        return Path(name).resolve()

    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "name", choices=[*_BENCHMARK_MODULES, "h100"], help="the benchmark; comes before its flags"
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--batch-size", type=int, help="for *_train, batch_* and host")
    parser.add_argument("--images", type=resolve_path, help="for batch_* and host: JPEG files")
    parser.add_argument("--image-count", type=int, help="for batch_* and host")
    parser.add_argument(
        "--checkout", type=resolve_path, help="for first_*: another version to time"
    )
    parser.add_argument(
        "--random-weights",
        type=resolve_path,
        metavar="DIR",
        help="use encoders with random weights, which are written to DIR, and download nothing",
    )
    args = parser.parse_args()
    if args.name == "h100":
        parser.error("h100 must come before its flags")
    return parser, args


def main() -> None:
    if sys.argv[1:2] == ["h100"]:  # It times nothing, and parses its own flags.
        sys.exit(h100.main(sys.argv[2:]))
    parser, args = _parse_arguments()
    if _BENCHMARK_MODULES[args.name] in ("training", "loader", "batches", "host"):
        allocator.retain_freed_memory()  # As in `train` and `predict`. The peer also benefits.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peer needs the GPU too.
    module = importlib.import_module(f"benchmarks.{_BENCHMARK_MODULES[args.name]}")
    run_benchmark = getattr(module, args.name)
    parameters = inspect.signature(run_benchmark).parameters
    for name in _FUNCTION_OPTIONS:
        if getattr(args, name) is not None and name not in parameters:
            parser.error(f"{args.name} does not take --{name.replace('_', '-')}")
    result = {"name": args.name, **importlib.import_module("benchmarks.timing").get_machine_info()}
    if args.random_weights:
        importlib.import_module("benchmarks.random_weights").write_encoders(args.random_weights)
        os.chdir(args.random_weights)
        result["random_weights"] = True
    result |= run_benchmark(**{x: getattr(args, x) for x in _FUNCTION_OPTIONS if x in parameters})
    if args.json:
        print(json.dumps(result))
        return
    for name, value in result.items():
        print(f"{name:36} {value:.4g}" if isinstance(value, float) else f"{name:36} {value}")


if __name__ == "__main__":
    main()
