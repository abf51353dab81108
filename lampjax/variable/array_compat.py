"""Variable's methods for which the op and `jax.Array`'s method of the same name disagree.

Each method gives the array's result, or raises if a reader could expect either meaning.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from lampjax import ops
from lampjax.core.storage import TensorLike, unwrap
from lampjax.ops.lifting import array_method

if TYPE_CHECKING:
    from lampjax.variable import Variable

_cumsum_of_array = array_method("cumsum")


def cumsum(x: "Variable", *args: Any, **kwargs: Any) -> "Variable":
    """The same as `jax.Array.cumsum`, except that two ambiguous calls raise `TypeError`.

    A tensor with two or more axes needs an `axis`: write `x.cumsum(-1)` for the last axis, or
    `x.cumsum(None)` for all entries in one vector. Integers of 8 or 16 bits need a dtype to add in,
    as in `x.cumsum(axis, dtype="int32")`.
    """
    if not args and "axis" not in kwargs:
        if x.ndim > 1:
            raise TypeError(
                f"cumsum: shape {x.shape} needs an axis. Write x.cumsum(-1) for the last axis, or "
                "x.cumsum(None) for all entries in one vector, as an array's x.cumsum() gives."
            )
        args = (None,)
    if len(args) > 1 or kwargs.keys() - {"axis"}:
        return _cumsum_of_array(x, *args, **kwargs)
    if x.dtype.kind in "iu" and x.dtype.itemsize < 4:
        raise TypeError(
            f"cumsum: an array's method keeps the sums in {x.dtype}, where they may wrap. Name "
            'the dtype to add in: x.cumsum(axis, dtype="int32").'
        )
    total = ops.cumsum(x, *args, **kwargs)
    # In x64 mode the op adds 32-bit integers in 64 bits, and an array does not.
    return total if total.dtype == x.dtype or x.dtype == bool else total.astype(x.dtype)


def transpose(x: "Variable", *axes: Any, **kwargs: Any) -> "Variable":
    """The same as `jax.Array.transpose`, and with three or more axes it can also swap two.

    There, `x.transpose(a, b)` swaps axes `a` and `b`, as in PyTorch. On a matrix,
    `x.transpose(0, 1)` and `x.transpose(-2, -1)` raise `ValueError`, because JAX would leave the
    matrix as it is and PyTorch would transpose it. Write `x.mT` or `x.swapaxes(0, 1)`.
    """
    if len(axes) == x.ndim == 2 and axes[0] in (0, -2) and axes[1] in (1, -1):
        raise ValueError(
            f"transpose: an array's x.transpose{axes} leaves a matrix as it is, while PyTorch's "
            f"swaps its axes. To swap them, write x.swapaxes{axes} or x.mT."
        )
    return ops.transpose(x, *axes, **kwargs)


def clip(x: "Variable", min: TensorLike | None = None, max: TensorLike | None = None) -> "Variable":
    """The same as [`lj.clip`][lj.clip], except for the dtype of the result.

    As with `jax.Array.clip`, it is the dtype that the tensor and its bounds promote to.
    """
    bounds = [unwrap(bound) for bound in (min, max) if hasattr(bound, "dtype")]
    if bounds and (dtype := jnp.result_type(x.value, *bounds)) != x.dtype:
        x = x.astype(dtype)
    return ops.clip(x, min, max)


def with_x64_index(op: Callable[..., "Variable"]) -> Callable[..., "Variable"]:
    """Wraps `argmax` or `argmin` to give int64 in x64 mode, as an array's method does."""

    @functools.wraps(op)
    def method(x: "Variable", *args: Any, **kwargs: Any) -> "Variable":
        found = op(x, *args, **kwargs)
        return found.astype(int) if jax.enable_x64.value else found

    return method


def with_x64_floats(op: Callable[..., "Variable"]) -> Callable[..., "Variable"]:
    """Wraps `mean`, `var` or `std` to compute on int64 in float64, as an array's method does."""

    @functools.wraps(op)
    def method(x: "Variable", *args: Any, **kwargs: Any) -> "Variable":
        is_wide = jax.enable_x64.value and x.dtype.kind in "iu" and x.dtype.itemsize == 8
        return op(x.astype(float) if is_wide else x, *args, **kwargs)

    return method
