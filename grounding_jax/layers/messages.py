"""Geometric messages for a node: its edges to an anchor, and its ranks among its peers."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import geometry, pairs
from grounding_jax.ops import boxes as box_ops

# The pair features, the logarithms of the two containments, and the total attention.
MESSAGE_WIDTH = pairs.FEATURE_WIDTH + 3

_ORDERS = 12  # Five keys from both ends, and two axes outwards from the anchor.
_ORDINALS = (1, 2, 3)  # The second, third and fourth each have a feature of their own.
RANKS_WIDTH = _ORDERS * (2 + len(_ORDINALS))

_MIN_PROBABILITY = 0.02  # Probabilities are kept this far from 0 where their logarithm is taken.
_TIE = 0.015  # Coordinates that differ by less are about equal.
_SIZE_TIE_RATIO = 5  # Logarithms of sides differ by some five times as much as coordinates do.


def compute_messages(
    receivers: Float[Array, "sentences receivers 4"],
    senders: Float[Array, "sentences senders 4"],
    attention: Float[Array, "sentences senders"],
) -> Float[Array, "sentences receivers message"]:
    """Returns each receiver's edges, averaged by the `attention` to their senders."""
    mean = jnp.einsum(
        "fsij,sj->sif",
        pairs.compute_pair_features(receivers[:, :, None], senders[:, None]),
        attention,
    )
    mass = jnp.broadcast_to(attention.sum(1)[:, None, None], (*mean.shape[:2], 1))
    # Of several hats, each has little attention, and holding any one of them should count.
    containment = jnp.log1p(mean[..., pairs.CONTAINMENT].clip(0) / _MIN_PROBABILITY) / 2
    return jnp.concatenate([mean, containment, mass], -1)


def compute_ranks(
    boxes: Float[Array, "sentences shortlist 4"],
    is_object: Float[Array, "sentences shortlist"],
    from_anchor: Float[Array, "sentences shortlist message"],
) -> Float[Array, "sentences shortlist ranks"]:
    """Counts the objects that come before each region, in several orders.

    The anchor itself is not counted, so that a person can be the nearest one to a person.
    """
    from_anchor = jax.lax.stop_gradient(from_anchor)
    counted = is_object * (
        1 - geometry.compute_same_object_probability(from_anchor[..., pairs.IOU])
    )
    x, y = jnp.moveaxis(box_ops.xyxy_to_cxcywh(boxes)[..., :2], -1, 0)
    size = jnp.log(box_ops.area(boxes) + pairs.SIDE_EPSILON**2) / (2 * _SIZE_TIE_RATIO)
    distance = from_anchor[..., pairs.DISTANCE] / pairs.LENGTH_SCALE
    before = _compare_keys(jnp.stack([x, y, boxes[..., 3], size, distance], 1))
    offsets = from_anchor[..., pairs.OFFSET].mT / pairs.LENGTH_SCALE
    is_same_way = offsets[..., None] * offsets[:, :, None] > 0
    on_the_way = _compare_keys(jnp.abs(offsets)) * is_same_way
    others = (
        1
        - geometry.compute_same_object_probability(box_ops.iou(boxes[:, :, None], boxes[:, None]))[
            :, None
        ]
    )
    weights = jnp.stack([counted, jnp.log1p(-(1 - _MIN_PROBABILITY) * counted)], -1)

    def sum_weights(
        fractions: Float[Array, "sentences orders i j"],
    ) -> Float[Array, "sentences orders i 2"]:
        return (jax.lax.collapse(fractions, 1, 3) @ weights).reshape(*fractions.shape[:3], 2)

    earlier = sum_weights(before * others)
    totals = jnp.concatenate(
        [earlier, sum_weights(others) - earlier, sum_weights(on_the_way * others)], 1
    )
    count, log_none = totals.transpose(3, 0, 2, 1)
    at_ordinals = [jnp.exp(-2 * jnp.square(count - ordinal)) for ordinal in _ORDINALS]
    return jnp.concatenate([jnp.exp(log_none), -jnp.log1p(-log_none.clip(max=0)), *at_ordinals], -1)


def _compare_keys(keys: Float[Array, "sentences keys n"]) -> Float[Array, "sentences keys n n"]:
    """Returns, at [i, j], a soft indicator that j has a smaller key than i."""
    return nnx.sigmoid((keys[..., None] - keys[..., None, :]) / _TIE)
