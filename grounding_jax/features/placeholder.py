"""A placeholder scene with no image, whose arrays compile the same programs as a real scene's."""

import jax
import numpy as np

from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.features.scene import Scene
from grounding_jax.models.batch import DETECTOR_KEYS, Patches, Regions


def get_region_widths(encoders: EncoderSet, file_width: int = 0) -> dict[str, int]:
    """Returns the width of each region feature set. `file_width` is that of user features."""
    config = encoders.config
    widths = {name: encoders.get_image_encoder(name).width for name in config.pooled_set_names}
    widths |= {"file": file_width} if file_width else {}
    widths |= {DETECTOR: encoders.detector.head.width} if config.visual == DETECTOR else {}
    return widths | (
        {DETECTOR_KEYS: encoders.detector.head.key_width} if config.detector_queries else {}
    )


def create_scene(encoders: EncoderSet, file_width: int = 0) -> Scene:
    """Returns a scene with one region, which covers the whole frame and has all-zero features."""
    widths = get_region_widths(encoders, file_width)
    regions = Regions.from_arrays(
        mask=np.ones(1, bool),
        boxes=np.array([[0, 0, 1, 1]], np.float32),
        objectness=np.zeros(1, np.float32),
        sets={name: np.zeros((1, width), np.float16) for name, width in widths.items()},
    )
    patches = _create_patches(encoders) if encoders.config.patches else None
    return Scene((1, 1), encoders.config, regions, is_detected=True, labels=[""], patches=patches)


def _create_patches(encoders: EncoderSet) -> Patches:
    encoder = encoders.get_image_encoder(encoders.config.patches)
    pixels = jax.ShapeDtypeStruct((1, encoder.size, encoder.size, 3), np.uint8)
    _, rows, columns, width = jax.eval_shape(lambda x: encoder(x), pixels).shape
    return Patches.from_arrays(
        mask=np.ones(1, bool),
        boxes=np.zeros((1, rows * columns, 4), np.float32),
        features=np.zeros((1, rows * columns, width), np.float16),
    )
