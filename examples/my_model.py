"""A custom model and its config, in one file outside the package.

grounding-jax prepare photos.jsonl --config examples/my_model.py --out data/mine
grounding-jax train --config examples/my_model.py --data data/mine --workdir runs/mine
grounding-jax ground photo.jpg "the left cup" --model runs/mine --config examples/my_model.py
"""

import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from grounding_jax import load_config, models


@models.register("placed")
class Placed(models.Model):
    """Adds to the detector's score how well a region's location matches the phrase."""

    class Config(models.Model.Config):
        width: int
        dropout: float

    def __init__(self, config: Config, sizes: tuple, rngs: nnx.Rngs) -> None:
        super().__init__(config, sizes, rngs)
        self.phrase = nnx.Linear(self.sizes.text, config.width, rngs=rngs)
        self.box = nnx.Linear(4, config.width, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(self, batch: models.Batch) -> models.Output:
        batch = batch.blanked()  # Sets the padding to zero.
        phrases = self.dropout(self.phrase(batch.phrases.embeddings))
        locations = nnx.gelu(self.box(batch.regions.boxes))[batch.image]  # One per sentence.
        location_logits = jnp.einsum("spd,srd->spr", phrases, locations)
        return self.output(batch, batch.phrase_alignment + location_logits)


def get_config() -> ConfigDict:
    config = load_config("base")
    config.candidates = "detected"
    config.features.visual = "none"
    config.inputs.detector_logits = True
    config.model.update(name="placed", width=64, dropout=0.1)
    return config
