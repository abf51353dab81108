"""`x[...]`: NumPy's indexing, with every index checked where JAX would clamp it."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import to_operand
from lampjax.core.errors import ShapeError
from lampjax.core.op import Tensor, op
from lampjax.core.storage import unwrap
from lampjax.ops.gathering import gathered

if TYPE_CHECKING:
    from lampjax.variable import Variable


def getitem(x: Any, index: Any) -> "Variable":
    """x[index]. A boolean mask makes the shape depend on the data, so it must be concrete."""
    return _getitem(x, Subscript(index))


class Subscript:
    """Carries an index past the wrapper, which would take it for an option."""

    def __init__(self, index: Any) -> None:
        self._parts = index if isinstance(index, tuple) else (index,)

    def parts(self) -> list[Any]:
        return [_as_part(part) for part in self._parts]


@op(jit=False, name="getitem")
def _getitem(x: Tensor, subscript: Subscript) -> Array:
    parts, valid = checked_parts(x, subscript, "getitem")
    if not valid:
        return x[tuple(parts)]

    def read(x: Array, indices: dict[int, Array], mode: str = "clip") -> Array:
        place = tuple(indices.get(i, part) for i, part in enumerate(parts))
        return x.at[place].get(mode=mode, fill_value=False if mode == "fill" else None)

    indices = {i: parts[i] for i in valid}
    result = gathered(read, x, indices)
    if not any(isinstance(index, jax.core.Tracer) for index in indices.values()):
        return result
    return poison(result, read(jnp.ones(x.shape, bool), indices, "fill"))


def checked_parts(x: Array, subscript: Subscript, name: str) -> tuple[list[Any], dict[int, Array]]:
    """The parts of an index, and for each array among them where it is in range.

    Where it is not, it is just past the end.
    """
    parts = subscript.parts()
    valid: dict[int, Array] = {}
    for i, (part, axis) in enumerate(zip(parts, first_axes(x, parts, name), strict=True)):
        if _is_mask(part):
            if isinstance(part, jax.core.Tracer):
                raise IndexError(
                    "a traced mask leaves the result's length unknown. Use lj.where, or "
                    "lj.mask_select with size=."
                )
            if part.shape != x.shape[axis : axis + part.ndim]:
                raise ShapeError(f"a mask of shape {part.shape} does not fit at axis {axis}.")
        elif isinstance(part, int):
            if not -x.shape[axis] <= part < x.shape[axis]:
                raise IndexError(
                    f"{name}: index {part} is out of range for axis {axis} of shape {x.shape}."
                )
        elif isinstance(part, jax.Array | np.ndarray):
            safe, valid[i] = check_index(jnp.asarray(part), x.shape[axis], name, from_end=True)
            parts[i] = jnp.where(valid[i], safe, x.shape[axis])
    return parts, valid


def first_axes(x: Array, parts: list[Any], name: str) -> list[int]:
    """For each part of an index, the first axis of x that it applies to."""
    spans = [_axes_taken(part) for part in parts]
    if sum(part is ... for part in parts) > 1:
        raise IndexError("an index takes at most one '...'.")
    if (rest := x.ndim - sum(spans)) < 0:
        raise IndexError(f"{name}: {sum(spans)} indices are too many for shape {x.shape}.")
    spans = [rest if part is ... else span for part, span in zip(parts, spans, strict=True)]
    return [sum(spans[:i]) for i in range(len(spans))]


def holds_positions(part: Any) -> bool:
    """Whether a part of an index is an integer or an array of integers."""
    return isinstance(part, int | jax.Array | np.ndarray) and not _is_mask(part)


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
