"""Command registration, and the flags that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL_HELP = (
    "a run, an exported directory, a Hugging Face repo, dign, dga, "
    "or zero-shot for the detector alone"
)
DEFAULT_MODEL_HELP = f"{MODEL_HELP} (default: dga for an expression, dign for a caption)"
_MAX_BATCH_SIZE = 4096  # In images. A host keeps several batches of decoded images in memory.

type Subparsers = argparse._SubParsersAction[Any]


def add_command(
    commands: Subparsers,
    handler: Callable[[argparse.Namespace], bool | None],
    summary: str,
    epilog: str | None = None,
) -> argparse.ArgumentParser:
    """Adds a command named after `handler`, which returns False if SIGTERM stopped it."""
    name = handler.__name__.replace("_", "-")
    parser = commands.add_parser(
        name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
    )
    parser.set_defaults(run=handler)
    return parser


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        dest="registers",
        action="append",
        metavar="FILE.py",
        help="for a custom model or encoder, the config file that registers it",
    )


def add_detector_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--detector",
        metavar="NAME",
        help="a Hugging Face detector, as a repo or a directory, whose boxes become the candidates",
    )


def add_images_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--images", type=Path, metavar="DIR", help="an export's images (default: those beside it)"
    )


def add_class_flag(parser: argparse.ArgumentParser, description: str) -> None:
    parser.add_argument(
        "--class",
        dest="classes",
        type=_parse_class,
        action="append",
        metavar="NAME[=PHRASE]",
        help=f"may be repeated; {description}",
    )


def _parse_class(value: str) -> tuple[str, str | None]:
    name, separator, phrase = value.partition("=")
    return name, phrase if separator else None


def add_tile_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tile",
        action=argparse.BooleanOptionalAction,
        help="also detect on tiles (default: where a first pass finds many small objects)",
    )


def add_batch_size_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch-size",
        type=_parse_batch_size,
        metavar="N",
        help="images per batch on each host (default: what fits in memory)",
    )


def add_grounding_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--caption",
        action="store_true",
        help="ground each phrase of the text; [square brackets] mark them explicitly",
    )
    parser.add_argument("--model", metavar="M", help=DEFAULT_MODEL_HELP)
    parser.add_argument("--top-k", type=int, default=1, metavar="N", help="boxes for each phrase")


def add_detection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="M", help=f"{MODEL_HELP} (default: dga)")
    parser.add_argument(
        "--threshold",
        action=_ThresholdsAction,
        metavar="[CLASS=]T",
        help="the minimum score, for one class or for all others (default: the model's threshold)",
    )
    add_tile_flag(parser)
    parser.add_argument("--masks", action="store_true", help="give each box a mask, with SAM")


def add_precision_flag(
    parser: argparse.ArgumentParser,
    default: str | None = "auto",
    default_description: str = "bfloat16 where the hardware has it",
) -> None:
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=["auto", "float32", "bfloat16"],
        default=default,
        help=f"of matrix products (default: {default_description})",
    )


def add_distributed_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts, each running this command")
    group.add_argument(
        "--distributed",
        action="store_true",
        help="discover the other hosts: on a TPU pod or under SLURM",
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or name process 0's address,")
    group.add_argument("--processes", type=int, metavar="N", help="the number of processes,")
    group.add_argument("--process-index", type=int, metavar="I", help="and this one's, from 0")


class _ThresholdsAction(argparse.Action):
    """Collects thresholds by class name. The key None holds the threshold of all other classes."""

    def __call__(
        self, parser: Any, namespace: Any, value: Any, option_string: str | None = None
    ) -> None:
        name, separator, number = value.rpartition("=")
        key, thresholds = name.strip() if separator else None, getattr(namespace, self.dest) or {}
        try:
            threshold = float(number)
        except ValueError:
            raise argparse.ArgumentError(self, f"{value!r} is not T or CLASS=T") from None
        if key in thresholds and thresholds[key] != threshold:
            detail = f" for {key!r}" if separator else "; write CLASS=T for one class's"
            raise argparse.ArgumentError(self, f"is given twice{detail}")
        setattr(namespace, self.dest, thresholds | {key: threshold})


def _parse_batch_size(value: str) -> int:
    if not value.isdecimal() or not 0 < int(value) <= _MAX_BATCH_SIZE:
        raise argparse.ArgumentTypeError(f"{value!r} is not a number from 1 to {_MAX_BATCH_SIZE:,}")
    return int(value)
