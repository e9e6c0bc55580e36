"""DGA's dynamic attention: gated message passing on the region graph, guided by the words."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from grounding_jax.layers.edges import RELATIONS
from grounding_jax.layers.linear import Linear
from grounding_jax.models.dga.analyzer import Guidance
from grounding_jax.models.dga.config import DgaConfig
from grounding_jax.models.dga.static import MultiModalGraph

Memory = Float[Array, "sentences regions dim"]
# A smaller gate counts as 0, since dividing by it would overflow the gradient.
_GATE_EPSILON = 1e-12


class Gates(NamedTuple):
    node_weight: Float[Array, "sentences steps regions"]  # lambda
    edge_weight: Float[Array, "sentences steps edge_types"]  # mu
    node_gate: Float[Array, "sentences steps regions"]  # p
    edge_gate: Float[Array, "sentences steps edge_types"]  # nu


def compute_gates(guidance: Guidance, graph: MultiModalGraph) -> Gates:
    """Computes the node and edge weights (eq. 9, eq. 10) and gates (eq. 11) of all steps."""
    # Each matrix product multiplies by the word attention (eq. 9) and sums over words (eq. 10).
    node_weight, edge_weight = guidance @ graph.word_to_node, guidance @ graph.word_to_edge
    # A gate is the cumulative sum of its weights over the steps (eq. 11).
    return Gates(node_weight, edge_weight, node_weight.cumsum(1), edge_weight.cumsum(1))


class DynamicAttention(nnx.Module):
    def __init__(self, config: DgaConfig, rngs: nnx.Rngs) -> None:
        width, self.nonlinear = config.memory_width, config.nonlinear
        self.message_gain = config.message_gain
        self.message = Linear(width, width, use_bias=False, rngs=rngs)
        self.edge_bias = nnx.Param(jnp.zeros((len(RELATIONS), width)))
        self.keep = Linear(width, width, rngs=rngs)
        self.combine = Linear(width, width, rngs=rngs)

    def __call__(
        self, memory: Memory, gates: Gates, edge_types: Int[Array, "sentences regions regions"]
    ) -> tuple[Memory, Float[Array, "sentences steps receivers senders"]]:
        """Updates the node memories by eq. 12, for steps 2 to T.

        The sum over neighbours is two matrix products: one for the messages, one for the biases.

        Args:
            memory: The node memories of step 1, which are the multimodal node features x^M.
            gates: The result of `compute_gates`.
            edge_types: The 1-based type of each edge e_jk, or 0 where there is no edge.

        Returns:
            The memories of step T, and each step's message weights, nu * p. Those of step 1 are 0.
        """
        is_type = nnx.one_hot(edge_types.mT - 1, len(RELATIONS))  # [receiver k, sender j, type]
        edge_counts, flows = is_type.sum(2), [jnp.zeros(edge_types.shape)]
        for step in range(1, gates.node_gate.shape[1]):
            edge_gate = gates.edge_gate[:, step, None]
            previous_gate = gates.node_gate[:, step - 1]
            # The gated sum of the neighbours' messages and edge biases (eq. 12, line 1).
            flow = (is_type * edge_gate[:, None]).sum(-1) * previous_gate[:, None]
            received = (self.message_gain * flow) @ self.message(memory)
            received += (edge_counts * edge_gate) @ self.edge_bias
            # `self.keep` transforms the node's previous memory (eq. 12, line 2).
            merged = received + self.keep(memory)
            # Move the memory towards the compound feature by lambda / p (eq. 12, line 3).
            compound = self.combine(nnx.relu(merged) if self.nonlinear else merged)
            fraction = _compute_update_fraction(gates.node_weight[:, step], previous_gate)
            memory += fraction[..., None] * (compound - memory)
            flows.append(flow)
        return memory, jnp.stack(flows, axis=1)


def _compute_update_fraction(
    node_weight: Float[Array, "sentences regions"], previous_gate: Float[Array, "sentences regions"]
) -> Float[Array, "sentences regions"]:
    """Returns lambda / p of eq. 12, or 0 where p is 0, so that the memory is unchanged."""
    is_nonzero = node_weight + previous_gate > _GATE_EPSILON
    return jnp.where(
        is_nonzero, node_weight / jnp.where(is_nonzero, node_weight + previous_gate, 1), 0
    )
