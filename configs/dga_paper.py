"""DGA as published by Yang, Li and Yu (2019), with the interpretations in docs/reference/dga.md.

grounding-jax train --config dga_paper --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from grounding_jax import load_config

# Table 3. Its last row is the config itself.
VARIANTS = {
    "static": {"model.steps": 1},
    "parser": {"model.guide": "parser", "inputs.parser": "shipped"},
    "t2": {"model.steps": 2},
    "t4": {"model.steps": 4},
}


def get_config() -> ConfigDict:
    config = load_config("base")
    config.features.update(visual="resnet", detector_queries=False)
    config.inputs.update(text="vocabulary", regions=24)
    config.model.update(
        name="dga",
        steps=3,
        guide="analyzer",
        word_width=300,
        word_dropout=0.2,
        lstm_width=512,
        attention_width=512,
        box_width=512,
        memory_width=1024,
        margin=0.1,
        negatives="violating",
    )
    config.optimizer.update(name="adamw", learning_rate=5e-4, momentum=0.8, clip_elements=0.1)
    config.train.update(batch_size=64, epochs=10, sentences_per_image=4, buckets=16)
    return config
