"""One step of each recurrent cell, and its gradient. Gates are in PyTorch's order.

A step saves each gate as an array of its own: XLA does not vectorise a loop body that takes several
slices of one saved step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.types import PyTree

#: The hidden state (batch, hidden), and for an LSTM also the cell state.
State: TypeAlias = tuple[Array, ...]


class CellFunctions(NamedTuple):
    """The forward and backward step of a cell, and its numbers of gates and of state arrays.

    Before their activations, the gates are made of two *shares*: the input times its weight, and
    the state times its weight.
    """

    #: (state, the input's share of the gates, the state's share) -> (next state, saved)
    step: Callable[[State, Array, Array], tuple[State, PyTree]]
    #: (state, saved, the next state's gradient) -> (the state's gradient, the shares' gradients).
    #: If the cell uses only the sum of the two shares, they have a single gradient.
    back: Callable[[State, Any, State], tuple[State, tuple[Array, ...]]]
    gates: int
    states: int


def _simple(activation: Callable[[Array], Array], slope: Callable[[Array], Array]) -> CellFunctions:
    """h = activation(gates), whose derivative is slope(h)."""

    def step(state: State, from_input: Array, from_state: Array) -> tuple[State, Array]:
        hidden = activation(from_input + from_state)
        return (hidden,), hidden

    def back(state: State, hidden: Array, later: State) -> tuple[State, tuple[Array]]:
        return (jnp.zeros_like(hidden),), (later[0] * slope(hidden),)

    return CellFunctions(step, back, gates=1, states=1)


def _squash(z: Array, scale: Any) -> Array:
    """A sigmoid where `scale` is 1/2, and a tanh where `scale` is 1.

    With this form, a single pass activates all the gates.
    """
    return jnp.tanh(z * scale) * scale + (1 - scale)


def _lstm_scale(gates: Array) -> Any:
    return np.array([0.5, 0.5, 1, 0.5], gates.dtype).repeat(gates.shape[-1] // 4)


def _lstm_step(state: State, from_input: Array, from_state: Array) -> tuple[State, PyTree]:
    gates = _squash(from_input + from_state, _lstm_scale(from_state))
    write, forget, candidate, read = jnp.split(gates, 4, -1)
    memory = forget * state[1] + write * candidate
    shown = jnp.tanh(memory)
    return (read * shown, memory), (write, forget, candidate, read, shown)


def _lstm_back(state: State, saved: PyTree, later: State) -> tuple[State, tuple[Array]]:
    write, forget, candidate, read, shown = saved
    memory = later[1] + later[0] * read * (1 - shown * shown)
    parts = (
        memory * candidate * write * (1 - write),
        memory * state[1] * forget * (1 - forget),
        memory * write * (1 - candidate * candidate),
        later[0] * shown * read * (1 - read),
    )
    return (jnp.zeros_like(memory), memory * forget), (jnp.concatenate(parts, -1),)


def _gru_step(state: State, from_input: Array, from_state: Array) -> tuple[State, PyTree]:
    edge = 2 * state[0].shape[-1]
    gates = _squash(from_input[:, :edge] + from_state[:, :edge], 0.5)
    reset, keep = jnp.split(gates, 2, -1)
    recalled = from_state[:, edge:]
    candidate = jnp.tanh(from_input[:, edge:] + reset * recalled)
    return (candidate + keep * (state[0] - candidate),), (reset, keep, recalled, candidate)


def _gru_back(state: State, saved: PyTree, later: State) -> tuple[State, tuple[Array, Array]]:
    reset, keep, recalled, candidate = saved
    new = later[0] * (1 - keep) * (1 - candidate * candidate)
    parts = (
        new * recalled * reset * (1 - reset),
        later[0] * (state[0] - candidate) * keep * (1 - keep),
    )
    shares = jnp.concatenate([*parts, new], -1), jnp.concatenate([*parts, new * reset], -1)
    return (later[0] * keep,), shares


CELLS = {
    "tanh": _simple(jnp.tanh, lambda h: 1 - h * h),
    "relu": _simple(lambda z: jnp.where(z <= 0, 0, z), lambda h: h != 0),
    "gru": CellFunctions(_gru_step, _gru_back, gates=3, states=1),
    "lstm": CellFunctions(_lstm_step, _lstm_back, gates=4, states=2),
}
