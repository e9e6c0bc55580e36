"""DIGN as Mu et al. (2021) published it, with the departures that docs/reference/dign.md lists.

grounding-jax train --config dign_paper --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from grounding_jax import load_config

_NO_FUSION_OR_INTERVENTIONS = {"model.fusion": "mlp", "model.interventions": "none"}

VARIANTS = {
    # Table 2, from the top. Its last row is the config itself.
    "mlp": {**_NO_FUSION_OR_INTERVENTIONS, "model.graph": "none"},
    "gat": {**_NO_FUSION_OR_INTERVENTIONS, "model.graph": "attention"},
    "dgn": _NO_FUSION_OR_INTERVENTIONS,
    "cmt": {"model.interventions": "none"},
    "structure": {"model.interventions": "structure"},
    "feature": {"model.interventions": "feature"},
    **{f"k{motifs}": {"model.motifs": motifs} for motifs in (1, 2, 8, 16)},
    "literal": {
        "model.similarity": "dot",
        "model.independence": "pearson",
        "model.reduction": "sum",
        "model.skip_unreachable": False,
    },
}


def get_config() -> ConfigDict:
    config = load_config("base")
    config.features.text_encoder = "google-bert/bert-base-uncased"
    config.inputs.update(text="encoder", regions=100, region_edges=500, parser="shipped")
    config.model.update(
        name="dign",
        width=512,
        graph="disentangled",
        motifs=4,
        layers=2,
        symmetric_edges=True,
        dropout=0.5,
        fusion="transformer",
        heads=4,
        feedforward=2048,
        interventions="both",
        feature_odds=0.5,
        temperature=0.2,
        similarity="cosine",
        independence="squared_pearson",
        independence_weight=1.0,
        reduction="mean",
        skip_unreachable=True,
    )
    config.optimizer.update(name="sgd", learning_rate=1e-3, weight_decay=1e-4, momentum=0.9)
    config.train.update(batch_size=32, epochs=6)
    return config
