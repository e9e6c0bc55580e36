"""SAM's prompt encoder and mask decoder, which predict a single mask for a box prompt."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.encoders.transformer import build_layer_norm, exact_gelu

Tokens = Float[Array, "tokens dim"]
ImageTokens = Float[Array, "patches dim"]
_LAST_NORM_EPSILON = 1e-5  # The reference code leaves this norm at PyTorch's default.


class Attention(nnx.Module):
    """Attention with separate key and value inputs, and channels divided by `downsample_rate`."""

    def __init__(self, config: Any, downsample_rate: int, rngs: nnx.Rngs) -> None:
        width, inner_width = config.hidden_size, config.hidden_size // downsample_rate
        self.heads = config.num_attention_heads
        self.query = nnx.Linear(width, inner_width, rngs=rngs)
        self.key = nnx.Linear(width, inner_width, rngs=rngs)
        self.value = nnx.Linear(width, inner_width, rngs=rngs)
        self.out = nnx.Linear(inner_width, width, rngs=rngs)

    def __call__(self, queries: Tokens, keys: ImageTokens, values: ImageTokens) -> Tokens:
        projected = self.query(queries), self.key(keys), self.value(values)
        query, key, value = (x.reshape(len(x), self.heads, -1) for x in projected)
        return self.out(jax.nn.dot_product_attention(query, key, value).reshape(len(queries), -1))


class TwoWayLayer(nnx.Module):
    """Token self-attention, then token-to-image and image-to-token cross-attention."""

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        self.among_tokens = Attention(config, 1, rngs)
        self.to_cells = Attention(config, config.attention_downsample_rate, rngs)
        self.to_tokens = Attention(config, config.attention_downsample_rate, rngs)
        self.mlp_in = nnx.Linear(config.hidden_size, config.mlp_dim, rngs=rngs)
        self.mlp_out = nnx.Linear(config.mlp_dim, config.hidden_size, rngs=rngs)
        self.norms = nnx.Dict(
            {str(number): build_layer_norm(config, rngs) for number in range(1, 5)}
        )

    def __call__(
        self,
        x: Tokens,
        prompt: Tokens,
        patches: ImageTokens,
        positions: ImageTokens,
        *,
        is_first: bool,
    ) -> tuple[Tokens, ImageTokens]:
        if is_first:  # `x` still equals `prompt`, and there is no residual connection.
            x = self.norms["1"](self.among_tokens(x, x, x))
        else:
            x = self.norms["1"](x + self.among_tokens(x + prompt, x + prompt, x))
        x = self.norms["2"](x + self.to_cells(x + prompt, patches + positions, patches))
        x = self.norms["3"](x + self.mlp_out(nnx.relu(self.mlp_in(x))))
        return x, self.norms["4"](patches + self.to_tokens(patches + positions, x + prompt, x))


class MaskDecoder(nnx.Module):
    def __init__(self, config: Any, image_size: int, rngs: nnx.Rngs) -> None:
        width, self.image_size = config.hidden_size, image_size
        self.frequencies = nnx.Param(jnp.zeros((2, width // 2)))
        self.top_left, self.bottom_right, self.no_mask, self.quality_token = (
            nnx.Embed(1, width, rngs=rngs) for _ in range(4)
        )
        self.mask_tokens = nnx.Embed(config.num_multimask_outputs + 1, width, rngs=rngs)
        self.layers = nnx.List(TwoWayLayer(config, rngs) for _ in range(config.num_hidden_layers))
        self.last_attention = Attention(config, config.attention_downsample_rate, rngs)
        self.last_norm = nnx.LayerNorm(width, epsilon=_LAST_NORM_EPSILON, rngs=rngs)
        upscale_options: Any = {
            "strides": 2,
            "padding": "VALID",
            "transpose_kernel": True,
            "rngs": rngs,
        }
        self.upscale = nnx.ConvTranspose(width, width // 4, (2, 2), **upscale_options)
        self.upscale_norm = nnx.LayerNorm(width // 4, rngs=rngs)
        self.upscale_again = nnx.ConvTranspose(width // 4, width // 8, (2, 2), **upscale_options)
        self.classify = nnx.List(
            nnx.Linear(width, layer_width, rngs=rngs) for layer_width in (width, width, width // 8)
        )

    def __call__(
        self, feature_map: Float[Array, "rows columns dim"], box: Float[Array, "4"]
    ) -> Float[Array, "4*rows 4*columns"]:
        """Returns the mask logits. `box` is normalised to [0, 1] in the padded square input."""
        corners = self._embed_points(box.reshape(2, 2) + 0.5 / self.image_size)  # A pixel's centre.
        corners += jnp.concatenate([self.top_left.embedding[...], self.bottom_right.embedding[...]])
        output_tokens = self.quality_token.embedding[...], self.mask_tokens.embedding[...]
        x = prompt = jnp.concatenate([*output_tokens, corners])
        centres = (jnp.arange(len(feature_map)) + 0.5) / len(feature_map)
        positions = self._embed_points(jnp.stack(jnp.meshgrid(centres, centres), -1).reshape(-1, 2))
        patches = feature_map.reshape(positions.shape) + self.no_mask.embedding[...]
        for index, layer in enumerate(self.layers):
            x, patches = layer(x, prompt, patches, positions, is_first=not index)
        x = self.last_norm(x + self.last_attention(x + prompt, patches + positions, patches))
        upscaled = exact_gelu(self.upscale_norm(self.upscale(patches.reshape(feature_map.shape))))
        first, second, third = self.classify
        classifier = third(nnx.relu(second(nnx.relu(first(x[1])))))  # x[1]: first mask token.
        return exact_gelu(self.upscale_again(upscaled)) @ classifier

    def _embed_points(self, points: Float[Array, "points 2"]) -> Float[Array, "points dim"]:
        angles = 2 * jnp.pi * (2 * points - 1) @ self.frequencies[...]
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
