"""The linear layer of the trained models, with an optional bfloat16 matmul for CPUs."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from grounding_jax.runtime.precision import cpu_bfloat16_matmul

# With a narrower kernel, casting the operands costs as much time as bfloat16 saves.
_MIN_BFLOAT16_KERNEL_WIDTH = 256

Rows = Float[Array, "rows inputs"]
Kernel = Float[Array, "inputs outputs"]
Outputs = Float[Array, "rows outputs"]


class Linear(nnx.Linear):
    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:  # type: ignore[override]
        if _uses_bfloat16(self.kernel[...]):
            rows = apply_kernel(x, self.kernel[...])
            return rows if self.bias is None else rows + self.bias[...]
        rows = super().__call__(x.reshape(-1, self.in_features))  # As in `apply_kernel`.
        return rows.reshape(*x.shape[:-1], self.out_features)


def apply_kernel(x: Float[Array, "*rows inputs"], kernel: Kernel) -> Float[Array, "*rows outputs"]:
    """Returns `x @ kernel`. Flattens `x`, or XLA transposes a copy for each weight gradient."""
    multiply = _matmul_with_custom_vjp if _uses_bfloat16(kernel) else jnp.matmul
    return multiply(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], kernel.shape[1])


def _uses_bfloat16(kernel: Kernel) -> bool:
    return cpu_bfloat16_matmul.value and min(kernel.shape) >= _MIN_BFLOAT16_KERNEL_WIDTH


def _matmul_in_bfloat16(rows: Rows, kernel: Kernel) -> Outputs:
    operands = rows.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return jnp.matmul(*operands, precision="default", preferred_element_type=jnp.float32)


def _materialize_transpose(x: Float[Array, "a b"]) -> Float[Array, "b a"]:
    """Stops XLA from folding the transpose into the matmul, which a CPU then runs in float32."""
    constrain_row_major = functools.partial(
        with_layout_constraint, layouts=Layout(major_to_minor=(0, 1))
    )
    # A step that is traced here may be exported for another platform, which rejects the constraint.
    return jax.lax.platform_dependent(
        x.astype(jnp.bfloat16).T, cpu=constrain_row_major, default=lambda x: x
    )


def _matmul_forward(rows: Rows, kernel: Kernel) -> tuple[Outputs, tuple[Rows, Kernel]]:
    return _matmul_in_bfloat16(rows, kernel), (rows, kernel)


def _matmul_backward(residuals: tuple[Rows, Kernel], gradient: Outputs) -> tuple[Rows, Kernel]:
    rows, kernel = residuals
    return (
        _matmul_in_bfloat16(gradient, _materialize_transpose(kernel)).astype(rows.dtype),
        _matmul_in_bfloat16(_materialize_transpose(rows), gradient).astype(kernel.dtype),
    )


_matmul_with_custom_vjp = jax.custom_vjp(_matmul_in_bfloat16)
_matmul_with_custom_vjp.defvjp(_matmul_forward, _matmul_backward)
