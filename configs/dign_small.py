"""`dign_paper`, shrunk until a run takes a minute or two on a CPU. See docs/results.md.

grounding-jax sweep --config dign_small --seeds 3 --data DATA --workdir DIR
"""

from ml_collections import ConfigDict

from grounding_jax import load_config
from grounding_jax.config import variants_of

VARIANTS = variants_of("dign_paper")


def get_config() -> ConfigDict:
    config = load_config("dign_paper")
    config.features.update(
        text_encoder="sentence-transformers/all-MiniLM-L6-v2", detector_queries=False
    )
    config.inputs.update(regions=32, region_edges=160, edges_apart=True)
    # The paper's dropout of 0.5 leaves too little of a chunk that is a fifth as wide.
    config.model.update(width=96, feedforward=192, dropout=0.2, similarity="dot")
    config.optimizer.update(
        name="adamw", learning_rate=4e-3, schedule="one_cycle", weight_decay=0.3
    )
    config.train.update(epochs=6, buckets=2)
    return config
