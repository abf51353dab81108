"""One direction of one recurrent layer, after the input has been multiplied by its weight."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.types import PyTree
from lampjax.kernels.reference.cells import CellFunctions, State
from lampjax.kernels.reference.products import add_bias


class Direction(NamedTuple):
    cell: CellFunctions
    reverse: bool
    #: Whether the weight was widened from bfloat16, so that a product may use that dtype.
    was_bfloat16: bool = False


def unroll(direction: Direction, *arrays: PyTree) -> tuple[Array, State]:
    """The hidden states (time, batch, hidden), and the last state. See `steps` for the arrays."""
    return steps(direction, *arrays)[0]


def steps(
    direction: Direction,
    projected: Array,
    start: State,
    weight: Array,
    biases: tuple[Array | None, Array | None],
    active: Array | None,
    unrolled: int = 1,
) -> tuple[tuple[Array, State], Any]:
    """Returns the result of `unroll`, and for the backward pass each step's state and saved values.

    `projected` (time, batch, gates * hidden) is the input times its weight. `weight` is for the
    state, and `biases` has one bias for each of those two products. A step that is not `active`
    (time, batch, 1) leaves the state unchanged.
    """

    def step(state: State, now: tuple[Array, Array | None]) -> tuple[State, PyTree]:
        shares = add_bias(now[0], biases[0]), add_bias(state[0] @ weight, biases[1])
        new, saved = direction.cell.step(state, *shares)
        return where_active(now[1], new, state), (state, saved)

    end, (states, saved) = lax.scan(
        step, start, (projected, active), reverse=direction.reverse, unroll=unrolled
    )
    if direction.reverse:
        outputs = jnp.concatenate([end[0][None], states[0]])[:-1]
    else:
        outputs = jnp.concatenate([states[0], end[0][None]])[1:]
    return (outputs, end), (states, saved)


def where_active(active: Array | None, new: State, old: State) -> State:
    if active is None:
        return new
    return tuple(jnp.where(active, a, b) for a, b in zip(new, old, strict=True))
