"""Writes a labelling job's outputs: the dataset, contact sheet, candidates and counts."""

import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path

from PIL import Image

from grounding_jax.formats import yolo
from grounding_jax.formats.categories import Category, find_indices
from grounding_jax.formats.labelled_dataset import LabelledDataset, LabelledImage, LabelledObject
from grounding_jax.inference.class_queries import ClassQuery, list_labels
from grounding_jax.inference.journal import Result
from grounding_jax.inference.labelling import candidates, output_directory, review
from grounding_jax.inference.labelling.labeller import LabellingOptions
from grounding_jax.ops import masks
from grounding_jax.runtime import hosts
from grounding_jax.visualization import contact_sheet, draw

log = logging.getLogger(__name__)


def write_outputs(
    image_directory: Path,
    output_path: Path,
    options: LabellingOptions,
    class_queries: Sequence[ClassQuery],
    categories: Sequence[Category],
    iter_results: Callable[[], Iterator[Result]],
) -> None:
    """Writes all output files. Each call of `iter_results` reads the results from disk again."""
    error_lines, all_images, masked_names = list[str](), list[LabelledImage](), set[str]()

    def iter_successful_results() -> Iterator[Result]:
        for result in iter_results():
            if "error" in result:
                error_lines.append(json.dumps(result) + "\n")
                continue
            metadata = (result[name] for name in ("is_turned", "has_more_frames", "digest"))
            all_images.append(LabelledImage(result["image"], tuple(result["size"]), *metadata))
            if any(mask for *_, mask in result["objects"]):
                masked_names.add(result["image"])
            yield result

    all_summaries = review.rank_by_uncertainty(iter_successful_results())
    summaries = all_summaries[: options.most]
    image_names, class_names = (
        {summary.image_name for summary in summaries},
        list_labels(class_queries),
    )

    def iter_kept_results() -> Iterator[Result]:
        return (result for result in iter_results() if result["image"] in image_names)

    val_fraction = (
        yolo.DEFAULT_VAL_FRACTION
        if options.val is None and options.format == "yolo"
        else options.val
    )
    class_ids = find_indices(categories, class_names)
    dataset = LabelledDataset(
        image_directory,
        categories,
        [image for image in all_images if image.name in image_names],
        lambda: (
            [LabelledObject(class_ids[index], *fields) for index, *fields in result["objects"]]
            for result in iter_kept_results()
        ),
        not masked_names.isdisjoint(image_names),
        val_fraction or 0,
        hosts.raise_if_stop_requested,
    )
    with output_directory.stage_outputs(output_path) as staging_directory:
        if error_lines:
            (staging_directory / output_directory.ERRORS_FILE_NAME).write_text("".join(error_lines))
        if not image_names:
            return
        with futures.ThreadPoolExecutor(max_workers=1) as executor:
            sheet = executor.submit(_render_contact_sheet, dataset)
            output_directory.WRITERS[options.format](dataset, staging_directory)
        draw.save_image(
            sheet.result(), staging_directory / output_directory.CONTACT_SHEET_FILE_NAME
        )
        candidates.save_candidates(
            staging_directory,
            class_queries,
            categories,
            iter_kept_results(),
            has_masks=options.masks,
        )
        review.save_counts(staging_directory, summaries, class_names)
    if multi_frame_names := [image.name for image in dataset.images if image.is_multi_frame]:
        log.warning(
            "labelled only the first frame of %d animations or multi-page images, such as %s",
            *(len(multi_frame_names), image_directory / multi_frame_names[0]),
        )
    object_count = sum(summary.class_counts.total() for summary in summaries)
    log.info(
        "labelled %d objects in %d images; check them in %s",
        *(object_count, len(image_names), output_path / output_directory.CONTACT_SHEET_FILE_NAME),
    )
    review.log_suggestions(output_path, all_summaries, class_names)


def _render_contact_sheet(dataset: LabelledDataset) -> Image.Image:
    stride = -(-len(dataset.images) // contact_sheet.MAX_CELLS)
    labels = itertools.islice(dataset.iter_labels(), 0, None, stride)
    return contact_sheet.render_contact_sheet(
        [_build_contact_sheet_cell(*x, dataset) for x in labels]
    )


def _build_contact_sheet_cell(
    image: LabelledImage, objects: list[LabelledObject], dataset: LabelledDataset
) -> contact_sheet.Cell:
    marks = [
        draw.Mark(
            labelled_object.box,
            f"{dataset.classes[labelled_object.class_id]} {labelled_object.score:.2f}",
            labelled_object.class_id,
        )
        for labelled_object in objects
    ]
    decoded_masks = (
        (masks.decode_rle(labelled_object.mask), labelled_object.class_id)
        for labelled_object in objects
        if labelled_object.mask
    )
    return contact_sheet.Cell(
        image.name, dataset.image_directory / image.name, image.size, marks, decoded_masks
    )
