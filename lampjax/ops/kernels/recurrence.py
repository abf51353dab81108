"""One direction of one recurrent layer. Only the product with the state stays inside the loop."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lampjax.ops.kernels.backward import with_backward
from lampjax.ops.kernels.cells import Cell, State
from lampjax.ops.kernels.choice import tunable
from lampjax.ops.kernels.products import add_bias, inner_over_rows, project


def unroll(
    cell: Cell,
    x: Array,
    state: State,
    weights: tuple[Array, Array],
    biases: tuple[Array | None, Array | None],
    active: Array | None,
    reverse: bool,
) -> tuple[Array, State]:
    """The hidden vectors for x (time, batch, features), and the last state.

    `weights` and `biases` are for the input and for the state. A step that is not `active`
    (time, batch, 1) leaves the state as it is and gives zeros.
    """
    if active is not None:
        x = jnp.where(active, x, 0)
    inputs = (project(x, weights[0]), state, weights[1], biases)
    forward = functools.partial(_forward, cell, reverse)
    if tunable(inputs):
        backward = functools.partial(_backward, cell, reverse)
        outputs, state = with_backward(forward, backward, inputs, active)
    else:
        outputs, state = forward(inputs, active)[0]
    return outputs if active is None else jnp.where(active, outputs, 0), state


def _where(active: Array | None, new: State, old: State) -> State:
    if active is None:
        return new
    return tuple(jnp.where(active, a, b) for a, b in zip(new, old, strict=True))


def _forward(cell: Cell, reverse: bool, inputs: Any, active: Array | None) -> tuple[Any, Any]:
    projected, start, weight, biases = inputs

    def step(state: State, now: tuple[Array, Array | None]) -> tuple[State, Any]:
        shares = add_bias(now[0], biases[0]), add_bias(state[0] @ weight, biases[1])
        new, saved = cell.step(state, *shares)
        return _where(now[1], new, state), (state, saved)

    end, (states, saved) = lax.scan(step, start, (projected, active), reverse=reverse)
    if reverse:
        outputs = jnp.concatenate([end[0][None], states[0]])[:-1]
    else:
        outputs = jnp.concatenate([states[0], end[0][None]])[1:]
    return (outputs, end), (states, saved, weight, biases, active)


def _backward(cell: Cell, reverse: bool, kept: Any, cotangents: tuple[Array, State]) -> Any:
    states, saved, weight, biases, active = kept
    transposed = weight.T

    def step(later: State, now: Any) -> tuple[State, Any]:
        output, state, saved, active = now
        later = (later[0] + output, *later[1:])
        used = _where(active, later, tuple(map(jnp.zeros_like, later)))
        earlier, shares = cell.back(state, saved, used)
        return _where(active, (earlier[0] + shares[-1] @ transposed, *earlier[1:]), later), shares

    steps = (cotangents[0], states, saved, active)
    start, shares = lax.scan(step, cotangents[1], steps, reverse=not reverse)
    of_weight = inner_over_rows(lax.collapse(states[0], 0, 2), lax.collapse(shares[-1], 0, 2))
    of_biases = [
        None if bias is None else share.sum((0, 1))
        for bias, share in zip(biases, (shares[0], shares[-1]), strict=True)
    ]
    return shares[0], start, of_weight, of_biases
