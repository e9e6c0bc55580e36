"""A head that serves `find` alone, in a model without the verifier.

It gives each region of the last step its own probability of being one of the answer. It only
watches the steps: no gradient flows back, unless `members_see` is on.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers.linear import Linear
from grounding_jax.models.batch import Batch
from grounding_jax.models.legacy.dga_beliefs.choice import Belief, graph_width
from grounding_jax.models.legacy.dga_beliefs.config import BeliefConfig
from grounding_jax.models.legacy.dga_beliefs.heads import evidence
from grounding_jax.models.legacy.dga_beliefs.reading import Reading

_FIRST_LOGIT = -3.0  # Few regions are ever an answer.


class Members(nnx.Module):
    def __init__(self, config: BeliefConfig, rngs: nnx.Rngs) -> None:
        width = config.members
        self.from_evidence = Linear(evidence.WIDTH, width, rngs=rngs)
        self.from_graph = Linear(graph_width(config), width, use_bias=False, rngs=rngs)
        self.modulate = Linear(config.attention_width, 2 * width, rngs=rngs)
        zeros = nnx.initializers.zeros
        self.from_state = (
            Linear(config.memory_width, width, kernel_init=zeros, rngs=rngs)
            if config.members_see
            else None
        )
        self.hidden = Linear(2 * width, width, rngs=rngs)
        self.score = Linear(width, 1, kernel_init=zeros, rngs=rngs)

    def __call__(
        self, batch: Batch, reading: Reading, beliefs: Sequence[Belief]
    ) -> Float[Array, "sentences shortlist"]:
        last = beliefs[-1]
        known, graph, control = jax.lax.stop_gradient(
            (evidence.gather(batch, reading, last), last.choice.graph, reading.control[:, -1])
        )
        seen = self.from_evidence(known)
        if self.from_state is not None:
            seen += self.from_state(last.objects.states)
        gain, shift = jnp.split(self.modulate(control)[:, None], 2, axis=-1)
        placed = (seen + self.from_graph(graph)) * (1 + gain) + shift
        hidden = nnx.relu(self.hidden(nnx.relu(jnp.concatenate([seen, placed], -1))))
        return self.score(hidden)[..., 0] + _FIRST_LOGIT


def with_detector(
    batch: Batch, log_probability: Float[Array, "sentences 1 regions"], shift: float
) -> Float[Array, "sentences 1 regions"]:
    """Lets the detector lead on the phrases that a stored model has prompts for."""
    queries, alignment = batch.phrases.name_queries, batch.name_alignment
    if queries is None or alignment is None:
        return log_probability
    together = nnx.log_sigmoid(alignment + shift + log_probability)
    return jnp.where(queries.any(-1, keepdims=True), together, log_probability)
