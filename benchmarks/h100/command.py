"""The flags and the output of `python -m benchmarks h100`."""

import argparse
import json
import logging
import os
from collections.abc import Sequence

from grounding_jax.io import console

_MODELS = ["dga", "dign", "dga_paper", "dign_paper"]
_PROGRAMS = ["inference", "training"]

log = logging.getLogger("grounding_jax.benchmarks")


def main(arguments: Sequence[str]) -> int:
    """Returns 1 if a program does not fit in memory or has an unexpected collective, or else 0."""
    parser = _build_parser()
    args, unknown_arguments = parser.parse_known_args(arguments)
    overrides = {}
    for flag, equals, value in (argument.partition("=") for argument in unknown_arguments):
        if not (flag.startswith("--config.") and equals):
            parser.error(f"unrecognized argument: {flag}")
        overrides[flag.removeprefix("--config.")] = None if value == "None" else value

    os.environ["JAX_PLATFORMS"] = "cpu"  # Only the compiler is needed, even if there is a GPU.
    from benchmarks.h100 import report

    def print_report() -> int:
        violations = []
        for row in report.iter_rows(
            args.config, overrides, args.program, args.devices, args.batch_size, args.words
        ):
            print(json.dumps(row) if args.json else _format_row(row), flush=True)
            violations += report.find_violations(row)
        for violation in violations:
            log.error("%s", violation)
        return int(bool(violations))

    return console.run_command(print_report)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks h100",
        description="Compiles for H100s without one, and counts launches, collectives and memory.",
        epilog="--config.any.field=VALUE overrides a field of the configs.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", nargs="+", default=_MODELS, help="names or files")
    parser.add_argument("--program", nargs="+", choices=_PROGRAMS, default=_PROGRAMS)
    parser.add_argument(
        "--devices", nargs="+", type=_parse_positive_int, default=[1, 8], metavar="N"
    )
    parser.add_argument(
        "--batch-size",
        type=_parse_positive_int,
        metavar="N",
        help="images, or a step's sentences, over all devices (default: as the commands choose)",
    )
    parser.add_argument(
        "--words", type=_parse_positive_int, default=16, metavar="N", help="in each text"
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each program")
    return parser


def _parse_positive_int(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {value!r}")
    return int(value)


def _format_row(row: dict) -> str:
    collectives = ", ".join(f"{count} {opcode}" for opcode, count in row["collectives"].items())
    return (
        f"{row['config']}, {row['program']} on {row['devices']}, batch of {row['batch_size']}: "
        f"{row['launches']} launches, {collectives or 'no collective'}, "
        f"{row['gigabytes']:.1f} GB a device ({'fits' if row['fits'] else 'does not fit'}), "
        f"an estimated {row['estimated_milliseconds']:.3g} ms"
    )
