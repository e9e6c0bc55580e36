"""Writes metrics.jsonl during training, to a local disk or a bucket."""

import json
import logging
import math
import time
from collections.abc import Iterator
from concurrent import futures

from etils import epath

from grounding_jax.io import files, outputs

_UPLOAD_INTERVAL_SECONDS = 30  # A bucket cannot append, so each upload is of the whole file.

log = logging.getLogger(__name__)


class JsonLinesWriter:
    """Appends each line immediately to a local file. Uploads to a bucket in a background thread."""

    def __init__(self, path: epath.Path, completed_steps: int) -> None:
        """Drops the lines after `completed_steps`, whose steps no checkpoint includes."""
        self._path, self._is_remote = path, outputs.is_remote(path)
        self._lines = (
            list(_read_lines_until_step(path, completed_steps))
            if completed_steps and path.exists()
            else []
        )
        self._executor = futures.ThreadPoolExecutor(1)
        self._submit_write().result()

    def write_scalars(self, step: int, values: dict[str, float]) -> None:
        json_values = {name: x if math.isfinite(x) else None for name, x in values.items()}
        self._lines.append(json.dumps({"step": step, **json_values}))
        if not self._is_remote:
            with outputs.wrap_write_errors(self._path), self._path.open("a") as file:
                file.write(f"{self._lines[-1]}\n")
        elif (
            self._write_future.done()
            and time.monotonic() - self._last_write_time > _UPLOAD_INTERVAL_SECONDS
        ):
            self._write_future.result()
            self._submit_write()

    def flush(self) -> None:
        """Blocks until all lines are stored."""
        if self._is_remote:
            self._submit_write().result()

    def close(self) -> None:
        self._executor.shutdown()

    def _submit_write(self) -> futures.Future[None]:
        content, self._last_write_time = (
            "".join(f"{line}\n" for line in self._lines),
            time.monotonic(),
        )
        self._write_future = self._executor.submit(files.write_bytes, self._path, content.encode())
        return self._write_future


def _read_lines_until_step(path: epath.Path, step: int) -> Iterator[str]:
    """Skips a malformed line with a warning, so that a corrupt log cannot prevent resuming."""
    for line_number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line.strip() and json.loads(line)["step"] <= step:
                yield line.decode("utf-8-sig")
        except (ValueError, KeyError, TypeError):
            log.warning("%s:%d: is damaged, and is skipped", path, line_number)
