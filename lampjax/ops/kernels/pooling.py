"""Pooling. The gradient of `reduce_window` is a scalar loop on a CPU, so there it is a mask."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core import context
from lampjax.core.convert import widened
from lampjax.ops.kernels.choice import by_platform, tunable
from lampjax.ops.kernels.taps import Pads, padded, taps

#: Beyond this, a slice for each cell of a window takes too long to compile.
_MOST_TAPS = 25


class Windows(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    pads: Pads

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
            return _max(x, windows)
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

    if (
        math.prod(-(-k // s) for k, s in zip(windows.size, windows.stride, strict=True))
        > _MOST_TAPS
    ):
        return plain(x)
    return by_platform(
        x, cpu=lambda x: _sum_chosen(x, windows, lambda cell: cell >= 0), plain=plain
    )


def _first_larger(best: Array, cell: Array) -> Array:
    return jnp.where((cell > best) | jnp.isnan(cell), cell, best)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _max(x: Array, windows: Windows) -> Array:
    return functools.reduce(lax.max, windows.cells(x, -np.inf))


@_max.defjvp
def _max_jvp(
    windows: Windows, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    best = _max(x, windows)
    # The padding is NaN here, so that it cannot tie with a real -inf.
    cells = windows.cells(lax.stop_gradient(x), np.nan)
    winner = jnp.full(best.shape, len(cells) - 1, jnp.int8)
    for i in reversed(range(len(cells) - 1)):
        winner = jnp.where(cells[i] == best, i, winner)
    winner = winner[:, :, None, :, None]
    return best, _sum_chosen(tangent, windows, lambda cell: cell == winner)


def _sum_chosen(x: Array, windows: Windows, chosen: Callable[[Array], Array]) -> Array:
    """The sum over each window of the cells whose row-major numbers are `chosen`.

    It reads x in blocks of one stride, as (N, row, cell's row, column, cell's column, C), so that
    its transpose is a broadcast and a mask, with no scatter and no spread-out zeros.
    """
    size, stride, pads = windows
    counts = [(x.shape[1 + i] + sum(pads[i]) - size[i]) // stride[i] + 1 for i in (0, 1)]
    reach = [-(-size[i] // stride[i]) for i in (0, 1)]
    blocks = [counts[i] + reach[i] - 1 for i in (0, 1)]
    fit = tuple((pads[i][0], blocks[i] * stride[i] - pads[i][0] - x.shape[1 + i]) for i in (0, 1))
    x = padded(x, fit).reshape(len(x), blocks[0], stride[0], blocks[1], stride[1], x.shape[3])
    terms = []
    for a, b in itertools.product(*map(range, reach)):
        shape = (1, 1, stride[0], 1, stride[1], 1)
        row = a * stride[0] + lax.broadcasted_iota(jnp.int32, shape, 2)
        column = b * stride[1] + lax.broadcasted_iota(jnp.int32, shape, 4)
        cell = jnp.where((row < size[0]) & (column < size[1]), row * size[1] + column, -1)
        part = x[:, a : a + counts[0], :, b : b + counts[1]]
        terms.append(jnp.where(chosen(cell), part, 0).sum((2, 4)))
    return functools.reduce(lax.add, terms)
