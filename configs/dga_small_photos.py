"""`dga_small` on the detector's features, for a thousand images or so.

grounding-jax sweep --config dga_small_photos --variants base --seeds 1 --data DATA --workdir DIR
"""

from ml_collections import ConfigDict

from grounding_jax import load_config
from grounding_jax.config import variants_of

VARIANTS = variants_of("dga_paper")


def get_config() -> ConfigDict:
    config = load_config("dga_small")
    config.features.visual = "detector"
    config.inputs.labels = False
    config.train.update(epochs=10, buckets=2, log_every=100)
    return config
