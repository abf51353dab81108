"""Ops that slide along, fold or rank one axis, mostly the time axis of (..., time, features)."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core.convert import is_float
from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, Reals, Tensor, op
from lampjax.core.shapes import as_axis, check_shape
from lampjax.ops.checks import check_count


def _within(name: str, count: int, length: int) -> int:
    if count > length:
        raise ShapeError(f"{name} is {count}, but the axis has only {length} entries.")
    return count


def _largest(x: Array, k: int, axis: int, *, in_order: bool) -> Array:
    x = jnp.moveaxis(x, axis, -1)
    key = lax.stop_gradient(x)
    if is_float(x.dtype):
        # top_k orders by bits: it would drop a NaN whose sign is set, and rank 0.0 above -0.0.
        key = jnp.where(jnp.isnan(key), jnp.nan, jnp.where(key == 0, 0, key))
    _, index = lax.top_k(key, _within("k", k, x.shape[-1]))
    index = jnp.sort(index) if in_order else index
    return jnp.moveaxis(jnp.take_along_axis(x, index, -1), -1, axis)


@op
def top_k(x: Reals, k: int, axis: int = -1) -> Array:
    """The k largest values along `axis`, which takes length k, from the largest down.

    The earlier of a tie comes first, and NaN counts as the largest of all.

    >>> lj.top_k([1.0, 5.0, 3.0], 2).tolist()
    [5.0, 3.0]
    """
    return _largest(x, check_count("k", k), as_axis(axis, x.ndim), in_order=False)


@op
def kmax_pooling(x: Reals, k: int, axis: int = -2) -> Array:
    """The k largest values along `axis`, which takes length k, in the order in which they stand.

    The earlier of a tie is kept, and NaN counts as the largest of all.

    >>> lj.kmax_pooling([3.0, 1.0, 5.0], 2, axis=0).tolist()
    [3.0, 5.0]
    """
    return _largest(x, check_count("k", k, 1), as_axis(axis, x.ndim), in_order=True)


@op(widen=True)
def filter1d_narrow(x: Inexact, f: Inexact) -> Array:
    """out[..., t, o] = Σ x[..., t + k, c] * f[k, c, o] over k and c.

    x (..., T, F) and f (K, F, O) give (..., T - K + 1, O). An f of shape (K, F) means O = 1.

    >>> lj.filter1d_narrow([[1.0], [2.0], [4.0]], [[-1.0], [1.0]]).tolist()
    [[1.0], [2.0]]
    """
    check_shape(x.shape, (..., None, None), "x")
    f = f[..., None] if f.ndim == 2 else f
    check_shape(f.shape, (None, x.shape[-1], None), "f")
    width = _within("the filter's width", check_count("the filter's width", len(f), 1), x.shape[-2])
    steps = x.shape[-2] - width + 1
    windows = jnp.stack([x[..., k : k + steps, :] for k in range(width)], -2)
    return jnp.einsum("...tkc,kco->...to", windows, f)


@op(widen=True)
def kmh_ngram(x: Inexact, n: int, axis: int = -2) -> Array:
    """out[t] = x[t] + ... + x[t + n - 1] along `axis`, whose length T becomes T - n + 1.

    >>> lj.kmh_ngram([1.0, 2.0, 4.0], 2, axis=0).tolist()
    [3.0, 6.0]
    """
    axis = as_axis(axis, x.ndim)
    _within("n", check_count("n", n, 1), x.shape[axis])
    window = [n if i == axis else 1 for i in range(x.ndim)]
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, window, [1] * x.ndim, "VALID")


@op(widen=True)
def fold_rows(x: Tensor, nrows: int = 2, axis: int = -2) -> Array:
    """The sum of each run of `nrows` neighbours along `axis`, whose length it divides.

    >>> lj.fold_rows([[1.0], [2.0], [3.0], [4.0]]).tolist()
    [[3.0], [7.0]]
    """
    axis = as_axis(axis, x.ndim)
    runs, surplus = divmod(x.shape[axis], check_count("nrows", nrows, 1))
    if surplus:
        raise ShapeError(f"length {x.shape[axis]} does not divide into runs of {nrows}.")
    return x.reshape(*x.shape[:axis], runs, nrows, *x.shape[axis + 1 :]).sum(axis + 1)
