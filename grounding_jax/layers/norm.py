"""Masked batch normalisation, with statistics synchronised across devices."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers.training import TrainingContext

_MOMENTUM, _EPSILON = 0.9, 1e-5  # PyTorch's defaults, since the paper names none.


class BatchNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))
        self.mean = nnx.BatchStat(jnp.zeros(width))
        self.variance = nnx.BatchStat(jnp.ones(width))

    def __call__(
        self,
        x: Float[Array, "batch entries dim"],
        weight: Float[Array, "batch entries"],
        training: TrainingContext | None,
    ) -> Float[Array, "batch entries dim"]:
        """`weight` is how many times each entry counts: 0 for padding, where `x` must be finite."""
        mean, variance = self.mean[...], self.variance[...]
        if training is not None:
            total_weight = training.sum_over_devices(weight.sum())
            normalized_weight = weight[..., None] / jnp.maximum(total_weight, 1)
            mean = training.sum_over_devices((normalized_weight * x).sum((0, 1)))
            variance = training.sum_over_devices(
                (normalized_weight * jnp.square(x - mean)).sum((0, 1))
            )
            update_rate = jnp.where(total_weight > 0, 1 - _MOMENTUM, 0)
            self.mean[...] += update_rate * (mean - self.mean[...])
            self.variance[...] += update_rate * (variance - self.variance[...])
        return (x - mean) * (jax.lax.rsqrt(variance + _EPSILON) * self.scale) + self.bias
