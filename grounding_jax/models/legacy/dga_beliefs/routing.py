"""Gives each text the answer of the part that it needs: the namer, or the steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from grounding_jax.models.legacy.dga_beliefs.heads.namer import Name, Named
from grounding_jax.ops.nms import NO_BOX


class Answer(NamedTuple):
    """The fields of `Output`, but for the scores."""

    logits: Float[Array, "sentences 1 regions"]
    boxes: Float[Array, "sentences 1 regions 4"]
    attention: dict[str, Array]
    finalists: Int[Array, "sentences 1 finalists"] | None


def by_name_or_steps(name: Name, named: Named, by_steps: Callable[[], Answer]) -> Answer:
    """The steps cost most, so they do not run for a batch of bare names, as `label` asks them."""
    is_bare, shapes = name.is_bare > 0, jax.eval_shape(by_steps)
    by_name = Answer(
        named.logits[:, None],
        named.boxes[:, None],
        attention=jax.tree.map(jnp.zeros_like, shapes.attention),
        finalists=jax.tree.map(lambda x: jnp.full_like(x, NO_BOX), shapes.finalists),
    )

    def either(
        bare: Shaped[Array, "sentences ..."], other: Shaped[Array, "sentences ..."]
    ) -> Array:
        return jax.vmap(jnp.where)(is_bare, bare, other)

    def mixed() -> Answer:
        return jax.tree.map(either, by_name, by_steps())

    answer = jax.lax.cond(is_bare.all(), lambda: by_name, mixed)
    return answer._replace(attention=answer.attention | name._asdict())
