"""The two residual layers of `dga_joint`: attention along edges with features, and an MLP."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.training import TrainingContext, dropout
from grounding_jax.models.dga.joint.config import JointConfig

States = Float[Array, "rows receivers dim"]

_HIDDEN_RATIO = 3
_MAX_AFFINITY_GAIN = 4  # The heads' gains rise evenly from 0, so some start local and some global.


class Senders(NamedTuple):
    """The items that one attention layer reads, and the edges to them."""

    keys: Float[Array, "rows senders dim"]
    values: Float[Array, "rows senders dim"]
    mask: Bool[Array, "rows senders"]
    # The first feature is an affinity of about 0 to 1, which is the attention's prior.
    edges: Float[Array, "#rows features receivers senders"]


def drop_channels(x: States, rate: float, training: TrainingContext | None) -> States:
    """Applies dropout with one channel mask for each row, which needs few random numbers."""
    return x * dropout(jnp.ones((len(x), 1, x.shape[-1])), rate, training)


class KeyValueProjection(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.projection = Linear(width, 2 * width, use_bias=False, rngs=rngs)

    def __call__(self, x: States) -> list[States]:
        return jnp.split(self.projection(self.norm(x)), 2, axis=-1)


class EdgeAttention(nnx.Module):
    """Multi-head attention in which an edge's features extend its sender's key and value."""

    def __init__(self, config: JointConfig, edge_width: int, rngs: nnx.Rngs) -> None:
        self.config, extended_width = config, config.width + config.heads * edge_width
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.query = Linear(config.width, extended_width, rngs=rngs)
        self.output = Linear(extended_width, config.width, rngs=rngs)

    def __call__(self, x: States, senders: Senders, training: TrainingContext | None) -> States:
        """Returns `x` plus the attended values and edge features (eq. J1)."""
        width, heads = self.config.width, self.config.heads

        def split_heads(y: Array) -> Float[Array, "rows heads items head_dim"]:
            return y.reshape(*y.shape[:2], heads, -1).swapaxes(1, 2)

        queries, edge_queries = map(split_heads, jnp.split(self.query(self.norm(x)), [width], -1))
        logits = queries @ split_heads(senders.keys).mT / (width // heads) ** 0.5
        # Elementwise, because a matrix product for each receiver is too small to be efficient.
        edges = jnp.unstack(senders.edges[:, None], axis=2)
        logits += jnp.linspace(0, _MAX_AFFINITY_GAIN, heads)[:, None, None] * edges[0]
        logits += sum(edge_queries[..., i, None] * feature for i, feature in enumerate(edges))
        weights = masking.softmax(logits, senders.mask[:, None, None])
        mean_edges = jnp.stack([(weights * feature).sum(-1) for feature in edges], -1)
        attended = jnp.concatenate([weights @ split_heads(senders.values), mean_edges], -1)
        update = self.output(attended.swapaxes(1, 2).reshape(*x.shape[:2], -1))
        return x + drop_channels(update, self.config.dropout, training)


class Mlp(nnx.Module):
    def __init__(self, config: JointConfig, rngs: nnx.Rngs) -> None:
        self.dropout, hidden_width = config.dropout, _HIDDEN_RATIO * config.width
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.hidden = Linear(config.width, hidden_width, rngs=rngs)
        self.output = Linear(hidden_width, config.width, rngs=rngs)

    def __call__(self, x: States, training: TrainingContext | None) -> States:
        """Returns `x` plus a two-layer perceptron of it (eq. J2)."""
        update = self.output(nnx.relu(self.hidden(self.norm(x))))
        return x + drop_channels(update, self.dropout, training)
