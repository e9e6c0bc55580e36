"""Transformer cross-attention between a caption's few phrases and an image's many regions.

The result equals that of a standard post-norm layer. The matrix products are reassociated, so that
a kernel multiplies one row per phrase and head, instead of one per sentence and region.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.layers import masking
from grounding_jax.layers.attention import TransformerLayer
from grounding_jax.layers.linear import Linear, apply_kernel

Phrases = Float[Array, "sentences phrases dim"]
Regions = Float[Array, "sentences regions dim"]
HeadVectors = Float[Array, "sentences phrases heads head_dim"]
# A full-width vector for each phrase and head.
ProjectedHeads = Float[Array, "sentences phrases*heads dim"]


def attend_phrases_to_regions(
    layer: TransformerLayer,
    phrases: Phrases,
    regions: Regions,
    is_region: Bool[Array, "sentences regions"],
) -> Phrases:
    """Applies eq. 10. The key bias is omitted: it is constant, so the softmax cancels it."""
    attention = layer.attention
    queries = attention.split_heads(attention.query(phrases))
    logits = _absorb_projection(queries, attention.key) @ regions.mT * queries.shape[-1] ** -0.5
    pooled_regions = masking.softmax(logits, is_region[:, None]) @ regions
    values = jnp.einsum(
        "sphd,dhc->sphc",
        pooled_regions.reshape(*queries.shape[:3], -1),
        attention.split_heads(attention.value.kernel[...]),
    )
    attended = attention.out(values.reshape(phrases.shape) + _get_bias(attention.value))
    x = layer.attention_norm(phrases + attended)
    return layer.mlp_norm(x + layer.apply_mlp(x))


def attend_regions_to_phrases(
    layer: TransformerLayer,
    regions: Float[Array, "images regions dim"],
    image: Int[Array, " sentences"],
    phrases: Phrases,
    is_phrase: Bool[Array, "sentences phrases"],
) -> Regions:
    """Applies eq. 11, as the sum of a per-image residual and per-sentence messages."""
    attention, norm = layer.attention, layer.attention_norm
    assert norm.scale is not None and norm.bias is not None
    scale, offset = norm.scale[...], norm.bias[...]
    weights, messages = _compute_messages(layer, regions[image], phrases, is_phrase)
    residual = regions + _get_bias(attention.out)
    x = residual[image] + weights @ messages

    # mlp_in(norm(x)) = project_centred(x) / std + mlp_in(offset). `project_centred` is linear, so
    # it is applied to `residual` and `messages`, which together have far fewer rows than x.
    def project_centred(rows: Float[Array, "*rows dim"]) -> Float[Array, "*rows hidden"]:
        return apply_kernel((rows - rows.mean(-1, keepdims=True)) * scale, layer.mlp_in.kernel[...])

    inverse_std = jax.lax.rsqrt(x.var(-1, keepdims=True) + norm.epsilon)
    hidden = inverse_std * (
        project_centred(residual)[image] + weights @ project_centred(messages)
    ) + layer.mlp_in(offset)
    return layer.mlp_norm(norm(x) + layer.mlp_out(layer.activation(hidden)))


def _compute_messages(
    layer: TransformerLayer,
    regions: Regions,
    phrases: Phrases,
    is_phrase: Bool[Array, "sentences phrases"],
) -> tuple[Float[Array, "sentences regions phrases*heads"], ProjectedHeads]:
    """Returns each region's attention weights, and the message of each phrase and head."""
    attention = layer.attention
    keys, values = (
        attention.split_heads(projection(phrases))
        for projection in (attention.key, attention.value)
    )
    logits = regions @ _absorb_projection(keys, attention.query).mT
    logits = logits.reshape(*regions.shape[:2], *keys.shape[1:3])
    logits += (keys * attention.split_heads(_get_bias(attention.query))).sum(-1)[:, None]
    weights = masking.softmax(logits * keys.shape[-1] ** -0.5, is_phrase[:, None, :, None], axis=2)
    output_kernel = attention.out.kernel[...].reshape(*values.shape[2:], -1)
    messages = jnp.einsum("sphc,hcd->sphd", values, output_kernel)
    return jax.lax.collapse(weights, 2), jax.lax.collapse(messages, 1, 3)


def _absorb_projection(heads: HeadVectors, projection: Linear) -> ProjectedHeads:
    """Returns a p for each head h, so that p . region = h . (region @ that head's kernel)."""
    kernel = projection.kernel[...].reshape(-1, *heads.shape[2:])
    return jax.lax.collapse(jnp.einsum("sphc,dhc->sphd", heads, kernel), 1, 3)


def _get_bias(projection: Linear) -> Float[Array, " dim"]:
    assert projection.bias is not None
    return projection.bias[...]
