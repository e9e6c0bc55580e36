"""JIT compilation of frozen modules, shape bucketing, and the persistent compilation cache."""

import functools
import operator
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from grounding_jax.runtime import cache, programs
from grounding_jax.runtime.devices import DeviceGroup, count_shards
from grounding_jax.runtime.precision import use_matmul_precision
from grounding_jax.runtime.weights import Weights, split_weights

# JAX's default threshold of 1 second would exclude most of this package's programs.
_MIN_CACHED_COMPILE_SECONDS = 0.02


def enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache, unless its directory is already configured."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache.get_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_CACHED_COMPILE_SECONDS)
        # On a full disk JAX warns once for each program. A missing entry is just recompiled.
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
        if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
            # XLA would also cache GPU autotuning results there, and aborts if that write fails.
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        # A sharded program with cuDNN attention embeds a pointer, which differs in each process.
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)


def round_up_to_bucket(size: int, min_size: int, growth_factor: int = 2) -> int:
    """Returns the smallest `min_size * growth_factor**k`, for k >= 0, that is at least `size`.

    Each new shape triggers a compilation, so arrays are padded to these bucket sizes.
    """
    return (
        min_size
        if size <= min_size
        else round_up_to_bucket(size, growth_factor * min_size, growth_factor)
    )


def jit_frozen(
    module: nnx.Module,
    function: Callable[..., Any] = operator.call,
    *,
    shard_inputs: bool = True,
    to_host: bool = True,
    name: object = None,
) -> Callable[..., Any]:
    """Compiles `function(module, *args)`, for a module whose weights no longer change.

    The module is split once, whereas `nnx.jit` would traverse its object graph on every call.

    Args:
        module: The frozen module.
        function: The function to compile. The default calls `module`.
        shard_inputs: Whether to shard the arguments' first axis over this host's devices, when the
            device count divides its size.
        to_host: Whether to copy the result to the host.
        name: If not None, the disk cache key of the traced program. See `programs.cache_program`.

    Returns:
        A function of `*args`.
    """
    weights, bind = split_weights(module)

    @jax.jit
    def apply_module(weights: Weights, args: tuple[Any, ...]) -> Any:
        with use_matmul_precision("float32"):
            return function(bind(weights), *args)

    if name is not None:
        apply_module = programs.cache_program(apply_module, (function.__name__, name))  # type: ignore[assignment]

    @functools.cache
    def replicate_weights() -> tuple[DeviceGroup, Weights]:
        devices = DeviceGroup("jit", jax.local_devices())
        return devices, devices.replicate(weights)

    def call_compiled(*args: Any) -> Any:
        if not shard_inputs or count_shards(len(jax.tree.leaves(args)[0])) == 1:
            result = apply_module(weights, args)
        else:
            devices, replicated_weights = replicate_weights()
            result = apply_module(replicated_weights, devices.shard(args))
        return jax.device_get(result) if to_host else result

    return call_compiled


def jit_stateless(function: Callable[[Any], Any], name: object = None) -> Callable[[Any], Any]:
    """Compiles `function(inputs)`, which has no weights, and caches its traces on disk.

    `name` must identify every value that `function` closes over. It defaults to the function's.
    """
    program = programs.cache_program(
        jax.jit(lambda _, inputs: function(inputs)), name or function.__qualname__
    )
    return functools.partial(program, ())
