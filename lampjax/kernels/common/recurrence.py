"""A recurrent layer's backward pass, with a single matrix product in each step of its loop.

The gradients of the weight and of the biases are computed after the loop, for all steps at once.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.types import PyTree
from lampjax.kernels.cpu.products import inner_over_rows
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.cells import State
from lampjax.kernels.reference.recurrence import Direction, steps, where_active


def backward_steps(
    direction: Direction,
    arrays: tuple[PyTree, ...],
    kept: PyTree,
    cotangents: tuple[Array, State],
    unrolled: int = 1,
) -> PyTree:
    (_, _, weight, biases, active), (states, saved) = arrays, kept
    transposed = weight.T

    def step(later: State, now: Any) -> tuple[State, PyTree]:
        output, state, saved, active = now
        later = (later[0] + output, *later[1:])
        used = where_active(active, later, tuple(map(jnp.zeros_like, later)))
        earlier, shares = direction.cell.back(state, saved, used)
        earlier = (earlier[0] + shares[-1] @ transposed, *earlier[1:])
        return where_active(active, earlier, later), shares

    each = (cotangents[0], states, saved, active)
    start, shares = lax.scan(
        step, cotangents[1], each, reverse=not direction.reverse, unroll=unrolled
    )
    of_weight = inner_over_rows(lax.collapse(states[0], 0, 2), lax.collapse(shares[-1], 0, 2))
    of_biases = tuple(
        None if bias is None else share.sum((0, 1))
        for bias, share in zip(biases, (shares[0], shares[-1]), strict=True)
    )
    return shares[0], start, of_weight, of_biases, None


ONE_PRODUCT_A_STEP = Implementation(
    "recurrence with one product a step", None, steps, backward_steps
)
