"""Pooling."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Windows(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]


def _cells(x: Array, windows: Windows, fill: float) -> list[Array]:
    (kh, kw), (sh, sw), pads = windows
    x = jnp.pad(x, ((0, 0), *pads, (0, 0)), constant_values=fill)
    n, h, w, c = x.shape
    return [
        lax.slice(x, (0, a, b, 0), (n, h - kh + a + 1, w - kw + b + 1, c), (1, sh, sw, 1))
        for a in range(kh)
        for b in range(kw)
    ]


def window_max(x: Array, windows: Windows) -> Array:
    best, *rest = _cells(x, windows, -jnp.inf)
    for cell in rest:
        best = jnp.where((cell > best) | jnp.isnan(cell), cell, best)
    return best


def window_sum(x: Array, windows: Windows) -> Array:
    size, stride, pads = windows
    return lax.reduce_window(
        x, 0.0, lax.add, (1, *size, 1), (1, *stride, 1), ((0, 0), *pads, (0, 0))
    )
