"""Prints predictions and metric reports as tables on standard output."""

import collections
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import rich.console
import rich.table

# In characters. A longer name in the first column may be wrapped.
_COLUMN_GAP, _MAX_NAME_WIDTH = 2, 24

log = logging.getLogger(__name__)


def print_groundings(groundings: Sequence[Any]) -> None:
    if not groundings:
        log.info("no box reached the threshold")
        return
    rows = [
        (
            grounding.label,
            *(f"{coordinate:.1f}" for coordinate in grounding.box),
            f"{grounding.score:.2f}",
        )
        for grounding in groundings
    ]
    print_table(("phrase", "x1", "y1", "x2", "y2", "score"), rows)


def print_evaluation_report(report: dict[str, Any]) -> None:
    if "accuracy" in report:
        _print_accuracy_metrics(report)
    if "sets" in report:
        _print_set_metrics(report["sets"])
    if "detection" in report:
        print_detection_report(report["detection"])


def print_detection_report(report: dict[str, Any]) -> None:
    column_titles = {
        "ap": "AP",
        "ap50": "AP50",
        "precision": "precision",
        "recall": "recall",
        "f1": "F1",
    }

    def format_row(name: str, metrics: dict[str, Any]) -> tuple[str, ...]:
        threshold = f"{metrics['threshold']:g}" if "threshold" in metrics else ""
        return (
            name,
            *(_format_percent(metrics[key]) for key in column_titles),
            threshold,
            f"{metrics['objects']:,}",
        )

    rows = [
        format_row("all", report),
        *(format_row(f"  {name}", x) for name, x in report["classes"].items()),
    ]
    print_table(("class", *column_titles.values(), "threshold", "objects"), rows)


def print_fit_report(report: dict[str, Any]) -> None:
    """Prints the per-class metrics of `teach`, which are measured on held-out images."""
    column_titles = {
        "precision": "precision",
        "recall": "recall",
        "ap50": "AP50",
        "ceiling": "ceiling",
    }
    rows = [
        (
            name,
            f"{metrics['examples']:,}",
            metrics["goes_by"],
            f"{metrics['threshold']:g}",
            *(_format_percent(metrics.get(key)) for key in column_titles),
        )
        for name, metrics in report["classes"].items()
    ]
    print_table(("class", "boxes", "goes by", "threshold", *column_titles.values()), rows)


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def _print_set_metrics(report: dict[str, Any]) -> None:
    column_titles = {
        "exact": "exact",
        "f1": "F1",
        "absent_accuracy": "absent",
        "present_accuracy": "present",
    }

    def format_row(name: str, metrics: dict[str, Any]) -> tuple[str, ...]:
        percentages = (
            "" if metrics[key] is None else f"{100 * metrics[key]:.2f}" for key in column_titles
        )
        return name.replace("_", " "), *percentages, f"{metrics['count']:,}"

    rows = [
        format_row("all", report),
        *(format_row(f"  {name}", metrics) for name, metrics in report["categories"].items()),
    ]
    print_table((f"sets, from {report['threshold']:g}", *column_titles.values(), "phrases"), rows)


def _print_accuracy_metrics(report: dict[str, Any]) -> None:
    def format_row(name: str, fraction: float, count: int = report["count"]) -> tuple[str, ...]:
        return name, f"{100 * fraction:.2f}", f"{count:,}"

    rows = [format_row(f"accuracy ({report['protocol']})", report["accuracy"])]
    if report["protocol"] != "object":
        rows.append(format_row("accuracy (any box)", report["any_box_accuracy"]))
    rows += [format_row(f"recall at {k}", fraction) for k, fraction in report["recall"].items()]
    rows.append(format_row("ceiling", report["ceiling"]))
    rows.append(format_row("calibration error", report["calibration_error"]))
    subsets = [*report["boxes"].items()] if len(report["boxes"]) > 1 else []
    subsets += [("with rivals", report["with_rivals"])] if report["with_rivals"] else []
    for name, subset in [*subsets, *report["categories"].items()]:
        rows.append(format_row(f"  {name.replace('_', ' ')}", subset["accuracy"], subset["count"]))
    print_table((report["split"], "%", "phrases"), rows)


def print_parser_report(report: dict[str, Any]) -> None:
    metric_names = "f1", "precision", "recall"
    rows = [
        (task, *(f"{100 * metrics[name]:.2f}" for name in metric_names), f"{metrics['count']:,}")
        for task, metrics in report.items()
    ]
    print_table(("", *metric_names, "count"), rows)


def print_audit_report(report: Any) -> None:
    for issue in report.issues:
        print(issue.message.encode(errors="replace").decode())
    if issue_counts := collections.Counter(issue.category for issue in report.issues):
        print_table(
            ("\nproblems", "\ncount"),
            [(category, f"{count:,}") for category, count in issue_counts.most_common()],
        )
        print()
    count_names = "images", "sentences", "boxed phrases"
    rows = [
        (split, *(f"{counts[name]:,}" for name in count_names))
        for split, counts in report.split_counts.items()
    ]
    print_table(("sound records", *count_names), rows)
    for warning, count in (+report.warning_counts).items():
        print(f"warning: {count:,} {warning}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = rich.table.Table(box=None, pad_edge=False)
    table.add_column(header[0], overflow="fold")
    for name in header[1:]:
        table.add_column(name, justify="right", no_wrap=True)
    for row in (rows := list(rows)):
        table.add_row(*row)
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    # Let a wide table overflow the terminal, because rich would otherwise truncate its numbers.
    name_width, *value_widths = (
        max(map(len, column)) for column in zip(header, *rows, strict=True)
    )
    required_width = min(name_width, _MAX_NAME_WIDTH) + sum(
        width + _COLUMN_GAP for width in value_widths
    )
    console.width = max(console.width, required_width)
    console.print(table)
