"""A custom encoder beside OWL-ViT, and a model that reads both, in one config file.

grounding-jax prepare photos.jsonl --config examples/my_encoder.py --out data/mine
grounding-jax train --config examples/my_encoder.py --data data/mine --workdir runs/mine
grounding-jax ground photo.jpg "the red cup" --model runs/mine --config examples/my_encoder.py
"""

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from grounding_jax import encoders, load_config, models

LEVELS = 3  # Of each channel: dark, middle and bright.

# The same encoder for reranking: it gets a crop of each phrase's top regions.
VARIANTS = {"crops": {"features.encoders.colours.reads": "crops"}}


@encoders.register("palette")
class Palette(encoders.ImageEncoder):
    """Gives each pixel one of 27 colours. Their mean over a box is its colour histogram."""

    width = LEVELS**3

    def __call__(self, pixels: jax.Array) -> jax.Array:
        levels = pixels.astype(int) * LEVELS // 256
        return jax.nn.one_hot(levels @ LEVELS ** jnp.arange(3), self.width)


@models.register("coloured")
class Coloured(models.Model):
    """Adds to the detector's score how well a region's colours match the phrase."""

    def __init__(self, config: models.Model.Config, sizes: tuple, rngs: nnx.Rngs) -> None:
        super().__init__(config, sizes, rngs)
        self.wanted = nnx.Linear(self.sizes.text, self.sizes.width("colours"), rngs=rngs)

    def __call__(self, batch: models.Batch) -> models.Output:
        batch = batch.blanked()
        colour_queries = self.wanted(batch.phrases.embeddings)
        if batch.phrases.crops:  # Zeros in the first pass, which selects the regions to rerank.
            colour_logits = jnp.einsum(
                "spd,spfd->spf", colour_queries, batch.phrases.crops["colours"]
            )
            rerank_mask = jax.nn.one_hot(batch.phrases.finalists, batch.regions.mask.shape[1])
            colour_logits = jnp.einsum("spf,spfr->spr", colour_logits, rerank_mask)
        else:
            colour_logits = jnp.einsum(
                "spd,srd->spr", colour_queries, batch.regions.sets["colours"][batch.image]
            )
        return self.output(batch, batch.phrase_alignment + colour_logits)


def get_config() -> ConfigDict:
    config = load_config("base")
    config.features.encoders = {"colours": {"name": "palette", "reads": "photo", "image_size": 64}}
    config.inputs.detector_logits = True
    config.model.name = "coloured"
    return config
