"""Propagates a mask of wrong entries through one equation, for the check in `values.py`.

A mask has the rank of its array, but length 1 along the axes where it does not vary. For example,
with `ids` of shape `(8,)` and a table of shape `(100, 64)`:

    rows = table[ids]           # (8, 64), with a mask of shape (8, 1)
    hidden = rows @ weight      # (8, 32), with the same mask
    losses = hidden.sum(-1)     # (8,), with a mask of shape (8,)
    jnp.where(keep, losses, 0)  # The mask becomes `mask & keep`.

So the mask stays as small as `ids`, and costs little, through every layer that treats each row by
itself.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.shapes import Shape
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, shape_of
from lampjax.core.tracing.marks import mark_p

_REDUCTIONS = {
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"),
    *("argmax", "argmin"),
}


class WrongEntries(NamedTuple):
    """The entries of an array that are wrong."""

    mask: Array
    #: Whether the mask still covers every entry that went wrong at the origin. This is True until
    #: the entries pass through an equation that could discard some of them, such as a `where`.
    is_complete: bool = True


def propagate(
    eqn: Equation, i: int, wrong: WrongEntries, values: Sequence[Any]
) -> WrongEntries | None:
    """The entries of the result that are wrong because of operand `i`, or None if that is unknown.

    `values` has the operands that can be trusted to discard entries, such as the condition of a
    `where`. It has None for each operand that has wrong entries from the same origin.
    """
    name, params, (mask, is_complete) = eqn.primitive.name, eqn.params, wrong
    before, after = shape_of(eqn.invars[i]), shape_of(eqn.outvars[0])
    if name in jaxprs.ELEMENTWISE or name == mark_p.name:
        mask = mask.reshape(mask.shape or (1,) * len(after))
        kept = _kept(name, i, values, mask)
        return (
            WrongEntries(mask, is_complete)
            if kept is None
            else WrongEntries(_restricted(kept, mask), False)
        )
    if name in _REDUCTIONS:
        return WrongEntries(mask.any(params["axes"]), is_complete)
    if name == "dot_general":
        return _multiplied(params["dimension_numbers"], i, wrong, values[1 - i])
    if name == "broadcast_in_dim":
        added = [axis for axis in range(len(after)) if axis not in params["broadcast_dimensions"]]
        return WrongEntries(jnp.expand_dims(mask, added), is_complete)
    if name in ("squeeze", "transpose", "rev"):
        return WrongEntries(jaxprs.bind(eqn, [mask])[0], is_complete)
    if name == "reshape" and params["dimensions"] is None:
        return WrongEntries(_reshaped(mask, before, after), is_complete)
    if name == "split" and mask.shape[params["axis"]] == 1:
        return wrong
    if name in ("concatenate", "stack"):
        axis = params["dimension" if name == "concatenate" else "axis"]
        lengths = [shape_of(x)[axis] if name == "concatenate" else 1 for x in eqn.invars]
        mask = mask if name == "concatenate" else jnp.expand_dims(mask, axis)
        widths = [(0, 0)] * mask.ndim
        widths[axis] = sum(lengths[:i]), sum(lengths[i + 1 :])
        return WrongEntries(jnp.pad(_stretched(mask, {axis: lengths[i]}), widths), is_complete)
    if name in ("slice", "dynamic_slice", "gather"):
        return _picked(eqn, i, wrong, values)
    return None


def _kept(name: str, i: int, values: Sequence[Any], mask: Array) -> Array | None:
    """Where an elementwise result depends on operand `i`, or None if it does everywhere."""
    if name == "select_n" and i and values[0] is not None:
        return jnp.asarray(values[0]).astype(int) == i - 1
    if name in ("mul", "and", "or") and _may_mask(other := values[1 - i], mask):
        return other != 0 if name != "or" else ~other if other.dtype == bool else None
    return None


def _may_mask(x: Any, mask: Array) -> bool:
    """Whether `x` could be a user's mask, whose zeros discard the wrong entries but not the rest.

    A constant scalar cannot be such a mask. Nor can a per-feature scale, which varies only along
    axes where `mask` has length 1.
    """
    if x is None or not (isinstance(x, jax.core.Tracer) or jnp.ndim(x)):
        return False
    pairs = zip(x.shape, mask.shape, strict=False)
    return 1 in (x.size, mask.size) or any(m == n != 1 for m, n in pairs)


def _restricted(kept: Array, mask: Array) -> Array:
    """`mask & kept`, without growing `mask` along the axes where it has length 1."""
    kept = lax.expand_dims(kept, range(mask.ndim - kept.ndim))
    return mask & kept.any([axis for axis, n in enumerate(mask.shape) if n == 1], keepdims=True)


def _stretched(mask: Array, lengths: dict[int, int]) -> Array:
    """`mask`, broadcast to the given length along each axis in `lengths`."""
    return jnp.broadcast_to(mask, [lengths.get(axis, n) for axis, n in enumerate(mask.shape)])


def _reshaped(mask: Array, before: Shape, after: Shape) -> Array:
    """The mask of an array that is reshaped from `before` to `after`."""
    for start in range(len(before) + 1):
        # The mask has length 1 on every axis from `start` on, so those axes need no broadcast.
        if math.prod(mask.shape[start:]) == 1:
            for stop in range(len(after) + 1):
                if math.prod(after[:stop]) == math.prod(before[:start]):
                    rows = _stretched(mask, dict(enumerate(before[:start])))
                    return rows.reshape(after[:stop] + (1,) * (len(after) - stop))
    raise AssertionError("a reshape keeps the number of entries")


def _multiplied(numbers: Any, i: int, wrong: WrongEntries, other: Any) -> WrongEntries | None:
    """Propagates a mask through `dot_general`, given its dimension numbers and other operand."""
    # Both operands have wrong entries, as in attention, so any row may affect any other.
    if other is None:
        return None
    (summed, batch), (mask, is_complete) = ((x[i] for x in numbers), wrong)
    others_summed, others_batch = (x[1 - i] for x in numbers)
    rest = [axis for axis in range(mask.ndim) if axis not in (*batch, *summed)]
    others_rest = [a for a in range(other.ndim) if a not in (*others_batch, *others_summed)]
    mask = mask.transpose(*batch, *summed, *rest) if mask.ndim else mask
    inner = range(len(batch), len(batch) + len(summed))
    if any(
        mask.shape[axis] == other.shape[a] for axis, a in zip(inner, others_summed, strict=True)
    ):
        # This is a weighted sum of rows, as in masked pooling. A weight of 0 discards its row.
        kept = jnp.transpose(other != 0, (*others_batch, *others_summed, *others_rest))
        kept = kept.any(range(inner.stop, kept.ndim))
        mask, is_complete = mask & kept.reshape(kept.shape + (1,) * len(rest)), False
    mask = mask.any(inner)
    start = len(batch) + len(rest) * (i == 0)
    return WrongEntries(jnp.expand_dims(mask, range(start, start + len(others_rest))), is_complete)


def _picked(
    eqn: Equation, i: int, wrong: WrongEntries, values: Sequence[Any]
) -> WrongEntries | None:
    """Propagates a mask through `slice`, `dynamic_slice` or `gather`.

    Operand 0 is the array that is read, so `i > 0` means that an index has the wrong entries.
    """
    name, params, (mask, is_complete) = eqn.primitive.name, eqn.params, wrong
    if i and name == "gather":
        return WrongEntries(
            jnp.expand_dims(mask.any(-1), params["dimension_numbers"].offset_dims), is_complete
        )
    if i:
        return WrongEntries(mask.reshape((1,) * len(shape_of(eqn.outvars[0]))), is_complete)
    if name == "slice":
        strides = params["strides"] or [1] * mask.ndim
        spans = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
        parts = (slice(*s) if n > 1 else slice(1) for s, n in zip(spans, mask.shape, strict=True))
        part = mask[tuple(parts)]
        return WrongEntries(part, is_complete and part.shape == mask.shape)
    if any(x is None for x in values[1:]):
        return None
    sizes = tuple(map(min, params["slice_sizes"], mask.shape))
    if name == "dynamic_slice":
        part = lax.dynamic_slice(mask, values[1:], sizes)
        return WrongEntries(part, is_complete and part.shape == mask.shape)
    numbers, shape = params["dimension_numbers"], shape_of(eqn.invars[0])
    mask = _stretched(mask, {axis: shape[axis] for axis in numbers.operand_batching_dims})
    return WrongEntries(lax.gather(mask, values[1], numbers, sizes, mode="clip"), False)
