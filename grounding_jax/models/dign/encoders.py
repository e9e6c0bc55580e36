"""DIGN's phrase and visual encoders, which project both inputs to a common width."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.errors import GroundingError
from grounding_jax.layers import geometry
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.norm import BatchNorm
from grounding_jax.layers.scaling import standardize_objectness
from grounding_jax.layers.training import TrainingContext, dropout
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.dign.config import DignConfig


class TwoLayerMlp(nnx.Module):
    def __init__(self, input_width: int, width: int, rngs: nnx.Rngs) -> None:
        # The batch norm supplies the bias.
        self.first = Linear(input_width, width, use_bias=False, rngs=rngs)
        self.norm = BatchNorm(width)
        self.second = Linear(width, width, rngs=rngs)

    def __call__(
        self,
        x: Float[Array, "batch nodes inputs"],
        counts: Float[Array, "batch nodes"],
        training: TrainingContext | None,
    ) -> Float[Array, "batch nodes dim"]:
        return self.second(nnx.relu(self.norm(self.first(x), counts, training)))


class PhraseEncoder(nnx.Module):
    """Encodes a phrase's frozen embedding, or the sum of its words' trained embeddings."""

    def __init__(self, config: DignConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(sizes.words, config.width, rngs=rngs) if sizes.words else None
        self.layers = TwoLayerMlp(sizes.text or config.width, config.width, rngs)
        self.dropout = config.input_dropout

    def __call__(
        self, batch: Batch, training: TrainingContext | None
    ) -> Float[Array, "sentences phrases dim"]:
        x = batch.phrases.embeddings
        if self.words is not None:
            assert batch.words.ids is not None
            start, end = jnp.split(batch.phrases.word_range, 2, axis=-1)
            word_index = jnp.arange(batch.words.ids.shape[1])
            x = (1.0 * ((start <= word_index) & (word_index < end))) @ self.words(batch.words.ids)
        assert x is not None
        return self.layers(dropout(x, self.dropout, training), 1.0 * batch.phrases.mask, training)


class RegionEncoder(nnx.Module):
    def __init__(
        self, sizes: InputSizes, width: int, use_geometry: bool, dropout_rate: float, rngs: nnx.Rngs
    ) -> None:
        self.labels = nnx.Embed(sizes.labels, width, rngs=rngs) if sizes.labels else None
        self.box = (
            Linear(geometry.BOX_FEATURE_WIDTH + sizes.alignment, width // 2, rngs=rngs)
            if use_geometry
            else None
        )
        input_width = sizes.visual + width * bool(sizes.labels) + width // 2 * use_geometry
        if not input_width:
            raise GroundingError("DIGN needs features.visual, inputs.labels or model.geometry")
        self.layers = TwoLayerMlp(input_width, width, rngs)
        self.dropout = dropout_rate

    def __call__(
        self, batch: Batch, training: TrainingContext | None
    ) -> Float[Array, "images regions dim"]:
        regions, parts = batch.regions, []
        if regions.features is not None:
            parts.append(dropout(regions.features, self.dropout, training))
        if self.labels is not None and regions.labels is not None:
            parts.append(self.labels(regions.labels) * self.labels.features**0.5)
        if self.box is not None:
            box = geometry.compute_box_features(regions.boxes)
            if regions.objectness is not None:
                box = jnp.concatenate(
                    [box, standardize_objectness(regions.objectness)[..., None]], -1
                )
            parts.append(nnx.relu(self.box(box)))
        return self.layers(jnp.concatenate(parts, -1), batch.region_counts, training)
