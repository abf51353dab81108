"""Sketches: fingerprints of arrays that tolerate rounding.

A sketch is a sum of the elements with fixed pseudo-random weights, and a bound on how far rounding
can move that sum. A checksum would not do, because other hardware may compute a different last bit.
A large array is only sampled, so a sketch takes a bounded time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.convert import is_half
from lampjax.core.types import NumpyArray

#: An array with up to this many elements is read in full.
_MOST_ELEMENTS = 2**20
#: A larger array is sampled: `_SAMPLED_ROWS` evenly spaced rows, and about `_ROW_LENGTH` elements
#: of each row.
_SAMPLED_ROWS, _ROW_LENGTH = 256, 1024


class Sketch(NamedTuple):
    #: The dtype and the shape.
    type: str
    total: float
    bound: float
    is_of_sample: bool = False


def sketch(x: Any, to_host: Callable[[Any], NumpyArray] = np.asarray) -> Sketch:
    kind, is_large = f"{jnp.dtype(x.dtype).name}{x.shape}", x.size > _MOST_ELEMENTS
    if is_large:
        x = jax.jit(_sample)(x) if isinstance(x, jax.Array) else _sample(x)
    flat = to_host(x).ravel()
    whole = len(flat) // _ROW_LENGTH * _ROW_LENGTH
    with np.errstate(all="ignore"):
        rows, rest = flat[:whole].reshape(-1, _ROW_LENGTH), flat[whole:, None]
        sums = np.append(_weighted_sums(rows), _weighted_sums(rest))
        total, size = sums @ _weights(len(sums), 1), math.sqrt(sums @ sums)
    tolerance = 1e-11 if flat.dtype.kind in "biu" else 2e-3 if is_half(flat.dtype) else 1e-5
    return Sketch(kind, float(total), tolerance * size, is_large)


def are_same(these: Sequence[Any], those: Sequence[Any], tolerance_scale: float = 1) -> bool:
    """Whether two lists of Sketches match. A Sketch may also be the plain list that JSON gives.

    `tolerance_scale` multiplies the bound for floating-point arrays.
    """

    def same(a: Sketch, b: Sketch) -> bool:
        if a.type != b.type or a.is_of_sample != b.is_of_sample:  # Format 2 took no samples.
            return a.type == b.type
        factor = 1 if "int" in a.type or "bool" in a.type else tolerance_scale
        return not abs(a.total - b.total) > factor * max(a.bound, b.bound)

    pairs = zip(these, those, strict=False)
    return len(these) == len(those) and all(same(Sketch(*a), Sketch(*b)) for a, b in pairs)


def spread(length: int, most: int) -> NumpyArray:
    """Up to `most` evenly spaced indices, from 0 to `length - 1`."""
    count = min(length, most)
    return np.arange(count) * (length - 1) // max(1, count - 1)


def _sample(x: Any) -> Any:
    per_axis = _ROW_LENGTH ** (1 / max(1, x.ndim - 1))
    thinned = x[:, *(slice(None, None, math.ceil(n / per_axis)) for n in x.shape[1:])]
    return thinned[spread(len(x), _SAMPLED_ROWS)]


def _weights(count: int, salt: int) -> NumpyArray:
    """Pseudo-random numbers of magnitude 1 to 2, from a hash that no NumPy release can change."""
    x = (np.arange(count, dtype=np.uint64) * 8 + salt + 1) * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        x = (x ^ (x >> 31)) * np.uint64(0xBF58476D1CE4E5B9)
    return (1 + (x >> 12) / 2.0**52) * np.where(x >> 11 & 1, 1, -1)


def _weighted_sums(x: NumpyArray) -> NumpyArray:
    """Weighted sums over the last axis. NaN and infinities count as fixed finite numbers."""
    x = np.concatenate([x.real, x.imag], -1) if x.dtype.kind == "c" else x
    x = x.astype(np.float32) if x.dtype.kind == "V" else x
    if x.dtype.kind == "f":
        x = np.nan_to_num(x, nan=0.37, posinf=1.7, neginf=-1.3)
    return np.einsum("...k,k->...", x, _weights(x.shape[-1], 0))
