"""The `predict` and `check` commands, which process an annotation file."""

from argparse import Namespace
from pathlib import Path

from grounding_jax.cli import jobs, options, reports
from grounding_jax.errors import GroundingError
from grounding_jax.io import outputs, ownership


def add_commands(commands: options.Subparsers) -> None:
    _add_predict_command(commands)
    _add_check_command(commands)


def _add_predict_command(commands: options.Subparsers) -> None:
    parser = options.add_command(commands, predict, "Ground every phrase of an annotation file.")
    parser.add_argument("annotations", type=Path, metavar="ANNOTATIONS.jsonl")
    parser.add_argument("--out", type=Path, required=True, metavar="RESULTS.jsonl")
    options.add_grounding_flags(parser)
    parser.add_argument("--coco", type=Path, metavar="OUT.json", help="also write COCO results")
    parser.add_argument(
        "--categories", type=Path, metavar="INSTANCES.json", help="where --coco finds category ids"
    )
    options.add_detector_flag(parser)
    options.add_config_flag(parser)
    options.add_batch_size_flag(parser)
    options.add_precision_flag(parser)
    options.add_distributed_flags(parser)


def predict(args: Namespace) -> None:
    from grounding_jax.runtime import hosts

    if args.categories and not args.coco:
        raise GroundingError("--categories needs --coco")
    from grounding_jax.formats import coco_results

    categories_path = (
        coco_results.get_categories_path(args.coco) if args.coco and not args.categories else None
    )
    with jobs.join_hosts(args, ownership.claim_outputs(args.out, args.coco, categories_path)):
        from grounding_jax.inference.predict import predict_annotations

        coco_ids = args.categories and coco_results.CocoIds(args.categories)
        settings = {"caption": args.caption, "top_k": args.top_k}
        failed_count = predict_annotations(
            args.annotations, args.out, jobs.make_engine_loader(args), **settings
        )
        if args.coco and hosts.is_first_host():
            coco_results.save_coco_results(args.out, args.coco, coco_ids)
    if failed_count:
        raise GroundingError(f"{failed_count:,} line(s) failed; {args.out} has their errors")


def _add_check_command(commands: options.Subparsers) -> None:
    parser = options.add_command(commands, check, "List every problem in an annotation file.")
    parser.add_argument("annotations", type=Path, metavar="ANNOTATIONS.jsonl")
    parser.add_argument("--sheet", type=Path, metavar="OUT.png", help="draw a sample of the boxes")


def check(args: Namespace) -> None:
    from grounding_jax.evaluation import audit
    from grounding_jax.visualization import contact_sheet, draw

    if args.sheet:
        draw.get_image_format(args.sheet)
    audit_report = audit.audit_annotations(args.annotations)
    if args.sheet:
        outputs.check_not_input(args.sheet)
    reports.print_audit_report(audit_report)
    if args.sheet and audit_report.sampled_records:
        draw.save_image(
            contact_sheet.render_contact_sheet(audit.build_sheet_cells(audit_report)), args.sheet
        )
    if audit_report.issues:
        raise GroundingError(f"{args.annotations}: has {len(audit_report.issues):,} problem(s)")
    if args.sheet and not audit_report.sampled_records:
        raise GroundingError(f"{args.annotations}: has no box to draw")
