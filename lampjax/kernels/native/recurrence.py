"""All the steps of an LSTM or a GRU in one call."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.sharding import mesh_of
from lampjax.core.types import PyTree
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.native.product import multiply
from lampjax.kernels.reference.cells import CELLS, State
from lampjax.kernels.reference.recurrence import Direction

Biases = tuple[Array | None, Array | None]


def _supports(
    direction: Direction, projected: Array, start: State, weight: Array, biases: Biases, _: Any
) -> bool:
    floats, (time, batch, _) = jax.tree.leaves((projected, start, weight, biases)), projected.shape
    return (
        direction.cell in (CELLS["lstm"], CELLS["gru"])
        # The kernel copies the weight, which for a large weight pays off only over many steps.
        and len(weight) <= (1024 if time >= 8 else 256 if batch > 1 else 128)
        and all(x.dtype == jnp.float32 for x in floats)
        and mesh_of(floats) is None
    )


def _factor(direction: Direction, weight: Array) -> Array:
    in_pairs = direction.was_bfloat16 and library.multiplies_pairs()
    return weight.astype(jnp.bfloat16) if in_pairs else weight


def _forward(
    direction: Direction,
    projected: Array,
    start: State,
    weight: Array,
    biases: Biases,
    active: Array | None,
) -> tuple[tuple[Array, State], Any]:
    (time, batch, width), reverse = projected.shape, direction.reverse
    added = [jnp.zeros(width, jnp.float32) if bias is None else bias for bias in biases]
    rows = lax.collapse(projected, 0, 2)  # The shape that its product gave, so XLA makes no copy.
    operands = [rows, _factor(direction, weight), *added, active, *_pair(start)]
    shapes = [rows.shape, *[(time + 1, batch, len(weight))] * 2]
    saved = library.call("unroll", operands, shapes, [reverse, len(start) == 2], in_place={0: 0})
    end = tuple(states[0 if reverse else -1] for states in saved[1 : 1 + len(start)])
    return (saved[1][:-1] if reverse else saved[1][1:], end), saved


def _backward(
    direction: Direction, arrays: tuple[PyTree, ...], saved: PyTree, cotangents: tuple[Array, State]
) -> PyTree:
    (projected, start, weight, biases, active), reverse = arrays, direction.reverse
    is_lstm = len(start) == 2
    operands = [*saved, _factor(direction, weight), active, cotangents[0], *_pair(cotangents[1])]
    shapes = [*_pair([saved[0].shape] * (2 - is_lstm)), *_pair([x.shape for x in start])]
    of_input, of_state, *of_start = library.call(
        "unroll_backward", operands, shapes, [reverse, is_lstm], in_place={0: 0}
    )
    shares = of_input, of_input if is_lstm else of_state
    before = lax.collapse(saved[1][1:] if reverse else saved[1][:-1], 0, 2)
    of_biases = (None if b is None else x.sum(0) for b, x in zip(biases, shares, strict=True))
    of_weight = multiply(before, shares[1], turn_a=True)
    return (
        of_input.reshape(projected.shape),
        tuple(of_start[: len(start)]),
        of_weight,
        tuple(of_biases),
        None,
    )


def _pair(parts: Any) -> list[Any]:
    return [*parts, None][:2]


NATIVE_RECURRENCE = OpaqueImplementation(
    "native recurrence", "cpu", _forward, _backward, _supports, library.available
)
