"""Ops whose result's length depends on the data. Under `jit`, `size=` must fix that length."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.bounds import poison
from lampjax.core.convert import to_operand
from lampjax.core.op import Index, Mask, Tensor, op
from lampjax.core.shapes import as_axis, broadcast_to
from lampjax.core.storage import TensorLike
from lampjax.ops.checks import check_count, require

if TYPE_CHECKING:
    from lampjax.variable import Variable


def _total_count(counts: TensorLike, size: int | None, name: str, noun: str) -> int | None:
    """The sum of `counts`, which sets the result's length, or None if `size` sets it."""
    if size is not None:
        return None
    known: Any = to_operand(counts)
    if isinstance(known, jax.core.Tracer):
        raise ValueError(
            f"{name}: the result's length depends on {noun}, whose values are unknown under jit "
            "or vmap. Pass size= to fix the length; the result is cut or padded with zeros."
        )
    known = np.asarray(known)
    return max(int(known.sum()), 0) if known.dtype.kind in "biu" else 0


def _repeated(x: Array, counts: Array, axis: int, size: int) -> Array:
    """Repeats slice `i` of `x` `counts[i]` times, and cuts or zero-pads the axis to `size`."""
    zero = jnp.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    # Output position p reads slice k, where k is the number of slices that end at or before p.
    # Ends beyond `size` are clipped to an extra position, which is then dropped.
    ends = jnp.zeros(check_count("size", size) + 1, int).at[counts.cumsum()].add(1, mode="clip")
    return jnp.take(jnp.concatenate([x, zero], axis), ends[:-1].cumsum(), axis, mode="clip")


def mask_select(x: TensorLike, mask: TensorLike, *, size: int | None = None) -> "Variable":
    """Collects the entries of `x` where `mask` is true, in row-major order.

    Args:
        x: A tensor of any shape and dtype.
        mask: Booleans that broadcast to the shape of `x`.
        size: A fixed length for the result, which is cut to it, or padded with zeros that pass no
            gradient. None means the number of selected entries.

    Returns:
        A vector of the selected entries.

    Raises:
        ValueError: If `mask` is traced, as under `jit` or `vmap`, and there is no `size`.

    Examples:
        >>> lj.mask_select([1.0, 2.0, 3.0], [True, False, True], size=3).tolist()
        [1.0, 3.0, 0.0]
    """
    return _mask_select(x, mask, size, _total_count(mask, size, "mask_select", "mask"))


@op(name="mask_select")
def _mask_select(x: Tensor, mask: Mask, size: Any, total: int | None) -> Array:
    counts = broadcast_to(mask, x.shape, "mask").ravel().astype(int)
    if total is not None:
        size = total * (x.size // max(mask.size, 1))
    return _repeated(x.ravel(), counts, 0, size)


def repeat_interleave(
    x: TensorLike, repeats: TensorLike, axis: int = 0, *, size: int | None = None
) -> "Variable":
    """Repeats each slice along an axis, with the copies of a slice next to each other.

    Args:
        x: A tensor of any shape and dtype.
        repeats: How often to repeat: one int for all slices, or a vector with an int for each.
        axis: The axis to repeat along.
        size: A fixed length for that axis of the result, which is cut to it, or padded with zeros
            that pass no gradient. None means the total number of copies.

    Returns:
        A tensor with the shape of `x`, except along `axis`.

    Raises:
        ValueError: If a count is negative, or if `repeats` is traced, as under `jit` or `vmap`, and
            there is no `size`.

    Examples:
        >>> lj.repeat_interleave([1.0, 2.0, 3.0], [2, 0, 1]).tolist()
        [1.0, 1.0, 3.0]
    """
    total = _total_count(repeats, size, "repeat_interleave", "repeats")
    return _repeat_interleave(x, repeats, axis, size, total)


@op(widen=True, name="repeat_interleave")
def _repeat_interleave(x: Tensor, repeats: Index, axis: int, size: Any, total: int | None) -> Array:
    axis = as_axis(axis, x.ndim)
    counts = broadcast_to(repeats, (x.shape[axis],), "repeats").astype(int)
    if total is not None:
        size = total * (x.shape[axis] // max(repeats.size, 1))
    valid = require(counts >= 0, "repeat_interleave", "repeats cannot be negative.")
    return poison(_repeated(x, counts, axis, size), valid.all())
