"""DGA's language analyzer, which computes an attention distribution over the words per step."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.models.batch import Words
from grounding_jax.models.dga.config import DgaConfig

Guidance = Float[Array, "sentences steps words"]


class Analyzer(nnx.Module):
    def __init__(self, config: DgaConfig, rngs: nnx.Rngs) -> None:
        width, hidden_width = 2 * config.lstm_width, config.attention_width
        self.control_gain = config.control_gain
        self.queries = nnx.List(Linear(width, width, rngs=rngs) for _ in range(config.steps))
        self.first_summary = nnx.Param(rngs.params.normal((width,)) * width**-0.5)
        self.control = Linear(2 * width, width, rngs=rngs)
        self.from_control = Linear(width, hidden_width, use_bias=False, rngs=rngs)
        self.from_word = Linear(width, hidden_width, use_bias=False, rngs=rngs)
        self.relevance = Linear(hidden_width, 1, use_bias=False, rngs=rngs)

    def __call__(
        self,
        states: Float[Array, "sentences words dim"],
        expression: Float[Array, "sentences dim"],
        mask: Bool[Array, "sentences words"],
    ) -> Guidance:
        """Computes each step's word attention (eq. 1, eq. 2 and eq. 3).

        Args:
            states: The BiLSTM's state for each word, h.
            expression: The encoding of the whole expression, q.
            mask: True for the valid words.
        """
        summary = jnp.broadcast_to(self.first_summary[...], expression.shape)
        keys, guidance = self.from_word(states), []
        for query in self.queries:
            # The argument of `self.control` is u (eq. 1). Its output after the ReLU is s (eq. 2).
            control = nnx.relu(self.control(jnp.concatenate([query(expression), summary], -1)))
            control_query = self.control_gain * self.from_control(control)
            relevance = self.relevance(jnp.tanh(control_query[:, None] + keys))
            guidance.append(masking.softmax(relevance[..., 0], mask))  # r (eq. 2)
            summary = (guidance[-1][..., None] * states).sum(1)  # y (eq. 3)
        return jnp.stack(guidance, axis=1)


def compute_parser_guidance(words: Words, steps: int) -> Guidance:
    """Computes DGA*'s word attention: uniform over one constituent per step, last to first.

    With more constituents than `steps`, the first step covers the surplus. With fewer, the last
    constituent is repeated.
    """
    last_constituent = jnp.minimum(words.constituent.max(1), steps - 1)[:, None, None]
    step_constituent = jnp.minimum(jnp.arange(steps)[::-1, None], last_constituent)
    is_selected = words.mask[:, None] & (
        jnp.minimum(words.constituent[:, None], last_constituent) == step_constituent
    )
    return is_selected / jnp.maximum(is_selected.sum(-1, keepdims=True), 1)
