"""The detector alone, which `--model zero-shot` names. It has nothing to train."""

from ml_collections import ConfigDict

from grounding_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.features.visual = "none"
    config.inputs.detector_logits = True
    config.model.name = "zero_shot"
    return config
