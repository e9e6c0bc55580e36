"""The `sweep` and `reproduce` commands, which train and compare many runs."""

import argparse
import contextlib
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from etils import epath

from grounding_jax.cli import jobs, options, training
from grounding_jax.cli.reports import print_table
from grounding_jax.config import loading as configs
from grounding_jax.errors import GroundingError
from grounding_jax.io import validation


def add_commands(commands: options.Subparsers) -> None:
    _add_sweep_command(commands)
    _add_reproduce_command(commands)


def _add_sweep_command(commands: options.Subparsers) -> None:
    summary = "Train and score configs, their variants and a grid, over seeds."
    parser = options.add_command(commands, sweep, summary, training.OVERRIDES_HELP)
    parser.add_argument(
        "--config", required=True, metavar="A,B", help=f"each {training.CONFIG_HELP}"
    )
    parser.add_argument(
        "--variants",
        metavar="A,B",
        help="default: all variants of a single config, or only base for several configs",
    )
    parser.add_argument(
        "--grid",
        action="append",
        default=[],
        type=_parse_grid_axis,
        metavar="FIELD=A,B",
        help="values of a field to try; may be repeated",
    )
    parser.add_argument("--seeds", type=int, default=3, metavar="N")
    training.add_data_flags(parser)
    parser.add_argument("--workdir", required=True, metavar="DIR")
    parser.add_argument("--split", default="val", metavar="A,B", help="the splits to score")
    parser.add_argument(
        "--index", type=int, metavar="I", help="execute only this run, counted from 0"
    )
    parser.add_argument("--by-category", action="store_true", help="add a column for each category")
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print JSON")
    output_format.add_argument("--markdown", action="store_true", help="print Markdown")
    options.add_distributed_flags(parser)


def sweep(args: Namespace) -> None:
    if len(grid_axes := dict(args.grid)) < len(args.grid):
        raise GroundingError("--grid names one field twice")
    with jobs.join_hosts(args, contextlib.nullcontext(), handles_sigterm=True):
        from grounding_jax.data.store import Dataset
        from grounding_jax.runtime import hosts
        from grounding_jax.training.sweeps import grid, sweep, table

        config_names, variants = (
            parse_config_names(args.config),
            training.parse_name_list(args.variants or ""),
        )
        overrides, workdir = training.collect_overrides(args), epath.Path(args.workdir)
        runs = grid.plan_runs(config_names, variants, grid_axes, args.seeds, overrides, workdir)
        if args.index is not None and not 0 <= args.index < len(runs):
            raise GroundingError(f"--index must be from 0 to {len(runs) - 1}")
        runs = runs if args.index is None else [runs[args.index]]
        datasets = [Dataset(epath.Path(directory)) for directory in args.data]
        splits = training.parse_split_names(args.split, datasets[0].splits)
        results = sweep.run_sweep(runs, datasets, splits)
    summaries = table.summarize_results(runs, results, splits)
    cells = table.build_cells(summaries, args.by_category)
    if hosts.is_first_host() and (args.json or args.markdown):
        print(
            json.dumps(summaries) if args.json else table.format_markdown(table.escape_cells(cells))
        )
    elif hosts.is_first_host():
        print_table(cells[0], cells[1:])
    _check_runs_finished(results)


def _add_reproduce_command(commands: options.Subparsers) -> None:
    summary = "Run a table of the papers' ablations, and check it against the expected results."
    parser = options.add_command(commands, reproduce, summary, training.OVERRIDES_HELP)
    parser.add_argument("table", metavar="TABLE", help="such as dga_refcoco or dign_flickr30k")
    parser.add_argument("--variants", metavar="A,B", help="default: the rows with expected results")
    parser.add_argument(
        "--seeds", type=int, metavar="N", help="default: as many as for the expected results"
    )
    parser.add_argument("--data", required=True)
    parser.add_argument("--workdir", required=True, metavar="DIR")
    parser.add_argument(
        "--expected", type=Path, metavar="FILE.toml", help="custom tables of expected results"
    )
    parser.set_defaults(config=None)  # Enables overrides. The table names the config.
    options.add_distributed_flags(parser)


def reproduce(args: Namespace) -> None:
    with jobs.join_hosts(args, contextlib.nullcontext(), handles_sigterm=True):
        from grounding_jax.data.store import Dataset
        from grounding_jax.runtime import hosts
        from grounding_jax.training.sweeps import expected, grid, sweep, table

        expected_table = _lookup_by_name(
            expected.load_expected_tables(args.expected or expected.EXPECTED_RESULTS_PATH),
            args.table,
            "table",
        )
        variants = (
            training.parse_name_list(args.variants or "")
            or expected_table.measured_variants
            or [*expected_table.rows]
        )
        for variant in variants:
            _lookup_by_name(expected_table.rows, variant, "row")
        expected_table.validate_dataset(dataset := Dataset(epath.Path(args.data)))
        seed_count = expected_table.seeds if args.seeds is None else args.seeds
        workdir, overrides = epath.Path(args.workdir), dict(expected_table.overrides)
        if "train.steps" in args.overrides:  # The table's epochs would be rejected as ineffective.
            overrides.pop("train.epochs", None)
        overrides |= args.overrides
        runs = grid.plan_runs([expected_table.config], variants, {}, seed_count, overrides, workdir)
        results = sweep.run_sweep(runs, [dataset], expected_table.splits)
    comparisons = expected.compare_results(
        expected_table, table.summarize_results(runs, results, expected_table.splits)
    )
    if hosts.is_first_host():
        header = "variant", "split", "found", "expected", "within", "verdict"
        print_table(
            header,
            [
                (
                    x.variant,
                    x.split,
                    *map(_format_score, (x.actual, x.expected, x.tolerance)),
                    x.status,
                )
                for x in comparisons
            ],
        )
    _check_runs_finished(results)
    if mismatch_count := sum(comparison.status.startswith("too") for comparison in comparisons):
        raise GroundingError(
            f"{mismatch_count} of {len(comparisons)} results are outside the tolerance"
        )


def parse_config_names(argument: str) -> list[str]:
    """Splits `argument` at commas, unless it names an existing file, whose name may have one."""
    if Path(configs.split_variant(argument)[0]).is_file():
        return [argument]
    return [name.strip() for name in argument.split(",") if name.strip()] or [argument]


def _check_runs_finished(results: list[Any]) -> None:
    if failed_count := sum(not result.scores for result in results):
        raise GroundingError(f"{failed_count} of {len(results)} runs failed; the warnings say why")


def _lookup_by_name(entries: dict[str, Any], name: str, entry_type: str) -> Any:
    if name not in entries:
        raise GroundingError(
            f"no {entry_type} is named {name!r}{validation.format_suggestion(name, entries)}"
        )
    return entries[name]


def _format_score(score: float | None) -> str:
    return "" if score is None else f"{score:.1f}"


def _parse_grid_axis(argument: str) -> tuple[str, list[str | None]]:
    field, separator, value_list = argument.partition("=")
    values = [value.strip() for value in value_list.split(",")]
    if not (field and separator and all(values)):
        raise argparse.ArgumentTypeError(f"{argument!r} is not FIELD=A,B")
    return field.removeprefix("config."), [None if x == "None" else x for x in values]
