"""Sums and extremes along axes. Sums are made in float32 or better."""

from typing import Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import poison
from lampjax.core.convert import is_half, widened
from lampjax.core.shapes import along

ReductionKind: TypeAlias = Literal["sum", "mean", "max", "min"]


class Reduction(NamedTuple):
    kind: ReductionKind
    axes: tuple[int, ...]


def reduce(reduction: Reduction, x: Array) -> Array:
    (kind, axes), wide = reduction, widened(x)
    y = getattr(wide, kind)(axes)
    if kind in ("max", "min"):
        # On a CPU, XLA skips NaN when it reduces a large tensor, so look for NaN separately.
        y = poison(y, ~jnp.isnan(wide).any(axes))
    return _rounded_like(x, y)


def repeat_whole(shape: tuple[int, ...], x: Array) -> Array:
    """Broadcasts x along the leading axes of `shape` alone. The gradient is a sum over those."""
    return jnp.broadcast_to(x, shape)


def running_sums(axis: int | None, x: Array) -> Array:
    wide = widened(x)
    # Short integers add up in the wider type that `sum` uses.
    return _rounded_like(x, jnp.cumsum(wide, axis, dtype=wide.sum(()).dtype))


def empty_totals(x: Array, axis: int, size: int) -> Array:
    """Zeros to add x into. Booleans and short integers add up in the type that `sum` uses."""
    return jnp.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.sum(()).dtype)


def sums_by_index(axis_and_size: tuple[int, int], x: Array, index: Array, valid: Array) -> Array:
    """Adds slice `i` of `x` to slice `index[i]` of zeros. An invalid slice is first poisoned."""
    axis, totals = axis_and_size[0], empty_totals(widened(x), *axis_and_size)
    terms = poison(x.astype(totals.dtype), along(valid, axis, x.ndim))
    return _rounded_like(x, totals.at[(slice(None),) * axis + (index,)].add(terms))


def _rounded_like(x: Array, sums: Array) -> Array:
    return sums.astype(x.dtype) if is_half(x.dtype) else sums
