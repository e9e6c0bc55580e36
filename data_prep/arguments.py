"""The argument parser of `grounding-jax-convert`, with one subcommand per source format."""

import argparse
from pathlib import Path

from grounding_jax.cli import flags


def build_parser() -> argparse.ArgumentParser:
    parser = flags.StrictArgumentParser(
        prog="grounding-jax-convert", description="Writes a dataset in the annotation format."
    )
    subparsers = parser.add_subparsers(dest="format", required=True, metavar="FORMAT")

    def add_command(
        name: str, summary: str, source_metavar: str | None = "DIR"
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary)
        if source_metavar:
            command.add_argument("--source", type=Path, required=True, metavar=source_metavar)
        command.add_argument("--out", type=Path, required=True, metavar="ANNOTATIONS.jsonl")
        command.set_defaults(source_is=source_metavar, hold_out=[])
        return command

    def add_dataset_command(
        name: str,
        summary: str,
        source_metavar: str = "DIR",
        images_help: str = "the image directory; a record whose image is missing is skipped",
    ) -> argparse.ArgumentParser:
        command = add_command(name, summary, source_metavar)
        command.add_argument("--images", type=Path, metavar="DIR", help=images_help)
        command.add_argument(
            "--hold-out",
            type=Path,
            action="append",
            metavar="OTHER.jsonl",
            help="skip the training images that this file has in another split; may be repeated",
        )
        return command

    def add_detector_command(
        name: str, summary: str, source_metavar: str
    ) -> argparse.ArgumentParser:
        command = add_command(name, summary, source_metavar)
        command.add_argument(
            "--annotations",
            type=Path,
            required=True,
            metavar="IN.jsonl",
            help="the annotation file whose records receive the detections",
        )
        return command

    output_images_help = "the output directory for the images (default: next to --out)"
    caption_group = add_dataset_command(
        "flickr30k", "Flickr30K Entities"
    ).add_mutually_exclusive_group()
    caption_group.add_argument(
        "--as-expressions", action="store_true", help="cut the captions into referring expressions"
    )
    caption_group.add_argument(
        "--as-questions",
        action="store_true",
        help="write a query for each object, and label it as a region",
    )
    caption_group.add_argument(
        "--with-regions",
        action="store_true",
        help="keep the captions, and label their objects as regions",
    )
    add_dataset_command(
        "refer", "One of RefCOCO, RefCOCO+, RefCOCOg, RefCLEF and gRefCOCO"
    ).add_argument("--split-by", metavar="SCHEME", help="unc, umd, google or berkeley")
    add_dataset_command(
        "ref_coco", "A built copy of TFDS's ref_coco", images_help=output_images_help
    )
    add_dataset_command("referit", "ReferIt, as JSON")
    add_dataset_command("factual", "FACTUAL's captions and scene graphs")
    add_dataset_command("gqa", "GQA's scene graphs")
    odvg_command = add_dataset_command(
        "odvg", "The grounding and detection format of mmdetection", "FILE"
    )
    odvg_command.add_argument(
        "--label-map", type=Path, metavar="MAP.json", help="names for the labels"
    )
    split_help = "default: what the source declares, or train"
    odvg_command.add_argument("--split", metavar="NAME", help=split_help)
    add_dataset_command("visual_genome", "Visual Genome's objects and relationships").add_argument(
        "--split", default="train", metavar="NAME", help="for every record"
    )

    export_images_help = "the image directory (default: the images in the export itself)"
    for export_command in [
        add_dataset_command(
            "coco",
            "COCO's JSON, also from CVAT, Label Studio and Roboflow",
            "FILE",
            export_images_help,
        ),
        add_dataset_command(
            "voc", "Pascal VOC's directory of XML files", images_help=export_images_help
        ),
        add_dataset_command("yolo", "A YOLO dataset's directory", images_help=export_images_help),
        add_dataset_command("mdetr", "MDETR's JSON", "FILE", export_images_help),
    ]:
        export_command.add_argument("--split", metavar="NAME", help=split_help)
        export_command.add_argument(
            "--val",
            type=float,
            default=0,
            metavar="FRACTION",
            help="move this fraction of train to val",
        )
    shapes_command = add_command(
        "shapes", "Synthetic images, with expressions of up to two hops", None
    )
    shapes_command.add_argument(
        "--count", type=int, default=5000, metavar="N", help="total number of images"
    )
    shapes_command.add_argument("--seed", type=int, default=0)
    shapes_command.add_argument("--images", type=Path, metavar="DIR", help=output_images_help)

    compose_command = add_command(
        "compose", "Write sentences about each record's labelled regions", None
    )
    compose_command.add_argument("--annotations", type=Path, required=True, metavar="IN.jsonl")
    for flag, default, description in [
        ("--count", 16, "expressions with one target"),
        ("--sets", 4, "queries for plurals and absent objects; they assume complete labels"),
        ("--captions", 0, "captions about objects of one category"),
        ("--swaps", 0, "copies of its captions with one phrase that is not in the image"),
        ("--recoloured", 0, "copies of its captions with one object in a wrong colour"),
        (
            "--descriptions",
            0,
            "colours, clothes and actions from its captions, each also used as a negative",
        ),
        ("--borrowed", 0, "of its sentences, as negatives for an image that lacks their category"),
        (
            "--contradicted",
            0,
            "of its expressions, as negatives for an image whose expressions or labels rule them "
            "out; needs --keep",
        ),
    ]:
        summary = f"for each record, at most N {description} (default: {default})"
        compose_command.add_argument(flag, type=int, default=default, metavar="N", help=summary)
    compose_command.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="LABEL",
        help="exclude the training sentences that contain LABEL; may be repeated",
    )
    compose_command.add_argument("--seed", type=int, default=0)
    compose_command.add_argument(
        "--keep", action="store_true", help="also keep the records' original sentences"
    )

    merge_command = add_command(
        "merge", "Join annotation files, with one record for each image", None
    )
    merge_command.add_argument(
        "--annotations",
        type=Path,
        action="append",
        required=True,
        metavar="IN.jsonl",
        help="may be repeated",
    )
    merge_command.add_argument(
        "--max-train-images",
        type=int,
        metavar="N",
        help="keep only the N training images with the most words",
    )

    add_detector_command("mattnet", "Take the regions from MAttNet's detections", "FILE")
    add_detector_command(
        "bottom_up", "Take regions and features from bottom-up attention's TSV", "PATH"
    )
    add_detector_command(
        "scene_graph_benchmark", "Take the region graph from Scene-Graph-Benchmark", "DIR"
    ).add_argument(
        "--relations",
        type=int,
        default=500,
        metavar="N",
        help="keep the N highest-scoring relations",
    )
    return parser
