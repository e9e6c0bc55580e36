"""Masked softmax, top-k and other reductions. Padding affects neither values nor gradients."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# Finite, so that a fully masked row gives no NaN.
MASKED_LOGIT = -1e9


def zero_padding(
    x: Float[Array, "*entries dim"], mask: Bool[Array, "*entries"]
) -> Float[Array, "*entries dim"]:
    """Zeroes the padding of `x`. Multiplying by `mask` would propagate NaN."""
    return jnp.where(mask[..., None], x, 0)


def softmax(
    logits: Float[Array, "*shape"], mask: Bool[Array, "*#shape"], axis: int = -1
) -> Float[Array, "*shape"]:
    """Returns the softmax over the entries where `mask` is True, or zeros if there are none."""
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, logits, MASKED_LOGIT), axis=axis), 0)


def log_softmax(
    logits: Float[Array, "*rows n"], mask: Bool[Array, "*#rows n"]
) -> Float[Array, "*rows n"]:
    """Returns log-probabilities over the entries where `mask` is True, and zero elsewhere."""
    return jnp.where(mask, jax.nn.log_softmax(jnp.where(mask, logits, MASKED_LOGIT)), 0)


def l2_normalize(x: Float[Array, "*rows dim"]) -> Float[Array, "*rows dim"]:
    """Scales to unit length. The epsilon is inside the root, so that 0 has a finite gradient."""
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-8)


def subtract_max(
    logits: Float[Array, "*rows n"], mask: Bool[Array, "*#rows n"]
) -> Float[Array, "*rows n"]:
    """Subtracts each row's maximum valid logit, and returns zero where `mask` is False."""
    max_logit = jnp.where(mask, logits, MASKED_LOGIT).max(-1, keepdims=True)
    return jnp.where(mask, logits - max_logit, 0)


def select_top_k_indices(
    logits: Float[Array, "*rows n"], mask: Bool[Array, "*#rows n"], count: int
) -> Int[Array, "*rows count"]:
    """Returns the indices of the `count` largest `logits`, with padding last.

    It sorts, because XLA's `top_k` gathers onto one device.
    """
    return jnp.argsort(-jnp.where(mask, jax.lax.stop_gradient(logits), MASKED_LOGIT))[..., :count]
