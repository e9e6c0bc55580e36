"""Logs training metrics to files and callbacks asynchronously, without stalling the devices."""

import collections
import contextlib
import logging
import math
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from etils import epath

from grounding_jax.errors import GroundingError
from grounding_jax.models.losses import Logged
from grounding_jax.runtime import hosts
from grounding_jax.runtime.devices import copy_to_host
from grounding_jax.training.logs.lines import JsonLinesWriter
from grounding_jax.training.logs.tensorboard import TensorBoardWriter
from grounding_jax.training.step import Scalars

Callback = Callable[[int, dict[str, float]], object]

# A call's loss is read this many calls later, so the devices always have work queued.
_MAX_PENDING_CALLS = 8

log = logging.getLogger(__name__)


class NotFiniteError(GroundingError):
    """Training has diverged. All hosts raise this at the same step."""

    def __init__(self, quantity: str, step: int) -> None:
        super().__init__(
            f"{quantity} is not finite at step {step}. Earlier checkpoints are kept. "
            f"Check the features, or lower --config.optimizer.learning_rate"
        )


class _PendingCall(NamedTuple):
    """One call of the compiled training step, whose scalars are still on the devices."""

    first_step: int
    scalars: Scalars
    example_counts: Sequence[int]  # One per step.
    dispatch_time: float  # When the host finished dispatching the call.


class MetricsLogger:
    """Aggregates the scalars of every `log_every` steps, and measures throughput."""

    def __init__(
        self,
        run_directory: epath.Path,
        completed_steps: int,
        total_steps: int,
        log_every: int,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._total_steps, self._log_every, self._callbacks = total_steps, log_every, callbacks
        self._pending: collections.deque[_PendingCall] = collections.deque()
        self._window: list[Scalars] = []
        self._window_examples, self._window_seconds, self._interval_start = (
            0,
            0.0,
            time.perf_counter(),
        )
        self._callback_queue: list[tuple[int, dict[str, float]]] = []
        self._writers: tuple[JsonLinesWriter, TensorBoardWriter] | tuple[()] = ()
        if hosts.is_first_host():
            self._writers = (
                JsonLinesWriter(run_directory / "metrics.jsonl", completed_steps),
                TensorBoardWriter(run_directory / "tensorboard", completed_steps + 1),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        with contextlib.suppress(GroundingError) if exception_type else contextlib.nullcontext():
            for writer in self._writers:
                writer.close()

    def record_steps(
        self, first_step: int, scalars: Scalars, example_counts: Sequence[int]
    ) -> None:
        """Queues the scalars of one compiled call, with the batch size of each of its steps."""
        for value in jax.tree.leaves(scalars):
            value.copy_to_host_async()
        self._pending.append(_PendingCall(first_step, scalars, example_counts, time.perf_counter()))
        self._drain_pending_calls(_MAX_PENDING_CALLS)
        self._run_callbacks()

    @contextlib.contextmanager
    def pause_timing(self) -> Iterator[None]:
        """Reads all pending steps, and excludes the `with` block from the throughput measurement.

        Callbacks run after the block, so that an exception in one cannot lose a checkpoint.
        """
        self._drain_pending_calls(0)
        yield
        self._run_callbacks()
        self._interval_start = time.perf_counter()

    def record_validation(self, step: int, metrics: dict[str, float]) -> None:
        self._write_scalars(step, metrics)
        for name, score in metrics.items():
            prefix, _, metric_name = name.rpartition("/")
            if metric_name in ("accuracy", "ap"):
                loss = f", loss {metrics[key]:.4f}" if (key := f"{prefix}/loss") in metrics else ""
                log.info("step %d: %s %s %.2f%%%s", step, prefix, metric_name, 100 * score, loss)

    def flush_writers(self) -> None:
        for writer in self._writers:
            writer.flush()

    def _drain_pending_calls(self, max_pending: int) -> None:
        while len(self._pending) > max_pending:
            first_step, scalars, example_counts, dispatch_time = self._pending.popleft()
            # If the call has already finished, the host is the bottleneck: use its dispatch time.
            was_ready = scalars["loss"].is_ready() and dispatch_time > self._interval_start
            host_scalars = copy_to_host(scalars)
            start_time, self._interval_start = (
                self._interval_start,
                dispatch_time if was_ready else time.perf_counter(),
            )
            for index, example_count in enumerate(example_counts):
                step = first_step + index
                values = jax.tree.map(operator.methodcaller("item", index), host_scalars)
                if not math.isfinite(values["loss"] + values["gradient_norm"]):
                    raise NotFiniteError("the loss or its gradient", step)
                self._window.append(values)
                self._window_examples += example_count
                self._window_seconds += (self._interval_start - start_time) / len(example_counts)
                if step % self._log_every == 0 or step == self._total_steps:
                    self._log_window(step)

    def _log_window(self, step: int) -> None:
        window = self._window
        values = {name: _aggregate_steps(name, [x[name] for x in window]) for name in window[0]}
        values["steps_per_second"] = len(window) / self._window_seconds
        values["examples_per_second"] = self._window_examples / self._window_seconds
        self._write_scalars(step, {f"train/{name}": value for name, value in values.items()})
        log.info(
            "step %d of %d: loss %.4f, %.0f examples/s",
            *(step, self._total_steps, values["loss"], values["examples_per_second"]),
        )
        self._window, self._window_examples, self._window_seconds = [], 0, 0.0

    def _write_scalars(self, step: int, values: dict[str, float]) -> None:
        for writer in self._writers:
            writer.write_scalars(step, values)
        if self._writers:
            self._callback_queue.append((step, values))

    def _run_callbacks(self) -> None:
        lines, self._callback_queue = self._callback_queue, []
        for step, values in lines:
            for callback in self._callbacks:
                callback(step, dict(values))


def compute_weighted_mean(sums: Sequence[tuple[Any, Any]]) -> float:
    """Returns the sum of the totals divided by the sum of the counts, or NaN if that is zero."""
    total, count = np.sum(sums, axis=0, dtype=float).tolist()
    return total / count if count else math.nan


def _aggregate_steps(name: str, values: list[Any]) -> float:
    if isinstance(values[0], Logged):
        return compute_weighted_mean(values)
    return values[-1] if name == "learning_rate" else float(np.mean(values))
