"""A small DGA on region labels and boxes. It needs no pixels and no download.

grounding-jax train --config dga_labels --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from grounding_jax import load_config
from grounding_jax.config import variants_of

VARIANTS = variants_of("dga_paper")


def get_config() -> ConfigDict:
    config = load_config("dga_paper")
    config.features.visual = "none"
    config.inputs.labels = True
    config.model.update(
        word_width=96,
        word_dropout=0.1,
        lstm_width=64,
        attention_width=64,
        box_width=64,
        memory_width=128,
        loss="cross_entropy",
        ranks=True,
        words_in_context=True,
        nonlinear=True,
    )
    config.optimizer.update(
        learning_rate=3e-3,
        schedule="one_cycle",
        momentum=0.9,
        weight_decay=0.05,
        clip_elements=0.0,
        clip_norm=5.0,
    )
    config.train.update(epochs=4, buckets=8, log_every=500, checkpoint_every=5000)
    return config
