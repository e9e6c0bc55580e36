"""Preemption: handles SIGTERM so that a run saves a checkpoint before it exits."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

from grounding_jax.errors import StopRequested

# Hosts agree on a sync point to stop at. The counter is global, so that the sync point is reached
# even if a sweep starts its next run.
_sync_point_counter = itertools.count()


class Terminated(StopRequested, SystemExit):
    """Raised after SIGTERM, once a checkpoint is saved. If uncaught, it exits with status 143."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)
        self.code = 128 + signal.SIGTERM


@contextlib.contextmanager
def handle_sigterm() -> Iterator[Callable[[], bool]]:
    """Yields a function that returns whether to stop after this step, identically on all hosts."""
    if jax.distributed.is_initialized():  # Its runtime handles SIGTERM and selects the step.
        yield lambda: multihost_utils.reached_preemption_sync_point(next(_sync_point_counter))
    elif threading.current_thread() is not threading.main_thread():
        yield lambda: False  # Only the main thread can install a signal handler.
    else:
        sigterm_received = threading.Event()
        previous_handler = signal.signal(signal.SIGTERM, lambda *_: sigterm_received.set())
        try:
            yield sigterm_received.is_set
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
