"""Region proposals: selects an image's regions with NMS, and pools features over boxes (RoI)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from grounding_jax.encoders.base import DetectionHead, Matcher, Proposals
from grounding_jax.models.batch import Patches, Regions
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops.nms import NO_BOX, non_maximum_suppression

# Queries refer to large objects more often than the detector's scores predict.
_AREA_WEIGHT = 0.35
# Above the IoU threshold of a correct match, so that an object keeps a tight and a loose box.
_DUPLICATE_IOU = 0.7
# A proposal can match a user-supplied box if its IoU is at least this fraction of the highest.
_MIN_RELATIVE_IOU = 0.8
_EPSILON = 1e-6  # Keeps logarithms and quotients finite.


class FeatureMap(NamedTuple):
    values: Float[Array, "*images rows columns dim"]
    extent: Float[Array, "*images 2"]  # The fraction of the width and height that the image fills.


class RegionProposer(nnx.Module):
    """Computes one image's regions from the detector's feature map."""

    def __init__(
        self,
        head: DetectionHead,
        matcher: Matcher,
        noun_queries: Float[np.ndarray, "nouns dim"],
        count: int,
    ) -> None:
        """`noun_queries` has the detector's query for each of `NOUNS`. `count` caps the regions."""
        self.head, self.matcher, self.count = head, matcher, count
        self.nouns = nnx.data(jax.device_put(noun_queries.astype(np.float32)))

    def __call__(
        self,
        feature_map: FeatureMap | None,
        given_regions: Regions | None,
        label_queries: Float[Array, "regions query_dim"] | None,
    ) -> tuple[Proposals, Int[Array, " regions"] | None]:
        """Returns one image's regions, and each one's top noun index if there is a feature map."""
        if feature_map is None:
            assert given_regions is not None and label_queries is not None
            return self.head.from_labels(given_regions.boxes, label_queries)._replace(
                mask=given_regions.mask
            ), None
        all_proposals, noun_indices = self.propose_all(feature_map)
        if given_regions is None:
            indices = select_top_proposals(all_proposals, self.count)
            mask, boxes = indices != NO_BOX, all_proposals.boxes[indices]
        else:
            indices, mask, boxes = (
                match_proposals_to_boxes(all_proposals, given_regions.boxes),
                given_regions.mask,
                given_regions.boxes,
            )
        proposals = jax.tree.map(lambda x: x[indices], all_proposals)
        return proposals._replace(mask=mask, boxes=boxes), noun_indices[indices]

    def propose_all(self, feature_map: FeatureMap) -> tuple[Proposals, Int[Array, " proposals"]]:
        """Returns all of one image's proposals, and the index of each one's top-scoring noun."""
        proposals = self.head(feature_map.values.astype(jnp.float32), feature_map.extent)
        logits = self.matcher(
            self.nouns, jnp.ones(len(self.nouns), bool), proposals.keys, proposals.mask
        )
        if proposals.objectness is None:  # Falls back to the highest logit of any common noun.
            proposals = proposals._replace(objectness=logits.max(0))
        return proposals, logits.argmax(0)


def select_top_proposals(proposals: Proposals, max_count: int) -> Int[Array, " regions"]:
    """Returns up to `max_count` proposal indices after NMS, best first, padded with `NO_BOX`."""
    areas, max_count = box_ops.area(proposals.boxes), min(max_count, len(proposals.boxes))
    scores = proposals.objectness + _AREA_WEIGHT * jnp.log(areas + _EPSILON)  # type: ignore[operator]
    is_valid = proposals.mask & (areas > 0)
    return non_maximum_suppression(proposals.boxes, scores, is_valid, _DUPLICATE_IOU, max_count)[
        :max_count
    ]


def match_proposals_to_boxes(
    proposals: Proposals, boxes: Float[Array, "regions 4"]
) -> Int[Array, " regions"]:
    """Returns, for each box, the index of the highest-objectness proposal among its best matches.

    Matches are ranked by IoU, or by inverse L1 distance if the box overlaps no proposal.
    """
    assert proposals.objectness is not None
    similarity = proposals.mask * box_ops.iou(boxes[:, None], proposals.boxes)
    inverse_distance = proposals.mask / (
        jnp.abs(boxes[:, None] - proposals.boxes).mean(-1) + _EPSILON
    )
    similarity = jnp.where(similarity.any(1, keepdims=True), similarity, inverse_distance)
    is_candidate = similarity >= _MIN_RELATIVE_IOU * similarity.max(1, keepdims=True)
    return jnp.where(is_candidate, proposals.objectness, -jnp.inf).argmax(1)


def build_patches(feature_map: FeatureMap) -> Patches:
    """Returns each cell of one image's `feature_map`, with its box in the image's coordinates."""
    rows, columns, width = feature_map.values.shape
    x, y = jnp.meshgrid(jnp.arange(columns), jnp.arange(rows))
    corners = jnp.stack([x, y, x + 1, y + 1], -1).reshape(1, -1, 4)
    boxes = corners / jnp.tile(jnp.array([columns, rows]) * feature_map.extent, 2)
    return Patches(jnp.ones(1, bool), boxes, feature_map.values.reshape(1, -1, width))


def pool_features(
    feature_map: FeatureMap, boxes: Float[Array, "regions 4"]
) -> Float[Array, "regions dim"]:
    """Average-pools `feature_map` over each box, weighting cells by the box area they cover."""

    def compute_cell_weights(low: Array, high: Array, cells: int) -> Float[Array, "regions cells"]:
        overlap = jnp.diff(jnp.linspace(0, 1, cells + 1).clip(low[:, None], high[:, None]))
        return overlap / overlap.sum(1, keepdims=True).clip(_EPSILON**2)

    rows, columns, width = feature_map.values.shape
    x1, y1, x2, y2 = (boxes * jnp.tile(feature_map.extent, 2)).T
    weights = (
        compute_cell_weights(y1, y2, rows)[:, :, None]
        * compute_cell_weights(x1, x2, columns)[:, None]
    )
    cells = feature_map.values.reshape(-1, width).astype(jnp.float32)
    return weights.reshape(-1, rows * columns) @ cells
