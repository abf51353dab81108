"""Pooling. The gradient of `reduce_window` is a scalar loop on a CPU, so there it is a mask."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core import context
from lampjax.core.convert import widened
from lampjax.ops.kernels.backward import with_backward
from lampjax.ops.kernels.choice import by_platform, tunable
from lampjax.ops.kernels.taps import Pads, padded, taps

#: Beyond this, a slice for each cell of a window takes too long to compile.
_MOST_TAPS = 25


class Windows(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    pads: Pads

    @property
    def reach(self) -> tuple[int, ...]:
        """How many windows can overlap along each axis."""
        return tuple(math.ceil(k / s) for k, s in zip(self.size, self.stride, strict=True))

    def reduce(self, x: Array, start: float, combine: Callable[[Array, Array], Array]) -> Array:
        shape, strides = (1, *self.size, 1), (1, *self.stride, 1)
        pads = ((0, 0), *self.pads, (0, 0))
        return lax.reduce_window(x, np.array(start, x.dtype), combine, shape, strides, pads)

    def cells(self, x: Array, fill: float) -> list[Array]:
        return taps(padded(x, self.pads, fill), self.size, self.stride)


def window_max(x: Array, windows: Windows) -> Array:
    """The maximum of each window. Its first maximum takes the gradient."""
    if context.current().portable:
        return functools.reduce(_first_larger, windows.cells(x, -np.inf))

    def plain(x: Array) -> Array:
        return windows.reduce(x, -np.inf, lax.max)

    def cpu(x: Array) -> Array:
        if tunable(x) and math.prod(windows.size) <= _MOST_TAPS:
            backward = functools.partial(_spread, windows, x.shape)
            return with_backward(functools.partial(_max_and_winner, windows), backward, x)
        # The library that XLA calls for this maximum skips NaNs.
        return plain(x) + windows.reduce(
            jnp.where(jnp.isnan(x), lax.stop_gradient(x), 0), 0, lax.add
        )

    return lax.platform_dependent(widened(x), cpu=cpu, default=plain).astype(x.dtype)


def window_sum(x: Array, windows: Windows) -> Array:
    """The sum of each window."""
    if context.current().portable:
        return functools.reduce(lax.add, windows.cells(x, 0))

    def plain(x: Array) -> Array:
        return windows.reduce(x, 0, lax.add)

    def cpu(x: Array) -> Array:
        backward = functools.partial(_spread, windows, x.shape)
        return with_backward(lambda x, _: (plain(x), None), backward, x)

    return (
        by_platform(x, cpu=cpu, plain=plain) if math.prod(windows.reach) <= _MOST_TAPS else plain(x)
    )


def _first_larger(best: Array, cell: Array) -> Array:
    """Unlike `lax.max`, this keeps a NaN even where XLA fuses it into a large sum."""
    return jnp.where((cell > best) | jnp.isnan(cell), cell, best)


def _max_and_winner(windows: Windows, x: Array, _: None) -> tuple[Array, Array]:
    """Each window's maximum, and the row-major number of the first cell that holds it."""
    cells = windows.cells(x, -np.inf)
    best = functools.reduce(_first_larger, cells)
    real = windows.cells(jnp.ones((1, *x.shape[1:3], 1), bool), False)
    winner = jnp.full(best.shape, len(cells) - 1, jnp.int8)
    for i in reversed(range(len(cells) - 1)):
        winner = jnp.where((cells[i] == best) & real[i], i, winner)
    return best, winner


def _spread(windows: Windows, shape: tuple[int, ...], winner: Array | None, g: Array) -> Array:
    """The gradient of an input of that shape: g goes to each window's winner, or to all its cells.

    The padded input is cut into blocks of one stride, (N, row, cell's row, column, cell's column,
    C). Each block gathers from the few windows that reach it, so nothing is scattered.
    """
    size, stride, pads = windows
    margins = tuple((reach - 1, reach - 1) for reach in windows.reach)

    def shifted(x: Array) -> list[Array]:
        return [y[:, :, None, :, None] for y in taps(padded(x, margins), windows.reach, (1, 1))]

    gradients = shifted(g)[::-1]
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
    return padded(
        x, tuple((-pads[i][0], shape[1 + i] + pads[i][0] - x.shape[1 + i]) for i in (0, 1))
    )
