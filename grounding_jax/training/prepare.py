"""`prepare`: extracts the features of an annotation file into a sharded dataset."""

import collections
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from etils import epath

from grounding_jax.config.schema import Config
from grounding_jax.data import mirror, store
from grounding_jax.data.example import Example
from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.features import image, sources, text
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.scene import Query, Scene, Sentence
from grounding_jax.formats import annotations
from grounding_jax.formats.annotations import AnnotationLine, Record
from grounding_jax.inference.scorer import Scorer
from grounding_jax.io import console, dependencies, files
from grounding_jax.runtime import prefetch
from grounding_jax.training import start, widths

RECORDS_PER_SHARD = 256  # The most that a killed process loses: minutes of work on a CPU.
_RECORDS_PER_CHUNK = 64  # A chunk's sentences are batched together for the text encoders and model.

log = logging.getLogger(__name__)


def prepare_dataset(
    path: Path,
    config: Config,
    output_directory: epath.Path,
    part: tuple[int, int] = (0, 1),
    batch_size: int | None = None,
) -> None:
    """Writes the shards of a dataset that are still missing, so an interrupted call can resume.

    Args:
        path: The annotation file.
        config: Selects the encoders, the feature sets and the source of candidate regions.
        output_directory: The dataset directory.
        part: `(i, n)` writes only every n-th shard, starting at index i.
        batch_size: The number of images per encoder batch, or None for the default.

    Raises:
        GroundingError: If the annotation file is empty, is invalid, or changes while it is read.
    """
    dependencies.require_dataset_packages()
    encoders = EncoderSet(config.features, cached=True, batch_size=batch_size)
    shards, split_by_line, file_width = _scan_annotations(path, config, encoders)
    manifest = store.Manifest(
        features=config.features,
        candidates=config.candidates,
        detector=widths.get_detector_name(config.features),
        widths=widths.get_image_widths(encoders, file_width) | widths.get_text_widths(encoders),
        shards=shards,
    )
    writer = store.DatasetWriter(output_directory, manifest, part)
    if writer.is_finished:
        log.info("%s is already prepared", output_directory)
        return

    assigned_shards = shards[part[0] :: part[1]]
    missing_shards = {
        (shard.split, shard.index): shard
        for shard in assigned_shards
        if not writer.has_shard(shard)
    }
    total_records = sum(shard.records for shard in assigned_shards)
    prepared_records = total_records - sum(shard.records for shard in missing_shards.values())
    if prepared_records:
        log.info("resumed: %d of %d records are already prepared", prepared_records, total_records)
    scorer = None
    if config.features.get_encoder_configs("crops"):
        # The model selects the regions to rerank, with its initial training weights.
        spec = start.create_spec(config, manifest, list)
        scorer = Scorer(spec, start.initialize_weights(spec), encoders)
    with console.track_progress("preparing", total_records, prepared_records) as advance:
        shards_to_write, shards_to_encode = itertools.tee(
            _iter_shard_lines(path, split_by_line, missing_shards, config)
        )
        scenes = _encode_scenes(
            (line for _, lines in shards_to_encode for line in lines), config, encoders, file_width
        )
        for key, lines in shards_to_write:
            shard_scenes = itertools.islice(scenes, len(lines))
            writer.write_shard(
                missing_shards[key],
                _build_examples(shard_scenes, config, encoders, scorer, advance),
            )
    if encoders.truncated_count:
        log.warning("%d phrases were shortened for an encoder", encoders.truncated_count)
    if remaining_shards := writer.finalize_dataset():
        log.info("this part is done; %d shards of other parts are still to come", remaining_shards)
    else:
        log.info("prepared %d records in %s", sum(s.records for s in shards), output_directory)


def _count_copies(split: str, config: Config) -> int:
    return 2 if config.features.mirror and split == "train" else 1


def _parse_record(line: AnnotationLine, config: Config) -> Record:
    record = line.parse_record()
    if config.candidates == "detected":
        record.drop_regions()
    return record


@dataclasses.dataclass
class _AnnotationWarnings:
    clipped_box_count: int = 0
    boxless_phrase_count: int = 0
    splits_by_image: dict[str | int, set[str]] = dataclasses.field(default_factory=dict)

    def add_record(self, record: Record) -> None:
        phrases = (phrase for sentence in record.sentences for phrase in sentence.effective_phrases)
        self.boxless_phrase_count += sum(
            phrase.region is not None and not phrase.boxes for phrase in phrases
        )
        if (image_key := record.image if record.id is None else record.id) is not None:
            self.splits_by_image.setdefault(image_key, set()).add(record.split)

    def log_warnings(self) -> None:
        if self.clipped_box_count:
            log.warning(
                "%d boxes exceeded their image bounds, and were clipped", self.clipped_box_count
            )
        if self.boxless_phrase_count:
            log.warning(
                "%d phrases name a region but have no boxes: not scored", self.boxless_phrase_count
            )
        training_image_splits = [
            splits for splits in self.splits_by_image.values() if "train" in splits
        ]
        overlap_counts = collections.Counter(
            split for splits in training_image_splits for split in splits - {"train"}
        )
        for split, count in overlap_counts.items():
            log.warning(
                "%d %s images are also in the train split; `train` will exclude them", count, split
            )


def _scan_annotations(
    path: Path, config: Config, encoders: EncoderSet
) -> tuple[list[store.Shard], dict[int, str], int]:
    """Validates the whole file before feature extraction, and divides each split into shards.

    Returns the shards, the split of each line number, and the width of the features in
    user-supplied files.
    """
    digests: dict[str, list[bytes]] = collections.defaultdict(list)
    split_by_line, annotation_warnings, file_width = {}, _AnnotationWarnings(), 0
    for line in annotations.iter_lines(path):
        record = _parse_record(line, config)
        annotation_warnings.clipped_box_count += sources.clip_record(line, record, config.features)
        annotation_warnings.add_record(record)
        source = sources.load_source(line, record, config.features, pixels=False)
        file_width = file_width or (0 if source.features is None else source.features.shape[1])
        with prefix_errors(line.location):
            source.validate_features(config.features, file_width)
            for sentence in record.sentences:
                text.validate_sentence(
                    encoders, config.features, Sentence.from_annotation(sentence)
                )
        image_path = sources.get_required_image_path(line, record, config.features)
        digest = hashlib.sha256(record.model_dump_json(exclude={"image", "features"}).encode())
        digest.update(image_path.read_bytes() if image_path else b"")
        digest.update(b"" if source.features is None else source.features.tobytes())
        digests[record.split].append(digest.digest())
        split_by_line[line.number] = record.split
    if not digests:
        raise GroundingError(f"{path}: has no records")
    annotation_warnings.log_warnings()

    shards = []
    for split, record_digests in digests.items():
        start_indices = range(0, len(record_digests), RECORDS_PER_SHARD)
        for index, start_index in enumerate(start_indices):
            shard_digests = record_digests[start_index : start_index + RECORDS_PER_SHARD]
            content_hash = hashlib.sha256(b"".join(shard_digests)).hexdigest()
            shards.append(
                store.Shard(
                    split,
                    index,
                    len(start_indices),
                    len(shard_digests) * _count_copies(split, config),
                    content_hash,
                )
            )
    return shards, split_by_line, file_width


def _iter_shard_lines(
    path: Path,
    split_by_line: dict[int, str],
    requested_shards: dict[tuple[str, int], store.Shard],
    config: Config,
) -> Iterator[tuple[tuple[str, int], list[AnnotationLine]]]:
    """Yields the key and lines of each of `requested_shards`, as soon as its last line is read."""
    line_counts: collections.Counter[str] = collections.Counter()
    pending_lines = collections.defaultdict(list)
    for line in annotations.iter_lines(path):
        split = split_by_line.get(line.number)
        if split is None:
            raise GroundingError(f"{line.location}: the file changed while it was being prepared")
        key = split, line_counts[split] // RECORDS_PER_SHARD
        line_counts[split] += 1
        if key in requested_shards:
            pending_lines[key].append(line)
            if (
                len(pending_lines[key]) * _count_copies(split, config)
                == requested_shards[key].records
            ):
                yield key, pending_lines.pop(key)


def _encode_scenes(
    lines: Iterable[AnnotationLine], config: Config, encoders: EncoderSet, file_width: int
) -> Iterator[tuple[Record, Scene]]:
    """Decodes and encodes images in prefetch threads. A batch may span several shards."""
    feature_config = config.features

    def encode_batch(batch: list[AnnotationLine]) -> list[tuple[Record, Scene]]:
        records, image_sources = [_parse_record(line, config) for line in batch], []
        for line, record in zip(batch, records, strict=True):
            source = sources.clip_and_load_source(line, record, feature_config)
            image_sources.append(source.validate_features(feature_config, file_width))
        scenes = map(
            _attach_image_path,
            image.encode_scenes(encoders, image_sources),
            map(AnnotationLine.get_image_path, batch, records),
        )
        return list(zip(records, scenes, strict=True))

    return image.map_batches(encoders, encode_batch, lines)


def _attach_image_path(scene: Scene, path: Path | None) -> Scene:
    if not path:
        return scene
    return dataclasses.replace(
        scene, image_reference=(str(path.absolute()), files.compute_digest(path))
    )


def _build_examples(
    scenes: Iterable[tuple[Record, Scene]],
    config: Config,
    encoders: EncoderSet,
    scorer: Scorer | None,
    advance: Callable[[int], None],
) -> Iterator[Example]:
    for chunk in prefetch.iter_chunks(scenes, max(_RECORDS_PER_CHUNK, encoders.batch_size)):
        copies = [
            (record.id, mirror.mirror_scene(scene) if is_mirrored else scene, sentences)
            for record, scene in chunk
            for is_mirrored, sentences in enumerate(_build_sentence_variants(record, config))
        ]
        queries = [
            Query(scene, sentence) for _, scene, sentences in copies for sentence in sentences
        ]
        text_features = text.encode_sentences(
            encoders, config.features, [query.sentence for query in queries], words=True
        )
        if scorer:
            encoded_queries = [
                query._replace(features=features)
                for query, features in zip(queries, text_features, strict=True)
            ]
            text_features = [query.text_features for query in scorer.attach_crops(encoded_queries)]
        remaining_features = iter(text_features)
        for record_id, scene, sentences in copies:
            yield Example(
                record_id, scene, sentences, [next(remaining_features) for _ in sentences]
            )
        advance(len(copies))


def _build_sentence_variants(record: Record, config: Config) -> list[list[Sentence]]:
    """Returns the record's sentences, and those of its mirrored copy if it has one."""
    sentences = [Sentence.from_annotation(sentence) for sentence in record.sentences]
    if _count_copies(record.split, config) == 1:
        return [sentences]
    assert record.width
    return [sentences, mirror.mirror_sentences(sentences, record.width)]
