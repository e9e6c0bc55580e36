"""The recipe of the shipped `dign`, whose motifs match words with geometry.

docs/shipped.md has its scores.

grounding-jax train --config dign --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from grounding_jax import load_config

# Ablations, each of one component. The last variant adds one instead.
VARIANTS = {
    "no_presence": {"model.presence": 0},
    "no_detector": {"inputs.detector_logits": False},
    "no_second_look": {"model.second_look": 0, "model.groups": False, "model.presence": 0},
    "no_groups": {"model.groups": False},
    "no_soft_targets": {"model.soft_targets": False},
    "plain_encoders": {"model.geometry": False, "model.input_dropout": 0},
    "no_parser": {"inputs.parser": ""},
    "no_gates": {"model.gated_layers": False},
    "no_learned_edges": {"model.learned_edges": False},
    "no_graph": {"model.layers": 0},
    "interventions": {"model.interventions": "both"},
}


def get_config() -> ConfigDict:
    config = load_config("base")
    config.features.text_encoder = "sentence-transformers/all-MiniLM-L6-v2"
    config.inputs.update(
        text="encoder", caption_words=True, labels=True, detector_logits=True, parser="shipped"
    )
    config.model.update(
        name="dign_matching",
        width=128,
        motifs=8,
        layers=2,
        dropout=0.1,
        input_dropout=0.2,
        interventions="none",
        feature_odds=0.5,
        geometry=True,
        gated_layers=True,
        learned_edges=True,
        soft_targets=True,
        second_look=64,
        groups=True,
        box_voting=True,
        absent_odds=0.3,
        presence=32,
    )
    # On boxes alone, Muon reaches a given loss in about two thirds of the steps that AdamW takes.
    config.optimizer.update(
        name="muon", learning_rate=3e-3, schedule="one_cycle", weight_decay=0.1, clip_norm=5.0
    )
    config.train.update(batch_size=48, epochs=5, buckets=3, sentences_per_image=8)
    return config
