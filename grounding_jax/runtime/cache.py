"""The per-user disk cache of reproducible data: features, weights and compiled programs.

An entry's file name is a hash of everything that it depends on. A full, read-only or corrupt cache
causes only recomputation, never an error.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import platformdirs

from grounding_jax.errors import GroundingError
from grounding_jax.io import files

log = logging.getLogger(__name__)


def get_directory() -> Path:
    configured_directory = os.environ.get("GROUNDING_JAX_CACHE")
    return (
        Path(configured_directory)
        if configured_directory
        else platformdirs.user_cache_path("grounding-jax")
    )


def get_entry_path(namespace: str, key: object) -> Path:
    """Returns an entry's path. `repr(key)` must include everything that the entry depends on."""
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    return get_directory() / namespace / digest[:2] / digest[2:32]


def read_entry(namespace: str, key: object) -> Any:
    """Returns the cached value, or None if the entry is absent or fails its checksum."""
    with contextlib.suppress(OSError, zlib.error):
        return pickle.loads(zlib.decompress(get_entry_path(namespace, key).read_bytes()))
    return None


def write_entry(namespace: str, key: object, value: object) -> None:
    """Pickles `value`. zlib level 0 adds only a checksum: features are nearly incompressible."""
    write_file(get_entry_path(namespace, key), [zlib.compress(pickle.dumps(value), level=0)])


def get_or_compute[Value](namespace: str, key: object, compute_value: Callable[[], Value]) -> Value:
    """Returns the cached value, or else calls `compute_value` and caches a non-None result."""
    if (value := read_entry(namespace, key)) is None and (value := compute_value()) is not None:
        write_entry(namespace, key, value)
    return value


def write_file(entry_path: Path, chunks: Iterable[bytes], *, sync: bool = False) -> None:
    """Writes `chunks` to `entry_path` atomically. A failure is logged as a warning.

    `sync` calls `fsync`, for a file whose corruption by a power failure would go undetected.
    """
    try:
        with (
            files.write_atomically(entry_path) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            file.writelines(chunks)
            if sync:
                file.flush()
                os.fsync(file.fileno())
    except GroundingError as error:
        _warn_unwritable(get_directory(), str(error).rpartition("(")[2].rstrip(")"))


@functools.cache
def _warn_unwritable(directory: Path, cause: str) -> None:
    log.warning(
        "the cache %s cannot be written (%s), so new entries are not stored", directory, cause
    )
