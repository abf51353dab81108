"""`x[...]`: NumPy's indexing, with every index checked where JAX would clamp it."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.bounds import SubscriptBounds, check_index, poison
from lampjax.core.convert import is_inexact, to_operand
from lampjax.core.errors import ShapeError
from lampjax.core.op import Tensor, op
from lampjax.core.storage import TensorLike, unwrap
from lampjax.core.tracing.marks import compiling
from lampjax.ops.gathering import gathered

if TYPE_CHECKING:
    from lampjax.variable import Variable


def getitem(x: TensorLike, index: Any) -> "Variable":
    """`x[index]`. A boolean mask makes the shape depend on the data, so it cannot be traced."""
    return _getitem(x, Subscript(index))


class Subscript:
    """Holds an index, so that `@op` does not convert its arrays to static options."""

    def __init__(self, index: Any) -> None:
        self._parts = index if isinstance(index, tuple) else (index,)

    def parts(self) -> list[Any]:
        return [_as_part(part) for part in self._parts]


@op(jit=False, name="getitem")
def _getitem(x: Tensor, subscript: Subscript) -> Array:
    parts = subscript.parts()
    sizes = _array_parts(x, parts, "getitem")
    if not sizes:
        return x[tuple(parts)]

    def read(x: Array, indices: dict[int, Array]) -> Array:
        return x.at[tuple(indices.get(i, part) for i, part in enumerate(parts))].get(mode="clip")

    indices = {i: jnp.asarray(parts[i]) for i in sizes}
    if not compiling():
        for i, size in sizes.items():
            indices[i], _ = check_index(indices[i], size, "getitem", from_end=True)
        return gathered(read, x, indices)
    valid: Any = np.True_
    for i, index in _in_layout_of_result(x, parts, indices).items():
        valid &= check_index(index, sizes[i], "getitem", from_end=True, kind=SubscriptBounds)[1]
    nearest = {i: jnp.clip(indices[i].astype(int), -n, n - 1) for i, n in sizes.items()}
    result = gathered(read, x, nearest)
    # The audit finds out-of-range reads by testing which entries of the result depend on `valid`.
    # `poison` only multiplies, which can leave an entry of 0 unchanged, so also subtract `invalid`.
    invalid = jnp.logical_not(valid).astype(result.dtype)
    return poison(result - invalid if is_inexact(x.dtype) else result ^ invalid, valid)


def _in_layout_of_result(x: Array, parts: list[Any], indices: dict[int, Array]) -> dict[int, Array]:
    """Reshapes the integer arrays of an index so that they broadcast against `x[index]`."""
    probe: list[Any] = []
    for i, part in enumerate(parts):
        if _is_mask(part) and part.ndim:
            probe += np.nonzero(np.asarray(part))
        else:
            probe.append(slice(None) if isinstance(part, slice) else indices.get(i, part))
    common = jnp.broadcast_shapes(*(np.shape(part) for part in probe if holds_positions(part)))
    probe = [0 if isinstance(part, int) else part for part in probe]
    layout = jax.eval_shape(lambda: jnp.zeros((1,) * x.ndim).at[tuple(probe)].get()).shape
    return {i: jnp.broadcast_to(index, common).reshape(layout) for i, index in indices.items()}


def checked_parts(x: Array, subscript: Subscript, name: str) -> tuple[list[Any], dict[int, Array]]:
    """Returns the parts of an index, and a mask of valid positions for each integer array in it.

    A position that is out of range is replaced with the length of its axis.
    """
    parts = subscript.parts()
    valid: dict[int, Array] = {}
    for i, size in _array_parts(x, parts, name).items():
        safe, valid[i] = check_index(jnp.asarray(parts[i]), size, name, from_end=True)
        parts[i] = jnp.where(valid[i], safe, size)
    return parts, valid


def _array_parts(x: Array, parts: list[Any], name: str) -> dict[int, int]:
    """Maps the place of each integer array in an index to the length of the axis that it indexes.

    It also checks the index's ints and masks, which can be done while tracing.
    """
    sizes = {}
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
            sizes[i] = x.shape[axis]
    return sizes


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
