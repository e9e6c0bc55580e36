"""Mixed precision: selects float32 or bfloat16 for matrix multiplications."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from grounding_jax.errors import GroundingError
from grounding_jax.runtime.devices import get_target_device, is_cpu_target

_MIN_BFLOAT16_COMPUTE_CAPABILITY = 8.0  # The compute capability of the A100.
_CPU_INFO_PATH = Path("/proc/cpuinfo")
_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16"}  # Without one, bfloat16 is slower than float32.
# Overrides "auto", to select the same precision on every machine.
_PRECISION_ENV_VAR = "GROUNDING_JAX_PRECISION"

# Under `with cpu_bfloat16_matmul(True)`, wide layers use the CPU's bfloat16 kernels.
cpu_bfloat16_matmul = jax.make_user_context(False)


def is_bfloat16(precision: str) -> bool:
    """Returns whether encoders use bfloat16. "auto" selects it on any device that supports it."""
    precision = _resolve_precision(precision)
    return _has_bfloat16(get_target_device()) if precision == "auto" else precision == "bfloat16"


@contextlib.contextmanager
def use_matmul_precision(precision: str) -> Iterator[None]:
    """Sets the operand precision of matmuls traced in the block. Other operations stay float32.

    On a CPU "auto" is float32, because a single query's matmuls are too small to benefit.
    """
    uses_bfloat16 = is_bfloat16(precision) and not (precision == "auto" and is_cpu_target())
    with jax.default_matmul_precision("BF16_BF16_F32" if uses_bfloat16 else "float32"):
        yield


@contextlib.contextmanager
def use_training_precision(precision: str) -> Iterator[None]:
    """Like `use_matmul_precision`, but wide layers may also use bfloat16 on a CPU.

    The matmuls of a training batch are large enough to benefit.
    """
    with (
        use_matmul_precision(precision),
        cpu_bfloat16_matmul(is_cpu_target() and is_bfloat16(precision)),
    ):
        yield


def _resolve_precision(precision: str) -> str:
    setting_name = "precision"
    if precision == "auto":
        setting_name, precision = (
            _PRECISION_ENV_VAR,
            os.environ.get(_PRECISION_ENV_VAR) or precision,
        )
    if precision not in ("auto", "float32", "bfloat16"):
        raise GroundingError(
            f'{setting_name} must be "auto", "float32" or "bfloat16", not {precision!r}'
        )
    return precision


def _has_bfloat16(device: jax.Device) -> bool:
    """Returns whether `device` supports bfloat16. All TPUs do; NVIDIA's T4 and V100 do not."""
    if device.platform == "cpu":
        return _cpu_has_bfloat16(_CPU_INFO_PATH)
    capability = str(getattr(device, "compute_capability", ""))
    return not (capability[:1].isdigit() and float(capability) < _MIN_BFLOAT16_COMPUTE_CAPABILITY)


@functools.cache
def _cpu_has_bfloat16(cpu_info_path: Path) -> bool:
    """Checks the CPU flags. Only Linux has `cpu_info_path`, and only x86 has these flags."""
    return cpu_info_path.exists() and not _BFLOAT16_FLAGS.isdisjoint(
        cpu_info_path.read_text().split()
    )


def has_fused_attention() -> bool:
    """Returns whether cuDNN attention is available. It requires an NVIDIA GPU with bfloat16."""
    device = get_target_device()
    return "cuda" in device.client.platform_version and _has_bfloat16(device)


def cast_linear_layers_to_bfloat16(module: Any, *, activations: bool | None = None) -> None:
    """Casts the operands of linear layers to bfloat16, in place. Residuals and norms stay float32.

    Args:
        module: The module, which may be an abstract one from `nnx.eval_shape`.
        activations: Whether the layers' outputs are also bfloat16. The default is True except on a
            CPU, whose fast kernels output float32.
    """
    activations = not is_cpu_target() if activations is None else activations
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, nnx.Linear):
            layer.kernel = _cast_to_bfloat16(layer.kernel)
            if activations and layer.bias is not None:  # Avoids a cast kernel in each call.
                layer.bias = _cast_to_bfloat16(layer.bias)
            layer.dtype = jnp.bfloat16
            layer.preferred_element_type = jnp.bfloat16 if activations else jnp.float32


def _cast_to_bfloat16(weight: nnx.Param) -> nnx.Param:
    if weight.dtype == jnp.bfloat16:
        return weight
    if isinstance(value := weight.get_value(), jax.ShapeDtypeStruct):
        return nnx.Param(value.update(dtype=jnp.bfloat16))
    return nnx.Param(jax.device_put(np.asarray(value, jnp.bfloat16)))
