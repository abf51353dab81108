"""Statistics for displays, in NumPy: nothing is compiled, and a large tensor is read in pieces."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.types import NumpyArray

_PIECE_SIZE = 1 << 18
_SAMPLE_SIZE = 4096
BINS = 16


class Stats(NamedTuple):
    nans: int
    infinities: int
    #: The range and root mean square of the finite values; None if no value is finite.
    low: float | None
    high: float | None
    rms: float | None

    @property
    def peak(self) -> float:
        return max(abs(self.low or 0), abs(self.high or 0))

    @property
    def faults(self) -> str:
        """Such as `3 NaN, 1 inf`; empty if all values are finite."""
        counts = {"NaN": self.nans, "inf": self.infinities}
        return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def unreadable(x: object) -> str | None:
    """Why `x` has no numbers to show, or None if it has."""
    if isinstance(x, jax.core.Tracer):
        return "traced"
    if not isinstance(x, jax.Array | np.ndarray | np.generic):
        return "no values"
    if isinstance(x, jax.Array) and x.is_deleted():
        return "deleted (donated)"
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return "spread over hosts"
    if x.dtype != bool and not jnp.issubdtype(x.dtype, np.number):
        return "not numbers"
    return None if x.size else "empty"


def real(x: NumpyArray) -> NumpyArray:
    """`x` as real numbers in a dtype that is fast in NumPy. Complex values become magnitudes."""
    if x.dtype.kind == "c":
        return np.abs(x)
    if x.dtype.kind in "iu":
        return x
    if x.dtype == bool or jnp.issubdtype(x.dtype, np.integer):
        return x.astype(np.int8)
    return x if x.dtype.itemsize >= 4 else x.astype(np.float32)


def stats_of(x: NumpyArray) -> Stats:
    """Exact statistics of all of `x`."""
    flat = x.reshape(-1)
    nans = infinities = 0
    ends: list[float] = []
    norms: list[float] = []
    for start in range(0, flat.size, _PIECE_SIZE):
        piece = real(flat[start : start + _PIECE_SIZE])
        low, high = piece.min().item(), piece.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            nans += int(np.count_nonzero(np.isnan(piece)))
            infinities += int(np.count_nonzero(np.isinf(piece)))
            piece = piece[np.isfinite(piece)]
            if not piece.size:
                continue
            low, high = piece.min().item(), piece.max().item()
        ends += (low, high)
        if peak := float(max(-low, high)):
            # Scale before squaring, or tiny values such as vanishing gradients would underflow.
            scaled = piece / peak
            norms.append(peak * math.sqrt(float(np.einsum("i,i", scaled, scaled)) / flat.size))
    if not ends:
        return Stats(nans, infinities, None, None, None)
    rms = math.hypot(*norms) * math.sqrt(flat.size / (flat.size - nans - infinities))
    return Stats(nans, infinities, min(ends), max(ends), rms)


def histogram(x: NumpyArray, stats: Stats, bins: int = BINS) -> NumpyArray:
    """Counts in equal bins over the finite range, from a fixed sample if `x` is large."""
    if stats.low is None or stats.high is None:
        return np.zeros(bins, int)
    if stats.low == stats.high:
        return np.bincount([bins // 2], minlength=bins)
    flat = x.reshape(-1)
    if flat.size > _SAMPLE_SIZE:
        # Sample at multiples of the golden ratio, since a fixed stride could keep hitting one
        # column.
        flat = flat[(np.arange(_SAMPLE_SIZE) * 0.6180339887498949 % 1 * flat.size).astype(np.int64)]
    values = real(flat).astype(np.float64) / stats.peak
    low, high = stats.low / stats.peak, stats.high / stats.peak
    positions = (values[np.isfinite(values)] - low) / ((high - low) or 1) * bins
    return np.bincount(np.clip(positions.astype(int), 0, bins - 1), minlength=bins)
