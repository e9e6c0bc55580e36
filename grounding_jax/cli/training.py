"""The `prepare`, `train` and `export` commands."""

import argparse
import contextlib
import logging
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from etils import epath

from grounding_jax.cli import jobs, options
from grounding_jax.config import loading as configs
from grounding_jax.errors import GroundingError
from grounding_jax.io import files, outputs

CONFIG_HELP = "a config file or a shipped config's name, with an optional :variant"
OVERRIDES_HELP = "--config.any.field=VALUE overrides a field of the config."

log = logging.getLogger(__name__)


def add_commands(commands: options.Subparsers) -> None:
    _add_prepare_command(commands)
    _add_train_command(commands)
    _add_export_command(commands)


def _add_prepare_command(commands: options.Subparsers) -> None:
    parser = options.add_command(
        commands, prepare, "Extract an annotation file's features into a dataset.", OVERRIDES_HELP
    )
    parser.add_argument("annotations", type=Path, metavar="ANNOTATIONS.jsonl")
    parser.add_argument("--config", required=True, help=CONFIG_HELP)
    parser.add_argument("--out", required=True, metavar="DATA")
    parser.add_argument(
        "--shard",
        type=_parse_shard,
        default=(0, 1),
        metavar="I/N",
        help="prepare part I of N, counted from 0",
    )
    options.add_batch_size_flag(parser)
    options.add_precision_flag(parser, None, "as features.bfloat16 says")


def prepare(args: Namespace) -> None:
    from grounding_jax.runtime.compilation import enable_compilation_cache
    from grounding_jax.runtime.precision import is_bfloat16

    precision_override = (
        {"features.bfloat16": is_bfloat16(args.precision)} if args.precision else {}
    )
    config = configs.resolve_config(args.config, args.overrides | precision_override)
    enable_compilation_cache()
    from grounding_jax.training.prepare import prepare_dataset

    with outputs.lock_directory(args.out, args.shard):
        prepare_dataset(args.annotations, config, epath.Path(args.out), args.shard, args.batch_size)


def _add_train_command(commands: options.Subparsers) -> None:
    parser = options.add_command(commands, train, "Train a model, or resume a run.", OVERRIDES_HELP)
    parser.add_argument("--config", help=f"{CONFIG_HELP} (default: the run's stored config)")
    add_data_flags(parser)
    parser.add_argument("--workdir", required=True, metavar="RUN")
    options.add_distributed_flags(parser)


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, action="append", help="may be repeated")
    parser.add_argument(
        "--weights",
        metavar="A,B",
        help="each dataset's fraction of the examples (default: proportional to its size)",
    )


def collect_overrides(args: Namespace) -> dict[str, Any]:
    """Returns the config overrides. `--weights` sets `train.weights`, so that the run stores it."""
    if args.weights is None:
        return args.overrides
    if "train.weights" in args.overrides:
        raise GroundingError("give only one of --weights and --config.train.weights")
    return args.overrides | {"train.weights": args.weights}


def train(args: Namespace) -> None:
    with jobs.join_hosts(args, contextlib.nullcontext(), handles_sigterm=True):
        from grounding_jax.training.api import train

        train(args.config, args.data, args.workdir, overrides=collect_overrides(args))


def _add_export_command(commands: options.Subparsers) -> None:
    parser = options.add_command(
        commands, export, "Write a run's best checkpoint as safetensors and JSON."
    )
    parser.add_argument("--model", required=True, metavar="RUN")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument(
        "--calibrate",
        action="append",
        metavar="DATA",
        help="calibrate the scores on this dataset's val split; may be repeated",
    )

    threshold_group = parser.add_mutually_exclusive_group()
    threshold_group.add_argument(
        "--threshold", type=float, metavar="T", help="store this threshold for `find`"
    )
    threshold_group.add_argument(
        "--choose-threshold",
        action="append",
        metavar="DATA",
        help="tune the threshold of `find` on this dataset's val split; may be repeated",
    )
    options.add_config_flag(parser)


def export(args: Namespace) -> None:
    from grounding_jax.runtime.compilation import enable_compilation_cache

    files.check_empty_directory(output_directory := epath.Path(args.out))
    trained_model = read_model(args.model)
    if args.threshold is not None:
        if not 0 < args.threshold < 1:
            raise GroundingError(f"--threshold must be between 0 and 1, not {args.threshold}")
        trained_model = trained_model.replace_metadata(threshold=args.threshold)
    if args.calibrate or args.choose_threshold:
        from grounding_jax.data.store import Dataset
        from grounding_jax.evaluation.calibration import calibrate_scores, tune_threshold

        enable_compilation_cache()
        for fit_on_datasets, directories in [
            (calibrate_scores, args.calibrate),
            (tune_threshold, args.choose_threshold),
        ]:
            trained_model = (
                fit_on_datasets(
                    trained_model, [Dataset(epath.Path(directory)) for directory in directories]
                )
                if directories
                else trained_model
            )
    trained_model.export_model(output_directory)


def read_model(model: str) -> Any:
    """Loads `model`, and warns if it is a run whose model code has changed."""
    from grounding_jax.models import storage

    trained_model = storage.load_trained_model(model)
    if trained_model.checkpoint:
        from grounding_jax.training.logs import history

        if code_changes := history.describe_code_changes(
            epath.Path(model), trained_model.spec.model_class
        ):
            log.warning("%s", code_changes)
    return trained_model


def parse_split_names(argument: str, known_splits: list[str]) -> list[str]:
    return [argument] if argument in known_splits else parse_name_list(argument) or [argument]


def parse_name_list(argument: str) -> list[str]:
    return list(dict.fromkeys(argument.replace(",", " ").split()))


def _parse_shard(value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", value)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{value!r} is not I/N, with I from 0 to N - 1")
    return int(match[1]), int(match[2])
