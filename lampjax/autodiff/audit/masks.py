"""Which entries of an equation's result are wrong, given those of one operand.

A mask has the rank of its value, and length 1 along the axes where it does not vary. So the mask of
`table[ids]` stays as small as `ids`, through every layer that treats each row by itself.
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


class Wrong(NamedTuple):
    mask: Array
    #: Whether it still has all the wrong entries, since nothing could have discarded one.
    is_whole: bool = True


def carried(eqn: Equation, i: int, wrong: Wrong, values: Sequence[Any]) -> Wrong | None:
    """What the wrong entries of operand `i` make wrong, or None if that cannot be told.

    `values` has the operands that are sound enough to mask it, and None for the others.
    """
    name, params, (mask, is_whole) = eqn.primitive.name, eqn.params, wrong
    before, after = shape_of(eqn.invars[i]), shape_of(eqn.outvars[0])
    if name in jaxprs.ELEMENTWISE or name == mark_p.name:
        mask = mask.reshape(mask.shape or (1,) * len(after))
        kept = _kept(name, i, values, mask)
        return Wrong(mask, is_whole) if kept is None else Wrong(_only(kept, mask), False)
    if name in _REDUCTIONS:
        return Wrong(mask.any(params["axes"]), is_whole)
    if name == "dot_general":
        return _multiplied(params["dimension_numbers"], i, wrong, values[1 - i])
    if name == "broadcast_in_dim":
        added = [axis for axis in range(len(after)) if axis not in params["broadcast_dimensions"]]
        return Wrong(jnp.expand_dims(mask, added), is_whole)
    if name in ("squeeze", "transpose", "rev"):
        return Wrong(jaxprs.bind(eqn, [mask])[0], is_whole)
    if name == "reshape" and params["dimensions"] is None:
        return Wrong(_reshaped(mask, before, after), is_whole)
    if name == "split" and mask.shape[params["axis"]] == 1:
        return wrong
    if name in ("concatenate", "stack"):
        axis = params["dimension" if name == "concatenate" else "axis"]
        lengths = [shape_of(x)[axis] if name == "concatenate" else 1 for x in eqn.invars]
        mask = mask if name == "concatenate" else jnp.expand_dims(mask, axis)
        widths = [(0, 0)] * mask.ndim
        widths[axis] = sum(lengths[:i]), sum(lengths[i + 1 :])
        return Wrong(jnp.pad(_stretched(mask, {axis: lengths[i]}), widths), is_whole)
    if name in ("slice", "dynamic_slice", "gather"):
        return _picked(eqn, i, wrong, values)
    return None


def _kept(name: str, i: int, values: Sequence[Any], mask: Array) -> Array | None:
    """Where the result of an elementwise primitive depends on operand `i`. None is everywhere."""
    if name == "select_n" and i and values[0] is not None:
        return jnp.asarray(values[0]).astype(int) == i - 1
    if name in ("mul", "and", "or") and _may_mask(other := values[1 - i], mask):
        return other != 0 if name != "or" else ~other if other.dtype == bool else None
    return None


def _may_mask(x: Any, mask: Array) -> bool:
    """A fixed number or a vector of gains treats right and wrong entries alike."""
    if x is None or not (isinstance(x, jax.core.Tracer) or jnp.ndim(x)):
        return False
    pairs = zip(x.shape, mask.shape, strict=False)
    return 1 in (x.size, mask.size) or any(m == n != 1 for m, n in pairs)


def _only(kept: Array, mask: Array) -> Array:
    kept = lax.expand_dims(kept, range(mask.ndim - kept.ndim))
    return mask & kept.any([axis for axis, n in enumerate(mask.shape) if n == 1], keepdims=True)


def _stretched(mask: Array, lengths: dict[int, int]) -> Array:
    return jnp.broadcast_to(mask, [lengths.get(axis, n) for axis, n in enumerate(mask.shape)])


def _reshaped(mask: Array, before: Shape, after: Shape) -> Array:
    for start in range(len(before) + 1):
        if math.prod(mask.shape[start:]) == 1:  # The mask need not grow along these last axes.
            for stop in range(len(after) + 1):
                if math.prod(after[:stop]) == math.prod(before[:start]):
                    rows = _stretched(mask, dict(enumerate(before[:start])))
                    return rows.reshape(after[:stop] + (1,) * (len(after) - stop))
    raise AssertionError("a reshape keeps the number of entries")


def _multiplied(numbers: Any, i: int, wrong: Wrong, other: Any) -> Wrong | None:
    if other is None:  # As in attention, each row may now reach every other.
        return None
    (summed, batch), (mask, is_whole) = ((x[i] for x in numbers), wrong)
    others_summed, others_batch = (x[1 - i] for x in numbers)
    rest = [axis for axis in range(mask.ndim) if axis not in (*batch, *summed)]
    others_rest = [a for a in range(other.ndim) if a not in (*others_batch, *others_summed)]
    mask = mask.transpose(*batch, *summed, *rest) if mask.ndim else mask
    inner = range(len(batch), len(batch) + len(summed))
    if any(
        mask.shape[axis] == other.shape[a] for axis, a in zip(inner, others_summed, strict=True)
    ):
        # A weighted sum of rows, as in pooling with a mask.
        kept = jnp.transpose(other != 0, (*others_batch, *others_summed, *others_rest))
        kept = kept.any(range(inner.stop, kept.ndim))
        mask, is_whole = mask & kept.reshape(kept.shape + (1,) * len(rest)), False
    mask = mask.any(inner)
    start = len(batch) + len(rest) * (i == 0)
    return Wrong(jnp.expand_dims(mask, range(start, start + len(others_rest))), is_whole)


def _picked(eqn: Equation, i: int, wrong: Wrong, values: Sequence[Any]) -> Wrong | None:
    name, params, (mask, is_whole) = eqn.primitive.name, eqn.params, wrong
    if i and name == "gather":
        return Wrong(
            jnp.expand_dims(mask.any(-1), params["dimension_numbers"].offset_dims), is_whole
        )
    if i:
        return Wrong(mask.reshape((1,) * len(shape_of(eqn.outvars[0]))), is_whole)
    if name == "slice":
        strides = params["strides"] or [1] * mask.ndim
        spans = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
        parts = (slice(*s) if n > 1 else slice(1) for s, n in zip(spans, mask.shape, strict=True))
        part = mask[tuple(parts)]
        return Wrong(part, is_whole and part.shape == mask.shape)
    if any(x is None for x in values[1:]):
        return None
    sizes = tuple(map(min, params["slice_sizes"], mask.shape))
    if name == "dynamic_slice":
        part = lax.dynamic_slice(mask, values[1:], sizes)
        return Wrong(part, is_whole and part.shape == mask.shape)
    numbers, shape = params["dimension_numbers"], shape_of(eqn.invars[0])
    mask = _stretched(mask, {axis: shape[axis] for axis in numbers.operand_batching_dims})
    return Wrong(lax.gather(mask, values[1], numbers, sizes, mode="clip"), False)
