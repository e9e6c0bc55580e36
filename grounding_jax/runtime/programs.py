"""Disk cache of traced programs (`jax.export`), so that a new process can skip tracing.

JAX's compilation cache stores machine code, but is keyed by the traced program, and tracing takes
longer than inference.
"""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax

from grounding_jax.runtime import cache
from grounding_jax.runtime.precision import is_bfloat16

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def cache_program(jitted: Any, name: object) -> Callable[..., Any]:
    """Caches the traces of a jitted `function(weights, inputs)` on disk, by input shapes.

    Nothing is cached with multiple devices, or for a kernel that `jax.export` rejects, such as
    cuDNN's. A thread blocks while another thread compiles for the same shapes.

    Args:
        jitted: The jitted function. The shapes of its `weights` must be constant.
        name: The cache key. Its `repr` must include everything that `jitted` depends on, except for
            this package's code.

    Returns:
        A function with the same signature as `jitted`.
    """
    if jax.device_count() > 1:
        return jitted
    programs: dict[Any, Callable[..., Any]] = {}
    compile_locks: dict[Any, threading.Lock] = {}

    def call_program(weights: Any, inputs: Any) -> Any:
        leaves, structure = jax.tree.flatten(inputs)
        if any(isinstance(x, jax.core.Tracer) for x in leaves):  # May target another platform.
            return jitted(weights, inputs)
        signature = structure, *((x.shape, x.dtype) for x in leaves)
        with compile_locks.setdefault(signature, threading.Lock()):
            if signature not in programs:
                key = _get_environment_key(), name, signature
                serialized = cache.get_or_compute(
                    "programs", key, lambda: _export_program(jitted, weights, inputs)
                )
                program = _deserialize_program(*serialized) if serialized else jitted
                result, programs[signature] = program(weights, inputs), program
                return result
        return programs[signature](weights, inputs)

    return call_program


def _deserialize_program(serialized: bytearray, output_structure: Any) -> Callable[..., Any]:
    exported = jax.export.deserialize(serialized)

    @jax.jit
    def call_exported(*arguments: Any) -> Any:
        return jax.tree.unflatten(output_structure, exported.call(*jax.tree.leaves(arguments)))

    return call_exported


def _export_program(jitted: Any, *arguments: Any) -> tuple[bytearray, Any] | None:
    """Returns the serialised program over flat array lists and its output structure, or None."""
    (leaves, structure), output_structures = jax.tree.flatten(arguments), []

    @jax.jit
    def call_flattened(*leaves: Any) -> list[Any]:
        outputs, output_structure = jax.tree.flatten(jitted(*jax.tree.unflatten(structure, leaves)))
        output_structures.append(output_structure)
        return outputs

    try:
        return jax.export.export(call_flattened)(*leaves).serialize(), output_structures[0]
    except ValueError:
        return None


@functools.cache
def _get_environment_key() -> object:
    stats = [(path, path.stat()) for path in _PACKAGE_DIRECTORY.rglob("*.py")]
    return (
        sorted((str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats),
        (jax.__version__, flax.__version__, jax.devices()[0].device_kind),
        is_bfloat16("auto"),
        jax.config.jax_enable_x64,  # type: ignore[attr-defined]
    )
