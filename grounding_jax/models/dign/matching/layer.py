"""The message-passing layer of `dign_matching`, which matches the motifs of the two graphs."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.models.dign.matching.config import MatchingConfig
from grounding_jax.models.dign.matching.edges import PhraseEdges
from grounding_jax.models.dign.matching.nodes import Shortlists, get_state_width

_PROBABILITY_EPSILON = 0.02  # Added to probabilities before taking their logarithm.


class LayerOutput(NamedTuple):
    nodes: Shortlists  # With updated states and logits.
    # Each phrase edge's distribution over the motifs.
    phrase_routing: Float[Array, "sentences receivers senders motifs"]
    # Each phrase edge's addend of its receiver's logits.
    link_logits: Float[Array, "sentences receivers senders shortlist"]


class MatchingLayer(nnx.Module):
    def __init__(self, config: MatchingConfig, rngs: nnx.Rngs) -> None:
        width, motif_count, zeros = get_state_width(config), config.motifs, nnx.initializers.zeros
        self.route = Linear(config.width, motif_count, rngs=rngs)
        self.gate = Linear(config.width, 1, rngs=rngs) if config.gated_layers else None
        self.weigh_own = Linear(config.width, motif_count, kernel_init=zeros, rngs=rngs)
        self.from_messages = Linear(3 * motif_count + 2, width, rngs=rngs)
        self.from_state = Linear(width, width, use_bias=False, rngs=rngs)
        self.modulate = Linear(config.width, 2 * width, rngs=rngs)
        self.mix = Linear(width, width, rngs=rngs)
        self.score = Linear(width, 1, use_bias=False, kernel_init=zeros, rngs=rngs)

    def __call__(
        self,
        nodes: Shortlists,
        edges: PhraseEdges,
        routing: Float[Array, "sentences motifs receivers senders"],
    ) -> LayerOutput:
        """Propagates node attention between phrases (eq. M5, eq. M6, eq. M7, eq. M8)."""
        motif_count, node_attention = routing.shape[1], masking.softmax(nodes.logits, nodes.mask)
        # The node attention of phrase j that reaches each region through each motif (eq. M6).
        propagated = jnp.einsum("skab,sjb->skaj", routing, nodes.scatter_to_regions(node_attention))
        propagated = jnp.einsum("sila,skaj->sijlk", nodes.selection_matrix, propagated)
        # Each phrase edge's distribution over the motifs (eq. M5).
        phrase_routing = jnp.where(edges.mask[..., None], nnx.softmax(self.route(edges.pairs)), 0)
        strength = 1.0 * edges.mask
        if self.gate is not None:
            strength *= nnx.softplus(self.gate(edges.pairs)[..., 0])
        # The agreement (eq. M7) is equal for all regions if an edge's words favour no motif.
        agreement = jnp.log(
            motif_count * (phrase_routing[:, :, :, None] * propagated).sum(-1)
            + _PROBABILITY_EPSILON
        )
        link_logits = strength[..., None] * agreement
        self_messages, routed_messages, total_messages = (
            jnp.log1p(probabilities / _PROBABILITY_EPSILON) / 2
            for probabilities in (
                # From the same phrase's duplicates, parts and distractors.
                jnp.einsum("siilk->silk", propagated),
                ((strength[..., None] * phrase_routing)[:, :, :, None] * propagated).sum(2),
                (edges.mask[..., None, None] * propagated).sum(2),
            )
        )
        logits = (
            nodes.logits
            + link_logits.sum(2)
            + (self_messages * self.weigh_own(edges.loops)[:, :, None]).sum(-1)
        )
        messages = [
            self_messages,
            routed_messages,
            total_messages,
            jnp.stack([node_attention, masking.softmax(logits, nodes.mask)], -1),
        ]
        x = self.from_state(nodes.states) + self.from_messages(jnp.concatenate(messages, -1))
        gain, shift = jnp.split(self.modulate(edges.loops)[:, :, None], 2, axis=-1)
        states = nodes.states + nnx.relu(self.mix(nnx.relu(x * (1 + gain) + shift)))  # eq. M8
        nodes = nodes._replace(states=states, logits=logits + self.score(states)[..., 0])
        return LayerOutput(nodes, phrase_routing, link_logits)
