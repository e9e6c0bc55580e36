"""Simulates a device that takes no time, by replaying each compiled program's result by shape."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from grounding_jax.runtime import programs


class ProgramReplay:
    """Intercepts the programs of every engine that is created under `patch_programs`.

    Attributes:
        is_recording: If True, every program runs. Otherwise only one with new input shapes does.
        execution_count: The number of calls that ran a program.
        results: The latest result of each program, by its name and its input shapes.
    """

    def __init__(self) -> None:
        self.is_recording, self.execution_count = True, 0
        self.results: dict[Any, Any] = {}
        self._traffic: collections.Counter[str] | None = None
        self._traffic_lock = threading.Lock()

    def patch_programs(self) -> contextlib.AbstractContextManager[Any]:
        cache_program = programs.cache_program

        def wrap_program(jitted: Any, name: object) -> Callable[[Any, Any], Any]:
            program, name = cache_program(jitted, name), repr(name)

            def call_or_replay(weights: Any, inputs: Any) -> Any:
                _dispatch_empty_program(weights, inputs)
                key = name, *(x.shape for x in jax.tree.leaves(inputs))
                if self.is_recording or key not in self.results:
                    self.results[key] = jax.block_until_ready(program(weights, inputs))
                    self.execution_count += 1
                if self._traffic is not None:
                    self._add_traffic(calls=1, bytes_to_device=_count_bytes(inputs, np.ndarray))
                return self.results[key]

            return call_or_replay

        return mock.patch.object(programs, "cache_program", wrap_program)

    @contextlib.contextmanager
    def count_traffic(self) -> Iterator[collections.Counter[str]]:
        """Yields the block's counts of `calls`, `bytes_to_device` and `bytes_to_host`."""
        device_put, device_get = jax.device_put, jax.device_get

        def put_and_count(tree: Any, *arguments: Any) -> Any:
            self._add_traffic(bytes_to_device=_count_bytes(tree, np.ndarray))
            return device_put(tree, *arguments)

        def get_and_count(tree: Any) -> Any:
            self._add_traffic(bytes_to_host=_count_bytes(tree, jax.Array))
            return device_get(tree)

        self._traffic = collections.Counter()
        try:
            with mock.patch.multiple(jax, device_put=put_and_count, device_get=get_and_count):
                yield self._traffic
        finally:
            self._traffic = None

    def _add_traffic(self, **counts: int) -> None:
        assert self._traffic is not None
        with self._traffic_lock:
            self._traffic.update(counts)


@functools.partial(jax.jit, keep_unused=True)
def _dispatch_empty_program(*_: Any) -> None:
    """Costs the host what a real dispatch does, including the copies of the host's arrays."""


def _count_bytes(tree: Any, array_type: type[Any]) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree) if isinstance(x, array_type))
