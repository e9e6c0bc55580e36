"""DIGN's cross-modal fusion of phrases and regions, and the similarity of each pair."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import masking
from grounding_jax.layers.attention import TransformerLayer
from grounding_jax.layers.linear import Linear
from grounding_jax.models.batch import Batch
from grounding_jax.models.dign.config import DignConfig
from grounding_jax.models.dign.cross_attention import (
    attend_phrases_to_regions,
    attend_regions_to_phrases,
)


class FusedFeatures(NamedTuple):
    phrases: Float[Array, "sentences phrases dim"]
    regions: Float[Array, "sentences regions dim"]


class CrossModalTransformer(nnx.Module):
    def __init__(self, config: DignConfig, motifs: int, rngs: nnx.Rngs) -> None:
        self.cosine = config.similarity == "cosine"
        self.motifs = motifs
        self.layer = TransformerLayer(
            config.width, config.heads, config.feedforward, norm_first=False, rngs=rngs
        )

    def __call__(
        self,
        phrases: Float[Array, "sentences phrases dim"],
        regions: Float[Array, "images regions dim"],
        batch: Batch,
    ) -> FusedFeatures:
        """Applies eq. 10 and eq. 11 with one shared layer, both to the states before fusion.

        In training, `regions` has the intervened regions after the clean ones. Phrases attend only
        to the clean ones.
        """
        is_region = batch.regions.mask[batch.image]
        clean_regions = regions[batch.image, : is_region.shape[1]]
        return FusedFeatures(
            attend_phrases_to_regions(self.layer, phrases, clean_regions, is_region),
            attend_regions_to_phrases(
                self.layer, regions, batch.image, phrases, batch.phrases.mask
            ),
        )

    def compute_similarity(self, fused: FusedFeatures) -> Float[Array, "sentences phrases regions"]:
        """Computes eq. 12: a dot product, or with `cosine` the mean of the chunks' cosines."""
        if not self.cosine:
            return fused.phrases @ fused.regions.mT
        phrases, regions = (
            masking.l2_normalize(x.reshape(*x.shape[:2], self.motifs, -1)).reshape(x.shape)
            for x in fused
        )
        return phrases @ regions.mT / self.motifs


class MlpFusion(nnx.Module):
    """Table 2's baseline: an MLP on the concatenation of a phrase and a region."""

    def __init__(self, config: DignConfig, rngs: nnx.Rngs) -> None:
        self.phrase = Linear(config.width, config.width, rngs=rngs)
        self.region = Linear(config.width, config.width, use_bias=False, rngs=rngs)
        self.score = Linear(config.width, 1, use_bias=False, rngs=rngs)

    def __call__(
        self,
        phrases: Float[Array, "sentences phrases dim"],
        regions: Float[Array, "images regions dim"],
        batch: Batch,
    ) -> FusedFeatures:
        return FusedFeatures(self.phrase(phrases), self.region(regions)[batch.image])

    def compute_similarity(self, fused: FusedFeatures) -> Float[Array, "sentences phrases regions"]:
        return self.score(nnx.relu(fused.phrases[:, :, None] + fused.regions[:, None]))[..., 0]
