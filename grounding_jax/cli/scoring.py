"""The `evaluate` command, for a prepared dataset or a labelling tool's export."""

import contextlib
import json
import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from etils import epath

from grounding_jax.cli import jobs, options, reports, training
from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.io import outputs, validation

Reports = list[dict[str, Any]]  # One for each split.

log = logging.getLogger(__name__)


def add_commands(commands: options.Subparsers) -> None:
    parser = options.add_command(commands, evaluate, "Score a model on one split or several.")
    parser.add_argument("--model", required=True, metavar="M", help=options.MODEL_HELP)
    parser.add_argument(
        "--data",
        required=True,
        help="a prepared dataset, or, to score detection, any source that `teach` accepts",
    )
    parser.add_argument(
        "--split", metavar="A,B", help="for an export, the default is all held-out splits"
    )
    options.add_images_flag(parser)
    options.add_class_flag(parser, "score only these classes of an export (default: all, by name)")
    options.add_tile_flag(parser)
    parser.add_argument("--sets", action="store_true", help="also score the results of `find`")
    parser.add_argument("--threshold", type=float, metavar="T", help="the minimum score for `find`")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--report", type=Path, metavar="OUT.html", help="write an HTML error analysis"
    )
    options.add_config_flag(parser)
    options.add_distributed_flags(parser)


def evaluate(args: Namespace) -> None:
    from grounding_jax.runtime import hosts

    if args.report and (args.distributed or args.coordinator):
        raise GroundingError("--report needs all predictions on one host; run it on one")
    if args.report and args.report.suffix.lower() not in (".html", ".htm"):
        raise GroundingError(f"{args.report}: a report's name must end in .html")
    with jobs.join_hosts(args, contextlib.nullcontext()):
        from grounding_jax.inference.engine import check_threshold

        check_threshold(args.threshold)
        split_reports = (
            _evaluate_annotation_export(args)
            if _is_annotation_export(args.data)
            else _evaluate_prepared_dataset(args)
        )
    if hosts.is_first_host() and args.json:
        print(json.dumps(split_reports if len(split_reports) > 1 else split_reports[0]))
    elif hosts.is_first_host():
        for index, report in enumerate(split_reports):
            if index:
                print()
            # Only the accuracy table has the split's name as its title.
            if len(split_reports) > 1 and "accuracy" not in report:
                print(report["split"])
            reports.print_evaluation_report(report)


def _is_annotation_export(data: str) -> bool:
    from grounding_jax.formats import loading

    return not outputs.is_remote(data) and loading.is_annotation_export(Path(data))


def _evaluate_prepared_dataset(args: Namespace) -> Reports:
    from grounding_jax.data.store import Dataset
    from grounding_jax.evaluation.evaluator import evaluate_splits
    from grounding_jax.evaluation.report import ErrorReport

    trained_model, error_report = training.read_model(args.model), ErrorReport()
    dataset = Dataset(epath.Path(args.data))
    for flag, value in {"images": args.images, "class": args.classes, "tile": args.tile}.items():
        if value:
            raise GroundingError(f"{args.data}: is prepared already, so omit --{flag}")
    if not args.split:
        raise GroundingError(f"{args.data}: name a --split, of {', '.join(dataset.splits)}")
    splits = _resolve_splits(args, dataset.splits)
    on_outcome = args.report and error_report.add_outcome
    split_reports = evaluate_splits(
        trained_model, dataset, splits, on_outcome, sets=args.sets, threshold=args.threshold
    )
    if args.report:
        error_report.write_html(
            args.report,
            split_reports[0],
            **_get_report_titles(args),
            prepared_at=dataset.prepared_at,
        )
    return split_reports


def _evaluate_annotation_export(args: Namespace) -> Reports:
    from grounding_jax.evaluation import detection, detection_report
    from grounding_jax.few_shot import labelled_images
    from grounding_jax.inference.class_queries import parse_class_phrases
    from grounding_jax.inference.engine import Engine

    if args.distributed or args.coordinator:
        raise GroundingError(f"{args.data}: an export is scored on one host")
    images = labelled_images.load_ground_truth(Path(args.data), args.images, require_boxes=False)
    known_splits = sorted({image.split for image in images})
    held_out_splits = [split for split in known_splits if split != "train"] or known_splits
    splits = (
        _resolve_splits(args, known_splits)
        if args.split
        else held_out_splits[: 1 if args.report else None]
    )
    for split in (split for split in splits if split not in known_splits):
        raise GroundingError(
            f"{args.data}: no split {split!r}{validation.format_suggestion(split, known_splits)}"
        )
    requested_classes = dict(parse_class_phrases(args.classes)) if args.classes else {}
    engine, split_reports = Engine(args.model, captions=False), []
    with prefix_errors(args.data):
        class_phrases = detection.resolve_classes(
            engine, images, labelled_images.read_categories(Path(args.data)), requested_classes
        )
    for split in splits:
        split_images = detection.exclude_training_images(
            engine, [x for x in images if x.split == split]
        )
        log.info("scoring the %d images of %s", len(split_images), split)
        report, image_detections = detection.evaluate_detection(
            engine, split_images, class_phrases, args.threshold, tile=args.tile
        )
        split_reports.append({"detection": report, "split": split})
        if args.report:
            detection_report.write_report(
                args.report,
                split_reports[0],
                split_images,
                image_detections,
                **_get_report_titles(args),
                has_splits=len(known_splits) > 1,
            )
    return split_reports


def _resolve_splits(args: Namespace, known_splits: list[str]) -> list[str]:
    splits = training.parse_split_names(args.split, known_splits)
    if args.report and len(splits) > 1:
        raise GroundingError("--report shows one split; name only one")
    return splits


def _get_report_titles(args: Namespace) -> dict[str, str]:
    return {"model": Path(args.model).name, "data": Path(args.data).name}
