"""The paper's layers behind gates, on the detector's regions, with every option that helps them.

grounding-jax train --config dign_gates --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from grounding_jax import load_config

# Ablations, each of one component.
VARIANTS = {
    "no_detector": {"inputs.detector_logits": False, "model.absent_odds": 0},
    "no_second_look": {"model.second_look": 0, "model.groups": False},
    "no_groups": {"model.groups": False},
    "no_soft_targets": {"model.soft_targets": False},
    "plain_encoders": {"model.geometry": False, "model.input_dropout": 0},
    "no_parser": {"inputs.parser": ""},
    "no_gates": {"model.gated_layers": False},
    "no_learned_edges": {"model.learned_edges": False},
    "no_graph": {"model.layers": 0, "model.gated_layers": False, "model.learned_edges": False},
}


def get_config() -> ConfigDict:
    config = load_config("dign_paper")
    config.features.text_encoder = ""
    config.inputs.update(text="detector", regions=100, region_edges=300, detector_logits=True)
    config.model.update(
        width=192,
        feedforward=384,
        dropout=0.1,
        temperature=0.1,
        interventions="none",
        geometry=True,
        gated_layers=True,
        learned_edges=True,
        soft_targets=True,
        second_look=64,
        groups=True,
        absent_odds=0.1,
        input_dropout=0.2,
    )
    config.optimizer.update(
        name="adamw", learning_rate=1e-3, schedule="one_cycle", weight_decay=0.1, clip_norm=5.0
    )
    config.train.update(epochs=4, buckets=2)
    return config
