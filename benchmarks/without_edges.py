"""Edge ablation: evaluates a trained model of the paper's DGA with all of its edges removed.

python -m benchmarks.without_edges --model RUN --data DATA --split val

The flags are those of `evaluate`, which gives the scores to compare with.
"""

import os
import sys
import tempfile
from unittest import mock

from grounding_jax.cli.main import main
from grounding_jax.layers.edges import compute_relation_types
from grounding_jax.models.dga import model

if __name__ == "__main__":
    # The patched program must not enter the compilation cache, where `evaluate` would reuse it.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, GROUNDING_JAX_CACHE=cache),
        mock.patch.object(
            model, "compute_relation_types", lambda *graph: 0 * compute_relation_types(*graph)
        ),
    ):
        sys.exit(main(["evaluate", *sys.argv[1:]]))
