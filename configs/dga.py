"""The recipe of the shipped `dga`, whose steps pass node attention. docs/shipped.md has its scores.

grounding-jax train --config dga --config.init_from=dga --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from grounding_jax import load_config

_SIGLIP = "google/siglip2-base-patch16-224"
_PROPOSAL_COUNT = 324  # The detector proposes one for each of its 18 x 18 patches.
_NO_RERANKING = {"model.checker": 0, "features.encoders": {}}
_NAMER = {**_NO_RERANKING, "model.glance": 0}
# Only the namer trains on every box. The others use a shortlist, so more boxes only take memory.
_TOP_PROPOSALS = {"model.namer": 0, "features.regions": 100, "inputs.regions": 100}

VARIANTS = {
    # The recipe's stages.
    "steps": {**_NAMER, **_TOP_PROPOSALS, "model.verifier": 0, "features.word_prompts": False},
    "verifier": {**_NAMER, **_TOP_PROPOSALS},
    "glance": {**_NO_RERANKING, **_TOP_PROPOSALS},
    "checker": _TOP_PROPOSALS,
    "namer": _NAMER,
    "no_look": _NO_RERANKING,  # Everything that needs no crops, and so can train from scratch.
    # Ablations, each of one component.
    "no_detector": {"inputs.detector_logits": False},
    "no_second_look": {"model.second_look": 0},
    "no_ranks": {"model.ranks": False},
    "no_context": {"model.words_in_context": False},
    "no_graph": {"model.steps": 1},
}


def get_config() -> ConfigDict:
    config = load_config("base")
    config.candidates = "detected"
    config.features.update(
        text_encoder="sentence-transformers/all-MiniLM-L6-v2",
        word_pairs=True,
        word_prompts=True,
    )
    config.features.regions = config.inputs.regions = _PROPOSAL_COUNT
    config.features.finalists = 6
    # 160 pixels take half the time of SigLIP's own 224, and lose little. Try any other size on val:
    # at 128, the crops add nothing to the accuracy.
    config.features.encoders = {"crops": {"name": _SIGLIP, "reads": "crops", "image_size": 160}}
    config.inputs.update(
        text="encoder", labels=True, detector_logits=True, mentions=True, sets=True
    )
    config.model.update(
        name="dga_beliefs",
        steps=3,
        word_width=128,
        word_dropout=0.1,
        lstm_width=96,
        attention_width=128,
        box_width=32,
        memory_width=96,
        ranks=True,
        visual_dropout=0.5,
        words_in_context=True,
        second_look=32,
        verifier=64,
        namer=32,
        glance=96,
        checker=32,
    )
    config.optimizer.update(
        learning_rate=2e-3, schedule="one_cycle", weight_decay=0.1, clip_norm=5.0
    )
    config.train.update(
        batch_size=64, epochs=4, buckets=3, sentences_per_image=4, checkpoint_every=5000
    )
    return config
