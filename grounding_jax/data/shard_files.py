"""Writes and reads the ArrayRecord file of a shard."""

import contextlib
import functools
import resource
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from etils import epath

# A fraction of RLIMIT_NOFILE. Other splits, checkpoints and sockets also need file descriptors.
_MAX_FILE_LIMIT_FRACTION = 1 / 8
_MAX_OPEN_FILES = 4_096  # Applies if RLIMIT_NOFILE is unlimited or huge. Each has a buffer.
_BUFFER_BYTES = 2**15  # As in ArrayRecord's own random access, which has no readahead.


@contextlib.contextmanager
def open_writer(path: Path) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that appends a record to `path`. A failed write raises `OSError`."""
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")

    def call_writer(method: Callable[..., None], *arguments: bytes) -> None:
        try:
            method(*arguments)
        except RuntimeError as error:
            raise OSError(str(error).partition(";")[0]) from None

    try:
        yield functools.partial(call_writer, writer.write)
    finally:
        call_writer(writer.close)


class ReaderCache:
    """LRU cache of open shard readers, since a dataset may have thousands of files."""

    def __init__(self) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        max_readers = (
            _MAX_OPEN_FILES
            if limit == resource.RLIM_INFINITY
            else int(limit * _MAX_FILE_LIMIT_FRACTION)
        )
        # A reader closes its file when its last reference is dropped.
        self._get_reader = functools.lru_cache(min(max_readers, _MAX_OPEN_FILES))(_open_reader)

    def read_records(self, path: epath.Path, indices: Sequence[int]) -> list[bytes]:
        reader, lock = self._get_reader(str(path))
        try:
            with lock:
                return reader.read(indices)
        except RuntimeError:  # A reader stays in its error state, even after a transient error.
            self._get_reader.cache_clear()
            raise


def _open_reader(path: str) -> tuple[Any, threading.Lock]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(
        path, "readahead_buffer_size:0", file_reader_buffer_size=_BUFFER_BYTES
    )
    if not reader.ok():
        reader.close()  # Only `close` raises the underlying error.
    return reader, threading.Lock()
