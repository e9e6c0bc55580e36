"""Entry point of `grounding-jax-convert`: runs a converter and writes the annotation file."""

import collections
import contextlib
import functools
import logging
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from grounding_jax.errors import GroundingError
from grounding_jax.formats import annotations, holdout, image_directory, loading, splits
from grounding_jax.formats.annotations import Record
from grounding_jax.io import console, outputs, ownership, validation

from . import (
    arguments,
    bottom_up,
    candidates,
    caption_regions,
    compose,
    expressions,
    factual,
    flickr30k,
    mattnet,
    mdetr,
    merge,
    odvg,
    questions,
    ref_coco,
    refer,
    referit,
    scene_graph_benchmark,
    scene_graphs,
    shapes,
)

Records = Iterable[Record]

# These converters yield image file names, which are resolved under --images.
_DATASET_CONVERTERS: dict[str, Callable[[Namespace], Records]] = {
    "flickr30k": lambda args: flickr30k.convert_dataset(args.source),
    "refer": lambda args: refer.convert_dataset(args.source, args.split_by),
    "referit": lambda args: referit.convert_dataset(args.source),
    "factual": lambda args: factual.convert_dataset(args.source),
    "gqa": lambda args: scene_graphs.convert_gqa(args.source),
    "visual_genome": lambda args: scene_graphs.convert_visual_genome(
        args.source, args.split, args.images
    ),
    "odvg": lambda args: odvg.convert_annotations(
        args.source, args.split or splits.infer_file_split(args.source) or "train", args.label_map
    ),
}
_EXPORT_LOADERS: dict[str, loading.RecordLoader] = loading.RECORD_LOADERS | {
    "mdetr": mdetr.convert_dataset
}
# These converters write the image files into a directory.
_IMAGE_WRITING_CONVERTERS: dict[str, Callable[[Namespace, Path], Records]] = {
    "ref_coco": lambda args, directory: ref_coco.convert_dataset(args.source, directory),
    "shapes": lambda args, directory: shapes.generate_dataset(args.count, args.seed, directory),
}
_DETECTION_LOADERS: dict[str, Callable[..., Iterable[tuple[str, candidates.Detections]]]] = {
    "mattnet": lambda args, image_keys: mattnet.load_detections(args.source, image_keys),
    "bottom_up": lambda args, image_keys: bottom_up.load_detections(
        args.source, image_keys, _get_sibling_path(args, "features")
    ),
    "scene_graph_benchmark": lambda args, image_keys: scene_graph_benchmark.load_detections(
        args.source, image_keys, args.relations
    ),
}
_MIN_FLAG_VALUES = {"count": 1} | dict.fromkeys(
    [
        "sets",
        "captions",
        "swaps",
        "recoloured",
        "descriptions",
        "borrowed",
        "contradicted",
        "seed",
        "relations",
    ],
    0,
)

log = logging.getLogger("grounding_jax.data_prep")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the converter that `argv` selects, and returns the exit status."""
    args = arguments.build_parser().parse_args(argv)
    return console.run_command(lambda: _run_conversion(args))


def _run_conversion(args: Namespace) -> int:
    _validate_arguments(args)
    counts_by_split: dict[str, collections.Counter[str]] = collections.defaultdict(
        collections.Counter
    )

    def iter_counted_records() -> Iterator[Record]:
        for record in _build_records(args):
            boxed_phrase_count = sum(
                bool(phrase.boxes)
                for sentence in record.sentences
                for phrase in sentence.effective_phrases
            )
            counts_by_split[record.split].update(
                images=1, sentences=len(record.sentences), boxed=boxed_phrase_count
            )
            yield record
        if not counts_by_split:
            raise GroundingError(f"{vars(args).get('annotations') or args.source}: has no records")

    side_directory = _get_side_directory(args)
    with (
        ownership.claim_outputs(args.out),
        outputs.lock_directory(side_directory) if side_directory else contextlib.nullcontext(),
    ):
        annotations.write_records(args.out, iter_counted_records())
    for split, split_counts in counts_by_split.items():
        print(
            f"{split}: {split_counts['images']:,} images, {split_counts['sentences']:,} sentences, "
            f"{split_counts['boxed']:,} boxed phrases"
        )
    return 0


def _validate_arguments(args: Namespace) -> None:
    for flag, minimum in _MIN_FLAG_VALUES.items():
        minimum = 0 if args.format == "compose" else minimum
        if vars(args).get(flag, minimum) < minimum:
            raise GroundingError(f"--{flag} must be {minimum} or more, not {vars(args)[flag]}")
    if vars(args).get("contradicted") and not args.keep:
        raise GroundingError("--contradicted copies the records' own expressions, so needs --keep")
    if args.source_is == "DIR" and not args.source.is_dir():
        raise GroundingError(f"{args.source}: no such directory")
    if args.format in ("coco", "mdetr", "odvg") and not args.split:
        splits.check_file_name(args.source)


def _build_records(args: Namespace) -> Records:
    if args.format in _DETECTION_LOADERS:
        load_detections = functools.partial(_DETECTION_LOADERS[args.format], args)
        return candidates.attach_detections(
            args.annotations, load_detections, args.source, args.out
        )
    if args.format == "merge":
        return merge.merge_records(args.annotations, args.out, args.max_train_images)
    if args.format == "compose":
        _, *flag_names = compose.Options._fields  # The first field is set from --count.
        options = compose.Options(args.count, *(getattr(args, flag) for flag in flag_names))
        return compose.compose_records(args.annotations, args.out, options)
    if args.format in _IMAGE_WRITING_CONVERTERS:
        return _exclude_holdout_records(_convert_with_images(args), args.hold_out)
    if args.format in _EXPORT_LOADERS:
        return _rebase_image_paths(args.out, _load_export(args))
    records = _DATASET_CONVERTERS[args.format](args)
    if vars(args).get("as_expressions"):
        records = map(expressions.convert_captions, records)
    if vars(args).get("as_questions"):
        records = map(questions.convert_captions, records)
    if vars(args).get("with_regions"):
        records = map(caption_regions.add_regions, records)
    records = _exclude_holdout_records(records, args.hold_out)
    if not args.images:
        return (record.model_copy(update={"image": None}) for record in records)
    return _rebase_image_paths(
        args.out, image_directory.ImageDirectory(args.images).attach_images(records)
    )


def _load_export(args: Namespace) -> Records:
    holdout.check_fraction(args.val)
    records = list(loading.load_records(args.source, args.images, _EXPORT_LOADERS[args.format]))
    if args.split:
        split = validation.parse_value(
            Record, {"sentences": [], "split": args.split}, "--split"
        ).split
        for record in records:
            record.split = split
    records = list(_exclude_holdout_records(records, args.hold_out))
    if args.val:
        splits.move_to_val(records, args.val)
    return records


def _rebase_image_paths(output_path: Path, records: Records) -> Iterator[Record]:
    for record in records:
        record.image = record.image and image_directory.format_image_path(
            output_path, Path(record.image)
        )
        yield record


def _convert_with_images(args: Namespace) -> Iterator[Record]:
    directory = _get_side_directory(args)
    assert directory
    for record in _IMAGE_WRITING_CONVERTERS[args.format](args, directory):
        record.image = image_directory.format_image_path(args.out, directory / str(record.image))
        yield record


def _get_side_directory(args: Namespace) -> Path | None:
    """Returns the directory into which the converter writes images or features, if it does."""
    if args.format in _IMAGE_WRITING_CONVERTERS:
        return args.images or _get_sibling_path(args, "images")
    return _get_sibling_path(args, "features") if args.format == "bottom_up" else None


def _get_sibling_path(args: Namespace, suffix: str) -> Path:
    return args.out.with_name(f"{args.out.stem}_{suffix}")


def _exclude_holdout_records(records: Records, holdout_paths: Sequence[Path]) -> Iterator[Record]:
    """Drops the training records whose id is in a non-train split of any of `holdout_paths`."""
    holdout_records = (
        line.parse_record(targets=False)
        for path in holdout_paths
        for line in annotations.iter_lines(path)
    )
    holdout_ids = {record.id for record in holdout_records if record.split != "train"}
    skipped_count = 0
    for record in records:
        if record.split == "train" and record.id in holdout_ids:
            skipped_count += 1
        else:
            yield record
    if holdout_paths and not skipped_count:
        log.warning(
            "held out nothing: no training record's id is in a non-train split of a --hold-out file"
        )
    elif holdout_paths:
        log.info("held out %d training records", skipped_count)
