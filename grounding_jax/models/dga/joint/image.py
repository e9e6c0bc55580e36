"""The part of `dga_joint` that depends only on the image: the states of patches and regions."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import geometry
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import standardize_features, standardize_objectness
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models.batch import Batch
from grounding_jax.models.dga.joint.config import JointConfig
from grounding_jax.models.dga.joint.layers import KeyValueProjection, Mlp
from grounding_jax.ops import boxes as box_ops

_EPSILON = 1e-9  # Keeps the mean over an empty box finite.


class ImageStates(NamedTuple):
    mask: Bool[Array, "rows regions"]
    boxes: Float[Array, "rows regions 4"]
    regions: Float[Array, "rows regions dim"]
    patch_boxes: Float[Array, "rows patches 4"]
    patch_keys: Float[Array, "rows patches dim"]
    patch_values: Float[Array, "rows patches dim"]


class ImageEncoder(nnx.Module):
    def __init__(
        self, config: JointConfig, region_width: int, patch_width: int, rngs: nnx.Rngs
    ) -> None:
        width, self.feature_dropout = config.width, config.feature_dropout
        self.patch_features = Linear(patch_width, width, rngs=rngs)
        self.patch_centres = Linear(2, width, use_bias=False, rngs=rngs)
        self.patch_mlp = Mlp(config, rngs)
        self.patch_projection = KeyValueProjection(width, rngs)
        self.region_features = Linear(region_width, width, rngs=rngs)
        self.pooled = Linear(width, width, use_bias=False, rngs=rngs)
        self.geometry = Linear(geometry.BOX_FEATURE_WIDTH + 1, width, use_bias=False, rngs=rngs)
        self.region_mlp = Mlp(config, rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, batch: Batch, training: TrainingContext | None) -> ImageStates:
        """Returns one row for each image of `batch` (eq. J3 and J4)."""
        regions = batch.regions
        assert batch.patches and regions.features is not None and regions.objectness is not None
        patch_boxes = batch.patches.boxes[:, 0]
        patches = self.patch_features(
            standardize_features(batch.patches.features[:, 0], self.feature_dropout, training)
        )
        patches += self.patch_centres(patch_boxes[..., :2] + patch_boxes[..., 2:] - 1)
        patches = self.patch_mlp(patches, training)

        overlap = box_ops.intersection(regions.boxes[:, :, None], patch_boxes[:, None])
        pooled = overlap / (overlap.sum(-1, keepdims=True) + _EPSILON) @ patches
        objectness = standardize_objectness(regions.objectness)[..., None]
        x = self.region_features(
            standardize_features(regions.features, self.feature_dropout, training)
        )
        x += self.pooled(pooled) + self.geometry(
            jnp.concatenate([geometry.compute_box_features(regions.boxes), objectness], -1)
        )
        states = self.norm(self.region_mlp(x, training))
        return ImageStates(
            regions.mask, regions.boxes, states, patch_boxes, *self.patch_projection(patches)
        )
