"""`x[...]`: NumPy's indexing, with every index checked where JAX would clamp it."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.bounds import check_index
from lampjax.core.convert import to_operand, widened
from lampjax.core.errors import ShapeError
from lampjax.core.op import Tensor, op
from lampjax.core.storage import unwrap

if TYPE_CHECKING:
    from lampjax.variable import Variable


def getitem(x: Any, index: Any) -> "Variable":
    """x[index]. A boolean mask makes the shape depend on the data, so it must be concrete."""
    return _getitem(x, _Subscript(index if isinstance(index, tuple) else (index,)))


class _Subscript:
    """Carries the parts of an index past the wrapper, which would take them for options."""

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self.parts = parts


@op(jit=False, name="getitem")
def _getitem(x: Tensor, subscript: _Subscript) -> Array:
    parts = [_as_part(part) for part in subscript.parts]
    spans = [_axes_taken(part) for part in parts]
    if sum(spans) > x.ndim:
        raise IndexError(f"getitem: {sum(spans)} indices are too many for shape {x.shape}.")
    axis, gathers = 0, False
    for i, (part, span) in enumerate(zip(parts, spans, strict=True)):
        if part is ...:
            span = x.ndim - sum(spans)
        elif _is_mask(part):
            if part.shape != x.shape[axis : axis + span]:
                raise ShapeError(f"a mask of shape {part.shape} does not fit at axis {axis}.")
        elif isinstance(part, int):
            if not -x.shape[axis] <= part < x.shape[axis]:
                raise IndexError(
                    f"getitem: index {part} is out of range for axis {axis} of shape {x.shape}."
                )
        elif isinstance(part, jax.Array | np.ndarray):
            safe, valid = check_index(jnp.asarray(part), x.shape[axis], "getitem", from_end=True)
            parts[i], gathers = jnp.where(valid, safe, x.shape[axis]), True
        axis += span
    if not gathers:
        return x[tuple(parts)]
    # Repeated indices add up in the gradient, which half precision does in float32.
    return widened(x).at[tuple(parts)].get(mode="fill").astype(x.dtype)


def _as_part(part: Any) -> Any:
    if part is None or part is ...:
        return part
    if isinstance(part, slice):
        return slice(*unwrap((part.start, part.stop, part.step)))
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return int(part)
    array = to_operand(part)
    array = array if isinstance(array, jax.Array) else np.asarray(array)
    if array.dtype.kind in "biu":
        return array
    if array.size:
        raise TypeError(f"an index holds integers or booleans, not {array.dtype}.")
    return array.astype(np.int32)


def _is_mask(part: Any) -> bool:
    return isinstance(part, jax.Array | np.ndarray) and part.dtype == bool


def _axes_taken(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return part.ndim if _is_mask(part) else 1
