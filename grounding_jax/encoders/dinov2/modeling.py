"""DINOv2 (Oquab et al., 2023): a self-supervised ViT image encoder."""

from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, UInt8

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import hf_configs, loading, vit
from grounding_jax.encoders.base import ImageEncoder
from grounding_jax.encoders.dinov2.params import WEIGHT_NAME_MAP
from grounding_jax.encoders.registry import register
from grounding_jax.encoders.transformer import build_layer_norm, build_transformer_layers
from grounding_jax.errors import GroundingError


@register("dinov2")
class Dinov2(ImageEncoder):
    def __init__(self, config: Any, size: int, rngs: nnx.Rngs) -> None:
        if config.use_swiglu_ffn:
            raise GroundingError("DINOv2's giant size, whose MLPs are gated, is not supported")
        super().__init__(size)
        self.width = width = config.hidden_size
        config.intermediate_size = int(width * config.mlp_ratio)
        self.patches = vit.PatchEmbedding(size, config.patch_size, width, bias=True, rngs=rngs)
        self.class_token = nnx.Param(jnp.zeros((1, 1, width)))
        trained_side = config.image_size // config.patch_size
        self.positions = nnx.Param(jnp.zeros((1, 1 + trained_side**2, width)))
        self.layers = build_transformer_layers(config, norm_first=True, rngs=rngs)
        self.attention_gains = nnx.List(nnx.Param(jnp.ones(width)) for _ in self.layers)
        self.mlp_gains = nnx.List(nnx.Param(jnp.ones(width)) for _ in self.layers)
        self.last_norm = build_layer_norm(config, rngs)

    @classmethod
    def load(cls, settings: EncoderConfig) -> Self:
        config = hf_configs.load_config(settings.name)
        return loading.load_weights(
            settings.name, lambda rngs: cls(config, settings.image_size, rngs), WEIGHT_NAME_MAP
        )

    def __call__(
        self, pixels: UInt8[Array, "images size size 3"]
    ) -> Float[Array, "images rows columns width"]:
        side = self.size // self.patches.in_features[0]
        return self._compute_hidden_states(pixels)[:, 1:].reshape(len(pixels), side, side, -1)

    def pooled(self, pixels: UInt8[Array, "crops size size 3"]) -> Float[Array, "crops width"]:
        return self._compute_hidden_states(pixels)[:, 0]

    def _compute_hidden_states(
        self, pixels: UInt8[Array, "images size size 3"]
    ) -> Float[Array, "images tokens width"]:
        """Returns the last hidden states: the class token's first, then those of the patches."""
        grid, positions = (
            self.patches.embed_patches(vit.IMAGENET_STATISTICS.standardize(pixels)),
            self.positions[0],
        )
        image_count, rows, columns, width = grid.shape
        grid += vit.interpolate_position_embeddings(positions[1:], rows, columns)
        class_tokens = jnp.tile(self.class_token[...] + positions[0], (image_count, 1, 1))
        x = jnp.concatenate([class_tokens, grid.reshape(image_count, -1, width)], axis=1)
        for index, layer in enumerate(self.layers):
            x += self.attention_gains[index] * layer.attention(layer.attention_norm(x))
            x += self.mlp_gains[index] * layer.apply_mlp(layer.mlp_norm(x))
        return self.last_norm(x)
