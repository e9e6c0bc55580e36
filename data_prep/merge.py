"""The `merge` command: joins annotation files into one record for each image and split."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from grounding_jax.errors import GroundingError
from grounding_jax.formats import annotations, image_directory
from grounding_jax.formats.annotations import Record
from grounding_jax.ops import boxes as box_ops

_SAME_REGION_IOU = 0.95  # Two releases of one dataset may round a box differently.

log = logging.getLogger("grounding_jax.data_prep")


def merge_records(
    paths: Sequence[Path], output_path: Path, max_train_images: int | None = None
) -> Iterator[Record]:
    """Joins the sentences of the records that have the same `id` and `split`.

    `prepare` then stores an image's features once, and not once for each dataset. The first record
    supplies the image and the regions. An image in any other split is dropped from `train`.

    Args:
        paths: The annotation files.
        output_path: The output annotation file, for which image and feature paths are rewritten.
        max_train_images: Keeps only this many training images: those with the most words. Feature
            extraction costs the same for each image, so these give the most text for the cost.

    Raises:
        GroundingError: A record has no `id`, or has another size than an earlier one with its `id`.
    """
    if max_train_images is not None and max_train_images < 1:
        raise GroundingError(f"--max-train-images is {max_train_images}; expected at least 1")
    merged: dict[tuple[str | int, str], Record] = {}
    for line in (line for path in paths for line in annotations.iter_lines(path)):
        record = line.parse_record()
        if record.id is None:
            raise GroundingError(f"{line.location}: has no `id`, by which records are merged")
        for name in ("image", "features"):
            if resolved_path := line.resolve_path(getattr(record, name)):
                setattr(record, name, image_directory.format_image_path(output_path, resolved_path))
        if (first := merged.setdefault((record.id, record.split), record)) is record:
            continue
        if record.size != first.size:
            raise GroundingError(
                f"{line.location}: the size is {record.size}, and an earlier record with the id "
                f"{record.id!r} has {first.size}"
            )
        _renumber_regions(record, first)
        first.sentences = [*first.sentences, *record.sentences]
    holdout_ids = {image_id for image_id, split in merged if split != "train"}
    records = [x for x in merged.values() if x.split != "train" or x.id not in holdout_ids]
    if holdout_count := len(merged) - len(records):
        log.info("held out %d training images, which are also in another split", holdout_count)
    ranked = sorted((x for x in records if x.split == "train"), key=_count_words, reverse=True)
    kept_ids = {record.id for record in ranked[:max_train_images]}
    return (x for x in records if x.split != "train" or x.id in kept_ids)


def _count_words(record: Record) -> int:
    return sum(len(sentence.text.split()) for sentence in record.sentences)


def _renumber_regions(record: Record, first: Record) -> None:
    """Points each phrase of `record` at the same region of `first`, or at none if it has none."""
    boxes = np.reshape([region.box for region in first.regions or ()], (-1, 4))
    for phrase in (phrase for sentence in record.sentences for phrase in sentence.phrases or ()):
        if phrase.region is not None and record.regions:
            ious = box_ops.iou(np.array(record.regions[phrase.region].box), boxes)
            phrase.region = int(ious.argmax()) if ious.max(initial=0) > _SAME_REGION_IOU else None
