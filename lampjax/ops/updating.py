"""`x.at[index]`: JAX's updates, with every index checked where JAX would drop it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import poison
from lampjax.core.convert import is_inexact
from lampjax.core.op import Tensor, op
from lampjax.core.storage import TensorLike, unwrap
from lampjax.ops.subscript import Subscript, checked_parts, getitem

if TYPE_CHECKING:
    from lampjax.variable import Variable


class At:
    """What `x.at` gives. With an explicit `mode=`, an index out of range does as JAX says.

    >>> lj.zeros(3).at[[0, 2, 0]].add(1.0).tolist()
    [2.0, 0.0, 1.0]
    """

    def __init__(self, x: TensorLike) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> "Place":
        return Place(self._x, index)


class Place:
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

    def apply(self, func: Callable[[Array], Any], **options: Any) -> "Variable":
        return self._call("apply", None, options | {"func": lambda x: unwrap(func(x))})

    def _call(self, method: str, values: TensorLike | None, options: dict[str, Any]) -> "Variable":
        return _at(self._x, values, Subscript(self._index), method, unwrap(options))


@op(jit=False, name="at")
def _at(
    x: Tensor, values: Tensor | None, subscript: Subscript, method: str, options: dict[str, Any]
) -> Array:
    if values is not None and is_inexact(values.dtype) and not is_inexact(x.dtype):
        raise TypeError(f"x holds {x.dtype}, which would cut off these values. Convert x first.")
    is_checked = options.get("mode") is None and options.get("fill_value") is None
    parts, valid = checked_parts(x, subscript, "at") if is_checked else (subscript.parts(), {})
    # Many additions to one entry would stall in half precision.
    wide = jnp.promote_types(x.dtype, "float32") if is_inexact(x.dtype) else x.dtype
    target = x.astype(wide) if method in ("add", "subtract") else x
    y = getattr(target.at[tuple(parts)], method)(*[] if values is None else [values], **options)
    y = y.astype(x.dtype) if target.dtype != x.dtype else y
    return poison(y, jnp.stack([ok.all() for ok in valid.values()]).all()) if valid else y
