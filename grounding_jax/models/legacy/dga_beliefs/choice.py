"""Chooses among a step's objects, by its words and the earlier steps' beliefs (eq. B9, B10)."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import messages
from grounding_jax.layers.linear import Linear
from grounding_jax.models.legacy.dga_beliefs.config import BeliefConfig
from grounding_jax.models.legacy.dga_beliefs.objects import Objects
from grounding_jax.ops import boxes as box_ops

STEPS_HEARD = 2  # "Between" has two anchors. A chain needs only the step before.


class Choice(NamedTuple):
    logits: Float[Array, "sentences shortlist"]
    graph: Float[Array, "sentences shortlist known"]  # The messages and the ranks.


class Belief(NamedTuple):
    """What one step concluded."""

    objects: Objects
    of_regions: Float[Array, "sentences shortlist"]  # A softmax, which the losses read.
    of_objects: Float[Array, "sentences shortlist"]  # The same, with copies merged.
    runs: Float[Array, " sentences"]  # 1 if the expression needs this step, and otherwise 0.
    choice: Choice


def graph_width(config: BeliefConfig) -> int:
    return STEPS_HEARD * messages.MESSAGE_WIDTH + config.ranks * messages.RANKS_WIDTH


class Chooser(nnx.Module):
    def __init__(self, config: BeliefConfig, rngs: nnx.Rngs) -> None:
        width, self.ranks = config.memory_width, config.ranks
        known = graph_width(config)
        zeros = nnx.initializers.zeros
        self.weigh = Linear(config.attention_width, known, kernel_init=zeros, rngs=rngs)
        self.modulate = Linear(config.attention_width, 2 * width, rngs=rngs)
        self.from_state = Linear(width, width, rngs=rngs)
        self.from_graph = Linear(known, width, use_bias=False, rngs=rngs)
        self.hidden = Linear(width, width // 2, rngs=rngs)
        self.score = Linear(width // 2, 1, use_bias=False, kernel_init=zeros, rngs=rngs)

    def __call__(
        self, objects: Objects, control: Float[Array, "sentences dim"], earlier: Sequence[Belief]
    ) -> Choice:
        """Returns the logits of the step's belief in each region of its shortlist (eq. B9)."""
        known = [
            messages.compute_messages(
                objects.boxes, own.objects.boxes, own.runs[:, None] * own.of_objects
            )
            for own in earlier[::-1][:STEPS_HEARD]
        ]
        silence = jnp.zeros((*objects.mask.shape, messages.MESSAGE_WIDTH))
        known += [silence] * (STEPS_HEARD - len(known))
        if self.ranks:
            is_object = jnp.where(objects.mask, nnx.sigmoid(objects.logits), 0)
            known.append(messages.compute_ranks(objects.boxes, is_object, from_anchor=known[0]))
        graph = jnp.concatenate(known, -1)

        gain, shift = jnp.split(self.modulate(control)[:, None], 2, axis=-1)
        x = (self.from_state(objects.states) + self.from_graph(graph)) * (1 + gain) + shift
        logits = nnx.log_sigmoid(objects.logits) + (graph * self.weigh(control)[:, None]).sum(-1)
        logits += self.score(nnx.relu(self.hidden(nnx.relu(x))))[..., 0]
        return Choice(logits, graph)


def merge_copies(
    belief: Float[Array, "sentences shortlist"],
    boxes: Float[Array, "sentences shortlist 4"],
    is_detected: Bool[Array, " sentences"],
) -> Float[Array, "sentences shortlist"]:
    """Gives each region's belief to the likeliest region that boxes the same object (eq. B10)."""
    is_copy = box_ops.iou(boxes[:, :, None], boxes[:, None]) > box_ops.MATCH_IOU_THRESHOLD
    is_copy = (is_copy & is_detected[:, None, None]) | jnp.eye(boxes.shape[1], dtype=bool)
    best = jnp.where(is_copy, jax.lax.stop_gradient(belief)[:, None], -1).argmax(-1)
    return (belief[..., None] * nnx.one_hot(best, boxes.shape[1])).sum(1)
