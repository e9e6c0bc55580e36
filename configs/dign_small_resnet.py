"""`dign_small` on ResNet's features, pooled over each region as the paper's are.

The detector only proposes the boxes. docs/results.md compares the two kinds of feature.

grounding-jax sweep --config dign_small_resnet --seeds 3 --data DATA --workdir DIR
"""

from ml_collections import ConfigDict

from grounding_jax import load_config
from grounding_jax.config import variants_of

VARIANTS = variants_of("dign_paper")
# Edge ablations: the first has no edges in either graph, and the second learns the region edges.
VARIANTS["no_edges"] = {**VARIANTS["dgn"], "inputs.region_edges": 0, "inputs.parser": ""}
VARIANTS["learned_edges"] = {**VARIANTS["dgn"], "model.learned_edges": True}


def get_config() -> ConfigDict:
    config = load_config("dign_small")
    config.features.visual = "resnet"
    return config
