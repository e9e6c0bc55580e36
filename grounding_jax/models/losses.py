"""Loss functions for any model: cross-entropy, IoU-weighted soft targets and L1 box regression."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from grounding_jax.errors import GroundingError
from grounding_jax.layers import masking
from grounding_jax.models.batch import Batch
from grounding_jax.ops import boxes as box_ops

BOX_WEIGHT = 4.0  # Side errors are of the order of 0.1, and the other terms are near 1.
_MIN_SIDE = 0.02  # Errors are relative to the target's size, so a tiny box would dominate the loss.
_MIN_REGRESSION_IOU = 0.25  # Above this IoU, box regression can turn a region into a positive.
_EPSILON = 1e-6  # Gives a nonzero weight to an annotated region that does not overlap its target.


class LossTerm(NamedTuple):
    """A weighted sum and its total weight, which are divided after summing over all devices."""

    total: Float[Array, ""]
    weight: Float[Array, ""]

    @classmethod
    def from_values(
        cls, values: Float[Array, "*shape"], weights: Float[Array, "*shape"] | Bool[Array, "*shape"]
    ) -> "LossTerm":
        weights = weights.astype(jnp.float32)
        return cls((jnp.where(weights > 0, values, 0) * weights).sum(), weights.sum())

    def scale_by(self, factor: float) -> "LossTerm":
        return LossTerm(self.total * factor, self.weight)


class Logged(NamedTuple):
    """A metric that `Model.loss` returns beside its terms. It is logged, and has no gradient.

    `total` and `count` are summed over devices and steps, and then divided.
    """

    total: Float[Array, ""]
    count: Float[Array, ""] | float = 1.0  # type: ignore[assignment]

    @classmethod
    def of(cls, x: Float[Array, "*shape"], mask: Bool[Array, "*shape"]) -> "Logged":
        """Creates a metric for a masked mean.

        Args:
            x: The values.
            mask: True for the entries of `x` to average.

        Returns:
            The sum and the count of those entries.
        """
        return cls(*LossTerm.from_values(x, mask))


def partition_terms(entries: Mapping[str, Any]) -> tuple[dict[str, LossTerm], dict[str, Logged]]:
    """Splits the result of `Model.loss` into the terms to minimise and the metrics to log.

    Raises:
        GroundingError: If an entry is not a pair of scalars, or no entry is a term to minimise.
    """
    terms, logged = {}, {}
    for name, pair in entries.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise GroundingError(f"the loss's {name!r} must be a sum and its count, or a Logged")
        total, count = (jnp.asarray(x, jnp.float32) for x in pair)
        if total.ndim or count.ndim:
            raise GroundingError(f"the loss's {name!r} must hold single numbers; sum it first")
        if isinstance(pair, Logged):
            logged[name] = Logged(total, count)
        else:
            terms[name] = LossTerm(total, count)
    if not terms:
        raise GroundingError("the loss has no term to minimise")
    return terms, logged


def has_positive_region(batch: Batch) -> Bool[Array, "sentences phrases"]:
    """Returns the mask of the phrases that have at least one positive region."""
    return batch.targets.hits.any(-1)


def cross_entropy(
    batch: Batch, logits: Float[Array, "sentences phrases regions"], *, soft: bool
) -> LossTerm:
    """Computes the softmax cross-entropy of `logits` against `compute_target_distribution`.

    Phrases with no positive region are excluded.
    """
    log_probability = masking.log_softmax(logits, batch.candidates)
    return LossTerm.from_values(
        -(compute_target_distribution(batch, soft) * log_probability).sum(-1),
        has_positive_region(batch),
    )


def compute_target_distribution(
    batch: Batch, soft: bool
) -> Float[Array, "sentences phrases regions"]:
    """Returns a one-hot of the best region, or with `soft` the IoU weights of all positives."""
    if not soft:
        return 1.0 * (batch.targets.best[..., None] == jnp.arange(batch.regions.mask.shape[1]))
    return compute_iou_weights(_compute_target_iou(batch), batch.targets.hits)


def compute_iou_weights(
    iou: Float[Array, "*rows n"], is_positive: Bool[Array, "*rows n"]
) -> Float[Array, "*rows n"]:
    """Returns weights for the positives that sum to 1 and are proportional to squared IoU."""
    return normalize_weights(jnp.where(is_positive, iou**2 + _EPSILON, 0))


def normalize_weights(weights: Float[Array, "*rows n"]) -> Float[Array, "*rows n"]:
    """Scales each row to sum to 1. A row of zeros is unchanged."""
    return weights / weights.sum(-1, keepdims=True).clip(1e-9)


def compute_side_error(
    target: Float[Array, "*#boxes 4"], boxes: Float[Array, "*boxes 4"]
) -> Float[Array, "*boxes"]:
    """Returns the mean L1 error of each box's sides, relative to the size of `target`."""
    target_size = jnp.tile(target[..., 2:] - target[..., :2], 2).clip(_MIN_SIDE)
    return (jnp.abs(boxes - target) / target_size).mean(-1)


def compute_box_loss(batch: Batch, boxes: Float[Array, "sentences phrases regions 4"]) -> LossTerm:
    """Returns the IoU-weighted side error of `boxes`, for regions above `_MIN_REGRESSION_IOU`."""
    error, iou = (
        compute_side_error(batch.targets.box[:, :, None], boxes),
        _compute_target_iou(batch),
    )
    weights = jnp.where(batch.candidates & (iou > _MIN_REGRESSION_IOU), iou, 0)
    return LossTerm.from_values(
        (normalize_weights(weights) * error).sum(-1), batch.targets.mask & weights.any(-1)
    )


def _compute_target_iou(batch: Batch) -> Float[Array, "sentences phrases regions"]:
    return box_ops.iou(batch.targets.box[:, :, None], batch.regions.boxes[batch.image, None])
