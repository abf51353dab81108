"""Pooling. Exports get slices in place of `reduce_window`, which converters cannot read."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core import context
from lampjax.core.convert import widened
from lampjax.kernels.reference.taps import Pads, padded, taps


class Windows(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    pads: Pads
    #: What each sum is divided by.
    divisor: int = 1

    @property
    def reach(self) -> tuple[int, ...]:
        """How many windows can overlap along each axis."""
        return tuple(math.ceil(k / s) for k, s in zip(self.size, self.stride, strict=True))

    def reduce(self, x: Array, start: float, combine: Callable[[Array, Array], Array]) -> Array:
        shape, strides = (1, *self.size, 1), (1, *self.stride, 1)
        pads = ((0, 0), *self.pads, (0, 0))
        return lax.reduce_window(x, np.array(start, x.dtype), combine, shape, strides, pads)

    def cells(self, x: Array, fill: float) -> list[Array]:
        """For each position within a window, the values at that position in every window."""
        return taps(padded(x, self.pads, fill), self.size, self.stride)


def window_max(windows: Windows, x: Array) -> Array:
    """The maximum of each window. In a tie, the first maximum takes the gradient."""
    if context.current().portable:
        return functools.reduce(first_larger, windows.cells(x, -np.inf))

    def plain(x: Array) -> Array:
        return windows.reduce(x, -np.inf, lax.max)

    def cpu(x: Array) -> Array:
        # On a CPU, the library that XLA calls for this maximum skips NaNs, so add them back.
        nans = jnp.where(jnp.isnan(x), lax.stop_gradient(x), 0)
        return plain(x) + windows.reduce(nans, 0, lax.add)

    return lax.platform_dependent(widened(x), cpu=cpu, default=plain).astype(x.dtype)


def window_sum(windows: Windows, x: Array) -> Array:
    """The sum of each window divided by `windows.divisor`, computed in float32 or better."""
    if context.current().portable:
        total = functools.reduce(lax.add, windows.cells(widened(x), 0))
    else:
        total = windows.reduce(widened(x), 0, lax.add)
    return (total / windows.divisor).astype(x.dtype)


def first_larger(best: Array, cell: Array) -> Array:
    """The maximum of two arrays. Unlike `lax.max`, it keeps a NaN even when fused into a sum."""
    return jnp.where((cell > best) | jnp.isnan(cell), cell, best)
