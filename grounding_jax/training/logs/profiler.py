"""Traces a window of a run's steps with JAX's profiler."""

import logging
from contextlib import AbstractContextManager
from typing import Any, Self

import jax
from etils import epath

from grounding_jax.io import outputs

log = logging.getLogger(__name__)


class Profiler:
    """Blocks on the devices at both ends of the window, so the trace contains only its steps."""

    def __init__(
        self, run_directory: epath.Path, window: tuple[int, int] | None, completed_steps: int
    ) -> None:
        self._trace_directory, self._is_tracing = run_directory / "profile", False
        self._traced_steps = range(window[0], window[1] + 1) if window else range(0)
        if window and window[1] <= completed_steps:
            log.info("train.profile: those steps are past, so nothing is traced")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_trace()

    def trace_step(self, step: int, state: Any) -> AbstractContextManager[Any]:
        """Returns a trace annotation for `step`, and starts tracing if `step` is in the window.

        `state` is the input of that step.
        """
        if step in self._traced_steps and not self._is_tracing:
            jax.block_until_ready(state)
            jax.profiler.start_trace(str(self._trace_directory))
            self._is_tracing = True
        return jax.profiler.StepTraceAnnotation("train", step_num=step)

    def finish_step(self, step: int, state: Any) -> None:
        if self._is_tracing and step >= self._traced_steps[-1]:
            jax.block_until_ready(state)
            self._stop_trace()

    def _stop_trace(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            with outputs.wrap_write_errors(self._trace_directory):
                jax.profiler.stop_trace()
            log.info("the trace is in %s", self._trace_directory)
