"""The paper's gated steps on the detector's regions, with every option that helps them.

grounding-jax train --config dga_gates --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from grounding_jax import load_config

# Ablations, each of one component.
VARIANTS = {
    "no_detector": {"inputs.detector_logits": False, "model.absent_odds": 0},
    "no_second_look": {"model.second_look": 0},
    "no_ranks": {"model.ranks": False},
    "no_context": {"model.words_in_context": False, "model.nonlinear": False},
    "no_graph": {"model.steps": 1},
}


def get_config() -> ConfigDict:
    config = load_config("dga_labels")
    config.candidates = "detected"
    config.features.update(visual="detector", detector_queries=True)
    config.inputs.update(text="detector", regions=32, labels=False, detector_logits=True)
    config.model.update(visual_dropout=0.5, word_dropout=0.2, second_look=32, absent_odds=0.1)
    config.optimizer.update(learning_rate=2e-3, weight_decay=0.1)
    config.train.update(epochs=5, buckets=2, sentences_per_image=2, log_every=100)
    return config
