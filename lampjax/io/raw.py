"""Tensor files with no header: row-major, little-endian, one byte to a bool."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from lampjax.core.convert import narrow, to_operand
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape, as_shape
from lampjax.core.storage import TensorLike, wrap
from lampjax.core.types import NumpyArray
from lampjax.io.files import Bytes, PathLike, as_path, bytes_of, copied, mapped, on_host, replacing
from lampjax.variable import Variable


def save_raw(path: PathLike, x: TensorLike) -> None:
    """Writes the elements of a tensor to a file with no header.

    The order is row-major and little-endian, and a bool is one byte. Saving is atomic: if it fails
    or is killed, an earlier file at the path stays whole.

    Args:
        path: The file to write. Its folder must exist.
        x: The tensor. An array keeps its dtype. A list or a number gets the dtype that
            `lj.Variable` would give it.

    Raises:
        TypeError: If `x` is being traced.
        OSError: If the file cannot be written.

    Examples:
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


def load_raw(path: PathLike, dtype: DTypeLike, shape: int | Sequence[int]) -> Variable:
    """Reads into memory a file with no header, such as [`save_raw`][lj.io.save_raw] writes.

    Outside JAX's x64 mode, 64-bit elements become 32-bit.

    Args:
        path: The file to read.
        dtype: The dtype of the elements, with an explicit width, such as `"float32"` or `"uint16"`.
        shape: The shape of the tensor, which must cover the whole file. One length may be -1, for
            whatever fits.

    Returns:
        The tensor.

    Raises:
        ShapeError: If the size of the file does not fit the shape and the dtype.
        ValueError: If a 64-bit integer does not fit in 32 bits, or a float would overflow or change
            from a whole number.

    Examples:
        >>> path = getfixture("tmp_path") / "x.bin"
        >>> lj.io.save_raw(path, np.zeros(6, "float32"))
        >>> lj.io.load_raw(path, "float32", (-1, 2)).shape
        (3, 2)
    """
    path = as_path(path)
    return _variable(mapped(path), dtype, shape, f"load_raw: {path}")


def from_bytes(
    data: bytes | bytearray | memoryview, dtype: DTypeLike, shape: int | Sequence[int]
) -> Variable:
    """Reads a tensor from bytes in memory, as [`load_raw`][lj.io.load_raw] does from a file.

    Args:
        data: The elements, in row-major, little-endian order. A bool is one byte, and any byte but
            0 is true.
        dtype: The dtype of the elements, with an explicit width, such as `"float32"` or `"uint16"`.
        shape: The shape of the tensor, which must cover all the bytes. One length may be -1, for
            whatever fits.

    Returns:
        The tensor, as a copy of the bytes.

    Raises:
        ShapeError: If the number of bytes does not fit the shape and the dtype.

    Examples:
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
    dtype: DTypeLike,
    shape: int | Sequence[int],
    *,
    offset: int = 0,
    strides: Sequence[int] | None = None,
) -> NumpyArray:
    """Maps a file with no header into memory, without reading it.

    Only the pages that are touched are read, so the file may be larger than memory. Ops and
    [`Batches`][lj.data.Batches] take the result as it is. Another program must not shorten the file
    while it is mapped.

    Args:
        path: The file to map.
        dtype: The dtype of the elements, with an explicit width, such as `"float32"` or `"uint16"`.
        shape: The shape of the view. Without `offset` and `strides`, it must cover the whole file.
            Without `strides`, one length may be -1, for whatever fits.
        offset: The number of elements to skip at the start of the file.
        strides: For each axis, the number of elements between neighbours, so that `out[i, j]` is
            the element `offset + i * strides[0] + j * strides[1]`. Rows may overlap. The default is
            row-major order.

    Returns:
        A read-only NumPy array.

    Raises:
        ShapeError: If the size of the file does not fit the shape and the dtype.
        ValueError: If the view would reach outside the file.

    Examples:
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


def _variable(data: Bytes, dtype: DTypeLike, shape: int | Sequence[int], place: str) -> Variable:
    view = _whole(data, _file_dtype(dtype, place), as_shape(shape), place)
    try:
        return wrap(jax.device_put(narrow(copied(view))))
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _file_dtype(dtype: DTypeLike, place: str) -> np.dtype[Any]:
    if dtype is None or dtype is float or dtype is int or dtype is complex:
        raise TypeError(f'{place} needs a dtype with a width, such as "float32", not {dtype}.')
    try:
        found = jnp.dtype(dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind == "m" or not (found.kind == "b" or jnp.issubdtype(found, jnp.number)):
        raise TypeError(f"{place} cannot be read as {dtype!r}. Name a number type or bool.")
    return found


def _whole(data: Bytes, dtype: np.dtype[Any], shape: Shape, place: str) -> NumpyArray:
    """Views all of `data` as a row-major array. `place` names the data in errors."""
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
