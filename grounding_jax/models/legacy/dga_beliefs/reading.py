"""Decides which steps an expression needs, and which words each of them reads (eq. B1-B3)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.models.batch import MENTION_SLOTS
from grounding_jax.models.legacy.dga_beliefs.config import BeliefConfig

# A step attends to words three times: for what its thing is, how it looks, and where it is.
NAME, LOOK, PLACE = range(3)
_ROLES = 3
_ATTENTION_GAIN = 3  # The BiLSTM's states are small, and a step should be able to pick one word.


class Reading(NamedTuple):
    attention: Float[Array, "sentences steps roles words"]
    # For the name and the look: how far a word is read together with the one before it.
    pairing: Float[Array, "sentences 2 words"]
    description: Float[Array, "sentences steps dim"]  # Of the name and the look.
    control: Float[Array, "sentences steps dim"]  # Of the place.
    need: Float[Array, "sentences steps-1"]  # The logit that each step but the last is needed.
    embeddings: Float[Array, "sentences words word_dim"]
    states: Float[Array, "sentences words dim"]  # The BiLSTM's.

    def mix(
        self,
        of_words: Float[Array, "sentences words any"],
        of_pairs: Float[Array, "sentences words any"] | None,
    ) -> Float[Array, "sentences steps 2 any"]:
        """Averages a value of each word, or of its pair, by the attention to name and look."""
        attention = self.attention[:, :, :PLACE]
        if of_pairs is None:
            return attention @ of_words[:, None]
        paired = attention * self.pairing[:, None]
        return (attention - paired) @ of_words[:, None] + paired @ of_pairs[:, None]


class Reader(nnx.Module):
    def __init__(self, config: BeliefConfig, rngs: nnx.Rngs) -> None:
        self.steps, self.in_context = config.steps, config.words_in_context
        # A model of fewer steps has the same weights, so that it can start from one of more.
        self.slots = max(config.steps, MENTION_SLOTS)
        state, hidden = 2 * config.lstm_width, config.attention_width
        self.hidden = Linear(state, hidden, rngs=rngs)
        self.relevance = Linear(hidden, self.slots * _ROLES, use_bias=False, rngs=rngs)
        self.pairing = Linear(hidden, 2, rngs=rngs)
        self.describe = Linear(2 * config.word_width, hidden, rngs=rngs)
        self.control = Linear(state if self.in_context else config.word_width, hidden, rngs=rngs)
        self.need_hidden = Linear(state, hidden, rngs=rngs)
        self.need = Linear(hidden, self.slots - 1, rngs=rngs)

    def __call__(
        self,
        embeddings: Float[Array, "sentences words word_dim"],
        states: Float[Array, "sentences words dim"],
        expression: Float[Array, "sentences dim"],
        mask: Bool[Array, "sentences words"],
    ) -> Reading:
        unused, hidden = self.slots - self.steps, nnx.relu(self.hidden(states))
        relevance = self.relevance(hidden).mT.reshape(len(mask), self.slots, _ROLES, -1)
        attention = masking.softmax(_ATTENTION_GAIN * relevance[:, unused:], mask[:, None, None])
        named = jax.lax.collapse(attention[:, :, :PLACE] @ embeddings[:, None], 2)
        placed = attention[:, :, PLACE] @ (states if self.in_context else embeddings)
        return Reading(
            attention,
            pairing=nnx.sigmoid(self.pairing(hidden)).mT,
            description=nnx.relu(self.describe(named)),
            control=nnx.relu(self.control(placed)),
            need=self.need(nnx.relu(self.need_hidden(expression)))[:, unused:],
            embeddings=embeddings,
            states=states,
        )


def open_steps(is_wanted: Float[Array, "sentences steps-1"]) -> Float[Array, "sentences steps"]:
    """Returns 1 for each step that runs. The last always does, and others if the next does."""
    wanted = jnp.pad(is_wanted, [(0, 0), (0, 1)], constant_values=1)
    return jnp.cumprod(wanted[:, ::-1], axis=1)[:, ::-1]
