"""One DGA for expressions, class names and false texts. recipes/dga_joint.sh trains it.

grounding-jax train --config dga_joint --config.init_from=dga_joint --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from grounding_jax import load_config

_PROPOSAL_COUNT = 324  # The detector proposes one box for each of its 18 x 18 patches.

VARIANTS = {"no_graph": {"model.steps": 1}}


def get_config() -> ConfigDict:
    config = load_config("base")
    config.candidates = "detected"
    config.features.update(
        text_encoder="sentence-transformers/all-MiniLM-L6-v2",
        encoders={"siglip": {"name": "google/siglip2-base-patch16-224", "image_size": 224}},
        patches="siglip",
        word_prompts=True,
        prompts_only=True,
    )
    config.features.regions = config.inputs.regions = _PROPOSAL_COUNT
    config.inputs.update(text="encoder", detector_logits=True, mentions=True, sets=True)
    config.model.update(
        name="dga_joint",
        width=96,
        heads=4,
        text_layers=1,
        node_layers=2,
        steps=3,
        anchor_nodes=12,
        target_nodes=24,
        dropout=0.1,
        feature_dropout=0.2,
    )
    config.optimizer.update(
        name="muon", learning_rate=2.5e-3, schedule="one_cycle", weight_decay=0.1, clip_norm=5.0
    )
    config.train.update(
        batch_size=256, epochs=3, buckets=4, sentences_per_image=12, checkpoint_every=500
    )
    return config
