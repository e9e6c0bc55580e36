"""Prepared dataset storage: TFDS in ArrayRecord shards, written and read without TensorFlow."""

import bisect
import collections
import contextlib
import functools
import hashlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from etils import epath

from grounding_jax.config import migrations
from grounding_jax.config.schema import FeatureConfig
from grounding_jax.data import example, shard_files
from grounding_jax.data.example import Example, FeatureWidths, Outline
from grounding_jax.errors import GroundingError, raise_unless_corrupt
from grounding_jax.io import dependencies, files, outputs, validation
from grounding_jax.io.ownership import OutputDirectory

_MANIFEST_FILE = "prepared.json"  # Written last, so it marks a finished dataset.
_OUTLINES_DIRECTORY = "outlines"  # Created first, so it marks a directory as a dataset's.
_DATASET_NAME = "grounding"
_TFDS_FILES = ("dataset_info.json", "features.json")
_METADATA_FILES = (_MANIFEST_FILE, *_TFDS_FILES)
_SHARD_NAME_PATTERN = re.compile(rf"{_DATASET_NAME}-.+\.array_record-\d+-of-\d+")
_SHARD_HASH_LINE_PATTERN = re.compile(rb'"[0-9a-f]{64}"\s')
_OWNER = "prepare"
_MAX_CONCURRENT_REQUESTS = 16  # A cloud bucket's latency is tens of milliseconds per request.


class Shard(NamedTuple):
    """One ArrayRecord file: shard `index` of the `of` shards of `split`."""

    split: str
    index: int  # type: ignore[assignment]
    of: int
    records: int
    digest: str  # Of the shard's annotations and images.

    @property
    def file_name(self) -> str:
        return f"{_DATASET_NAME}-{self.split}.array_record-{self.index:05d}-of-{self.of:05d}"


class Manifest(validation.StrictModel):
    """The contents of `prepared.json`: a dataset's feature settings and shards."""

    features: FeatureConfig
    candidates: str
    detector: str = ""  # The registered name of the class that computed the keys and queries.
    widths: FeatureWidths
    shards: list[Shard]


def _read_manifest(directory: epath.Path) -> Manifest:
    return migrations.read_and_upgrade(
        Manifest, directory / _MANIFEST_FILE, migrations.upgrade_manifest
    )


def _get_outlines_path(directory: epath.Path, shard: Shard) -> epath.Path:
    return directory / _OUTLINES_DIRECTORY / f"{shard.split}-{shard.index:05d}.jsonl"


def _read_outlines(directory: epath.Path, shard: Shard) -> tuple[str, list[Outline]] | None:
    """Returns a shard's hash and outlines, or None if their file is missing or corrupt."""
    if not (path := _get_outlines_path(directory, shard)).exists():
        return None
    with files.wrap_read_errors(path):
        content = path.read_bytes()
    with contextlib.suppress(ValueError, KeyError, TypeError):
        shard_hash, *lines = content.decode("utf-8-sig").split("\n")
        if len(lines) == shard.records:
            return shard_hash.strip(), list(map(example.parse_outline, lines))
    return None


def _list_missing_metadata(directory: epath.Path) -> list[str]:
    return [name for name in _TFDS_FILES if not (directory / name).exists()]


def _make_corruption_error(directory: epath.Path, file_name: str) -> GroundingError:
    return GroundingError(
        f"{directory}: {file_name} is missing or damaged; delete it, and run the same "
        f"`prepare` again"
    )


def _predates_ownership(directory: epath.Path) -> bool:
    """Returns whether a release that wrote no ownership manifest wrote shards in `directory`."""
    # Listed before the ownership manifest is read, since concurrent parts add to both.
    paths = list((directory / _OUTLINES_DIRECTORY).glob("*.jsonl"))
    output_directory = OutputDirectory(directory, _OWNER)
    for path in paths:
        if not output_directory.is_listed(f"{_OUTLINES_DIRECTORY}/{path.name}"):
            with files.wrap_read_errors(path):
                if _SHARD_HASH_LINE_PATTERN.match(path.read_bytes()):
                    return True
    return (directory / _MANIFEST_FILE).exists() and not output_directory.list_files()


class DatasetWriter:
    """Writes a dataset's shards. Concurrent writers may share a directory, with disjoint shards.

    Args:
        directory: The dataset's directory.
        manifest: The settings and all shards of the dataset.
        part: This writer's index, and the number of writers.

    Raises:
        GroundingError: If `directory` contains a finished dataset with a different manifest, or is
            neither empty nor a dataset's.
    """

    def __init__(
        self, directory: epath.Path, manifest: Manifest, part: tuple[int, int] = (0, 1)
    ) -> None:
        self._path, self._manifest, self._part = directory, manifest, part
        self._feature_spec = example.build_feature_spec(manifest.features, manifest.widths)
        self.is_finished = (directory / _MANIFEST_FILE).exists()
        if self.is_finished and _read_manifest(directory) != manifest:
            raise GroundingError(
                f"{directory}: holds a dataset made from other annotations, images or settings; "
                f"choose another --out, or delete it"
            )
        if not (files.is_empty_directory(directory) or (directory / _OUTLINES_DIRECTORY).is_dir()):
            raise GroundingError(f"{directory}: is in use for something else; choose another --out")
        self.is_finished &= all(
            map(self._read_shard_hash, manifest.shards)
        ) and not _list_missing_metadata(directory)
        self._has_unlisted_files = _predates_ownership(directory)
        self._output_directory = self._open_directory()
        if not self.is_finished:
            self._output_directory.remove_files(_METADATA_FILES)
        (directory / _OUTLINES_DIRECTORY).mkdir(parents=True, exist_ok=True)

    def has_shard(self, shard: Shard) -> bool:
        return self._read_shard_hash(shard) == self._compute_shard_hash(shard)

    def write_shard(self, shard: Shard, examples: Iterable[Example]) -> None:
        outlines_name = f"{_OUTLINES_DIRECTORY}/{_get_outlines_path(self._path, shard).name}"
        lines = [self._compute_shard_hash(shard)]
        self._output_directory.remove_files([outlines_name, shard.file_name])
        with (
            self._output_directory.stage_file(shard.file_name) as staging_path,
            shard_files.open_writer(staging_path) as write_record,
        ):
            for prepared_example in examples:
                record = example.encode_example(prepared_example, self._manifest.widths)
                write_record(self._feature_spec.serialize_example(record))
                lines.append(record["outline"])
        self._output_directory.write_bytes(outlines_name, "\n".join(lines).encode())

    def finalize_dataset(self) -> int:
        """Writes the metadata if all shards exist, and returns the number of missing shards."""
        import tensorflow_datasets as tfds

        shards = self._manifest.shards
        if missing_count := sum(not self.has_shard(shard) for shard in shards):
            return missing_count
        names = {shard.file_name for shard in shards}
        output_directory = self._open_directory()  # Other parts have extended their manifests.
        shard_names = (
            path.name for path in self._path.iterdir() if _SHARD_NAME_PATTERN.fullmatch(path.name)
        )
        # These shards are from other annotations.
        output_directory.remove_files(
            name for name in shard_names if name not in names and output_directory.is_owned(name)
        )
        splits = [
            tfds.core.SplitInfo(
                name, [shard.records for shard in shards if shard.split == name], num_bytes=0
            )
            for name in dict.fromkeys(shard.split for shard in shards)
        ]
        with output_directory.stage_files(last=_MANIFEST_FILE) as staging_directory:
            for name in names:  # TFDS infers the dataset's name and format from the file names.
                (staging_directory / name).touch()
            with contextlib.redirect_stdout(io.StringIO()):  # TFDS prints; stdout is for results.
                tfds.folder_dataset.write_metadata(
                    data_dir=staging_directory,
                    features=self._feature_spec,
                    split_infos=splits,
                    version=f"{migrations.FORMAT_VERSION}.0.0",
                    check_data=False,
                )
            for name in names:
                (staging_directory / name).unlink()
            fields = self._manifest.model_dump(mode="json")
            files.write_json(
                staging_directory / _MANIFEST_FILE,
                {"format_version": migrations.FORMAT_VERSION, **fields},
            )
        return 0

    def _open_directory(self) -> OutputDirectory:
        def recognize_file(directory: OutputDirectory, name: str) -> bool:
            return self._has_unlisted_files and not directory.is_listed(name)

        return OutputDirectory(self._path, _OWNER, self._part, recognize_file)

    def _read_shard_hash(self, shard: Shard) -> str | None:
        """Returns the hash of the inputs of `shard`, or None if it is incomplete on disk."""
        stored = (self._path / shard.file_name).exists() and _read_outlines(self._path, shard)
        return stored[0] if stored else None

    def _compute_shard_hash(self, shard: Shard) -> str:
        settings_json = self._manifest.model_dump_json(exclude={"shards"})
        return json.dumps(hashlib.sha256(f"{settings_json}{shard}".encode()).hexdigest())


class Dataset:
    """A prepared dataset, opened for reading.

    Args:
        directory: The output directory of `prepare`.

    Raises:
        GroundingError: If `directory` is not a prepared dataset, is unfinished, or lacks a TFDS
            metadata file.
    """

    def __init__(self, directory: epath.Path) -> None:
        dependencies.require_dataset_packages()
        if not (directory / _MANIFEST_FILE).exists():
            if (directory / _OUTLINES_DIRECTORY).is_dir():
                raise GroundingError(f"{directory}: is unfinished; run the same `prepare` again")
            raise GroundingError(f"{directory}: is not a prepared dataset; `prepare` makes one")
        if missing_files := _list_missing_metadata(directory):
            raise GroundingError(
                f"{directory}: has no {missing_files[0]}; run the same `prepare` again"
            )
        self.directory = directory
        self.manifest = _read_manifest(directory)
        self.splits = list(dict.fromkeys(shard.split for shard in self.manifest.shards))

    @property
    def fingerprint(self) -> str:
        """A hash of the manifest as stored, so that it is stable across releases."""
        _, fields = files.read_versioned_json(
            self.directory / _MANIFEST_FILE, migrations.FORMAT_VERSION
        )
        manifest_json = json.dumps(fields, separators=(",", ":"), ensure_ascii=False)
        return hashlib.sha256(manifest_json.encode()).hexdigest()[:16]

    @property
    def prepared_at(self) -> float:
        return (
            self.directory / _MANIFEST_FILE
        ).stat().mtime + 1  # etils truncates `mtime` to seconds.

    def iter_outlines(self, split: str) -> Iterator[Outline]:
        for shard in self.manifest.shards:
            if shard.split == split:
                if not (stored := _read_outlines(self.directory, shard)):
                    path = _get_outlines_path(self.directory, shard)
                    raise _make_corruption_error(
                        self.directory, f"{_OUTLINES_DIRECTORY}/{path.name}"
                    )
                yield from stored[1]

    @functools.cached_property
    def feature_spec(self) -> Any:
        """The TFDS `FeaturesDict` that deserialises a record."""
        import tensorflow_datasets as tfds

        try:
            return tfds.builder_from_directory(self.directory).info.features
        except Exception as error:  # TFDS raises many unrelated types.
            raise_unless_corrupt(self.directory, error)
            raise _make_corruption_error(self.directory, " or ".join(_TFDS_FILES)) from None


class Split:
    """Random access to the records of one split, concatenated across datasets.

    Args:
        datasets: The datasets to read. Those without the split are skipped.
        name: The split's name.

    Raises:
        GroundingError: If none of `datasets` has the split.
    """

    def __init__(self, datasets: Sequence[Dataset], name: str) -> None:
        self.name = name
        self.datasets = [dataset for dataset in datasets if name in dataset.splits]
        if not self.datasets:
            split_names = sorted({split for dataset in datasets for split in dataset.splits})
            directories = ", ".join(str(dataset.directory) for dataset in datasets)
            raise GroundingError(
                f"{directories}: no split {name!r}; there are: {', '.join(split_names)}"
            )
        self._shards = [
            (dataset, dataset.feature_spec, shard)
            for dataset in self.datasets
            for shard in dataset.manifest.shards
            if shard.split == name
        ]
        self._readers = shard_files.ReaderCache()
        record_counts = (shard.records for *_, shard in self._shards)
        self._starts = list(itertools.accumulate(record_counts, initial=0))

    def iter_outlines(self) -> Iterator[Outline]:
        for dataset in self.datasets:
            yield from dataset.iter_outlines(self.name)

    def __getitem__(self, index: int) -> Example:
        return self.read_examples([index])[index]

    def read_examples(self, indices: Iterable[int]) -> dict[int, Example]:
        """Returns examples by index, with one read per shard. Remote reads are concurrent."""
        indices_by_shard = collections.defaultdict(list)
        for index in sorted(set(map(int, indices))):
            indices_by_shard[bisect.bisect_right(self._starts, index) - 1].append(index)
        is_remote = any(outputs.is_remote(dataset.directory) for dataset in self.datasets)
        with futures.ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            parts = (pool.map if is_remote else map)(
                self._read_shard, indices_by_shard, indices_by_shard.values()
            )
            return dict(itertools.chain.from_iterable(parts))

    def _read_shard(self, shard_index: int, indices: list[int]) -> list[tuple[int, Example]]:
        dataset, feature_spec, shard = self._shards[shard_index]
        path, local_indices = (
            dataset.directory / shard.file_name,
            [i - self._starts[shard_index] for i in indices],
        )
        try:
            records = list(
                map(
                    feature_spec.deserialize_example_np,
                    self._readers.read_records(path, local_indices),
                )
            )
        except (RuntimeError, IndexError, OSError, ValueError) as error:
            raise_unless_corrupt(path, error)
            raise _make_corruption_error(dataset.directory, shard.file_name) from None
        examples = (example.decode_example(record, dataset.manifest.features) for record in records)
        return list(zip(indices, examples, strict=True))
