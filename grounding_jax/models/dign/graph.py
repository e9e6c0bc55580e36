"""DIGN's disentangled graph network, and the MLP and graph attention baselines of Table 2.

A node's state is K chunks, one per motif. Motifs are the leading axis, so that every product is one
batched matrix product.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.training import TrainingContext, dropout
from grounding_jax.models.base import RowLengths
from grounding_jax.models.dign.config import DignConfig
from grounding_jax.results import Motif, Reasoning

Chunks = Float[Array, "motifs batch nodes chunk"]
Neighbours = Bool[Array, "batch nodes nodes"]
EdgeWeights = Float[Array, "motifs batch nodes nodes"]
RoutingBias = EdgeWeights | float  # Added to the logits of eq. 4. The paper has none.

_LEAKY_RELU_SLOPE = 0.2  # The negative slope in the graph attention paper.


def split_chunks(x: Float[Array, "batch nodes dim"], motif_count: int) -> Chunks:
    return jnp.moveaxis(x.reshape(*x.shape[:-1], motif_count, -1), -2, 0)


def concatenate_chunks(chunks: Chunks) -> Float[Array, "batch nodes dim"]:
    """Concatenates each node's chunks (eq. 1 for phrases, eq. 9 for regions)."""
    return jnp.moveaxis(chunks, 0, -2).reshape(*chunks.shape[1:3], -1)


class GraphLayer(nnx.Module):
    def __init__(
        self, graph_type: str, motif_count: int, chunk_width: int, degree: int, rngs: nnx.Rngs
    ) -> None:
        """Initialises the weights so that a node's summed messages match its ego term in scale.

        The sum in eq. 3 has `degree` neighbours, divided among
        `motif_count` motifs, whereas attention weights sum to 1.
        """
        neighbour_gain = 1.0 if graph_type == "attention" else min(1.0, motif_count / degree)

        def create_kernels(gain: float) -> nnx.Param:
            return nnx.Param(
                rngs.params.normal((motif_count, chunk_width, chunk_width))
                * gain
                / chunk_width**0.5
            )

        self.ego = create_kernels(1.0)
        self.neighbour = create_kernels(neighbour_gain) if graph_type != "none" else None
        self.attend = (
            Linear(chunk_width, 2, use_bias=False, rngs=rngs) if graph_type == "attention" else None
        )

    def __call__(
        self, chunks: Chunks, neighbours: Neighbours, bias: RoutingBias
    ) -> tuple[Chunks, EdgeWeights]:
        """Aggregates the neighbours (eq. 3 for phrases, eq. 7 for regions), without dropout.

        Returns:
            The updated chunks, and the edge weights.
        """
        ego = jnp.einsum("kbnc,kcd->kbnd", chunks, self.ego[...])
        if self.neighbour is None:
            return nnx.relu(ego), jnp.zeros((1, *neighbours.shape))
        messages = jnp.einsum("kbnc,kcd->kbnd", chunks, self.neighbour[...])
        if self.attend is None:
            weights = route_edges(chunks, neighbours, bias)
        else:  # Graph attention (Velickovic et al., 2018): one softmax over a node's neighbours.
            receiver, sender = jnp.split(self.attend(messages), 2, axis=-1)
            weights = masking.softmax(
                nnx.leaky_relu(receiver + sender.mT, _LEAKY_RELU_SLOPE), neighbours[None]
            )
        return nnx.relu(ego + weights @ messages), weights  # eq. 3, eq. 7


def route_edges(chunks: Chunks, neighbours: Neighbours, bias: RoutingBias) -> EdgeWeights:
    """Computes neighbour routing (eq. 4): each edge's softmax over the motifs.

    A motif's logit is the dot product of the two nodes' chunks, plus `bias`. The softmax is
    unrolled over the motifs, since reducing a short leading axis is slow on a CPU.
    """
    logits = chunks @ chunks.mT + bias
    exponentials = list(
        jnp.exp(logits - jax.lax.stop_gradient(functools.reduce(jnp.maximum, logits)))
    )
    total = sum(exponentials)
    return jnp.stack(
        [jnp.where(neighbours, exponential / total, 0) for exponential in exponentials]
    )


class GraphNetwork(nnx.Module):
    def __init__(self, config: DignConfig, degree: int, rngs: nnx.Rngs) -> None:
        """Creates the layers. `degree` is a node's typical number of neighbours."""
        self.motifs = config.motifs if config.graph == "disentangled" else 1
        self.symmetric = config.symmetric_edges
        self.dropout = config.dropout
        self.subspaces = Linear(config.width, config.width, rngs=rngs)
        self.layers = nnx.List(
            GraphLayer(config.graph, self.motifs, config.width // self.motifs, degree, rngs)
            for _ in range(config.layers)
        )
        self.gates = nnx.Param(jnp.zeros(config.layers)) if config.gated_layers else None

    def disentangle(self, nodes: Float[Array, "batch nodes dim"]) -> Chunks:
        """Projects each node to unit-norm chunks (eq. 2 for phrases, eq. 6 for regions)."""
        return masking.l2_normalize(split_chunks(nnx.relu(self.subspaces(nodes)), self.motifs))

    def get_neighbours(self, edges: Neighbours) -> Neighbours:
        return edges | edges.mT if self.symmetric else edges

    def __call__(
        self,
        chunks: Chunks,
        edges: Neighbours,
        training: TrainingContext | None,
        bias: RoutingBias = 0,
    ) -> tuple[Chunks, list[EdgeWeights]]:
        """Returns the sum of all layers' states (eq. 5, eq. 8), and each layer's edge weights."""
        total, routing = chunks, []
        for index, layer in enumerate(self.layers):
            chunks, weights = layer(chunks, self.get_neighbours(edges), bias)
            chunks = dropout(chunks, self.dropout, training)
            total += chunks if self.gates is None else self.gates[index] * chunks  # eq. 5, eq. 8
            routing.append(weights)
        return total, routing


def extract_motifs(attention: dict[str, np.ndarray], lengths: RowLengths) -> Reasoning:
    """Converts one sentence's routing weights to unpadded `Motif`s, for explanations."""
    if "phrase_routing" not in attention:
        return Reasoning()
    phrases = attention["phrase_routing"][..., : lengths.phrases, : lengths.phrases]
    regions = attention["region_routing"][..., : lengths.regions, : lengths.regions]
    return Reasoning(motifs=tuple(map(Motif, phrases, regions)))
