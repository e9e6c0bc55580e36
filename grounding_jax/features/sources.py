"""Loads and validates a scene's inputs: an image, and any user boxes, labels and features."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from PIL import Image

from grounding_jax.config.schema import FeatureConfig
from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.formats.annotations import AnnotationLine, Record
from grounding_jax.io import files
from grounding_jax.io.images import Size, load_image, load_image_file, resolve_frame_size

Features = Float[np.ndarray, "regions dim"]


class SceneSource(NamedTuple):
    """The inputs from which one `Scene` is encoded."""

    size: Size  # The coordinate frame of the returned boxes. `image` may be smaller.
    image: Image.Image | None
    boxes: Float[np.ndarray, "regions 4"] | None = None  # In [0, 1]. None runs the detector.
    labels: Sequence[str] = ()
    features: Features | None = None
    relations: Int[np.ndarray, "relations 2"] | None = None
    # Whether the scene keeps a preview and the detector's feature map, for later use.
    keeps_intermediates: bool = False
    keeps_image: bool = False

    @classmethod
    def from_record(
        cls, record: Record, image: Image.Image | None, features: Features | None
    ) -> "SceneSource":
        """Builds a source from `record`, whose boxes must already be clipped to its frame."""
        assert record.size
        if (regions := record.regions) is None:
            return cls(record.size, image)
        boxes = np.reshape([region.box for region in regions], (-1, 4)) / (record.size * 2)
        pairs = record.relations if regions else None
        relations = None if pairs is None else np.array(pairs, np.int32).reshape(-1, 2)
        labels = [region.label for region in regions]
        return cls(record.size, image, boxes.astype(np.float32), labels, features, relations)

    def validate_features(self, config: FeatureConfig, expected_width: int) -> "SceneSource":
        """Returns the source with the user-supplied features that `config` needs, if any.

        Raises:
            GroundingError: If they are needed, and are missing or not `expected_width` wide.
        """
        if config.visual != "file":
            return self._replace(features=None)
        if self.boxes is not None and not len(self.boxes):
            return self._replace(features=np.zeros((0, expected_width), np.float16))
        if self.features is None:
            raise GroundingError("features.visual = 'file' needs regions and their features")
        if (actual_width := self.features.shape[1]) != expected_width:
            raise GroundingError(f"features.shape[1] is {actual_width}; expected {expected_width}")
        return self


def needs_detection(config: FeatureConfig, *, has_regions: bool) -> bool:
    """Returns whether the detector runs on the image, to propose regions or to embed them."""
    needs_features = (
        config.visual == "detector" or config.detector_queries
    ) and not config.from_labels
    return needs_features or not has_regions


def get_required_image_path(
    line: AnnotationLine, record: Record, config: FeatureConfig
) -> Path | None:
    """Returns the path of the record's image, or None if the features need no pixels."""
    needs_pixels = config.get_encoder_configs("photo") or (
        config.get_encoder_configs("crops") and record.image
    )
    if not (needs_pixels or needs_detection(config, has_regions=record.regions is not None)):
        return None
    if not (path := line.get_image_path(record)):
        reason = "it has no regions" if record.regions is None else "the features need pixels"
        raise GroundingError(f"{line.location}: the record has no image, and {reason}")
    return path


def clip_record(line: AnnotationLine, record: Record, config: FeatureConfig) -> int:
    """Clips the record's boxes to its frame, and returns the number of boxes clipped.

    Raises the errors that can be detected without decoding the image.
    """
    path = get_required_image_path(line, record, config)
    with prefix_errors(line.location):
        return record.clip_to_frame(
            resolve_frame_size(path, record.size) if path else line.read_frame_size(record)
        )


def load_source(
    line: AnnotationLine, record: Record, config: FeatureConfig, *, pixels: bool = True
) -> SceneSource:
    """Loads the files of a clipped `record` that `config` needs. `pixels=False` skips the image."""
    image_path = get_required_image_path(line, record, config) if pixels else None
    features_path = (
        line.resolve_path(record.features) if config.visual == "file" and record.regions else None
    )
    with prefix_errors(line.location):
        image = load_image(image_path, min_side=config.max_image_size) if image_path else None
        return SceneSource.from_record(
            record,
            image,
            read_features(features_path, len(record.regions or ())) if features_path else None,
        )


def clip_and_load_source(
    line: AnnotationLine, record: Record, config: FeatureConfig
) -> SceneSource:
    """Does the work of `clip_record` and `load_source`, but opens the image only once."""
    if not (path := get_required_image_path(line, record, config)):
        clip_record(line, record, config)
        return load_source(line, record, config)
    with prefix_errors(line.location):
        image_file = load_image_file(path, min_side=config.max_image_size)
        record.clip_to_frame(resolve_frame_size(path, record.size, image_file.size))
    return load_source(line, record, config, pixels=False)._replace(image=image_file.image)


def read_features(path: Path, region_count: int) -> Features:
    with files.wrap_read_errors(path), prefix_errors(str(path)):
        try:
            array = np.lib.format.open_memmap(path, mode="r")  # It never unpickles.
        except (ValueError, EOFError):
            raise GroundingError("is not a complete numeric .npy file, as np.save writes") from None
        return validate_region_features(array, region_count)


def validate_region_features(features: ArrayLike, region_count: int) -> Features:
    """Validates user-supplied `features`, and returns them in float16, like all other features."""
    array = np.asarray(features)
    if (
        array.dtype.kind not in "fiu"
        or array.ndim != 2
        or len(array) != region_count
        or not array.shape[1]
    ):
        raise GroundingError(
            f"the features must be numbers, with a row for each of the {region_count} regions; "
            f"got {array.dtype} of shape {array.shape}"
        )
    if (invalid_rows := np.flatnonzero(~(np.abs(array) <= np.finfo(np.float16).max).all(1))).size:
        raise GroundingError(
            f"the features of region {invalid_rows[0]} contain NaN, or a magnitude above 65,504"
        )
    return np.array(array, np.float16)
