"""Features from the auxiliary image encoder, which has the fine detail that the detector lacks."""

import numpy as np
from jaxtyping import Float

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.features import image
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.scene import Scene
from grounding_jax.features.sources import SceneSource
from grounding_jax.io.images import decode_image
from grounding_jax.models.batch import Patches
from grounding_jax.ops import boxes as box_ops

_SET_NAME = "auxiliary"


def pool_features(
    encoders: EncoderSet,
    settings: EncoderConfig,
    scene: Scene,
    boxes: Float[np.ndarray, "proposals 4"],
) -> Float[np.ndarray, "proposals dim"]:
    """Returns the mean of the feature map of the encoder `settings` over each of `boxes`."""
    config = scene.feature_config
    patches = (
        scene.patches
        if config.encoders.get(config.patches) == settings
        else _encode_patches(encoders, settings, scene)
    )
    assert patches is not None
    overlaps = box_ops.intersection(boxes[:, None], np.asarray(patches.boxes)[0])
    weights = overlaps / overlaps.sum(1, keepdims=True)
    return (weights @ np.asarray(patches.features, np.float32)[0]).astype(np.float16)


def _encode_patches(encoders: EncoderSet, settings: EncoderConfig, scene: Scene) -> Patches | None:
    """Runs the encoder on the scene's preview, for a model that does not have its feature map."""
    overrides = {
        "encoders": {_SET_NAME: settings},
        "patches": _SET_NAME,
        "visual": "none",
        "detector_queries": False,
        "from_labels": False,
    }
    auxiliary_encoders = encoders.get_or_create(
        (_SET_NAME, settings.model_dump_json()),
        lambda: EncoderSet(encoders.config.model_copy(update=overrides)),
    )
    preview = decode_image(scene.get_preview_jpeg(), "the scene")
    # With a given region, the detector does not run.
    source = SceneSource(scene.size, preview, boxes=np.array([[0, 0, 1, 1]], np.float32))
    return image.encode_scenes(auxiliary_encoders, [source])[0].patches
