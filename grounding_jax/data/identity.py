"""Identifies the image of a prepared record, across splits and datasets."""

import weakref
from typing import Literal, NamedTuple

from grounding_jax.data.example import Outline
from grounding_jax.data.store import Dataset
from grounding_jax.formats.image_names import ImageName


class ImageKey(NamedTuple):
    """Two records that share any key show the same image."""

    field: Literal["id", "digest", "original name"]
    value: str | int


type KeysBySplit = dict[str, list[tuple[ImageKey, ...]]]

_cache = weakref.WeakKeyDictionary[Dataset, KeysBySplit]()  # All runs of a sweep share an entry.


def read_image_keys(dataset: Dataset) -> KeysBySplit:
    """Returns each record's keys by split. A record with no id and no image file has none."""
    if dataset not in _cache:
        keys = {
            split: list(map(_get_keys, dataset.iter_outlines(split))) for split in dataset.splits
        }
        if dataset.manifest.features.mirror and "train" in keys:
            # A mirrored record follows its original, and has no image file of its own.
            keys["train"][1::2] = keys["train"][::2]
        _cache[dataset] = keys
    return _cache[dataset]


def _get_keys(outline: Outline) -> tuple[ImageKey, ...]:
    keys = [] if outline.id is None else [ImageKey("id", outline.id)]
    if outline.photo_digest:
        keys.append(ImageKey("digest", outline.photo_digest))
    # Roboflow's augmented copies of an image differ in both id and digest.
    if isinstance(outline.id, str):
        original_key = ImageName.from_path(outline.id).original_key
        keys += [] if original_key is None else [ImageKey("original name", original_key)]
    return tuple(keys)
