"""`x.at[index]`: JAX's updates, with every index checked where JAX would drop it.

No scatter here is given an index that is out of range, even with `mode="drop"`: under
`--xla_gpu_deterministic_ops=true`, a GPU writes such an update into the next row.
"""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lampjax.core.bounds import poison
from lampjax.core.convert import is_inexact
from lampjax.core.op import Tensor, op
from lampjax.core.storage import TensorLike, unwrap
from lampjax.ops.subscript import Subscript, checked_parts, first_axes, getitem, holds_positions

if TYPE_CHECKING:
    from lampjax.variable import Variable

_DROPPING = (None, "drop", "fill", lax.GatherScatterMode.FILL_OR_DROP)


class At:
    """The value of `x.at`. Indexing it gives an object with JAX's update methods.

    Examples:
        >>> lj.zeros(3).at[1].set(5.0).tolist()
        [0.0, 5.0, 0.0]
    """

    def __init__(self, x: TensorLike) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> "AtIndex":
        return AtIndex(self._x, index)


class AtIndex:
    """The value of `x.at[index]`. Its methods are JAX's, with checked indices."""

    def __init__(self, x: TensorLike, index: Any) -> None:
        self._x, self._index = x, index

    def get(self, **options: Any) -> "Variable":
        return self._call("get", None, options) if options else getitem(self._x, self._index)

    def set(self, values: TensorLike, **options: Any) -> "Variable":
        return self._call("set", values, options)

    def add(self, values: TensorLike, **options: Any) -> "Variable":
        return self._call("add", values, options)

    def subtract(self, values: TensorLike, **options: Any) -> "Variable":
        return self._call("subtract", values, options)

    def multiply(self, values: TensorLike, **options: Any) -> "Variable":
        return self._call("multiply", values, options)

    def divide(self, values: TensorLike, **options: Any) -> "Variable":
        return self._call("divide", values, options)

    def power(self, values: TensorLike, **options: Any) -> "Variable":
        return self._call("power", values, options)

    def min(self, values: TensorLike, **options: Any) -> "Variable":
        return self._call("min", values, options)

    def max(self, values: TensorLike, **options: Any) -> "Variable":
        return self._call("max", values, options)

    def apply(self, func: Callable[[Array], TensorLike], **options: Any) -> "Variable":
        return self._call("apply", None, options | {"func": lambda x: unwrap(func(x))})

    def _call(self, method: str, values: TensorLike | None, options: dict[str, Any]) -> "Variable":
        return _at(self._x, values, Subscript(self._index), method, unwrap(options))


@op(jit=False, name="at")
def _at(
    x: Tensor, values: Tensor | None, subscript: Subscript, method: str, options: dict[str, Any]
) -> Array:
    if values is not None and is_inexact(values.dtype) and not is_inexact(x.dtype):
        raise TypeError(f"x holds {x.dtype}, which would cut off these values. Convert x first.")
    if options.get("mode") is None and options.get("fill_value") is not None:
        options = options | {"mode": "fill"}  # Else JAX ignores `fill_value` and clips the index.
    is_checked = options.get("mode") is None
    parts, valid = checked_parts(x, subscript, "at") if is_checked else (subscript.parts(), {})
    # In half precision, a sum of many small updates to one entry would stop growing.
    wide = jnp.promote_types(x.dtype, "float32") if is_inexact(x.dtype) else x.dtype
    target = x.astype(wide) if method in ("add", "subtract") else x
    # Clipping is safe here, since an out-of-range index poisons the whole result. A boolean result
    # cannot be poisoned, so it does not take this branch.
    if is_checked and x.dtype != bool:
        y = _indexed(target, parts, values, method, options | {"mode": "clip"})
    elif options.get("mode") in _DROPPING and x.size:
        y = _drop_out_of_range(target, parts, values, method, options)
    else:
        y = _indexed(target, parts, values, method, options)
    y = y.astype(x.dtype) if target.dtype != x.dtype else y
    return poison(y, jnp.stack([ok.all() for ok in valid.values()]).all()) if valid else y


def _indexed(
    x: Array, parts: list[Any], values: Array | None, method: str, options: dict[str, Any]
) -> Array:
    return getattr(x.at[tuple(parts)], method)(*[] if values is None else [values], **options)


def _drop_out_of_range(
    x: Array, parts: list[Any], values: Array | None, method: str, options: dict[str, Any]
) -> Array:
    """Does what JAX's `mode="drop"` does, without giving a scatter an index out of range.

    Sending the dropped updates to a spare row would need a copy of `x`. They go instead to the
    corner of `x`, which is the entries at position 0 of each indexed axis. The corner's correct
    values are computed separately, and written back afterwards.
    """
    axes = {i: a for i, a in enumerate(first_axes(x, parts, "at")) if holds_positions(parts[i])}
    wraps = options.get("wrap_negative_indices", True)
    positions = {i: _from_start(parts[i], x.shape[axis], wraps) for i, axis in axes.items()}
    valid = _all([(positions[i] >= 0) & (positions[i] < x.shape[axis]) for i, axis in axes.items()])
    if not isinstance(valid, jax.core.Tracer) and np.all(valid):
        return _indexed(x, parts, values, method, options)

    def index(replacements: dict[int, Any]) -> list[Any]:
        return [replacements.get(i, part) for i, part in enumerate(parts)]

    safe = {i: jnp.where(valid, position, 0) for i, position in positions.items()}
    place = jnp.ones(x.shape, bool).at[tuple(index(positions))]
    is_kept = place.get(mode="fill", fill_value=False, wrap_negative_indices=False)
    if method == "get":
        filled = _indexed(lax.stop_gradient(x), parts, None, method, options)
        return jnp.where(is_kept, x[tuple(index(safe))], filled)
    if values is not None:  # A dropped 0 or NaN must not make the corner's gradient NaN.
        values = jnp.where(is_kept, values, jnp.ones_like(values))
    options = options | {"indices_are_sorted": False}

    # Update a copy of the corner. The copy has a spare row, which receives every update that is not
    # meant for the corner.
    where = tuple(slice(1 if axis in axes.values() else None) for axis in range(x.ndim))
    is_corner = valid & _all([position == 0 for position in positions.values()])
    first = min(axes)
    within = dict.fromkeys(axes, 0) | {first: jnp.where(is_corner, 0, 1)}
    corner = jnp.concatenate([x[where]] * 2, axes[first])
    corner = _indexed(corner, index(within), values, method, options)[where]

    # Both branches of this `where` give the same indices. Its purpose is to make the indices depend
    # on `corner`, so that XLA reads the corner before it writes to x, and need not copy x.
    last = x.shape[axes[first]] - 1
    safe[first] = jnp.where(corner.ravel()[0] == 0, safe[first], jnp.minimum(safe[first], last))
    return _indexed(x, index(safe), values, method, options).at[where].set(corner)


def _from_start(part: Any, size: int, wraps: bool) -> Any:
    """Makes negative indices count from the end. A concrete index stays concrete under `jit`."""
    part = np.asarray(part) if isinstance(part, int) else part
    position = part.astype(int)
    return position + size * (position < 0) if wraps and part.dtype.kind == "i" else position


def _all(masks: list[Any]) -> Any:
    return functools.reduce(operator.and_, masks, True)
