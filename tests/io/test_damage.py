"""Truncated or corrupt files load correctly, or raise an error that names their path."""

import contextlib
import io
import os
import resource
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from PIL import Image, ImageFile

from grounding_jax import GroundingError
from grounding_jax.data.shard_files import ReaderCache
from grounding_jax.data.store import Dataset, Split
from grounding_jax.errors import raise_unless_corrupt
from grounding_jax.io import images
from grounding_jax.models import storage
from tests.conftest import ROOT, run_cli_checked

STORED_DIRECTORY = ROOT / "tests/stored/v3"
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


def iter_corruptions(content, offset_count):
    """Yields (corruption type, bytes): `content` truncated, or with zero or random byte ranges."""
    rng = np.random.default_rng(len(content))
    for offset in [0, *rng.integers(len(content), size=offset_count).tolist()]:
        yield "cut", content[:offset]
        for replacement in (bytes(8), rng.bytes(8)):
            yield (
                "corrupted",
                (content[:offset] + replacement + content[offset + 8 :])[: len(content)],
            )
    yield "corrupted", content[: len(content) // 3].ljust(len(content), b"\0")


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "HEIF"]
)
def test_a_corrupt_image_decodes_or_raises_an_error_with_its_path(tmp_path, image_format):
    """Most formats have no checksum, so corrupt pixel data in a valid container still decodes."""
    if image_format not in images._get_supported_formats():
        pytest.skip(f"{image_format} needs an extra")
    Image.fromarray(PIXELS).save(buffer := io.BytesIO(), image_format)
    expected, path, error_count = (
        images.decode_image(buffer.getvalue(), ""),
        tmp_path / "my photo",
        0,
    )
    for corruption_type, content in iter_corruptions(buffer.getvalue(), 25):
        path.write_bytes(content)
        try:
            size, actual = images.read_image_size(path), images.load_image(path)
        except GroundingError as error:
            error_count += 1
            assert str(error).startswith(f"{path}: ")
        else:
            assert (actual.mode, actual.size) == ("RGB", size)
            assert actual.tobytes() == expected.tobytes() or corruption_type == "corrupted"
    assert error_count > 20


def read_model(directory):
    trained_model = storage.load_trained_model(directory)
    return (
        trained_model.spec.config,
        trained_model.spec.metadata,
        {name: array.tobytes() for name, array in trained_model.weights.items()},
    )


def read_dataset(directory):
    dataset = Dataset(epath.Path(directory))
    splits = [Split([dataset], name) for name in dataset.splits]
    return [
        (outline, split[index].scene.regions.sets["file"].tobytes(), split[index].sentences)
        for split in splits
        for index, outline in enumerate(split.iter_outlines())
    ]


@pytest.mark.parametrize(
    ("name", "read_directory", "offset_count"),
    [
        ("matching_export", read_model, 4),
        ("matching_run", read_model, 1),
        ("data", read_dataset, 3),
    ],
)
@pytest.mark.slow
def test_a_corrupt_stored_file_loads_unchanged_or_raises_an_error_with_its_name(
    tmp_path, name, read_directory, offset_count
):
    directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path / name)
    expected, error_count = read_directory(directory), 0
    for path in sorted(
        entry
        for entry in directory.rglob("*")
        if entry.is_file() and "optimizer" not in entry.parts
    ):
        original_content, parts = path.read_bytes(), path.relative_to(directory).parts
        for _, content in iter_corruptions(original_content, offset_count):
            path.write_bytes(content)
            try:
                assert read_directory(directory) == expected, path
            except GroundingError as error:  # A checkpoint's files are reported as one directory.
                error_count += 1
                assert (parts[0] if parts[0] == "checkpoints" else path.name) in str(error)
        path.write_bytes(original_content)
    assert error_count > 10


@contextlib.contextmanager
def limit_open_files(descriptor_count):
    """Lowers RLIMIT_NOFILE so that the process can open only `descriptor_count` more files."""
    limits, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(
        resource.RLIMIT_NOFILE,
        (len(os.listdir("/dev/fd")) + descriptor_count, limits[1]),  # noqa: PTH208
    )
    try:
        with contextlib.suppress(OSError):
            while not descriptor_count:
                descriptors.append(os.dup(0))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in descriptors:
            os.close(descriptor)


def test_a_split_may_have_more_shards_than_the_file_descriptor_limit(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("grounding_jax.training.prepare.RECORDS_PER_SHARD", 1)
    run_cli_checked("prepare", shapes, "--config", "dga_labels", "--out", tmp_path / "0")
    directories = [shutil.copytree(tmp_path / "0", tmp_path / str(n)) for n in range(1, 5)]
    with limit_open_files(40):
        split = Split([Dataset(epath.Path(directory)) for directory in directories], "train")
        examples = [split[index] for index in range(64)]
    assert [example.sentences for example in examples] == [
        outline.sentences for outline in split.iter_outlines()
    ]


def test_records_of_one_shard_are_read_in_one_call(monkeypatch):
    split, read_records, requested_indices = (
        Split([Dataset(epath.Path(STORED_DIRECTORY / "data"))] * 2, "train"),
        ReaderCache.read_records,
        [],
    )
    monkeypatch.setattr(
        ReaderCache,
        "read_records",
        lambda *arguments: requested_indices.append(arguments[2]) or read_records(*arguments),
    )
    assert [*split.read_examples([3, 0, 1, 0])] == [0, 1, 3] and requested_indices == [[0, 1], [1]]


def test_file_descriptor_exhaustion_is_not_reported_as_corruption():
    dataset = Dataset(epath.Path(STORED_DIRECTORY / "data"))
    split, unopened_dataset = Split([dataset], "train"), Dataset(dataset.directory)
    for read_split in (
        lambda: split[0],
        lambda: [*split.iter_outlines()],
        lambda: Split([unopened_dataset], "val"),
    ):
        with (
            pytest.raises(GroundingError, match="Too many open files") as raised,
            limit_open_files(0),
        ):
            read_split()
        assert "damaged" not in str(raised.value)
    assert split[0].sentences


@pytest.mark.parametrize(
    "error",
    [MemoryError(), PermissionError(13, os.strerror(13)), ValueError("UNAUTHENTICATED: no token")],
)
def test_a_system_error_is_not_reported_as_corruption(monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(ocp.CheckpointManager, "restore", raise_error)
    monkeypatch.setattr(ImageFile.ImageFile, "load", raise_error)
    for load_path, path in [
        (storage.load_trained_model, STORED_DIRECTORY / "matching_run"),
        (images.load_image, ROOT / "examples/coffee.jpg"),
    ]:
        with pytest.raises(GroundingError, match="cannot be read") as raised:
            load_path(path)
        assert "damaged" not in str(raised.value)


def test_a_bucket_error_is_not_reported_as_corruption():
    with pytest.raises(GroundingError, match=r"data: cannot be read \(the token has expired\)"):
        raise_unless_corrupt("gs://bucket/data", RuntimeError("the token has expired"))
