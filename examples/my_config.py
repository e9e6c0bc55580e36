"""A custom experiment: does the baseline MLP gain from width?

grounding-jax sweep --config examples/my_config.py --seeds 3 --data DATA --workdir runs/width
"""

from ml_collections import ConfigDict

from grounding_jax import load_config

VARIANTS = {"narrow": {"model.width": 32}, "wide": {"model.width": 512}}


def get_config() -> ConfigDict:
    config = load_config("mlp")
    config.train.update(epochs=4, buckets=1)
    return config
