"""A custom baseline that needs no download, and logs a metric beside its loss.

grounding-jax sweep --config examples/bag_of_words.py,dga_small --data DATA --workdir DIR
"""

import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from grounding_jax import load_config, models


@models.register("bag_of_words")
class BagOfWords(models.Model):
    """Scores the sum of an expression's words against each region's label and box."""

    reads = "words"

    class Config(models.Model.Config):
        width: int

    def __init__(self, config: Config, sizes: tuple, rngs: nnx.Rngs) -> None:
        super().__init__(config, sizes, rngs)
        self.words = nnx.Embed(self.sizes.words, config.width, rngs=rngs)
        self.labels = nnx.Embed(self.sizes.labels, config.width, rngs=rngs)
        self.box = nnx.Linear(4, config.width, rngs=rngs)

    def __call__(self, batch: models.Batch) -> models.Output:
        batch = batch.blanked()
        texts = (self.words(batch.words.ids) * batch.words.mask[..., None]).sum(1)
        regions = self.labels(batch.regions.labels) + self.box(batch.regions.boxes)
        return self.output(batch, jnp.einsum("sd,srd->sr", texts, regions[batch.image])[:, None])

    def loss(self, batch: models.Batch, training: object) -> dict:
        confidence = models.Logged.of(self(batch).scores.max(-1), batch.targets.mask)
        return {**super().loss(batch, training), "confidence": confidence}


def get_config() -> ConfigDict:
    config = load_config("mlp")
    config.model.update(name="bag_of_words", width=32)
    config.train.epochs = 6
    return config
