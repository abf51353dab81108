"""Windows over images (N, H, W, C), as slices that XLA fuses into whatever reads them.

A *tap* is one position within a window.
"""

from collections.abc import Sequence
from typing import TypeAlias

from jax import Array, lax

#: The padding before and after each spatial axis.
Pads: TypeAlias = tuple[tuple[int, int], ...]


def padded(x: Array, pads: Pads, fill: float = 0) -> Array:
    """`x` padded with `fill`. Negative padding crops."""
    if any(cells > 0 for pad in pads for cells in pad):
        edges = [(max(a, 0), max(b, 0), 0) for a, b in ((0, 0), *pads, (0, 0))]
        x = lax.pad(x, x.dtype.type(fill), edges)
    for axis, (before, after) in enumerate(pads, 1):
        if min(before, after) < 0:
            x = lax.slice_in_dim(x, max(-before, 0), x.shape[axis] + min(after, 0), 1, axis)
    return x


def taps(
    x: Array, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int] = (1, 1)
) -> list[Array]:
    """For each tap, in row-major order, an array of its value in every window."""
    n, height, width, channels = x.shape
    rows, columns = (range(0, k * d, d) for k, d in zip(window, dilation, strict=True))
    height, width = height - rows[-1], width - columns[-1]
    return [
        lax.slice(x, (0, a, b, 0), (n, height + a, width + b, channels), (1, *stride, 1))
        for a in rows
        for b in columns
    ]
