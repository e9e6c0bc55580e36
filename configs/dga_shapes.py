"""A first training run, on the generated `shapes`. docs/results.md has the scores.

make shapes
"""

from ml_collections import ConfigDict

from grounding_jax import load_config
from grounding_jax.config import variants_of

VARIANTS = variants_of("dga_paper")


def get_config() -> ConfigDict:
    config = load_config("dga_labels")
    config.model.update(
        word_width=32, lstm_width=32, attention_width=32, box_width=32, memory_width=64, ranks=False
    )
    config.train.update(epochs=8, buckets=1, sentences_per_image=1)
    return config
