"""Images with ground-truth boxes, from a labelling tool's export or from the Python API."""

import functools
import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.features.scene import Scene
from grounding_jax.formats import annotations, loading
from grounding_jax.formats.annotations import Record
from grounding_jax.formats.categories import Category
from grounding_jax.formats.detections import CROWD
from grounding_jax.formats.image_names import ImageName
from grounding_jax.io import files, images
from grounding_jax.text import spans

log = logging.getLogger(__name__)


class LazyImage(NamedTuple):
    """An image's metadata, and a function that decodes the image on demand."""

    load: Callable[..., Image.Image | Scene]  # Takes the `min_side` of `load_image`.
    size: images.Size
    digest: str  # The hash of the content.
    duplicate_group: str = ""  # Shared by a labelling tool's augmented copies of one image.
    name: str = ""  # The file name.

    @classmethod
    def from_image(cls, image: images.ImageLike | Scene) -> "LazyImage":
        if isinstance(image, str | os.PathLike):
            path = Path(image)
            size, group_key = (
                images.read_image_size(path),
                ImageName.from_path(path.as_posix()).group_key,
            )
            load = functools.partial(images.load_image, path)
            return cls(load, size, files.compute_digest(path) or group_key, group_key, path.name)
        decoded = image if isinstance(image, Scene) else images.load_image(image)
        content = decoded.preview if isinstance(decoded, Scene) else decoded.tobytes()
        return cls(lambda min_side: decoded, decoded.size, hashlib.sha256(content).hexdigest()[:16])


class GroundTruthImage(NamedTuple):
    """One image in which all or nearly all objects of every class have a box."""

    image: LazyImage
    boxes: Float[np.ndarray, "objects 4"]  # Normalised xyxy.
    labels: Sequence[str]
    location: str  # Identifies the image in error messages.
    split: str = "train"
    crowd_classes: Sequence[str] = ()  # The classes with instances that have no box.
    original_name: str = ""  # Shared by Roboflow's augmented copies of one image.

    def get_class_boxes(self, name: str) -> Float[np.ndarray, "targets 4"]:
        return self.boxes[[label == name for label in self.labels]]


def load_ground_truth(
    source: Path, image_root: Path | None, *, require_boxes: bool = True
) -> list[GroundTruthImage]:
    """Loads labelled images without decoding their pixels.

    Args:
        source: A COCO file, a YOLO or VOC directory, or a .jsonl annotation file.
        image_root: The directory to search for an export's images. Must be None for a .jsonl file.
        require_boxes: Whether a dataset with no box is an error.

    Returns:
        One entry per record that has `regions`, with normalised boxes and unified label spelling.

    Raises:
        GroundingError: `source` is invalid, a record has no image, or no record has `regions` (or a
            box, if `require_boxes`).
    """
    ground_truths = []
    for location, record, path in _iter_records(source, image_root):
        if record.regions is None:
            continue
        if path is None:
            raise GroundingError(
                f"{location}: has no image; give the image directory with --images"
            )
        with prefix_errors(location):
            record.clip_to_frame(images.resolve_frame_size(path, record.size))
        ground_truth = convert_record(record, LazyImage.from_image(path), location)
        if original_key := ImageName.from_path(path.name).original_key:
            ground_truth = ground_truth._replace(original_name=original_key)
        ground_truths.append(ground_truth)
    if not ground_truths or (
        require_boxes and not any(ground_truth.labels for ground_truth in ground_truths)
    ):
        raise GroundingError(f"{source}: has no labelled box")
    return unify_label_spelling(ground_truths)


def read_categories(source: Path) -> list[Category]:
    """Returns the class list that `source` declares. An annotation file declares none."""
    return [] if source.suffix.lower() == ".jsonl" else loading.read_categories(source)


def convert_record(record: Record, image: LazyImage, location: str) -> GroundTruthImage:
    """Converts `record`, on which `clip_to_frame` must have been called."""
    assert record.size
    regions = record.regions or []
    labels = [region.label.strip() for region in regions]
    for index, label in enumerate(labels):
        if not (spans.split_words(label) and spans.is_single_line(label)):
            raise GroundingError(
                f"{location}: box {index} needs a name in words, and has {label!r}"
            )
    boxes = np.reshape([region.box for region in regions], (-1, 4)) / (record.size * 2)
    phrases = (phrase for sentence in record.sentences for phrase in sentence.effective_phrases)
    crowd_classes = [phrase.bare_name for phrase in phrases if CROWD in phrase.types]
    return GroundTruthImage(image, boxes, labels, location, record.split, crowd_classes)


def unify_label_spelling(ground_truths: Sequence[GroundTruthImage]) -> list[GroundTruthImage]:
    """Merges labels such as "Cup" and "cup" into one class, using the first spelling."""
    spellings: dict[str, str] = {}

    def unify_spelling(names: Sequence[str]) -> list[str]:
        return [spellings.setdefault(spans.normalize_text(name), name) for name in names]

    return [
        x._replace(labels=unify_spelling(x.labels), crowd_classes=unify_spelling(x.crowd_classes))
        for x in ground_truths
    ]


def select_training_images(ground_truths: Sequence[GroundTruthImage]) -> list[GroundTruthImage]:
    """Excludes the held-out images and their copies. An export with no train split is used whole.

    Raises:
        GroundingError: Every train image is a copy of a held-out one.
    """
    held_out_keys = {
        key
        for x in ground_truths
        if x.split != "train"
        for key in (x.image.digest, x.original_name)
    } - {""}
    candidates = [x for x in ground_truths if x.split == "train"]
    train_images = [
        x for x in candidates if held_out_keys.isdisjoint((x.image.digest, x.original_name))
    ]
    if candidates and not train_images:
        raise GroundingError(
            f"{candidates[0].location}: this and every other train image is a copy of a held-out "
            f"image; add other train images, or remove the copies from val and test"
        )
    if 0 < len(train_images) < len(ground_truths):
        splits = " and ".join(
            sorted({ground_truth.split for ground_truth in ground_truths} - {"train"})
        )
        log.info(
            "held out the %d images of %s for `evaluate`",
            len(ground_truths) - len(train_images),
            splits,
        )
    return train_images or list(ground_truths)


def _iter_records(
    source: Path, image_root: Path | None
) -> Iterator[tuple[str, Record, Path | None]]:
    if source.suffix.lower() != ".jsonl":
        for record in loading.load_records(source, image_root):
            yield f"{source}: {record.id}", record, Path(record.image) if record.image else None
        return
    if image_root:
        raise GroundingError(f"{source}: an annotation file names its images; omit --images")
    for line in annotations.iter_lines(source):
        yield line.location, (record := line.parse_record()), line.get_image_path(record)
