"""The `label` and `teach` commands: auto-labelling images, and few-shot fitting on labels."""

import json
import logging
from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from etils import epath

from grounding_jax.cli import jobs, options, reports
from grounding_jax.errors import GroundingError
from grounding_jax.io import files, outputs

log = logging.getLogger(__name__)


def add_commands(commands: options.Subparsers) -> None:
    _add_label_command(commands)
    _add_teach_command(commands)


def _add_label_command(commands: options.Subparsers) -> None:
    parser = options.add_command(
        commands, label, "Turn a directory of images into a labelled dataset."
    )
    parser.add_argument("folder", type=Path, help="a directory of images, searched recursively")
    options.add_class_flag(
        parser, "ids follow this order (default: the classes and ids of --model)"
    )
    parser.add_argument("--format", type=str.lower, required=True, choices=["coco", "yolo", "voc"])
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--val",
        type=float,
        metavar="FRACTION",
        help="hold out this fraction of the images (default: 0.2 for yolo, otherwise none)",
    )
    parser.add_argument(
        "--most",
        type=_parse_positive_int,
        metavar="N",
        help="keep the N images that are most worth correcting",
    )
    parser.add_argument(
        "--from",
        dest="earlier",
        type=Path,
        metavar="DIR",
        help="reuse the boxes of this earlier --out, without running the model again",
    )
    options.add_detection_flags(parser)
    options.add_detector_flag(parser)
    options.add_config_flag(parser)
    options.add_batch_size_flag(parser)
    options.add_precision_flag(parser)
    options.add_distributed_flags(parser)


def label(args: Namespace) -> None:
    inference_flags = {
        "class": args.classes,
        "model": args.model,
        "detector": args.detector,
        "tile": args.tile,
        "masks": args.masks,
    }
    for flag in (flag for flag, value in inference_flags.items() if value and args.earlier):
        raise GroundingError(f"--{flag} needs to run the model on the images, so omit --from")
    with jobs.join_hosts(args, outputs.lock_directory(args.out)):
        from grounding_jax.inference.labelling import job

        settings = job.LabellingOptions(
            *(getattr(args, name) for name in job.LabellingOptions._fields)
        )
        if args.earlier:
            job.relabel_from_candidates(args.folder, args.earlier, args.out, settings)
        else:
            job.label_directory(
                args.folder, args.out, settings, jobs.make_engine_loader(args, captions=False)
            )


def _add_teach_command(commands: options.Subparsers) -> None:
    parser = options.add_command(
        commands, teach, "Teach a model your classes from labelled images."
    )
    parser.add_argument(
        "source", type=Path, help="a COCO file, a YOLO or VOC directory, or an annotation file"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="MODEL", help="a new directory")
    options.add_images_flag(parser)
    options.add_class_flag(
        parser, "teach only these classes, each described by PHRASE (default: all, by name)"
    )
    parser.add_argument(
        "--model", metavar="M", help="the model to teach (default: the shipped model)"
    )
    parser.add_argument(
        "--replace",
        action="store_true",
        help="refit classes that --model has from these images only, without their earlier ones",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    options.add_detector_flag(parser)
    options.add_config_flag(parser)
    options.add_batch_size_flag(parser)
    options.add_precision_flag(parser)


def teach(args: Namespace) -> None:
    from grounding_jax.few_shot import fitting, labelled_images
    from grounding_jax.few_shot.plan import FitPlan
    from grounding_jax.inference import class_queries
    from grounding_jax.inference.detection import ObjectDetector

    files.check_empty_directory(output_directory := epath.Path(args.out))
    class_phrases = dict(class_queries.parse_class_phrases(args.classes)) if args.classes else {}
    training_images = labelled_images.select_training_images(
        labelled_images.load_ground_truth(args.source, args.images)
    )
    plan = FitPlan.from_images(
        training_images, class_phrases, labelled_images.read_categories(args.source)
    )
    engine = jobs.make_engine_loader(args)()
    if not args.replace:
        engine.custom_detector.custom_classes.check_no_examples_lost(
            plan.class_names, plan.image_digests, "--replace"
        )
    fit_result = fitting.fit_custom_classes(ObjectDetector(engine), plan)
    engine.with_custom_classes(
        engine.custom_detector.custom_classes.merge_classes(fit_result.custom_classes)
    ).export_model(output_directory)
    if args.json:
        print(json.dumps(fit_result.report))
    else:
        reports.print_fit_report(fit_result.report)
    log.info(
        "taught %d classes from %d images; the model is %s",
        len(plan.class_names),
        len(plan.images),
        output_directory,
    )


def _parse_positive_int(value: str) -> int:
    if not value.isdecimal() or not int(value):
        raise ArgumentTypeError(f"{value!r} is not a positive integer")
    return int(value)
