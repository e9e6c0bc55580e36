"""ViT components: pixel normalisation, patch embedding and position embedding interpolation."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from grounding_jax.errors import GroundingError

_PYTORCH_CUBIC_COEFFICIENT = -0.75  # The free parameter of the cubic kernel. JAX's is -0.5.


class ChannelStatistics(NamedTuple):
    """Per-channel mean and standard deviation of the training images, for values in [0, 1]."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def standardize(self, pixels: UInt8[Array, "*pixels 3"]) -> Float[Array, "*pixels 3"]:
        mean, std = np.array(self, np.float32)
        return (pixels / 255 - mean) / std


IMAGENET_STATISTICS = ChannelStatistics(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class PatchEmbedding(nnx.LinearGeneral):
    """Embeds each square patch with one matmul, which is faster than a convolution."""

    def __init__(
        self, size: int, patch_size: int, width: int, *, bias: bool, rngs: nnx.Rngs
    ) -> None:
        if size % patch_size:
            raise GroundingError(f"image_size must be a multiple of {patch_size}, not {size}")
        super().__init__(
            (patch_size, patch_size, 3), width, axis=(-3, -2, -1), use_bias=bias, rngs=rngs
        )

    def embed_patches(
        self, x: Float[Array, "images height width 3"]
    ) -> Float[Array, "images rows columns dim"]:
        (image_count, height, width, _), patch_size = x.shape, self.in_features[0]
        patches = x.reshape(
            image_count, height // patch_size, patch_size, width // patch_size, patch_size, 3
        )
        return self(patches.swapaxes(2, 3))


def interpolate_position_embeddings(
    positions: Float[Array, "patches dim"], rows: int, columns: int
) -> Float[Array, "rows columns dim"]:
    """Resamples `positions` from their square training grid to `rows` by `columns`."""
    side = round(len(positions) ** 0.5)
    grid = positions.reshape(side, side, -1)
    return jnp.einsum(
        "ry,yxd,cx->rcd",
        _build_bicubic_matrix(side, rows),
        grid,
        _build_bicubic_matrix(side, columns),
    )


def _build_bicubic_matrix(input_size: int, output_size: int) -> Float[np.ndarray, "outputs inputs"]:
    """Returns PyTorch's bicubic resampling as a matrix. `jax.image.resize` differs from it."""
    a = _PYTORCH_CUBIC_COEFFICIENT
    centres = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    distance = np.abs(centres[:, None] - taps)
    weights = np.where(
        distance <= 1,
        ((a + 2) * distance - a - 3) * distance * distance + 1,
        a * (((distance - 5) * distance + 8) * distance - 4),
    )
    return np.einsum(
        "nt,nto->no", weights, np.eye(input_size)[taps.clip(0, input_size - 1)]
    ).astype(np.float32)
