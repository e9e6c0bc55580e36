"""Trains on a weighted mixture of two datasets, with a custom optimizer and metric callback.

python examples/own_training.py first/data second/data runs/mixed
"""

import sys

import optax

from grounding_jax import load_config, train

*data, workdir = sys.argv[1:]

config = load_config("mlp")
config.train.update(weights=(3, 1), steps=60, log_every=20, validate_every=60, buckets=1)

schedule = optax.cosine_decay_schedule(3e-3, config.train.steps)
optimizer = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.inject_hyperparams(optax.lion)(schedule),  # Injected, so that the rate is logged.
)


def log_metrics(step: int, metrics: dict[str, float]) -> None:
    """For Weights & Biases, this would be `wandb.log(metrics, step=step)`."""
    for name, value in metrics.items():
        if name.endswith(("/loss", "/accuracy", "/learning_rate")):
            print(f"{step:3} {name:24} {value:.4g}")


model = train(config, data, workdir, optimizer=optimizer, callbacks=[log_metrics])
print(f"trained a {type(model).__name__}")
