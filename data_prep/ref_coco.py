"""Converter for a built copy of the TFDS dataset `ref_coco`, without TensorFlow."""

import io
import itertools
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grounding_jax.errors import GroundingError
from grounding_jax.formats.annotations import Record
from grounding_jax.io import dependencies, files, outputs, validation
from grounding_jax.io.images import decode_image
from grounding_jax.io.ownership import OutputDirectory
from grounding_jax.text.nouns import COCO_NOUNS

_SHARD_PATTERN = re.compile(
    r"\w+-(?P<split>\w+)\.(?P<format>tfrecord|array_record)-\d+-of-(?P<shard_count>\d+)"
)
# COCO numbers its 80 classes from 1 to 90.
_UNUSED_IDS = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
_LABELS = dict(zip(sorted({*range(1, 91)} - _UNUSED_IDS), COCO_NOUNS, strict=True))


def convert_dataset(source: Path, images_path: Path) -> Iterator[Record]:
    """Yields the records of the shards in `source`, and writes their images to `images_path`."""
    dependencies.require_dataset_packages("ref_coco")
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_generated_pb2  # TFDS is slow to import.

    image_directory = OutputDirectory(images_path, "convert")
    for shard in _find_shards(source):
        path, split = source / shard[0], {"validation": "val"}.get(shard["split"], shard["split"])
        contents = (
            _iter_tfrecords(path) if shard["format"] == "tfrecord" else _iter_array_records(path)
        )
        for index, content in enumerate(contents):
            location = f"{path}: record {index}"
            try:
                example = tf_example_generated_pb2.Example.FromString(content).features.feature
                fields = _build_record_fields(example, image_directory, location)
            except (DecodeError, IndexError):
                raise GroundingError(f"{location}: is damaged, or is not ref_coco's") from None
            yield validation.parse_value(Record, fields | {"split": split}, location)


def _find_shards(source: Path) -> list[re.Match[str]]:
    shards = [
        match for path in sorted(source.iterdir()) if (match := _SHARD_PATTERN.fullmatch(path.name))
    ]
    if not shards:
        raise GroundingError(
            f"{source}: has no TFDS shards; "
            "--source is a directory such as ref_coco/refcoco_unc/1.1.0"
        )
    for (split, expected_count), split_shards in itertools.groupby(
        shards, lambda match: (match["split"], int(match["shard_count"]))
    ):
        if (actual_count := len(list(split_shards))) != expected_count:
            raise GroundingError(
                f"{source}: has {actual_count} of the {expected_count} shards of {split}"
            )
    return shards


def _iter_tfrecords(path: Path) -> Iterator[bytes]:
    """Yields each record's bytes. A record is a length, a checksum, the bytes and a checksum."""
    file_size = path.stat().st_size
    with files.wrap_read_errors(path), path.open("rb") as file:
        while header := file.read(12):
            [length] = struct.unpack("<Q4x", header) if len(header) == 12 else [file_size]
            if file.tell() + length + 4 > file_size:
                raise GroundingError(f"{path}: is cut off, or is not a TFRecord file")
            yield file.read(length)
            file.seek(4, io.SEEK_CUR)


def _iter_array_records(path: Path) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    outputs.register_input(path)
    reader = ArrayRecordReader(str(path))
    if not reader.ok():
        raise GroundingError(f"{path}: is cut off, or is not an ArrayRecord file")
    for _ in range(reader.num_records()):
        yield reader.read()


def _build_record_fields(
    example: Any, image_directory: OutputDirectory, location: str
) -> dict[str, Any]:
    image_id, jpeg = example["image/id"].int64_list.value[0], example["image"].bytes_list.value[0]
    width, height = decode_image(jpeg, location).size
    image_directory.write_bytes(file_name := f"COCO_train2014_{image_id:012d}.jpg", jpeg)

    corners, regions = example["coco_annotations/bbox"].float_list.value, {}
    for index, label in enumerate(example["coco_annotations/label"].int64_list.value):
        y1, x1, y2, x2 = (corners[4 * index + side] for side in range(4))
        box = [round(x, 2) for x in (x1 * width, y1 * height, x2 * width, y2 * height)]
        if box[0] < box[2] and box[1] < box[3]:
            regions[index] = {"box": box, "label": _LABELS.get(label, "")}

    # TFDS flattens the objects' lists of expressions, and keeps the length of each.
    raw_expressions = iter(example["objects/refexp/raw/ragged_flat_values"].bytes_list.value)
    sentences = []
    expression_counts = example["objects/refexp/raw/ragged_row_lengths_0"].int64_list.value
    for count, index in zip(
        expression_counts, example["objects/gt_box_index"].int64_list.value, strict=False
    ):
        for content in itertools.islice(raw_expressions, count):
            if (text := content.decode(errors="replace").strip()) and index in regions:
                target = {"boxes": [regions[index]["box"]], "region": list(regions).index(index)}
                sentences.append({"text": text, "phrases": [{"span": (0, len(text)), **target}]})
    fields = {"id": f"coco/{image_id}", "image": file_name, "width": width, "height": height}
    return fields | {"sentences": sentences, "regions": list(regions.values())}
