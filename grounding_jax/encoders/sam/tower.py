"""SAM's image encoder: a ViT with window attention, and global attention in a few layers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.encoders.transformer import build_layer_norm, exact_gelu

FeatureGrid = Float[Array, "rows columns dim"]


class GridAttention(nnx.Module):
    """Window attention, with a relative position bias for each row and column offset."""

    def __init__(self, config: Any, side: int, rngs: nnx.Rngs) -> None:
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.project = nnx.Linear(width, 3 * width, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.down = nnx.Param(jnp.zeros((2 * side - 1, width // self.heads)))
        self.across = nnx.Param(jnp.zeros((2 * side - 1, width // self.heads)))

    def __call__(
        self, x: Float[Array, "windows side side dim"]
    ) -> Float[Array, "windows side side dim"]:
        window_count, side = x.shape[:2]
        offsets = np.arange(side)[:, None] - np.arange(side) + side - 1
        row_embeddings, column_embeddings = self.down[offsets], self.across[offsets]

        def compute_head_attention(qkv: Float[Array, "3 windows patches 1 head_dim"]) -> Array:
            query = qkv[0].reshape(window_count, side, side, -1)
            row_bias = jnp.einsum("syxd,ykd->syxk", query, row_embeddings)
            column_bias = jnp.einsum("syxd,xkd->syxk", query, column_embeddings)
            bias = (row_bias[..., None] + column_bias[..., None, :]).reshape(
                window_count, 1, side**2, -1
            )
            return jax.nn.dot_product_attention(qkv[0], qkv[1], qkv[2], bias)

        projected = self.project(x).reshape(window_count, side**2, 3, self.heads, 1, -1)
        # One head at a time: all heads at once would need gigabytes in a global layer.
        attended = jax.lax.map(compute_head_attention, projected.transpose(3, 2, 0, 1, 4, 5))
        return self.out(jnp.moveaxis(attended, 0, 2).reshape(x.shape))


class Block(nnx.Module):
    def __init__(self, config: Any, window_size: int, rngs: nnx.Rngs) -> None:
        self.window = window_size
        self.attention_norm = build_layer_norm(config, rngs)
        self.attention = GridAttention(config, window_size, rngs)
        self.mlp_norm = build_layer_norm(config, rngs)
        self.mlp_in = nnx.Linear(config.hidden_size, config.mlp_dim, rngs=rngs)
        self.mlp_out = nnx.Linear(config.mlp_dim, config.hidden_size, rngs=rngs)

    def __call__(self, x: FeatureGrid) -> FeatureGrid:
        side, window_size = len(x), self.window
        windows_per_side = -(-side // window_size)
        padded = jnp.pad(
            self.attention_norm(x), [(0, windows_per_side * window_size - side)] * 2 + [(0, 0)]
        )
        windows = padded.reshape(
            windows_per_side, window_size, windows_per_side, window_size, -1
        ).swapaxes(1, 2)
        attended = self.attention(jax.lax.collapse(windows, 0, 2)).reshape(windows.shape)
        x += attended.swapaxes(1, 2).reshape(padded.shape)[:side, :side]
        return x + self.mlp_out(exact_gelu(self.mlp_in(self.mlp_norm(x))))


class ImageTower(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, patch_size, output_channels = (
            config.hidden_size,
            config.patch_size,
            config.output_channels,
        )
        side, is_global = config.image_size // patch_size, config.global_attn_indexes.__contains__
        self.patches = nnx.Conv(
            3, width, (patch_size, patch_size), patch_size, padding="VALID", rngs=rngs
        )
        self.positions = nnx.Param(jnp.zeros((1, side, side, width)))
        self.layers = nnx.List(
            Block(config, side if is_global(index) else config.window_size, rngs)
            for index in range(config.num_hidden_layers)
        )
        self.neck = nnx.Sequential(
            nnx.Conv(width, output_channels, (1, 1), use_bias=False, rngs=rngs),
            nnx.LayerNorm(output_channels, rngs=rngs),
            nnx.Conv(output_channels, output_channels, (3, 3), use_bias=False, rngs=rngs),
            nnx.LayerNorm(output_channels, rngs=rngs),
        )

    def __call__(self, pixels: Float[Array, "size size 3"]) -> FeatureGrid:
        x = self.patches(pixels) + self.positions[0]
        for layer in self.layers:
            x = layer(x)
        return self.neck(x)
