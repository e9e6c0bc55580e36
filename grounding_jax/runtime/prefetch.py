"""Prefetching and an ordered thread-pool map, which overlap host and device work."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures

_MAX_THREADS = 16  # More would contend for the GIL, and each holds a batch in memory.


def iter_chunks[Item](items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    return map(list, itertools.batched(items, size))


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Yields `function(item)` in order, computed up to `threads` items ahead of the consumer.

    `threads` defaults to the CPU count, up to `_MAX_THREADS`. The first item runs before the pool
    starts, so that lazy loading and compilation happen only once.
    """
    iterator, threads = iter(items), threads or min(os.cpu_count() or 1, _MAX_THREADS)
    yield from map(function, itertools.islice(iterator, 1))
    executor = futures.ThreadPoolExecutor(threads)
    try:  # `Executor.map` has no bounded buffer before Python 3.14.
        pending_futures = (executor.submit(function, item) for item in iterator)
        yield from map(futures.Future.result, prefetch(pending_futures, threads))
    finally:
        executor.shutdown(cancel_futures=True)


def prefetch[Item](items: Iterable[Item], buffer_size: int = 1) -> Iterator[Item]:
    """Pulls `buffer_size` items ahead of the consumer, so asynchronous work overlaps with it."""
    buffer: collections.deque[Item] = collections.deque()
    for item in items:
        buffer.append(item)
        if len(buffer) > buffer_size:
            yield buffer.popleft()
    yield from buffer
