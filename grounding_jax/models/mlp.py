"""The MLP baseline, which scores a bag of words against each region independently."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import PositiveInt

from grounding_jax.io import validation
from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models import losses
from grounding_jax.models.base import Model
from grounding_jax.models.batch import Batch, InputSizes, Regions, Words
from grounding_jax.models.losses import LossTerm
from grounding_jax.models.output import Output
from grounding_jax.models.registry import register


class MlpConfig(validation.StrictModel):
    width: PositiveInt


@register("mlp")
class Mlp(Model):
    Config = MlpConfig
    reads = "words"

    def __init__(self, config: MlpConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        super().__init__(config, sizes, rngs)
        width = config.width
        self.words = nnx.Embed(sizes.words, width, rngs=rngs) if sizes.words else None
        self.labels = nnx.Embed(sizes.labels, width, rngs=rngs) if sizes.labels else None
        self.text = Linear(sizes.text or width, width, rngs=rngs)
        self.region = Linear(geometry.BOX_FEATURE_WIDTH + sizes.visual, width, rngs=rngs)
        self.hidden = Linear(width, width, rngs=rngs)
        self.score = Linear(width, 1, use_bias=False, rngs=rngs)

    def __call__(self, batch: Batch) -> Output:
        batch = self.validate_batch(batch)
        return self.output(batch, self._compute_logits(batch))

    def loss(self, batch: Batch, training: TrainingContext) -> dict[str, LossTerm]:
        batch = self.validate_batch(batch)
        return {"grounding": losses.cross_entropy(batch, self._compute_logits(batch), soft=False)}

    def _compute_logits(self, batch: Batch) -> Float[Array, "sentences 1 regions"]:
        pairs = (
            self._encode_texts(batch.words)[:, None]
            + self._encode_regions(batch.regions)[batch.image]
        )
        return self.score(nnx.relu(self.hidden(nnx.relu(pairs)))).mT

    def _encode_texts(self, words: Words) -> Float[Array, "sentences dim"]:
        embeddings = words.embeddings if self.words is None else self.words(jnp.asarray(words.ids))
        return self.text(masking.zero_padding(jnp.asarray(embeddings), words.mask).sum(1))

    def _encode_regions(self, regions: Regions) -> Float[Array, "images regions dim"]:
        parts = [geometry.compute_box_features(regions.boxes), regions.features]
        x = self.region(jnp.concatenate([part for part in parts if part is not None], -1))
        return x if self.labels is None else x + self.labels(jnp.asarray(regions.labels))
