"""The detections that `label` stores in its journal: the input of the format writers."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from grounding_jax.formats import holdout
from grounding_jax.formats.categories import Category
from grounding_jax.formats.image_names import ImageName
from grounding_jax.ops import masks
from grounding_jax.results import Box
from grounding_jax.runtime import prefetch

_IMAGES_PER_CHUNK = 32  # Enough to outweigh the cost of passing a task to a thread.

log = logging.getLogger(__name__)


class LabelledObject(NamedTuple):
    class_id: int  # An index into the queried labels or, in a `LabelledDataset`, the categories.
    box: Box
    score: float
    mask: dict[str, Any] | None  # COCO run-length encoding (RLE).

    def compute_polygon(self, size: tuple[int, int]) -> Float[np.ndarray, "vertices 2"]:
        """Returns the mask's normalised polygon, or the box's corners if the mask is empty."""
        if self.mask and (polygon := masks.mask_to_polygon(masks.decode_rle(self.mask))).size:
            return polygon
        return np.take(self.box, [[0, 1], [2, 1], [2, 3], [0, 3]]) / size


class LabelledImage(NamedTuple):
    name: str  # Relative to the image directory, with forward slashes.
    size: tuple[int, int]
    is_rotated: bool
    is_multi_frame: bool
    digest: str  # The hash of the file's content.


@dataclasses.dataclass(frozen=True)
class LabelledDataset:
    image_directory: Path
    categories: Sequence[Category]
    images: Sequence[LabelledImage]
    # The objects of each of `images`. Each call reads from disk.
    iter_object_lists: Callable[[], Iterator[list[LabelledObject]]]
    has_masks: bool
    val_fraction: float
    raise_if_stop_requested: Callable[[], None]  # Called while the images are written.

    @functools.cached_property
    def classes(self) -> list[str]:
        return [category.name for category in self.categories]

    def iter_labels(self) -> Iterator[tuple[LabelledImage, list[LabelledObject]]]:
        return zip(self.images, self.iter_object_lists(), strict=True)

    def write_images(self, write_image: Callable[..., object], *others: Iterable[Any]) -> None:
        """Calls `write_image(image, *others)` for each image, in parallel threads."""
        self._val_image_names  # noqa: B018 (computed once, before the threads start)

        def write_chunk(chunk: list[tuple[Any, ...]]) -> None:
            for arguments in chunk:
                write_image(*arguments)

        chunks = prefetch.iter_chunks(zip(self.images, *others, strict=True), _IMAGES_PER_CHUNK)
        self.raise_if_stop_requested()
        for _ in prefetch.map_in_threads(write_chunk, chunks):
            self.raise_if_stop_requested()

    def get_split(self, image: LabelledImage) -> str:
        return "val" if image.name in self._val_image_names else "train"

    @property
    def splits(self) -> list[str]:
        return ["train", "val"] if self._val_image_names else ["train"]

    @functools.cached_property
    def _val_image_names(self) -> set[str]:
        """The images held out for val. Duplicates, by name or by content, share one split."""
        if not self.val_fraction:
            return set()
        group_key_by_digest: dict[str, str] = {}
        group_keys = {
            image.name: group_key_by_digest.setdefault(
                image.digest, ImageName.from_path(image.name).group_key
            )
            for image in self.images
        }
        if not (
            val_keys := holdout.select_validation_groups(group_keys.values(), self.val_fraction)
        ):
            log.warning("the dataset has no val split, which needs two different images")
        return {name for name, key in group_keys.items() if key in val_keys}
