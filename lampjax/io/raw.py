"""Tensor files with no header: row-major, little-endian, one byte to a bool."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from lampjax.core.convert import narrow, to_operand
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape, as_shape
from lampjax.core.storage import TensorLike, wrap
from lampjax.io.files import Bytes, PathLike, as_path, bytes_of, copied, mapped, on_host, replacing
from lampjax.variable import Variable


def save_raw(path: PathLike, x: TensorLike) -> None:
    """Writes the numbers of `x` and nothing else. If it fails, an earlier file stays whole.

    An array keeps its dtype. A list or a number gets the one that `lj.Variable` would give it.

    >>> path = getfixture("tmp_path") / "ids.bin"
    >>> lj.io.save_raw(path, np.array([1, 258], "int16"))
    >>> path.read_bytes().hex(" ")
    '01 00 02 01'
    """
    target = as_path(path)
    if not hasattr(x, "__array__"):
        x = Variable(to_operand(x))
    array = on_host(x, "save_raw's tensor")
    with replacing(target) as scratch:
        scratch.write_bytes(bytes_of(array).data)


def load_raw(path: PathLike, dtype: Any, shape: int | Sequence[int]) -> Variable:
    """The tensor that `save_raw` wrote. One length of `shape` may be -1, for whatever fits.

    >>> path = getfixture("tmp_path") / "x.bin"
    >>> lj.io.save_raw(path, np.zeros(6, "float32"))
    >>> lj.io.load_raw(path, "float32", (-1, 2)).shape
    (3, 2)
    """
    path = as_path(path)
    return _variable(mapped(path), dtype, shape, f"load_raw: {path}")


def from_bytes(
    data: bytes | bytearray | memoryview, dtype: Any, shape: int | Sequence[int]
) -> Variable:
    """`load_raw` for bytes in memory.

    >>> lj.io.from_bytes(bytes([0, 1, 7]), "bool", -1)
    Variable([False,  True,  True], dtype=bool)
    """
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"from_bytes takes bytes but got {type(data).__name__}.") from None
    return _variable(np.frombuffer(view.tobytes(), np.uint8), dtype, shape, "from_bytes: the data")


def load_mapped(
    path: PathLike,
    dtype: Any,
    shape: int | Sequence[int],
    *,
    offset: int = 0,
    strides: Sequence[int] | None = None,
) -> npt.NDArray[Any]:
    """A read-only NumPy view of a raw file, which may be larger than memory.

    out[i, j, ...] is the file's element number offset + i·strides[0] + j·strides[1] + ...
    Without `strides` the order is row-major, and one length may be -1. Without either option,
    `shape` must cover the whole file.

    >>> path = getfixture("tmp_path") / "tokens.bin"
    >>> lj.io.save_raw(path, np.arange(5, dtype="uint16"))
    >>> lj.io.load_mapped(path, "uint16", (2, 3), offset=1, strides=(1, 1))
    array([[1, 2, 3],
           [2, 3, 4]], dtype=uint16)
    """
    path = as_path(path)
    data, place = mapped(path), f"load_mapped: {path}"
    dtype, shape, offset = _file_dtype(dtype, place), as_shape(shape), operator.index(offset)
    size = dtype.itemsize
    if not 0 <= offset * size <= data.size:
        raise ValueError(
            f"{place} holds {data.size // size} elements of {dtype}, so offset {offset} is outside."
        )
    if strides is None and (offset == 0 or -1 in shape):
        return _whole(
            data[offset * size :], dtype, shape, place + " past the offset" * (offset > 0)
        )
    if strides is None:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = as_shape(strides)
    if len(strides) != len(shape) or any(length < 0 for length in shape):
        raise ShapeError(
            f"{place} needs one stride for each axis and no negative length, but got shape "
            f"{shape} and strides {strides}."
        )
    if 0 in shape:
        return _whole(data[:0], dtype, shape, place)
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    first = offset + sum(min(reach, 0) for reach in reaches)
    last = offset + sum(max(reach, 0) for reach in reaches)
    if first < 0 or (last + 1) * size > data.size:
        raise ValueError(
            f"{place} holds {data.size // size} elements of {dtype} ({data.size} bytes), but shape "
            f"{shape} with offset {offset} and strides {strides} reaches elements {first} to "
            f"{last} ({(last + 1) * size} bytes)."
        )
    return np.ndarray(shape, dtype, data, offset * size, [stride * size for stride in strides])


def _variable(data: Bytes, dtype: Any, shape: int | Sequence[int], place: str) -> Variable:
    view = _whole(data, _file_dtype(dtype, place), as_shape(shape), place)
    try:
        return wrap(jax.device_put(narrow(copied(view))))
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _file_dtype(dtype: Any, place: str) -> np.dtype[Any]:
    if dtype is None or dtype is float or dtype is int or dtype is complex:
        raise TypeError(f'{place} needs a dtype with a width, such as "float32", not {dtype}.')
    try:
        found = jnp.dtype(dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind == "m" or not (found.kind == "b" or jnp.issubdtype(found, jnp.number)):
        raise TypeError(f"{place} cannot be read as {dtype!r}. Name a number type or bool.")
    return found


def _whole(data: Bytes, dtype: np.dtype[Any], shape: Shape, place: str) -> npt.NDArray[Any]:
    """All of `data` as a row-major array."""
    needed = math.prod(length for length in shape if length != -1) * dtype.itemsize
    if any(length < -1 for length in shape) or shape.count(-1) > (needed > 0):
        raise ShapeError(
            f"{place} cannot have shape {shape}. One length may be -1, if no other is 0 or less."
        )
    if data.size % needed if -1 in shape else data.size != needed:
        raise ShapeError(
            f"{place} holds {data.size} bytes, but shape {shape} of {dtype} takes "
            f"{'a multiple of ' * (-1 in shape)}{needed} bytes. Check the dtype and the shape, and "
            "that the data is complete."
        )
    return data.view(dtype).reshape(shape)
