"""The training step (loss, gradient accumulation, optimizer update) and the validation loss.

These functions are compiled per device, and sum across devices explicitly.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from grounding_jax.data.padding import BatchShape, RaggedTable, pad_batch
from grounding_jax.data.queue import StepQueue
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models.batch import Batch
from grounding_jax.models.losses import Logged, LossTerm, partition_terms
from grounding_jax.models.spec import ModelSpec
from grounding_jax.runtime.devices import DEVICE_AXIS, sum_over_devices
from grounding_jax.runtime.precision import use_training_precision
from grounding_jax.runtime.weights import Weights

Scalars = dict[str, Any]  # Each value is a number, or a `Logged` sum and count.

# Folded into the key of the module's RNG streams. `TrainingContext` uses 0 and 1.
_RNG_STREAM_OFFSET = 2


class TrainState(NamedTuple):
    seed: Int[Array | np.ndarray, ""]  # Not a constant, so that all seeds share one compilation.
    step: Int[Array | np.ndarray, ""]
    weights: Weights
    optimizer: optax.OptState


TrainStep = Callable[[TrainState, Batch], tuple[TrainState, Scalars]]


class _ForwardOutput(NamedTuple):
    terms: dict[str, LossTerm]
    logged: dict[str, Logged]
    statistics: Weights


def _make_forward(spec: ModelSpec) -> Callable[[Weights, Batch, Array], _ForwardOutput]:
    module, matcher, trainable_prefixes = spec.module, spec.matcher, spec.config.optimizer.only

    def run_forward(weights: Weights, microbatch: Batch, key: Array) -> _ForwardOutput:
        model = module.bind(weights, jax.random.fold_in(key, _RNG_STREAM_OFFSET))
        loss_outputs = model.loss(
            microbatch.replace(matcher=matcher), TrainingContext(key, DEVICE_AXIS)
        )
        # Modules that `optimizer.only` freezes also keep their running statistics fixed.
        updated_weights = {
            name: x
            for name, x in module.get_weights(model).items()
            if name.startswith(trainable_prefixes)
        }
        statistics = {
            name: x
            for name, x in (weights | updated_weights).items()
            if name not in module.trainable_names
        }
        return _ForwardOutput(*partition_terms(loss_outputs), statistics)

    return run_forward


def make_train_step(
    spec: ModelSpec, optimizer: optax.GradientTransformation, schedule: optax.Schedule | None = None
) -> TrainStep:
    """Returns the training step, which maps a state and a batch to the next state and scalars.

    The batch's first axis indexes the microbatches whose gradients are accumulated.

    Args:
        spec: The model and its config.
        optimizer: Updates the trainable weights.
        schedule: The optimizer's learning rate schedule, used only for logging. With None, the rate
            is read from the optimizer state if `optax.inject_hyperparams` stored it.
    """
    module, run_forward = spec.module, _make_forward(spec)

    @use_training_precision(spec.config.precision)
    def train_step(state: TrainState, microbatches: Batch) -> tuple[TrainState, Scalars]:
        microbatch_count = len(microbatches.image)
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        keys = jax.random.split(
            jax.random.fold_in(key, jax.lax.axis_index(DEVICE_AXIS)), microbatch_count
        )
        trainable_weights = {name: state.weights[name] for name in module.trainable_names}
        statistics = {name: x for name, x in state.weights.items() if name not in trainable_weights}

        def compute_divisors(terms: dict[str, LossTerm]) -> Scalars:
            sums = {name: jax.lax.stop_gradient(term.weight).sum() for name, term in terms.items()}
            return jax.tree.map(lambda x: jnp.maximum(x, 1), sum_over_devices(sums))

        # A term's weight depends only on masks, so the compiler eliminates the rest of this pass.
        shared_divisors = None
        if microbatch_count > 1:
            terms = jax.lax.map(
                lambda x: run_forward(state.weights, *x).terms, (microbatches, keys)
            )
            shared_divisors = compute_divisors(terms)

        @functools.partial(jax.grad, has_aux=True)
        def compute_gradients(
            trainable_weights: Weights, statistics: Weights, microbatch: Batch, key: Array
        ) -> tuple:
            terms, logged, statistics = run_forward(trainable_weights | statistics, microbatch, key)
            divisors = shared_divisors or compute_divisors(terms)
            losses = {name: term.total / divisors[name] for name, term in terms.items()}
            return sum(losses.values()), (statistics, (losses, logged))

        @jax.named_scope("gradient")
        def accumulate_gradients(
            carry: tuple[Weights, Weights], microbatch: tuple[Batch, Array]
        ) -> tuple:
            gradients, (statistics, metrics) = compute_gradients(
                trainable_weights, carry[1], *microbatch
            )
            return (optax.tree.add(carry[0], gradients), statistics), metrics

        initial_carry = optax.tree.zeros_like(trainable_weights), statistics
        if microbatch_count == 1:  # XLA's CPU code is slower inside a loop.
            final_carry, metrics = accumulate_gradients(
                initial_carry, jax.tree.map(lambda x: x[0], (microbatches, keys))
            )
        else:
            final_carry, metrics = jax.lax.scan(
                accumulate_gradients, initial_carry, (microbatches, keys)
            )
        gradients, (losses, logged) = sum_over_devices(
            (final_carry[0], jax.tree.map(jnp.sum, metrics))
        )

        with jax.named_scope("optimizer"):
            updates, optimizer_state = optimizer.update(
                gradients, state.optimizer, trainable_weights
            )
            weights = optax.apply_updates(trainable_weights, updates) | final_carry[1]
        scalars = logged | losses
        scalars |= {"loss": sum(losses.values()), "gradient_norm": optax.tree.norm(gradients)}
        if (
            learning_rate := schedule(state.step)
            if schedule
            else _get_injected_learning_rate(optimizer_state)
        ) is not None:
            scalars["learning_rate"] = jnp.float32(learning_rate)
        return TrainState(state.seed, state.step + 1, weights, optimizer_state), scalars

    return train_step


def _get_injected_learning_rate(state: optax.OptState) -> Float[Array, ""] | None:
    """Returns the last rate that `optax.inject_hyperparams` used, or None if not exactly one."""
    matches = optax.tree.get_all_with_path(
        state, "learning_rate", lambda _, value: isinstance(value, jax.Array) and not value.ndim
    )
    return matches[0][1] if len(matches) == 1 else None


def make_scanned_train_step(
    train_step: TrainStep,
) -> Callable[[TrainState, tuple[dict[str, RaggedTable], StepQueue]], tuple[TrainState, Scalars]]:
    """Returns a function that scans `train_step` over a queue. Its scalars have a step axis."""

    def run_steps(
        state: TrainState, inputs: tuple[dict[str, RaggedTable], StepQueue]
    ) -> tuple[TrainState, Scalars]:
        tables, queue = inputs

        def run_bucket_step(
            shape: BatchShape, state: TrainState, queue_entry: StepQueue
        ) -> tuple[TrainState, Scalars]:
            return train_step(state, pad_batch(tables, queue_entry.get_selection(shape)))

        branches = [functools.partial(run_bucket_step, shape) for shape in queue.shapes]
        _, scalars = jax.eval_shape(branches[0], state, jax.tree.map(lambda x: x[0], queue))

        def skip_step(state: TrainState, _: StepQueue) -> tuple[TrainState, Scalars]:
            return state, jax.tree.map(jnp.zeros_like, scalars)

        def dispatch_step(state: TrainState, queue_entry: StepQueue) -> tuple[TrainState, Scalars]:
            return jax.lax.switch(queue_entry.bucket, [*branches, skip_step], state, queue_entry)

        return jax.lax.scan(dispatch_step, state, queue)

    return run_steps


def make_validation_loss(
    spec: ModelSpec,
) -> Callable[[Weights, Batch], tuple[dict[str, LossTerm], dict[str, Logged]]]:
    """Returns a function that sums the loss terms of one microbatch over all devices.

    It updates no state. The model is in training mode, so that the value is comparable with the
    training loss. Dropout uses a fixed key, so that the value changes only with the weights.
    """
    run_forward = _make_forward(spec)

    @use_training_precision(spec.config.precision)
    def compute_loss(
        weights: Weights, microbatches: Batch
    ) -> tuple[dict[str, LossTerm], dict[str, Logged]]:
        key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index(DEVICE_AXIS))
        terms, logged, _ = run_forward(weights, jax.tree.map(lambda x: x[0], microbatches), key)
        return sum_over_devices((terms, logged))

    return compute_loss
