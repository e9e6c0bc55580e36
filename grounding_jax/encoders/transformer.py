"""Builds Transformer layers from a transformers config."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.errors import GroundingError
from grounding_jax.layers.attention import TransformerLayer

exact_gelu = functools.partial(nnx.gelu, approximate=False)
_apply_layer_jitted = jax.jit(TransformerLayer.__call__)

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": exact_gelu,
    "gelu_new": nnx.gelu,
    "gelu_pytorch_tanh": nnx.gelu,
    "quick_gelu": lambda x: x * nnx.sigmoid(1.702 * x),  # The sigmoid approximation of GELU.
    "relu": nnx.relu,
}


def get_activation(config: Any) -> Callable[[Array], Array]:
    if config.hidden_act not in _ACTIVATIONS:
        raise GroundingError(
            f"the encoder's hidden_act is {config.hidden_act!r}; "
            f"these are supported: {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[config.hidden_act]


def build_transformer_layers(
    config: Any, *, norm_first: bool, rngs: nnx.Rngs
) -> nnx.List[TransformerLayer]:
    """Returns clones of one layer, which are quick to build, to load pretrained weights into."""
    layer = TransformerLayer(
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        norm_first=norm_first,
        activation=get_activation(config),
        epsilon=config.layer_norm_eps,
        fast_variance=False,  # On a GPU, LayerNorm is then one kernel instead of three.
        rngs=rngs,
    )
    return nnx.List(nnx.clone(layer) for _ in range(config.num_hidden_layers))


def apply_layers(
    layers: nnx.List[TransformerLayer],
    x: Float[Array, "batch tokens dim"],
    mask: Bool[Array, "#batch #tokens tokens"] | None = None,
) -> Float[Array, "batch tokens dim"]:
    for layer in layers:
        x = _apply_layer_jitted(layer, x, mask)
    return x


def build_layer_norm(config: Any, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(config.hidden_size, epsilon=config.layer_norm_eps, rngs=rngs)
