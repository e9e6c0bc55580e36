"""A TensorBoard event writer. The standard writer hangs when the disk is full.

Only the writer thread imports tensorboardX, which takes seconds if PyTorch is installed.
"""

import functools
import time
from concurrent import futures
from typing import Any, NamedTuple

from etils import epath

from grounding_jax.io import outputs

# Each write to a bucket uploads the whole file. TensorBoard polls at about this interval.
_FLUSH_INTERVAL_SECONDS = 30


class _ScalarEvent(NamedTuple):
    wall_time: float
    step: int
    values: dict[str, float]


class TensorBoardWriter:
    """Buffers events and writes them in a background thread, so that no step blocks on I/O."""

    def __init__(self, directory: epath.Path, first_step: int) -> None:
        """TensorBoard discards the events of earlier files from `first_step` onwards."""
        self._directory, self._executor = directory, futures.ThreadPoolExecutor(1)
        self._first_step, self._pending_events = first_step, list[_ScalarEvent]()
        self._submit_write()

    def write_scalars(self, step: int, values: dict[str, float]) -> None:
        self._pending_events.append(_ScalarEvent(time.time(), step, dict(values)))
        if time.monotonic() - self._last_write_time > _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Starts a write unless one is in progress. Re-raises any error of the previous write."""
        if self._write_future.done():
            self._write_future.result()
            self._submit_write()

    def close(self) -> None:
        with self._executor:
            self._write_future.result()
            self._executor.submit(self._write_events, self._pending_events, is_last=True).result()

    def _submit_write(self) -> None:
        events, self._pending_events, self._last_write_time = (
            self._pending_events,
            [],
            time.monotonic(),
        )
        self._write_future = self._executor.submit(self._write_events, events, is_last=False)

    def _write_events(self, events: list[_ScalarEvent], *, is_last: bool) -> None:
        from tensorboardX import summary
        from tensorboardX.proto.event_pb2 import Event

        with outputs.wrap_write_errors(self._directory):
            for wall_time, step, values in events:
                for item in values.items():
                    event = Event(wall_time=wall_time, step=step, summary=summary.scalar(*item))
                    self._writer.write_event(event)
            if is_last:
                self._writer.close()
            else:
                self._writer.flush()

    @functools.cached_property
    def _writer(self) -> Any:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._directory.mkdir(parents=True, exist_ok=True)
        writer, start_status = EventsWriter(str(self._directory / "events")), SessionLog.START
        writer.write_event(
            Event(
                wall_time=time.time(),
                step=self._first_step,
                session_log=SessionLog(status=start_status),
            )
        )
        return writer
