"""Parity of the JAX models with the PyTorch peers that the training benchmarks time."""

import jax
import numpy as np
import pytest

from benchmarks import synthetic
from grounding_jax.data.collation import Batcher
from grounding_jax.data.index import RowIndex
from grounding_jax.data.padding import BatchShape
from grounding_jax.data.store import Split
from grounding_jax.training import start
from tests import tiny

pytestmark = pytest.mark.slow

pytest.importorskip("torch")


@pytest.mark.parametrize("model", ["dga", "dign"])
def test_pytorch_peer_matches_logits_and_gradients(model, tmp_path):
    from benchmarks import training

    peer = getattr(training, model)
    overrides = {
        name.replace(".", "__"): value for name, value in peer.DETERMINISTIC_OVERRIDES.items()
    }
    if model == "dign":  # A narrow chunk can be all zeros, where the norms' epsilons dominate.
        overrides["model__width"] = 128
    config = tiny.make_config(f"{model}_paper", features__detector_queries=False, **overrides)
    datasets = [synthetic.create_dataset(tmp_path / "data", config, 3)]
    spec, split = start.resolve_spec(tmp_path / "run", config, datasets), Split(datasets, "train")
    rows = RowIndex.from_split(split, batcher := Batcher(spec))
    shape = BatchShape(3, *rows.sizes.max(0).clip(1).tolist())
    row_indices = np.r_[np.arange(len(rows.record) - 1), -1][None]
    batch = jax.tree.map(
        lambda x: x[0],
        batcher.collate_rows(
            rows.read_rows(row_indices[0, :-1], split, batcher), row_indices, shape
        ),
    )
    assert max(training._compute_peer_differences(peer, spec, batch).values()) < 1e-3
