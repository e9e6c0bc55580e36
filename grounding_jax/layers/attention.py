"""Multi-head self-attention and the Transformer layer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers.linear import Linear
from grounding_jax.runtime.devices import is_cpu_target
from grounding_jax.runtime.precision import has_fused_attention

Bias = Float[Array, "batch heads queries keys"] | None


_FUSED_HEAD_WIDTHS = range(8, 129, 8)  # cuDNN supports these on every GPU from the A100 on.

# Under `with portable_kernels_only(True)`, traces use no cuDNN kernels, which `jax.export`
# rejects. JAX caches these traces separately.
portable_kernels_only = jax.make_user_context(False)


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.query = Linear(width, width, rngs=rngs)
        self.key = Linear(width, width, rngs=rngs)
        self.value = Linear(width, width, rngs=rngs)
        self.out = Linear(width, width, rngs=rngs)

    def split_heads(self, x: Float[Array, "*rows dim"]) -> Float[Array, "*rows heads head_dim"]:
        return x.reshape(*x.shape[:-1], self.heads, -1)

    def __call__(
        self,
        x: Float[Array, "batch tokens dim"],
        mask: Bool[Array, "#batch #tokens tokens"] | None = None,
        bias: Bias = None,
    ) -> Float[Array, "batch tokens dim"]:
        query, key, value = (
            self.split_heads(projection(x)) for projection in (self.query, self.key, self.value)
        )
        inputs = query, key, value, bias, None if mask is None else mask[:, None]
        if is_cpu_target():
            attended = _compute_attention_on_cpu(*inputs)
        else:
            # An image tower in bfloat16 gets cuDNN's flash attention. XLA fuses the rest as it can.
            is_plain_bfloat16 = bias is None and mask is None and query.dtype == jnp.bfloat16
            is_supported = query.shape[-1] in _FUSED_HEAD_WIDTHS and not portable_kernels_only.value
            implementation: Any = (
                "cudnn" if is_plain_bfloat16 and is_supported and has_fused_attention() else None
            )
            attended = jax.nn.dot_product_attention(*inputs, implementation=implementation)
        return self.out(attended.reshape(*attended.shape[:2], -1))


def _compute_attention_on_cpu(
    query: Float[Array, "batch queries heads head_dim"],
    key: Float[Array, "batch keys heads head_dim"],
    value: Float[Array, "batch keys heads head_dim"],
    bias: Bias,
    mask: Bool[Array, "#batch 1 #queries keys"] | None,
) -> Float[Array, "batch queries heads head_dim"]:
    """Computes `jax.nn.dot_product_attention` in a layout that takes half the time on a CPU."""
    query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
    logits = query @ key.mT if bias is None else query @ key.mT + bias
    if mask is not None:
        logits = jnp.where(mask, logits, jnp.finfo(logits.dtype).min)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    return (weights @ value / weights.sum(-1, keepdims=True)).swapaxes(1, 2)


class TransformerLayer(nnx.Module):
    """Attention and an MLP with residual connections, pre-norm (ViT) or post-norm (BERT)."""

    def __init__(
        self,
        width: int,
        heads: int,
        hidden_width: int,
        *,
        norm_first: bool,
        activation: Callable[[Array], Array] = nnx.relu,
        epsilon: float = 1e-5,
        fast_variance: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        norm = functools.partial(nnx.LayerNorm, epsilon=epsilon, use_fast_variance=fast_variance)
        self.norm_first = norm_first
        self.activation = activation
        self.attention = Attention(width, heads, rngs)
        self.attention_norm = norm(width, rngs=rngs)
        self.mlp_in = Linear(width, hidden_width, rngs=rngs)
        self.mlp_out = Linear(hidden_width, width, rngs=rngs)
        self.mlp_norm = norm(width, rngs=rngs)

    def __call__(
        self,
        x: Float[Array, "batch tokens dim"],
        mask: Bool[Array, "#batch #tokens tokens"] | None = None,
        bias: Bias = None,
    ) -> Float[Array, "batch tokens dim"]:
        if self.norm_first:
            x += self.attention(self.attention_norm(x), mask, bias)
            return x + self.apply_mlp(self.mlp_norm(x))
        x = self.attention_norm(x + self.attention(x, mask, bias))
        return self.mlp_norm(x + self.apply_mlp(x))

    def apply_mlp(self, x: Float[Array, "*tokens dim"]) -> Float[Array, "*tokens dim"]:
        return self.mlp_out(self.activation(self.mlp_in(x)))
