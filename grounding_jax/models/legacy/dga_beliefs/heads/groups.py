"""Gives `ground` one box for a plural, around all of its things (eq. B18)."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.models.batch import Batch
from grounding_jax.models.legacy.dga_beliefs.heads.namer import Name

# Of the best region's probability. On val, 0.5 leaves out too many of a group's things.
_MEMBER_SHARE = 0.3


def around_plural(
    batch: Batch,
    name: Name,
    logits: Float[Array, "sentences 1 regions"],
    boxes: Float[Array, "sentences 1 regions 4"],
) -> Float[Array, "sentences 1 regions 4"]:
    """Widens the best region's box where the text ends in a plural name.

    Words after the name may single one out. A user's own boxes stay as given.
    """
    assert batch.words.is_plural is not None
    scores = jnp.where(batch.candidates, nnx.sigmoid(logits), 0)
    best = scores.max(-1, keepdims=True)
    is_member = (scores >= _MEMBER_SHARE * best)[..., None]
    low = boxes[..., :2].min(2, keepdims=True, where=is_member, initial=1)
    high = boxes[..., 2:].max(2, keepdims=True, where=is_member, initial=0)
    is_last = name.is_head.argmax(1) == batch.words.mask.sum(1) - 1
    is_group = name.at_head(batch.words.is_plural) & is_last & batch.is_detected
    is_widened = is_group[:, None, None] & (scores == best)
    return jnp.where(is_widened[..., None], jnp.concatenate([low, high], -1), boxes)
