"""Wall-clock timers, and the peak matrix multiplication rate of the device."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from grounding_jax.runtime.precision import is_bfloat16


def get_machine_info() -> dict[str, Any]:
    return {"device": jax.devices()[0].device_kind, "cpu_count": os.cpu_count()}


def measure_seconds(workload: Callable[[], Any]) -> float:
    start = time.perf_counter()
    workload()
    return time.perf_counter() - start


def measure_medians(*workloads: Callable[[], Any], rounds: int) -> list[float]:
    """Returns each workload's median seconds after a warm-up, interleaved to cancel drift."""
    times = [[measure_seconds(workload) for workload in workloads] for _ in range(rounds + 1)]
    return [statistics.median(durations) for durations in zip(*times[1:], strict=True)]


def measure_matmul_rate() -> float:
    """Returns the best FLOP/s of square matrix products on one device, in bfloat16 if supported."""
    is_cpu, rates = jax.default_backend() == "cpu", []
    dtype = jnp.bfloat16 if is_bfloat16("auto") else jnp.float32
    matmul = jax.jit(
        lambda x: jnp.matmul(x, x, preferred_element_type="float32" if is_cpu else None)
    )
    for side in (1024, 2048) if is_cpu else (4096, 8192):
        x = jax.random.normal(jax.random.key(0), (side, side), dtype)
        min_seconds = min(
            measure_seconds(lambda x=x: matmul(x).block_until_ready()) for _ in range(12)
        )
        rates.append(2 * side**3 / min_seconds)
    return max(rates)
