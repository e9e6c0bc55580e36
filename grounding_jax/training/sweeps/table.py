"""Aggregates a sweep's results over seeds, and formats them as a text or Markdown table."""

import collections
import itertools
import re
import statistics
from collections.abc import Sequence
from typing import Any

from grounding_jax.training.sweeps.grid import Run
from grounding_jax.training.sweeps.sweep import RunResult

Summary = dict[str, Any]  # One row, as `sweep --json` prints it.
Cells = list[list[str]]  # The header, and then the rows.


def summarize_results(
    runs: Sequence[Run], results: Sequence[RunResult], split_names: Sequence[str]
) -> list[Summary]:
    """Returns one summary per row. Its top-level scores are those of the first split."""
    summaries = []
    for row, pairs in itertools.groupby(zip(runs, results, strict=True), lambda pair: pair[0].row):
        seed_results = [result for _, result in pairs]
        splits = {
            name: _aggregate_seeds([x.scores.get(name) for x in seed_results])
            for name in split_names
        }
        summaries.append(
            {
                "name": row.name,
                "config": row.source,
                "variant": row.variant,
                "grid": row.grid_values,
            }
            | {
                "parameters": next(
                    (x.parameter_count for x in seed_results if x.parameter_count), None
                )
            }
            | {**splits[split_names[0]], "splits": splits}
        )
    return summaries


def _aggregate_seeds(reports: list[dict[str, Any] | None]) -> dict[str, Any]:
    finished_reports = [report for report in reports if report]
    accuracies, subset_accuracies = (
        [report["accuracy"] for report in finished_reports],
        collections.defaultdict(list),
    )
    for report in finished_reports:
        boxes = report["boxes"] if len(report["boxes"]) > 1 else {}
        distractors = {"with_rivals": report["with_rivals"]} if report.get("with_rivals") else {}
        for name, subset in (boxes | distractors | report["categories"]).items():
            subset_accuracies[name].append(subset["accuracy"])
    return {
        "accuracies": [report and report["accuracy"] for report in reports],
        "mean": statistics.mean(accuracies) if accuracies else None,
        "std": statistics.stdev(accuracies) if len(accuracies) > 1 else None,
        "categories": {name: statistics.mean(values) for name, values in subset_accuracies.items()},
    }


def build_cells(summaries: Sequence[Summary], by_category: bool) -> Cells:
    def format_columns(row: Summary) -> dict[str, str]:
        parameter_cell = {"parameters": f"{row['parameters']:,}" if row["parameters"] else ""}
        if len(row["splits"]) > 1:
            return parameter_cell | {
                name: format_mean_and_std(split) for name, split in row["splits"].items()
            }
        by_seed = ", ".join(map(_format_percent, row["accuracies"]))
        return parameter_cell | {"accuracy": format_mean_and_std(row), "by seed": by_seed}

    category_names = list(
        {name: 0 for row in summaries for name in row["categories"] if by_category}
    )
    grid_fields = list(summaries[0]["grid"])
    first_header = "variant" if len({row["config"] for row in summaries}) == 1 else "config"
    return [
        [
            first_header,
            *grid_fields,
            *format_columns(summaries[0]),
            *(name.replace("_", " ") for name in category_names),
        ],
        *(
            [
                row["name"].removesuffix(
                    "".join(f" {field}={x}" for field, x in row["grid"].items())
                ),
                *map(str, row["grid"].values()),
                *format_columns(row).values(),
                *(_format_percent(row["categories"].get(name)) for name in category_names),
            ]
            for row in summaries
        ),
    ]


def format_mean_and_std(split: dict[str, Any]) -> str:
    deviation = "" if split["std"] is None else f" ± {_format_percent(split['std'])}"
    return _format_percent(split["mean"]) + deviation


def _format_percent(fraction: float | None) -> str:
    return "failed" if fraction is None else f"{100 * fraction:.1f}"


def escape_cells(cells: Cells) -> Cells:
    return [[re.sub(r"([|<>*`\[\]\\])", r"\\\1", cell) for cell in row] for row in cells]


def format_markdown(cells: Cells) -> str:
    header, *rows = cells
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
