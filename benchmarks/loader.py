"""Throughput of the training data loader on the host."""

import collections
import tempfile
from pathlib import Path
from typing import Any

from etils import epath

from benchmarks import synthetic, timing
from grounding_jax.config import loading as configs
from grounding_jax.runtime import prefetch
from grounding_jax.training import start
from grounding_jax.training.trainer import Trainer


def loader() -> dict[str, Any]:
    """Times loading `dga_paper`'s batches from disk. The page cache may hold the tables."""
    config = configs.resolve_config("dga_paper", {"train.resident_gigabytes": 0})
    with tempfile.TemporaryDirectory() as name:
        datasets = [synthetic.create_dataset(Path(name, "data"), config, 1024)]
        trainer = Trainer(start.resolve_spec(epath.Path(name, "run"), config, datasets), datasets)
        steps = range(10 * trainer.plan.steps_per_epoch)
        example_count = sum(trainer.plan[step].example_count for step in steps)

        def load_batches() -> None:
            batches = prefetch.map_in_threads(trainer.loader.load_host_batch, steps, threads=1)
            collections.deque(batches, maxlen=0)

        [seconds] = timing.measure_medians(load_batches, rounds=3)
    return {"examples_per_second": example_count / seconds}
