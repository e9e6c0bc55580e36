"""Segment Anything (Kirillov et al., 2023), prompted with boxes."""

from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, UInt8
from PIL import Image

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import hf_configs, loading, vit
from grounding_jax.encoders.base import ImageEncoder, Segmenter
from grounding_jax.encoders.registry import register
from grounding_jax.encoders.sam.decoder import MaskDecoder
from grounding_jax.encoders.sam.params import WEIGHT_NAME_MAP
from grounding_jax.encoders.sam.tower import ImageTower


@register("sam")
class Sam(Segmenter):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        self.image = SamImage(config.vision_config, rngs)
        self.decoder = MaskDecoder(config.mask_decoder_config, self.image.size, rngs)

    @classmethod
    def load(cls, settings: EncoderConfig) -> Self:
        config = hf_configs.load_config(settings.name)
        return loading.load_weights(settings.name, lambda rngs: cls(config, rngs), WEIGHT_NAME_MAP)


class SamImage(ImageEncoder):
    pads, resampling = True, Image.Resampling.BILINEAR

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        super().__init__(config.image_size)
        self.tower = ImageTower(config, rngs)

    def __call__(  # type: ignore[override]
        self, pixels: UInt8[Array, "size size 3"], extent: Float[Array, "2"]
    ) -> Float[Array, "rows columns dim"]:
        """Zeroes the padding after normalisation, so that it is grey instead of black."""
        centres = (jnp.arange(self.size) + 0.5) / self.size
        is_image = (centres[:, None] < extent[1]) & (centres < extent[0])
        return self.tower(is_image[..., None] * vit.IMAGENET_STATISTICS.standardize(pixels))
