"""Builds the argument parser from all commands, and parses `--config.FIELD` overrides.

Each command imports JAX only when it runs, to keep `--help` fast.
"""

import argparse
from collections.abc import Sequence

from grounding_jax.cli import (
    annotations,
    experiments,
    flags,
    labelling,
    parsers,
    queries,
    scoring,
    serving,
    training,
)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parses `arguments`, and collects each `--config.FIELD=VALUE` in the result's `overrides`."""
    parser = _build_parser()
    args, unknown_arguments = parser.parse_known_args(arguments)
    args.overrides = {}
    while unknown_arguments:
        flag, separator, value = unknown_arguments.pop(0).partition("=")
        if "config" not in args or not flag.startswith("--config."):
            parser.error(f"unrecognized argument: {flag}")
        if not separator and (not unknown_arguments or unknown_arguments[0].startswith("--")):
            parser.error(f"{flag} needs a value, as in {flag}=VALUE")
        value = value if separator else unknown_arguments.pop(0)
        args.overrides[flag.removeprefix("--config.")] = None if value == "None" else value
    return args


def _build_parser() -> argparse.ArgumentParser:
    parser = flags.StrictArgumentParser(
        prog="grounding-jax", description="Finds the boxes that a text refers to in an image."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command_module in (
        queries,
        labelling,
        serving,
        annotations,
        training,
        scoring,
        experiments,
        parsers,
    ):
        command_module.add_commands(commands)
    return parser
