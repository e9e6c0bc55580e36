"""A memory-mapped disk cache of encoder weights, in the layout and dtype that JAX computes with.

Reading, transposing and casting a checkpoint takes longer than a prediction. On a CPU the cached
arrays are used in place: a new process copies nothing, processes share the memory, and only the
used rows of a token embedding table are read.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from grounding_jax.io import files
from grounding_jax.runtime import cache

_LAYOUT_VERSION = 1  # The version of the cache file's layout, including each tensor's axis order.
_ALIGNMENT_BYTES = 64  # XLA copies an array whose address is not a multiple of this.


def load_memory_mapped(
    source: Path,
    names: Sequence[str],
    specs: Sequence[jax.ShapeDtypeStruct],
    read: Callable[[], list[np.ndarray]],
) -> list[np.ndarray]:
    """Returns the tensors that `read` loads from `source`, cached once for each precision."""
    with files.wrap_read_errors(source):
        stat = source.stat()
    version_key = (
        _LAYOUT_VERSION,
        stat.st_size,
        stat.st_mtime_ns,
        stat.st_ctime_ns,
        [spec.shape for spec in specs],
    )
    labels = [
        name if spec.dtype == np.float32 else f"{name} in {spec.dtype}"
        for name, spec in zip(names, specs, strict=True)
    ]
    path = (
        cache.get_entry_path("weights", (source.resolve(), labels))
        / cache.get_entry_path("", version_key).name
    )
    if (cached_tensors := _map_tensors(path, specs)) is not None:
        return cached_tensors
    tensors = read()
    with contextlib.suppress(OSError):  # Unlinking leaves other processes' mappings valid.
        for stale_path in path.parent.glob("[!.]*"):
            stale_path.unlink()
    cache.write_file(path, _iter_aligned_bytes(tensors), sync=True)
    return _map_tensors(path, specs) or tensors


def _map_tensors(path: Path, specs: Sequence[jax.ShapeDtypeStruct]) -> list[np.ndarray] | None:
    sizes = [spec.size * spec.dtype.itemsize for spec in specs]
    *starts, end = itertools.accumulate(
        (size + -size % _ALIGNMENT_BYTES for size in sizes), initial=0
    )
    try:
        content = np.asarray(np.memmap(path, np.uint8, "r", shape=(end,)))
    except (OSError, ValueError):  # The file is missing or truncated.
        return None
    segments = zip(starts, sizes, specs, strict=True)
    return [
        content[start : start + size].view(spec.dtype).reshape(spec.shape)
        for start, size, spec in segments
    ]


def _iter_aligned_bytes(tensors: Sequence[np.ndarray]) -> Iterator[bytes]:
    for tensor in tensors:
        yield tensor.tobytes()
        yield bytes(-tensor.nbytes % _ALIGNMENT_BYTES)
