"""Pooling with large windows, as one pass along the rows and then one down the columns.

Each pass picks the first of tied maxima. That gives the window's first maximum in row-major order,
so the same element takes the gradient as in a single pass.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from jax import Array

from lampjax.core.convert import widened
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.pooling import Windows

#: The pooling kernel, which runs each of the two passes.
_Pool: TypeAlias = Callable[[Windows, Array], Array]


def _in_two_passes(pool: _Pool, windows: Windows, x: Array) -> Array:
    (height, width), (down, across), pads, divisor = windows
    rows = pool(Windows((1, width), (1, across), ((0, 0), pads[1])), x)
    return pool(Windows((height, 1), (down, 1), (pads[0], (0, 0)), divisor), rows)


def maximum_by_axes(pool: _Pool) -> Implementation:
    return Implementation(
        "maximum by axes",
        "cpu",
        lambda windows, x: _in_two_passes(pool, windows, x),
        supports=lambda windows, _: min(windows.size) > 1 and math.prod(windows.size) >= 25,
    )


def sum_by_axes(pool: _Pool) -> Implementation:
    """Makes the implementation for sums. Two passes save work only where many windows overlap."""
    return Implementation(
        "sum by axes",
        "cpu",
        lambda windows, x: _in_two_passes(pool, windows, widened(x)).astype(x.dtype),
        supports=lambda windows, _: min(windows.reach) > 1 and math.prod(windows.reach) >= 25,
    )
