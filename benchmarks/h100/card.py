"""XLA's target description of an H100 SXM with 80 GB, to compile without the GPU."""

import jax
from jax.experimental import topologies

from grounding_jax.errors import GroundingError

# The peak rates. Products in full float32 cannot use the tensor cores.
PEAK_FLOPS = {"bfloat16": 989e12, "tensorfloat32": 494e12, "float32": 67e12}
BYTES_PER_SECOND = 3_352_320_000_000
MEMORY_BYTES = 85_000_000_000
# JAX's allocation, unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.
USABLE_MEMORY_BYTES = int(0.75 * MEMORY_BYTES)

_TARGET_CONFIG = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 12 minor: 9 }}
dnn_version_info {{ major: 9 minor: 8 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: {MEMORY_BYTES}
  memory_bandwidth: {BYTES_PER_SECOND}
  l2_cache_size: {50 * 2**20}
  shared_memory_per_core: {228 * 2**10}
  shared_memory_per_block: {48 * 2**10}
  shared_memory_per_block_optin: {227 * 2**10}
  registers_per_core_limit: {2**16}
  registers_per_block_limit: {2**16}
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: {2**31 - 1}
  block_dim_limit_y: {2**16 - 1}
  block_dim_limit_z: {2**16 - 1}
}}
"""

COMPILER_OPTIONS = {
    # Autotuning times kernels on the GPU. Triton's products need it for their tiles, and so all
    # products go to cuBLAS.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # The machine code is never run.
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_gpu_disable_gpuasm_optimizations": True,
}


def get_devices(count: int) -> list[jax.Device]:
    """Returns `count` compile-only devices of one host. They cannot run a program."""
    try:
        topology = topologies.get_topology_desc(
            "h100", "cuda", target_config=_TARGET_CONFIG, topology=f"1x1x{count}"
        )
    except (RuntimeError, NotImplementedError) as error:
        raise GroundingError(
            f"XLA's compiler for NVIDIA GPUs did not load; `make h100` installs it ({error})"
        ) from None
    return topology.devices
