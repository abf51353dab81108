"""Elementwise ops that bound, mask, convert or map."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from lampjax.core.bounds import poison
from lampjax.core.convert import (
    as_dtype,
    check_keeps_imaginary,
    is_float,
    to_array,
    to_numpy,
    widened,
)
from lampjax.core.errors import ShapeError
from lampjax.core.op import Mask, Numbers, Reals, Tensor, op
from lampjax.core.shapes import check_broadcast
from lampjax.core.storage import TensorLike, unwrap
from lampjax.ops.checks import as_fill, require

if TYPE_CHECKING:
    from lampjax.variable import Variable


@op(widen=True)
def clip(x: Reals, min: Numbers | None = None, max: Numbers | None = None) -> Array:
    """Limits each entry to the range from `min` to `max`.

    The gradient is 1 between the bounds and on them, and 0 outside.

    Args:
        x: Floats or integers of any shape.
        min: The lower bound, a number or a tensor that broadcasts with `x`. None means no bound.
        max: The upper bound, in the same form.

    Returns:
        A tensor with the broadcast shape of `x` and the bounds. Floats keep their dtype.

    Raises:
        ValueError: If both bounds are numbers and `min` is above `max`.

    Examples:
        >>> lj.clip([-2.0, 0.5, 2.0], 0, 1).tolist()
        [0.0, 0.5, 1.0]
    """
    check_broadcast(x, *(bound for bound in (min, max) if bound is not None))
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        raise ValueError(f"min {min} is above max {max}.")
    for bound, beyond in ((min, jnp.less), (max, jnp.greater)):
        if bound is None:
            continue
        if is_float(x.dtype):
            bound = jnp.asarray(bound, x.dtype)
        elif isinstance(bound, int) and x.dtype != bool:  # Else 300 would wrap to 44 in uint8.
            bound = int(np.clip(bound, jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max))
        x = jnp.where(beyond(x, bound) | jnp.isnan(bound), bound, x)
    return x


@op(widen=True)
def mask_fill(x: Tensor, mask: Mask, value: float) -> Array:
    """Replaces the entries of `x` with a number where `mask` is true.

    Args:
        x: A tensor of any shape and dtype.
        mask: Booleans that broadcast with `x`.
        value: The number to put in. To take values from a tensor, use [`lj.where`][lj.where].

    Returns:
        A tensor with the broadcast shape of `x` and `mask`, and the dtype of `x`.

    Raises:
        TypeError: If `mask` is not boolean.
        ValueError: If `x` holds integers and `value` does not fit in its dtype.

    Examples:
        >>> lj.mask_fill([1.0, 2.0], [True, False], -1).tolist()
        [-1.0, 2.0]
    """
    check_broadcast(x, mask)
    return jnp.where(mask, as_fill(value, x.dtype), x)


@op
def make_boolean_mask(x: Tensor, value: Tensor) -> Array:
    """Computes `x == value`, elementwise.

    Args:
        x: A tensor of any shape and dtype.
        value: A number, or a tensor that broadcasts with `x`.

    Returns:
        Booleans with the broadcast shape.

    Examples:
        >>> lj.make_boolean_mask([1, 2, 1], 1).tolist()
        [True, False, True]
    """
    check_broadcast(x, value)
    return x == value


def cast(x: TensorLike, dtype: DTypeLike) -> "Variable":
    """Converts a tensor to another dtype.

    Between float dtypes, the gradient passes through. Floats become integers by truncation toward
    0.

    Args:
        x: A tensor of any shape and dtype.
        dtype: The new dtype, such as `"bfloat16"` or `jnp.int32`.

    Returns:
        A tensor with the shape of `x` and that dtype.

    Raises:
        ValueError: If an integer dtype cannot hold a value, such as NaN, or if a 64-bit dtype is
            named without JAX's x64 mode.
        TypeError: If `x` is complex and `dtype` is not.

    Examples:
        >>> lj.cast([1.9, -1.9], "int32").tolist()
        [1, -1]
    """
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        try:  # Converting straight to `dtype` accepts 64-bit data that `@op` would refuse to round.
            x = to_array(to_numpy(x), dtype)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cast: {error}") from None
    return _cast(x, dtype)


@op(checks=True, name="cast")
def _cast(x: Tensor, dtype: DTypeLike) -> Array:
    dtype = as_dtype(dtype)
    check_keeps_imaginary(x.dtype, dtype)
    if dtype.kind not in "iu" or (not is_float(x.dtype) and np.can_cast(x.dtype, dtype)):
        return x.astype(dtype)
    limits = jnp.iinfo(dtype)
    if is_float(x.dtype):
        whole = jnp.trunc(widened(x))
        fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    else:
        own = jnp.iinfo(x.dtype)
        low, high = max(limits.min, own.min), min(limits.max, own.max)
        fits = (x >= x.dtype.type(low)) & (x <= x.dtype.type(high))
    complaint = f"a value is NaN or does not fit in {dtype}. Clip it first, or use a wider dtype."
    return poison(x.astype(dtype), require(fits, "cast", complaint))


def map2(x: TensorLike, y: TensorLike, fn: Callable[[Array, Array], TensorLike]) -> "Variable":
    """Applies a function of two scalars to each pair of entries, with broadcasting.

    Args:
        x: A tensor or a number.
        y: A tensor or a number that broadcasts with `x`.
        fn: A function that JAX can trace. It takes two JAX scalars and returns a scalar.

    Returns:
        A tensor with the broadcast shape of `x` and `y`.

    Raises:
        ShapeError: If the shapes do not broadcast, or `fn` does not return a scalar.

    Examples:
        >>> lj.map2([1.0, 2.0], 10.0, lambda a, b: a * b + 1).tolist()
        [11.0, 21.0]
    """
    result = _map2(x, y, fn)
    if result.needs_grad:
        return result
    # Even if x and y are Constants, `fn` may close over a value that needs a gradient.
    scalars = [np.zeros((), to_array(operand).dtype) for operand in (x, y)]
    if any(isinstance(c, jax.core.Tracer) for c in jax.make_jaxpr(fn)(*scalars).consts):
        return _map2(to_array(x), y, fn)
    return result


@op(widen=True, jit=False, name="map2")
def _map2(x: Tensor, y: Tensor, fn: Callable[[Array, Array], TensorLike]) -> Array:
    shape = check_broadcast(x, y)
    flat = [jnp.broadcast_to(operand, shape).ravel() for operand in (x, y)]
    result = jax.vmap(lambda a, b: jnp.asarray(unwrap(fn(a, b))))(*flat)
    if result.ndim != 1:
        raise ShapeError(f"fn must return a scalar, but returned shape {result.shape[1:]}.")
    return result.reshape(shape)
