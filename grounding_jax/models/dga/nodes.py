"""DGA's node features x^I (section 3.2.1), which depend only on the image."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import standardize_objectness
from grounding_jax.layers.training import TrainingContext, dropout
from grounding_jax.models.batch import InputSizes, Regions
from grounding_jax.models.dga.config import DgaConfig
from grounding_jax.ops import boxes as box_ops

# The initial norm of the visual features, as in the authors' later release.
_INITIAL_VISUAL_SCALE = 20.0
_PAPER_BOX_WIDTH = 5  # The centre's x and y, the width, the height and the area.
_OBJECTNESS_MARGIN = 1  # In logits. A region of equal objectness gets a weight of about 0.7.


class NodeEncoder(nnx.Module):
    def __init__(self, config: DgaConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        self.config = config
        self.visual_scale = nnx.Param(jnp.array(_INITIAL_VISUAL_SCALE)) if sizes.visual else None
        label_width = config.box_width if sizes.labels else 0
        self.labels = nnx.Embed(sizes.labels, label_width, rngs=rngs) if sizes.labels else None
        extended_width = geometry.BOX_FEATURE_WIDTH + geometry.RANK_FEATURE_WIDTH + sizes.alignment
        input_width = extended_width if config.ranks else _PAPER_BOX_WIDTH
        self.box = Linear(input_width, config.box_width, use_bias=False, rngs=rngs)
        self.width = sizes.visual + label_width + config.box_width

    def __call__(
        self, regions: Regions, training: TrainingContext | None
    ) -> Float[Array, "images regions dim"]:
        parts = []
        if self.visual_scale is not None and regions.features is not None:
            visual = self.visual_scale * masking.l2_normalize(regions.features)
            parts.append(dropout(visual, self.config.visual_dropout, training))
        if self.labels is not None and regions.labels is not None:
            parts.append(self.labels(regions.labels) * self.labels.features**0.5)
        return jnp.concatenate([*parts, self.box(self._compute_box_features(regions))], -1)

    def _compute_box_features(self, regions: Regions) -> Float[Array, "images regions inputs"]:
        boxes = regions.boxes
        if not self.config.ranks:
            return jnp.concatenate(
                [box_ops.xyxy_to_cxcywh(boxes), box_ops.area(boxes)[..., None]], -1
            )
        rank_weights = 1.0 * regions.mask[:, None]
        if regions.labels is not None:
            rank_weights *= regions.labels[:, :, None] == regions.labels[:, None]
        parts = [geometry.compute_box_features(boxes)]
        if regions.objectness is not None:
            # Detections include duplicates, so weight each other region by its relative objectness.
            objectness_difference = regions.objectness[:, None] - regions.objectness[..., None]
            rank_weights *= nnx.sigmoid(objectness_difference + _OBJECTNESS_MARGIN)
            parts.append(standardize_objectness(regions.objectness)[..., None])
        return jnp.concatenate([*parts, geometry.compute_rank_features(boxes, rank_weights)], -1)
