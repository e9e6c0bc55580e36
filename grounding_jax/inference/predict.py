"""Batch prediction for `predict`: grounds every phrase of an annotation file, resumably."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.features import image, sources
from grounding_jax.features.scene import Query, Scene, Sentence
from grounding_jax.formats import annotations
from grounding_jax.formats.annotations import AnnotatedSentence, AnnotationLine, Record
from grounding_jax.inference import journal, phrases
from grounding_jax.inference.engine import Engine, check_top_k
from grounding_jax.io import files
from grounding_jax.results import Grounding, serialize_grounding
from grounding_jax.runtime import hosts, prefetch

# Lines whose texts are encoded together, and whose results are appended to the journal at once.
_LINES_PER_CHUNK = 64
_TEXT_THREADS = 4  # Text encoding waits in the device queue, behind image batches.

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Request:
    """One line on its way through the pipeline. It has failed if `result` has the key "error"."""

    line: AnnotationLine
    result: dict[str, Any]
    record: Record | None = None
    queries: list[Query] = dataclasses.field(default_factory=list)
    scene: Scene | None = None  # Set for user-supplied regions, which are scored from the host.


def predict_annotations(
    path: Path, output_path: Path, load_engine: Callable[[], Engine], *, caption: bool, top_k: int
) -> int:
    """Writes one JSON line of groundings for each line of an annotation file.

    Each of n hosts processes every n-th line, and the first host merges the results.

    Args:
        path: The annotation file.
        output_path: The JSON Lines file to write.
        load_engine: Loads the engine. It is called after the arguments are validated.
        caption: Whether to extract phrases from the sentences that have none annotated.
        top_k: The maximum number of boxes per phrase.

    Returns:
        The number of lines that failed.

    Raises:
        GroundingError: If `top_k` is invalid, `output_path` is not a file, `path` has no records,
            or an input changed while the job ran.
    """
    check_top_k(top_k)
    if output_path.exists() and not output_path.is_file():
        raise GroundingError(f"{output_path}: --out must be a file")
    if not any(annotations.iter_lines(path)):
        raise GroundingError(f"{path}: has no records")
    engine = load_engine()
    settings = engine.compute_fingerprint(), path.resolve(), caption, top_k
    job = journal.ResumableJob(
        output_path,
        settings,
        lambda: annotations.iter_lines(path),
        functools.partial(_get_line_version, path.parent),
    )
    process_lines = functools.partial(predict_lines, engine=engine, caption=caption, top_k=top_k)
    failed_count = job.process_items("predicting", process_lines)
    if hosts.is_first_host():
        with (
            files.write_atomically(output_path) as temporary_path,
            temporary_path.open("wb") as output_file,
        ):
            output_file.writelines(job.iter_lines())
        job.remove_journals()
    log.info("wrote %d lines to %s", len(job), output_path)
    return failed_count


def _get_line_version(directory: Path, line: AnnotationLine) -> object:
    """Returns what a line's result depends on: its content, and the files that it references.

    An error message has the line's number, but a failed line is always processed again.
    """
    try:
        fields = _get_identifying_fields(line, ("image", "features"))
    except GroundingError:
        return line.content
    names = (str(name).replace("\\", "/") for name in fields.values())
    return line.content, *(journal.get_file_version(directory, name) for name in names)


def predict_lines(
    lines: Iterable[AnnotationLine], engine: Engine, *, caption: bool, top_k: int
) -> Iterator[list[dict[str, Any]]]:
    """Yields the results in chunks.

    One pool of threads parses lines and encodes their texts. In another, each thread takes one
    batch from image files to boxes, so that decoding overlaps with the devices' work.
    """
    chunk_size = max(_LINES_PER_CHUNK, engine.encoders.batch_size)
    parsed_chunks = prefetch.map_in_threads(
        functools.partial(_parse_requests, engine=engine, caption=caption),
        prefetch.iter_chunks(lines, chunk_size),
        _TEXT_THREADS,
    )
    requests = image.map_batches(
        engine.encoders,
        functools.partial(_ground_images, engine=engine, top_k=top_k),
        itertools.chain.from_iterable(parsed_chunks),
    )
    for chunk in prefetch.iter_chunks(requests, chunk_size):
        yield _finish_requests(chunk, engine, top_k)


def _parse_requests(lines: list[AnnotationLine], engine: Engine, caption: bool) -> list[_Request]:
    requests = [_Request(line, {}) for line in lines]
    sentence_lists: list[list[Sentence]] = [[] for _ in lines]
    for index, request in enumerate(requests):
        try:
            request.result |= _get_identifying_fields(request.line, ("id", "image"))
            record = request.line.parse_record(targets=False)
            with prefix_errors(request.line.location):
                sentence_lists[index] = [
                    _parse_sentence(x, engine, caption) for x in record.sentences
                ]
            request.record = record
        except GroundingError as error:
            request.result["error"] = str(error)
    queries = iter(engine.encode_sentences([*itertools.chain.from_iterable(sentence_lists)]))
    for request, sentences in zip(requests, sentence_lists, strict=True):
        request.queries = [next(queries) for _ in sentences]
    return requests


def _get_identifying_fields(line: AnnotationLine, names: tuple[str, ...]) -> dict[str, Any]:
    """Returns the line's scalar fields among `names`, even if it is not a valid record."""
    fields = line.parse_json()
    items = fields.items() if isinstance(fields, dict) else ()
    return {
        name: value
        for key, value in items
        if (name := key.strip().lower()) in names and isinstance(value, str | int)
    }


def _parse_sentence(annotated: AnnotatedSentence, engine: Engine, caption: bool) -> Sentence:
    if annotated.phrases is not None or not caption:
        sentence = Sentence.from_annotation(annotated)
    else:
        parser = engine.config.inputs.parser
        sentence = phrases.parse_sentence(annotated.text, caption=True, parser=parser)
    engine.validate_sentence(sentence)
    return sentence


def _ground_images(requests: list[_Request], engine: Engine, top_k: int) -> list[_Request]:
    """Decodes and encodes one batch, and grounds the requests whose regions are detected."""
    loaded_requests, image_sources = [], []
    for request in requests:
        if request.record is None:
            continue
        try:
            source = sources.clip_and_load_source(
                request.line, request.record, engine.encoders.config
            )
            with prefix_errors(request.line.location):
                image_sources.append(engine.validate_source(source))
            loaded_requests.append(request)
        except GroundingError as error:
            request.result["error"] = str(error)
    for indices, batch in image.iter_scene_batches(engine.encoders, image_sources):
        batch_requests = [loaded_requests[index] for index in indices]
        if batch.sources[0].boxes is not None:
            [batch_requests[0].scene] = batch.scenes
            continue
        queries = [query for request in batch_requests for query in request.queries]
        image_indices = [i for i, request in enumerate(batch_requests) for _ in request.queries]
        _add_groundings(batch_requests, engine.ground_batch(batch, queries, image_indices, top_k))
    return requests


def _finish_requests(requests: list[_Request], engine: Engine, top_k: int) -> list[dict[str, Any]]:
    """Grounds the requests with user-supplied regions together, and logs the failures."""
    pending_requests = [request for request in requests if request.scene]
    queries = [
        query._replace(scene=request.scene)
        for request in requests
        if request.scene
        for query in request.queries
    ]
    _add_groundings(pending_requests, engine.ground_queries(queries, top_k))
    for request in requests:
        if "error" in request.result:
            log.warning("%s", request.result["error"])
    return [request.result for request in requests]


def _add_groundings(requests: list[_Request], grounding_lists: list[list[Grounding]]) -> None:
    """`grounding_lists` has an entry for each query of each request."""
    groundings = iter(grounding_lists)
    for request in requests:
        request.result["sentences"] = [
            {"text": x.sentence.text, "groundings": [*map(serialize_grounding, next(groundings))]}
            for x in request.queries
        ]
