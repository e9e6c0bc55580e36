"""Converter for ReferIt (Kazemzadeh et al., 2014), in the JSON of Hu et al.'s text_objseg."""

import collections
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from grounding_jax.errors import GroundingError
from grounding_jax.formats.annotations import Record
from grounding_jax.io import files, validation

log = logging.getLogger("grounding_jax.data_prep")


def convert_dataset(source: Path) -> Iterator[Record]:
    """Yields one record per image of each referit_query_<split>.json in `source`."""
    boxes_path, sizes_path = source / "referit_bbox.json", source / "referit_imsize.json"
    boxes = _read_json_mapping(boxes_path, tuple[float, float, float, float])
    sizes = _read_json_mapping(sizes_path, tuple[int, int])
    # The release's "trainval" and "all" only repeat these splits.
    paths = {split: source / f"referit_query_{split}.json" for split in ("train", "val", "test")}
    blank_count = 0
    for split, path in {
        split: path for split, path in paths.items() if path.exists()
    }.items() or paths.items():
        sentences_by_image = collections.defaultdict(list)
        for region_id, expressions in _read_json_mapping(path, list[str]).items():
            image_name = region_id.rpartition("_")[0]
            if region_id not in boxes or f"{image_name}.jpg" not in sizes:
                raise GroundingError(
                    f"{path}: {region_id} is not in {boxes_path.name} or {sizes_path.name}"
                )
            x1, y1, x2, y2 = boxes[region_id]
            box = [x1, y1, x2 + 1, y2 + 1]  # The file's x2 and y2 are inclusive.
            for text in map(str.strip, expressions):
                blank_count += not text
                if text:
                    phrase = {"span": (0, len(text)), "boxes": [box]}
                    sentences_by_image[image_name].append({"text": text, "phrases": [phrase]})
        for image_name, image_sentences in sentences_by_image.items():
            width, height = sizes[f"{image_name}.jpg"]
            fields: dict[str, Any] = {
                "id": f"saiapr/{image_name}",
                "image": f"{image_name}.jpg",
                "split": split,
            }
            fields |= {"width": width, "height": height, "sentences": image_sentences}
            yield validation.parse_value(Record, fields, f"{path}: image {image_name}")
    if blank_count:
        log.warning("skipped %d blank expressions", blank_count)


def _read_json_mapping(path: Path, value_type: Any) -> dict[str, Any]:
    return validation.parse_value(
        pydantic.RootModel[dict[str, value_type]], files.read_json(path), str(path)
    ).root
