"""Learned region edges: link prediction from two regions' states and their relative geometry.

The scorer learns which region pairs the captions' related phrases refer to.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Shaped

from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.models import losses
from grounding_jax.models.batch import Batch, Edges
from grounding_jax.models.dign.graph import EdgeWeights
from grounding_jax.models.losses import LossTerm
from grounding_jax.ops import boxes as box_ops

_HIDDEN_WIDTH = 16
_LOSS_WEIGHT = 0.3  # An auxiliary loss, so it has less weight than the grounding loss.
_NODE_GAIN, _OFFSET_GAIN = 4, 3  # These bring both inputs near the scale of the overlaps.


class PairScores(NamedTuple):
    relation_logits: Float[Array, "images regions regions"]
    routing_bias: EdgeWeights


class RelationScorer(nnx.Module):
    def __init__(self, width: int, motif_count: int, rngs: nnx.Rngs) -> None:
        self.ends = Linear(width, 2 * _HIDDEN_WIDTH, rngs=rngs)
        self.layout = Linear(geometry.OVERLAP_FEATURE_WIDTH + 4, _HIDDEN_WIDTH, rngs=rngs)
        self.read = Linear(_HIDDEN_WIDTH, 1 + motif_count, rngs=rngs)

    def __call__(self, batch: Batch, nodes: Float[Array, "images regions dim"]) -> PairScores:
        cxcywh = box_ops.xyxy_to_cxcywh(batch.regions.boxes)
        offsets = _OFFSET_GAIN * (cxcywh[:, :, None] - cxcywh[:, None])
        layout = self.layout(
            jnp.concatenate([geometry.compute_overlap_features(batch.regions.boxes), offsets], -1)
        )
        source, target = jnp.split(_NODE_GAIN * self.ends(nodes), 2, axis=-1)
        logits = self.read(nnx.relu(layout + source[:, :, None] + target[:, None]))
        return PairScores(logits[..., 0], jnp.moveaxis(logits[..., 1:], -1, 0))


def select_top_edges(batch: Batch, pairs: PairScores) -> Edges:
    """Returns the top-scoring pairs as edges, one for each slot of `batch.edges`."""
    logits = jnp.where(
        _compute_pair_mask(batch), _flatten_pairs(pairs.relation_logits), masking.MASKED_LOGIT
    )
    top_logits, top_indices = jax.lax.top_k(
        jax.lax.stop_gradient(logits), batch.edges.mask.shape[1]
    )
    return Edges(
        top_logits > masking.MASKED_LOGIT, *jnp.divmod(top_indices, pairs.relation_logits.shape[1])
    )


def compute_relation_loss(batch: Batch, pairs: PairScores) -> LossTerm:
    """Computes the cross-entropy of a softmax over all of an image's region pairs.

    The target is the pair of regions of two related phrases.
    """
    log_probabilities = masking.log_softmax(
        _flatten_pairs(pairs.relation_logits), _compute_pair_mask(batch)
    )
    target_distribution, has_positive = (
        losses.compute_target_distribution(batch, soft=True),
        losses.has_positive_region(batch),
    )
    pair_losses = (
        -target_distribution
        @ log_probabilities.reshape(pairs.relation_logits.shape)[batch.image]
        @ target_distribution.mT
    )
    loss_mask = batch.phrases.related & has_positive[:, :, None] & has_positive[:, None]
    return LossTerm.from_values(pair_losses, loss_mask).scale_by(_LOSS_WEIGHT)


def _compute_pair_mask(batch: Batch) -> Bool[Array, "images pairs"]:
    mask = batch.regions.mask
    return _flatten_pairs(mask[:, :, None] & mask[:, None] & ~jnp.eye(mask.shape[1], dtype=bool))


def _flatten_pairs(pairs: Shaped[Array, "images regions regions"]) -> Shaped[Array, "images pairs"]:
    return pairs.reshape(len(pairs), -1)
