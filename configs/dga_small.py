"""`dga_paper`, shrunk until a run takes minutes on a CPU. docs/results.md has its commands.

It keeps the paper's equations and loss, and reads labels in place of pixels.

grounding-jax sweep --config dga_small --seeds 3 --data DATA --workdir DIR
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
        word_width=64, lstm_width=64, attention_width=64, box_width=64, memory_width=128
    )
    config.model.update(control_gain=0.02, message_gain=10.0)
    config.optimizer.update(learning_rate=3e-3, schedule="one_cycle", weight_decay=0.05)
    config.train.update(epochs=6, buckets=8, log_every=500, checkpoint_every=5000)
    return config
