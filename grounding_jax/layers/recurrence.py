"""A bidirectional LSTM over padded sequences."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers.linear import Linear
from grounding_jax.runtime.devices import is_cpu_target

_Kernel = Float[Array, "dim 4*dim"]
_InputProjections = Float[Array, "steps batch 4*dim"]
_Mask = Bool[Array, "steps batch 1"]
_Hidden = Float[Array, "steps batch dim"]
_State = tuple[Float[Array, "batch dim"], Float[Array, "batch dim"]]  # (cell, hidden)

# On an accelerator, loop overhead accounts for most kernel launches, so this many steps are
# unrolled. Few texts have more words. On a CPU, unrolling would only increase the compile time.
_UNROLLED_STEPS = 32


class LSTM(nnx.Module):
    def __init__(self, input_width: int, width: int, rngs: nnx.Rngs) -> None:
        self.from_input = Linear(input_width, 4 * width, rngs=rngs)
        self.from_state = Linear(width, 4 * width, use_bias=False, rngs=rngs)

    def __call__(
        self, x: Float[Array, "batch steps inputs"], mask: Bool[Array, "batch steps"]
    ) -> Float[Array, "batch steps dim"]:
        """Returns each step's hidden state. A padding step leaves the state unchanged."""
        return _scan_with_custom_vjp(*self.prepare_scan_inputs(x, mask)).swapaxes(0, 1)

    def prepare_scan_inputs(
        self, x: Float[Array, "batch steps inputs"], mask: Bool[Array, "batch steps"]
    ) -> tuple[_Kernel, _InputProjections, _Mask]:
        """Returns the arguments of the scan. One matmul projects the inputs of all steps."""
        return self.from_state.kernel[...], self.from_input(x.swapaxes(0, 1)), mask.T[..., None]


class BiLSTM(nnx.Module):
    def __init__(self, input_width: int, width: int, rngs: nnx.Rngs) -> None:
        self.forward = LSTM(input_width, width, rngs)
        self.backward = LSTM(input_width, width, rngs)

    def __call__(
        self, x: Float[Array, "batch steps inputs"], mask: Bool[Array, "batch steps"]
    ) -> tuple[Float[Array, "batch steps 2*dim"], Float[Array, "batch 2*dim"]]:
        """Returns each step's hidden states, and the final hidden state of each direction."""
        if is_cpu_target():  # On a CPU, stacking the directions adds copies and saves no time.
            forward_states, backward_states = (
                self.forward(x, mask),
                self.backward(x[:, ::-1], mask[:, ::-1]),
            )
        else:
            scan_inputs = (
                self.forward.prepare_scan_inputs(x, mask),
                self.backward.prepare_scan_inputs(x[:, ::-1], mask[:, ::-1]),
            )
            forward_states, backward_states = jax.vmap(_scan_with_custom_vjp)(
                *map(jnp.stack, zip(*scan_inputs, strict=True))
            ).swapaxes(1, 2)
        final_states = jnp.concatenate([forward_states[:, -1], backward_states[:, -1]], -1)
        return jnp.concatenate([forward_states, backward_states[:, ::-1]], -1), final_states


def _apply_lstm_cell(
    state: _State, gates: Float[Array, "batch 4*dim"], is_valid: Bool[Array, "batch 1"]
) -> _State:
    (cell, hidden), (input_gate, forget_gate, candidate, output_gate) = (
        state,
        jnp.split(gates, 4, axis=-1),
    )
    new_cell = nnx.sigmoid(forget_gate) * cell + nnx.sigmoid(input_gate) * jnp.tanh(candidate)
    new_hidden = nnx.sigmoid(output_gate) * jnp.tanh(new_cell)
    return jnp.where(is_valid, new_cell, cell), jnp.where(is_valid, new_hidden, hidden)


def _scan_lstm(kernel: _Kernel, projections: _InputProjections, mask: _Mask) -> _Hidden:
    """Skips the matmul of the initial state, which is zero: a large saving for short texts."""

    def apply_step(state: _State, step_inputs: tuple[Array, Array]) -> tuple[_State, Array]:
        state = _apply_lstm_cell(state, step_inputs[0] + state[1] @ kernel, step_inputs[1])
        return state, state[1]

    zeros = jnp.zeros((projections.shape[1], len(kernel)))
    first_state = _apply_lstm_cell((zeros, zeros), projections[0], mask[0])
    unroll = 1 if is_cpu_target() else _UNROLLED_STEPS
    _, later_hidden = jax.lax.scan(
        apply_step, first_state, (projections[1:], mask[1:]), unroll=unroll
    )
    return jnp.concatenate([first_state[1][None], later_hidden])


def _scan_forward(
    kernel: _Kernel, projections: _InputProjections, mask: _Mask
) -> tuple[_Hidden, tuple]:
    hidden, vjp_function = jax.vjp(
        lambda projections: _scan_lstm(kernel, projections, mask), projections
    )
    return hidden, (hidden, vjp_function)


def _scan_backward(
    residuals: tuple[_Hidden, Callable], gradient: _Hidden
) -> tuple[_Kernel, _InputProjections, None]:
    """Computes the kernel's gradient with one matmul after the loop, instead of one per step."""
    hidden, vjp_function = residuals
    (projection_gradient,) = vjp_function(gradient)
    previous_hidden, gate_gradient = (
        jax.lax.collapse(x, 0, 2) for x in (hidden[:-1], projection_gradient[1:])
    )
    return previous_hidden.T @ gate_gradient, projection_gradient, None


_scan_with_custom_vjp = jax.custom_vjp(_scan_lstm)
_scan_with_custom_vjp.defvjp(_scan_forward, _scan_backward)
