"""Auto-labelling jobs: detects classes in a directory of images, or reuses stored candidates."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from grounding_jax.errors import GroundingError
from grounding_jax.formats import holdout
from grounding_jax.formats.categories import make_categories
from grounding_jax.inference import class_queries, journal
from grounding_jax.inference.candidates import Candidates, CandidateSelector
from grounding_jax.inference.class_queries import ClassQuery
from grounding_jax.inference.detection import ObjectDetector
from grounding_jax.inference.engine import Engine
from grounding_jax.inference.journal import Result
from grounding_jax.inference.labelling import candidates, output_directory, stored_masks, writing
from grounding_jax.inference.labelling.image_listing import list_image_names
from grounding_jax.inference.labelling.labeller import Labeller, LabellingOptions
from grounding_jax.inference.segmentation import MaskPredictor
from grounding_jax.io import files
from grounding_jax.io.images import load_image
from grounding_jax.runtime import hosts

log = logging.getLogger(__name__)


def label_directory(
    image_directory: Path,
    output_path: Path,
    options: LabellingOptions,
    load_engine: Callable[[], Engine],
) -> None:
    """Detects objects in every image of a directory, and writes a dataset. The job is resumable.

    Args:
        image_directory: The directory to search for images, recursively.
        output_path: The output directory. It must be new, empty, or that of an unfinished job.
        options: The classes, thresholds and output format.
        load_engine: Loads the engine. It is called after the images are listed.

    Raises:
        GroundingError: If an argument is invalid, or an image changed while the job ran. Also if
            an image cannot be read, after the other images have been written.
    """
    _validate_options(output_path, options)
    if options.classes:
        class_queries.parse_class_phrases(options.classes)
    file_versions = {
        name: journal.get_file_version(image_directory, name)
        for name in list_image_names(image_directory, output_path)
    }
    hosts.wait_for_hosts()  # All hosts must check the output directory before any writes to it.
    engine = load_engine()
    object_detector = ObjectDetector(engine)
    queries = object_detector.fill_default_thresholds(
        class_queries.apply_thresholds(_resolve_class_queries(engine, options), options.threshold)
    )
    for query in queries:
        engine.validate_sentence(query.sentence)
    if options.classes:
        categories = make_categories(class_queries.list_labels(queries))
    else:
        categories = list(engine.custom_detector.custom_classes.categories)
    fingerprint = candidates.JOURNAL_VERSION, engine.compute_fingerprint()
    settings = fingerprint, queries, options.tile, options.masks
    job = journal.ResumableJob(
        output_directory.get_journal_path(output_path),
        settings,
        lambda: file_versions,
        lambda name: (name, file_versions[name]),
    )
    failed_count = job.process_items(
        "labelling", Labeller(image_directory, object_detector, queries, options).label_images
    )
    if hosts.is_first_host():
        writing.write_outputs(
            image_directory,
            output_path,
            options,
            queries,
            categories,
            lambda: _iter_verified_results(job, image_directory, file_versions),
        )
        job.remove_journals()
    hosts.wait_for_hosts()
    errors_path = output_path / output_directory.ERRORS_FILE_NAME
    if failed_count == len(job):
        raise GroundingError(f"no image could be read; {errors_path} has the errors")
    if failed_count:
        raise GroundingError(
            f"{failed_count:,} image(s) could not be read; {errors_path} has their errors"
        )


def relabel_from_candidates(
    image_directory: Path, job_directory: Path, output_path: Path, options: LabellingOptions
) -> None:
    """Writes an earlier job's boxes with other thresholds or in another format, with no detector.

    If that job has masks, the segmenter runs only on the boxes for which it stored none.

    Args:
        image_directory: The directory that the earlier job labelled.
        job_directory: The output directory of the earlier job.
        output_path: The new output directory.
        options: The thresholds and output format.

    Raises:
        GroundingError: If an argument is invalid, a threshold is below the stored score range,
            or an image of the earlier job has changed or is missing.
    """
    _validate_options(output_path, options)
    stored_queries = candidates.read_class_queries(job_directory)
    queries = class_queries.apply_thresholds(stored_queries, options.threshold)
    candidates.check_thresholds(job_directory, stored_queries, queries)
    categories = candidates.read_categories(job_directory)

    def iter_results() -> Iterator[Result]:
        return candidates.read_results(job_directory, len(queries))

    unlabelled_names = set(list_image_names(image_directory, output_path))
    for result in iter_results():
        unlabelled_names.discard(result["image"])
        if (digest := files.compute_digest(path := image_directory / result["image"])) != result[
            "digest"
        ]:
            state = "has changed" if digest else "is missing"
            raise GroundingError(f"{path}: {state}, and {job_directory} has its boxes; omit --from")
    if unlabelled_names:
        log.warning(
            "skipped %d images that %s does not have, such as %s; to label them, omit --from",
            *(len(unlabelled_names), job_directory, min(unlabelled_names)),
        )
    options = options._replace(masks=candidates.has_masks(job_directory))
    writes_masks = options.masks and options.format != "voc"
    if options.masks and not writes_masks:
        log.warning(
            "VOC files hold only boxes; the masks are kept in %s",
            output_path / candidates.FILE_NAME,
        )
    load_mask_predictor = functools.cache(MaskPredictor)
    result_builder = candidates.ResultBuilder(CandidateSelector(queries))

    def complete_results(pending_results: Iterator[Result]) -> Iterator[list[Result]]:
        for result in pending_results:
            [fields] = result_builder.build_results(
                [Candidates.from_rows(result.pop("candidates"))]
            )
            result = result | fields
            if writes_masks:
                get_image = functools.partial(load_image, image_directory / result["image"])
                result = stored_masks.attach_masks(result, get_image, load_mask_predictor)
            yield [result]

    hosts.wait_for_hosts()  # All hosts must check the output directory before any writes to it.
    job = journal.ResumableJob(
        output_directory.get_journal_path(output_path),
        (candidates.JOURNAL_VERSION, queries, writes_masks),
        iter_results,
        lambda result: result,
    )
    job.process_items("labelling", complete_results)
    if hosts.is_first_host():
        writing.write_outputs(
            image_directory, output_path, options, queries, categories, job.iter_results
        )
        job.remove_journals()


def _validate_options(output_path: Path, options: LabellingOptions) -> None:
    holdout.check_fraction(options.val or 0)
    if options.masks and options.format == "voc":
        raise GroundingError(
            "--masks needs --format coco or yolo, since VOC's files hold only boxes"
        )
    output_directory.check_available(output_path)


def _resolve_class_queries(engine: Engine, options: LabellingOptions) -> list[ClassQuery]:
    if not options.classes:
        return class_queries.build_custom_class_queries(
            engine.custom_detector, "name the classes with --class"
        )
    queries = class_queries.build_class_queries(options.classes, engine.custom_detector)
    class_queries.warn_about_zero_shot_classes(queries, engine.custom_detector)
    return queries


def _iter_verified_results(
    job: journal.ResumableJob, image_directory: Path, file_versions: Mapping[str, object]
) -> Iterator[Result]:
    """Yields the results. Raises if an image has changed, since its boxes would be stale."""
    for result in job.iter_results():
        name = result["image"]
        if (
            "error" not in result
            and journal.get_file_version(image_directory, name) != file_versions[name]
        ):
            raise journal.make_input_changed_error(image_directory / name)
        yield result
