"""A baseline with no graph, on labels and boxes. It needs no download.

grounding-jax train --config mlp --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from grounding_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.features.update(visual="none", detector_queries=False)
    config.inputs.update(text="vocabulary", labels=True)
    config.model.update(name="mlp", width=128)
    config.optimizer.update(learning_rate=3e-3, schedule="one_cycle", weight_decay=0.05)
    config.train.update(batch_size=64, epochs=2, log_every=500, checkpoint_every=5000)
    return config
