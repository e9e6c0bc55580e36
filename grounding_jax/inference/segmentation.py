"""Box-prompted segmentation with SAM. One image embedding serves all of the image's boxes."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from PIL import Image

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import registry
from grounding_jax.encoders.base import Segmenter
from grounding_jax.features.scene import Scene
from grounding_jax.io.images import decode_image
from grounding_jax.results import Grounding, MaskedGrounding
from grounding_jax.runtime import prefetch
from grounding_jax.runtime.compilation import jit_frozen
from grounding_jax.runtime.devices import is_cpu_target

SEGMENTER = "facebook/sam-vit-base"
_ACCELERATOR_BATCH_SIZE = 16  # Boxes per decoder call. On a CPU, padding would cost its full time.


class MaskPredictor:
    def __init__(self) -> None:
        segmenter = registry.resolve_encoder_class(SEGMENTER, Segmenter).load(
            EncoderConfig(name=SEGMENTER)
        )
        self._image_encoder = segmenter.image
        self._encode = jit_frozen(segmenter.image, shard_inputs=False, to_host=False)
        self._decode = jit_frozen(
            segmenter.decoder, _decode_boxes, shard_inputs=False, to_host=False
        )
        self._locks: weakref.WeakKeyDictionary[Scene, threading.Lock] = weakref.WeakKeyDictionary()
        self._feature_cache: weakref.WeakKeyDictionary[Scene, Any] = weakref.WeakKeyDictionary()

    def __call__(
        self, scene: Scene, image: Image.Image | None, groundings: Sequence[Grounding]
    ) -> list[Grounding]:
        """Adds a mask of `scene.size` to each grounding. If `image` is None, uses the preview."""
        # One lock per scene: its queries share one encoder pass, and other scenes do not block.
        with self._locks.setdefault(scene, threading.Lock()):
            if scene not in self._feature_cache:
                image = image or decode_image(scene.preview, "the scene")
                extent = self._image_encoder.compute_extent(image)
                self._feature_cache[scene] = (
                    self._encode(self._image_encoder.preprocess(image), extent),
                    extent,
                )
            feature_map, extent = self._feature_cache[scene]
        return self._decode_masks(feature_map, extent, scene.size, groundings)

    def segment_image(self, image: Image.Image, groundings: Sequence[Grounding]) -> list[Grounding]:
        """Adds a mask of `image.size` to each grounding, without caching the image embedding."""
        extent = self._image_encoder.compute_extent(image)
        feature_map = self._encode(self._image_encoder.preprocess(image), extent)
        return self._decode_masks(feature_map, extent, image.size, groundings)

    def _decode_masks(
        self, feature_map: Any, extent: Any, size: tuple[int, int], groundings: Sequence[Grounding]
    ) -> list[Grounding]:
        boxes = np.reshape([grounding.box for grounding in groundings], (-1, 4))
        boxes = (boxes * np.tile(extent / size, 2)).astype(np.float32)
        batch_size = 1 if is_cpu_target() else _ACCELERATOR_BATCH_SIZE
        batches = (
            self._decode(feature_map, np.resize(boxes[start : start + batch_size], (batch_size, 4)))
            for start in range(0, len(boxes), batch_size)
        )
        all_logits = itertools.chain.from_iterable(map(jax.device_get, prefetch.prefetch(batches)))
        masked_groundings: list[Grounding] = []
        for grounding, logits in zip(groundings, map(Image.fromarray, all_logits), strict=False):
            image_box = 0, 0, extent[0] * logits.width, extent[1] * logits.height
            mask = np.asarray(logits.resize(size, Image.Resampling.BILINEAR, image_box)) > 0
            masked_groundings.append(
                MaskedGrounding(
                    grounding.label, grounding.span, grounding.box, grounding.score, mask
                )
            )
        return masked_groundings


def _decode_boxes(
    decoder: Any, feature_map: Float[Array, "rows columns dim"], boxes: Float[Array, "boxes 4"]
) -> Float[Array, "boxes height width"]:
    return jax.vmap(lambda box: decoder(feature_map, box))(boxes)
