"""The training loop, with checkpointing, validation and resumption."""

import logging
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import Any

import jax
import numpy as np
import optax
from etils import epath

from grounding_jax.config.schema import Config
from grounding_jax.data import leakage, mixture
from grounding_jax.data.collation import Batcher
from grounding_jax.data.index import RowIndex
from grounding_jax.data.loader import DataLoader
from grounding_jax.data.plan import BatchPlan, PlannedBatch
from grounding_jax.data.store import Dataset, Split
from grounding_jax.errors import GroundingError
from grounding_jax.evaluation import evaluator
from grounding_jax.models.spec import ModelSpec
from grounding_jax.runtime import hosts
from grounding_jax.runtime.checkpoints import CheckpointStore
from grounding_jax.runtime.devices import DeviceGroup, copy_to_host, is_cpu_target, jit_unoptimized
from grounding_jax.training import optimizer, preemption, start
from grounding_jax.training.logs.history import RunHistory
from grounding_jax.training.logs.metrics import Callback, MetricsLogger, NotFiniteError
from grounding_jax.training.logs.profiler import Profiler
from grounding_jax.training.step import TrainState, make_scanned_train_step, make_train_step
from grounding_jax.training.validation import Validator

# A step of these models is too short for the host to keep an accelerator busy, one call at a time.
_ACCELERATOR_STEPS_PER_CALL = 16

log = logging.getLogger(__name__)


def fit(
    config: Config,
    datasets: Sequence[Dataset],
    run_directory: epath.Path,
    custom_optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Starts or resumes a run, and trains it to its last step.

    Args:
        config: The resolved config.
        datasets: The prepared datasets for training and validation.
        run_directory: The run directory, which the caller must have locked.
        custom_optimizer: Replaces the optimizer that `config.optimizer` describes.
        callbacks: Each is called with the step and the metrics of each line of metrics.jsonl.

    Raises:
        GroundingError: If `config` is incompatible with `datasets` or with the stored run, or
            training diverges.
        preemption.Terminated: After SIGTERM, once a checkpoint is saved.
    """
    for dataset in datasets:
        evaluator.check_dataset_compatibility(config, dataset)
    spec = start.resolve_spec(run_directory, config, datasets)
    for dataset in datasets:
        evaluator.check_feature_width(spec, dataset)
    history = RunHistory(
        run_directory,
        spec,
        datasets,
        custom_optimizer and optimizer.hash_state_structure(custom_optimizer, spec),
    )
    trainer = Trainer(spec, datasets, custom_optimizer, history.dataset_names)
    history.initialize_run()
    with CheckpointStore(run_directory, read_only=False) as checkpoints:
        completed_steps = checkpoints.latest_step or 0
        if completed_steps >= trainer.total_steps:
            log.info("resumed at step %d, the run's end", completed_steps)
            history.warn_unapplied_changes(completed_steps)
            return
        state = (
            trainer.restore_state(checkpoints, completed_steps)
            if completed_steps
            else trainer.initialize_state()
        )
        history.record_resume(completed_steps)
        with MetricsLogger(
            run_directory, completed_steps, trainer.total_steps, config.train.log_every, callbacks
        ) as metrics:
            completed_steps = trainer.run_training_loop(
                state, completed_steps, run_directory, metrics, history, checkpoints
            )
    hosts.wait_for_hosts()  # Wait until the last checkpoint is written.
    if completed_steps < trainer.total_steps:
        log.info("stopped at step %d; the checkpoint is saved", completed_steps)
        raise preemption.Terminated


class Trainer:
    """Holds a run's data loader, optimizer, validator and compiled training step."""

    def __init__(
        self,
        spec: ModelSpec,
        datasets: Sequence[Dataset],
        custom_optimizer: optax.GradientTransformation | None = None,
        dataset_names: Sequence[str] = (),
    ) -> None:
        self._spec, config, batcher = spec, spec.config, Batcher(spec)
        if not spec.module.trainable_names:
            raise GroundingError(f"model.name: {config.model['name']} has no weights to train")
        self.devices = DeviceGroup(config.parallel, jax.devices())
        datasets_by_name = dict(
            zip(dataset_names or mixture.get_dataset_names(datasets), datasets, strict=True)
        )
        self._validator = Validator(spec, datasets_by_name, self.devices, batcher)
        self.plan, self.loader = self._create_loader(datasets, batcher)
        self.total_steps = config.train.steps or config.train.epochs * self.plan.steps_per_epoch
        self._validate_every = config.train.validate_every or self.plan.steps_per_epoch
        if config.train.profile and config.train.profile[0] > self.total_steps:
            raise GroundingError(
                f"train.profile: the run ends before that, at step {self.total_steps}"
            )

        schedule = (
            None
            if custom_optimizer
            else optimizer.create_schedule(config.optimizer, self.total_steps)
        )
        if not custom_optimizer:
            optimizer.check_multipliers(config.optimizer, spec.module.trainable_names)
        self._optimizer = custom_optimizer or optimizer.create_optimizer(
            config.optimizer, self.total_steps
        )
        train_step = make_train_step(spec, self._optimizer, schedule)
        default_steps_per_call = 1 if is_cpu_target() else _ACCELERATOR_STEPS_PER_CALL
        steps_per_call = config.train.steps_per_call or default_steps_per_call
        self._steps_per_call = steps_per_call if self.loader.is_resident else 1
        if self._steps_per_call < (config.train.steps_per_call or 1):
            log.warning("train.steps_per_call needs a larger train.resident_gigabytes, and is off")
        self.train_step = self.devices.compile_update(
            train_step if self._steps_per_call == 1 else make_scanned_train_step(train_step)
        )

    def run_training_loop(
        self,
        state: TrainState,
        completed_steps: int,
        run_directory: epath.Path,
        metrics: MetricsLogger,
        history: RunHistory,
        checkpoints: CheckpointStore,
    ) -> int:
        """Trains from `completed_steps` until the end or SIGTERM. Returns the last step run."""
        with (
            Profiler(run_directory, self._spec.config.train.profile, completed_steps) as profiler,
            preemption.handle_sigterm() as should_stop,
        ):
            for planned_batches, inputs in self.iter_inputs(completed_steps):
                first_step, completed_steps = (
                    completed_steps + 1,
                    completed_steps + len(planned_batches),
                )
                with profiler.trace_step(first_step, state):
                    state, scalars = self.train_step(state, inputs)
                profiler.finish_step(completed_steps, state)
                metrics.record_steps(
                    first_step, scalars, [batch.example_count for batch in planned_batches]
                )
                is_stopping = should_stop()
                if is_stopping or self._should_save(completed_steps):
                    with metrics.pause_timing(), jax.profiler.TraceAnnotation("validate and save"):
                        self._save_checkpoint(completed_steps, state, metrics, history, checkpoints)
                if is_stopping:
                    break
        return completed_steps

    def initialize_state(self) -> TrainState:
        """Returns the initial state, and compiles the step concurrently. Each takes seconds."""
        with futures.ThreadPoolExecutor(max_workers=1) as executor:
            weights_future = executor.submit(start.initialize_weights, self._spec)
            zero_weights = self._spec.module.create_zero_weights()
            template = self._build_state(
                0, weights=zero_weights, optimizer=self._initialize_optimizer_state(zero_weights)
            )
            _, inputs = next(self.iter_inputs(0))
            lowered = self.train_step.lower(template, inputs)  # type: ignore[attr-defined]
            if not (weights_future.done() and weights_future.exception()):
                lowered.compile()
        return self._build_state(
            0,
            weights=weights_future.result(),
            optimizer=self._initialize_optimizer_state(weights_future.result()),
        )

    def restore_state(self, checkpoints: CheckpointStore, step: int) -> TrainState:
        zero_weights = self._spec.module.create_zero_weights()
        template = {
            "weights": zero_weights,
            "optimizer": self._initialize_optimizer_state(zero_weights),
        }
        state = self._build_state(
            step, **template | checkpoints.restore(step, _drop_empty_trees(template))
        )
        log.info("resumed at step %d", step)
        return state

    def _create_loader(
        self, datasets: Sequence[Dataset], batcher: Batcher
    ) -> tuple[BatchPlan, DataLoader]:
        config = self._spec.config
        train_config, shard_count = config.train, self.devices.count * config.train.accumulate
        if train_config.batch_size % shard_count:
            raise GroundingError(
                f"train.batch_size ({train_config.batch_size}) must be a multiple of the "
                f"{self.devices.count} devices times train.accumulate ({train_config.accumulate})"
            )
        training_datasets = mixture.select_training_datasets(datasets, train_config.weights)
        split, mixture_weights = (
            Split(training_datasets, "train"),
            train_config.weights if len(training_datasets) > 1 else None,
        )
        row_index = RowIndex.from_split(split, batcher)
        if self._spec.metadata.excludes_evaluation_images:
            exclusion = leakage.exclude_evaluation_images(datasets, train_config.weights)
            row_index = row_index.filter_records(exclusion.is_kept)
            for message in exclusion.messages:
                log.info("%s", message)
        if not len(row_index.record):
            raise GroundingError("the train split has no phrase with a box")
        plan = BatchPlan(
            row_index,
            seed=config.seed,
            batch_size=train_config.batch_size,
            shard_count=shard_count,
            max_group_size=train_config.sentences_per_image,
            max_buckets=train_config.buckets,
            mixture=mixture.Mixture(datasets, mixture_weights, row_index)
            if mixture_weights
            else None,
        )
        log.info(
            "%d examples; %d steps an epoch, in %d shapes, on %d %s device(s)",
            *(len(row_index.record), plan.steps_per_epoch, len(plan.shapes)),
            *(self.devices.count, jax.default_backend()),
        )
        epochs = (
            train_config.steps / plan.steps_per_epoch if train_config.steps else train_config.epochs
        )
        resident_gigabytes = train_config.resident_gigabytes
        return plan, DataLoader(
            split, row_index, batcher, plan, self.devices, resident_gigabytes, epochs
        )

    def iter_inputs(
        self, completed_steps: int, last_step: int | None = None
    ) -> Iterator[tuple[list[PlannedBatch], Any]]:
        """Yields the planned batches of each `train_step` call, and the inputs of that call."""
        last_step = last_step or self.total_steps
        if self._steps_per_call > 1:
            return self.loader.iter_queues(
                self._iter_step_ranges(completed_steps, last_step), self._steps_per_call
            )
        return (
            ([planned_batch], batch)
            for planned_batch, batch in self.loader.iter_batches(completed_steps, last_step)
        )

    def _iter_step_ranges(self, completed_steps: int, last_step: int) -> Iterator[range]:
        """Yields each call's steps. A call ends early at a checkpoint or a trace boundary."""
        first_traced, last_traced = self._spec.config.train.profile or (0, 0)
        for step in range(completed_steps + 1, last_step + 1):
            is_full = step - completed_steps == self._steps_per_call
            if (
                is_full
                or self._should_save(step)
                or step in (first_traced - 1, last_traced, last_step)
            ):
                yield range(completed_steps, step)
                completed_steps = step

    def _should_validate(self, step: int) -> bool:
        return bool(self._validator) and (
            step == self.total_steps or step % self._validate_every == 0
        )

    def _should_save(self, step: int) -> bool:
        is_due = step % self._spec.config.train.checkpoint_every == 0
        return is_due or step == self.total_steps or self._should_validate(step)

    def _initialize_optimizer_state(self, weights: dict[str, Any]) -> object:
        """Returns the initial optimizer state, which for some optimizers copies the weights."""
        trainable_weights = {name: weights[name] for name in self._spec.module.trainable_names}
        return jax.device_get(jit_unoptimized(self._optimizer.init)(trainable_weights))

    def _build_state(self, step: int, **arrays: Any) -> TrainState:
        seed = np.array(self._spec.config.seed, np.int32)
        return self.devices.replicate(TrainState(seed, np.array(step, np.int32), **arrays))

    def _save_checkpoint(
        self,
        step: int,
        state: TrainState,
        metrics: MetricsLogger,
        history: RunHistory,
        checkpoints: CheckpointStore,
    ) -> None:
        host_state, validation_metrics = copy_to_host(state), {}
        if not all(np.isfinite(x).all() for x in host_state.weights.values()):
            raise NotFiniteError("a weight", step)
        if self._should_validate(step):
            validation_metrics = self._validator(host_state.weights, state.weights)
            metrics.record_validation(step, validation_metrics)
        metrics.flush_writers()
        history.save_spec()
        trees = _drop_empty_trees(
            {"weights": host_state.weights, "optimizer": host_state.optimizer}
        )
        checkpoints.save(step, trees, validation_metrics.get(self._validator.selection_metric))


def _drop_empty_trees(trees: dict[str, Any]) -> dict[str, Any]:
    """Orbax rejects a tree with no arrays, such as the state of plain SGD."""
    return {name: tree for name, tree in trees.items() if jax.tree.leaves(tree)}
