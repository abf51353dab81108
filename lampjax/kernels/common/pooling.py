"""Pooling whose gradient is a mask, since JAX's gradient of `reduce_window` is a slow scatter."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.pooling import Windows, first_larger, window_sum
from lampjax.kernels.reference.taps import padded, taps

#: The most cells in a window. Each cell needs its own slice of the input, and more slices than this
#: take too long to compile.
_MOST_TAPS = 25


def _max_and_winner(windows: Windows, x: Array) -> tuple[Array, Array]:
    """Each window's maximum, and the row-major number of the first cell that holds it."""
    cells = windows.cells(widened(x), -np.inf)
    best = functools.reduce(first_larger, cells)
    real = windows.cells(jnp.ones((1, *x.shape[1:3], 1), bool), False)
    winner = jnp.full(best.shape, len(cells) - 1, jnp.int8)
    for i in reversed(range(len(cells) - 1)):
        winner = jnp.where((cells[i] == best) & real[i], i, winner)
    return best.astype(x.dtype), winner


def _spread(windows: Windows, arrays: tuple[Array], winner: Array | None, g: Array) -> tuple[Array]:
    """The input's gradient: `g` goes to each window's maximum, or for a sum to all its cells.

    The padded input is cut into blocks of one stride, with the axes (N, block row, row in block,
    block column, column in block, C). Each block gathers from the few windows that cover it, so
    nothing is scattered.
    """
    (size, stride, pads, divisor), shape = windows, arrays[0].shape
    margins = tuple((reach - 1, reach - 1) for reach in windows.reach)

    def shifted(x: Array) -> list[Array]:
        return [y[:, :, None, :, None] for y in taps(padded(x, margins), windows.reach, (1, 1))]

    gradients = shifted(widened(g) if winner is not None else widened(g) / divisor)[::-1]
    winners = None if winner is None else shifted(winner)[::-1]
    terms = []
    for i, (a, b) in enumerate(np.ndindex(windows.reach)):
        block = (1, 1, stride[0], 1, stride[1], 1)
        row = a * stride[0] + lax.broadcasted_iota(jnp.int32, block, 2)
        column = b * stride[1] + lax.broadcasted_iota(jnp.int32, block, 4)
        cell = jnp.where((row < size[0]) & (column < size[1]), row * size[1] + column, -1)
        terms.append(
            jnp.where(cell >= 0 if winners is None else cell == winners[i], gradients[i], 0)
        )
    x = lax.collapse(lax.collapse(functools.reduce(lax.add, terms), 3, 5), 1, 3)
    edges = tuple((-pads[i][0], shape[1 + i] + pads[i][0] - x.shape[1 + i]) for i in (0, 1))
    return (padded(x, edges).astype(g.dtype),)


MASKED_MAXIMUM = Implementation(
    "maximum with a masked gradient",
    "cpu",
    _max_and_winner,
    _spread,
    supports=lambda windows, x: math.prod(windows.size) <= _MOST_TAPS,
)
MASKED_SUM = Implementation(
    "sum with a masked gradient",
    "cpu",
    lambda windows, x: (window_sum(windows, x), None),
    _spread,
    supports=lambda windows, x: math.prod(windows.reach) <= _MOST_TAPS,
)
