"""Ops that slide along, fold or rank one axis, mostly the time axis of (..., time, features)."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core.convert import is_float
from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, Reals, Tensor, op
from lampjax.core.shapes import as_axis, check_shape
from lampjax.ops.checks import check_count


def _check_fits(name: str, count: int, length: int) -> int:
    if count > length:
        raise ShapeError(f"{name} is {count}, but the axis has only {length} entries.")
    return count


def _largest(x: Array, k: int, axis: int, *, in_order: bool) -> Array:
    x = jnp.moveaxis(x, axis, -1)
    key = lax.stop_gradient(x)
    if is_float(x.dtype):
        # lax.top_k compares bit patterns. It would rank a negative NaN last, and 0.0 above -0.0.
        key = jnp.where(jnp.isnan(key), jnp.nan, jnp.where(key == 0, 0, key))
    _, index = lax.top_k(key, _check_fits("k", k, x.shape[-1]))
    index = jnp.sort(index) if in_order else index
    return jnp.moveaxis(jnp.take_along_axis(x, index, -1), -1, axis)


@op
def top_k(x: Reals, k: int, axis: int = -1) -> Array:
    """Takes the `k` largest values along an axis, from the largest down.

    Of equal values the earlier comes first, and NaN counts as the largest of all.

    Args:
        x: Floats or integers of any shape.
        k: How many values to keep.
        axis: The axis to search along.

    Returns:
        The values, without their positions. The shape is that of `x`, except that `axis` has length
        `k`.

    Raises:
        ShapeError: If `k` exceeds the length of the axis.

    Examples:
        >>> lj.top_k([1.0, 5.0, 3.0], 2).tolist()
        [5.0, 3.0]
    """
    return _largest(x, check_count("k", k), as_axis(axis, x.ndim), in_order=False)


@op
def kmax_pooling(x: Reals, k: int, axis: int = -2) -> Array:
    """Takes the `k` largest values along an axis, in their original order.

    Of equal values the earlier is kept, and NaN counts as the largest of all.

    Args:
        x: Floats or integers, usually of shape `(..., time, features)`.
        k: How many values to keep, at least 1.
        axis: The axis to search along, by default the time axis.

    Returns:
        A tensor with the shape of `x`, except that `axis` has length `k`.

    Raises:
        ShapeError: If `k` exceeds the length of the axis.

    Examples:
        >>> lj.kmax_pooling([3.0, 1.0, 5.0], 2, axis=0).tolist()
        [3.0, 5.0]
    """
    return _largest(x, check_count("k", k, 1), as_axis(axis, x.ndim), in_order=True)


@op(widen=True)
def filter1d_narrow(x: Inexact, f: Inexact) -> Array:
    """Slides filters along a sequence, with no padding.

    `out[..., t, o]` is the sum over `k` and `c` of `x[..., t + k, c] * f[k, c, o]`.

    Args:
        x: Sequences, of shape `(..., time, features)`.
        f: Filters, of shape `(width, features, filters)`. Shape `(width, features)` is one filter.

    Returns:
        A tensor of shape `(..., time - width + 1, filters)`.

    Raises:
        ShapeError: If the features differ, or the filter is longer than the sequence.

    Examples:
        >>> lj.filter1d_narrow([[1.0], [2.0], [4.0]], [[-1.0], [1.0]]).tolist()
        [[1.0], [2.0]]
    """
    check_shape(x.shape, (..., None, None), "x")
    f = f[..., None] if f.ndim == 2 else f
    check_shape(f.shape, (None, x.shape[-1], None), "f")
    width = _check_fits(
        "the filter's width", check_count("the filter's width", len(f), 1), x.shape[-2]
    )
    steps = x.shape[-2] - width + 1
    windows = jnp.stack([x[..., k : k + steps, :] for k in range(width)], -2)
    return jnp.einsum("...tkc,kco->...to", windows, f)


@op(widen=True)
def kmh_ngram(x: Inexact, n: int, axis: int = -2) -> Array:
    """Sums each window of `n` consecutive steps, as `out[t] = x[t] + ... + x[t + n - 1]`.

    Args:
        x: Sequences, usually of shape `(..., time, features)`.
        n: The length of a window, at least 1.
        axis: The axis to slide along, by default the time axis.

    Returns:
        A tensor with the shape of `x`, except that `axis` is shorter by `n - 1`.

    Raises:
        ShapeError: If `n` exceeds the length of the axis.

    Examples:
        >>> lj.kmh_ngram([1.0, 2.0, 4.0], 2, axis=0).tolist()
        [3.0, 6.0]
    """
    axis = as_axis(axis, x.ndim)
    _check_fits("n", check_count("n", n, 1), x.shape[axis])
    window = [n if i == axis else 1 for i in range(x.ndim)]
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, window, [1] * x.ndim, "VALID")


@op(widen=True)
def fold_rows(x: Tensor, nrows: int = 2, axis: int = -2) -> Array:
    """Sums each group of `nrows` consecutive rows. The groups do not overlap.

    Args:
        x: A tensor, usually of shape `(..., rows, columns)`.
        nrows: The number of rows in a group.
        axis: The axis of the rows.

    Returns:
        A tensor with the shape of `x`, except that the length of `axis` is divided by `nrows`.

    Raises:
        ShapeError: If `nrows` does not divide the length of the axis.

    Examples:
        >>> lj.fold_rows([[1.0], [2.0], [3.0], [4.0]]).tolist()
        [[3.0], [7.0]]
    """
    axis = as_axis(axis, x.ndim)
    runs, surplus = divmod(x.shape[axis], check_count("nrows", nrows, 1))
    if surplus:
        raise ShapeError(f"length {x.shape[axis]} does not divide into runs of {nrows}.")
    return x.reshape(*x.shape[:axis], runs, nrows, *x.shape[axis + 1 :]).sum(axis + 1)
