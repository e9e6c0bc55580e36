"""`dga_small` with the detector's features beside the labels. docs/results.md has its two stages.

In the first, `features.from_labels` leaves those features at zero, so that it needs no images.

grounding-jax sweep --config dga_small_pixels --seeds 3 --data DATA --workdir DIR
"""

from ml_collections import ConfigDict

from grounding_jax import load_config
from grounding_jax.config import variants_of

VARIANTS = variants_of("dga_paper")


def get_config() -> ConfigDict:
    config = load_config("dga_small")
    config.features.visual = "detector"
    config.model.visual_dropout = 0.5
    config.train.update(epochs=2, buckets=3, validation_loss=False)
    return config
