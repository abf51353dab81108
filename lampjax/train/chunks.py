"""Chunks: consecutive batches of the same shapes, stacked for one compiled call."""

import dataclasses
import math
import mmap
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from lampjax.core.convert import narrow, to_numpy
from lampjax.core.shapes import Shape
from lampjax.core.types import NumpyArray, PyTree
from lampjax.data.epochs import Rows
from lampjax.data.fields import Columns, check_aligned, columns_of, naming, with_dicts
from lampjax.train.placement import Placement
from lampjax.train.step.measures import Batch

MOST_STEPS = 1024


class BatchSignature(NamedTuple):
    """The tree structure of a batch, and the shapes and dtypes of this process's arrays."""

    structure: Any
    arrays: tuple[tuple[Shape, np.dtype[Any]], ...]

    @staticmethod
    def of(batch: PyTree) -> "BatchSignature":
        leaves, structure = jax.tree.flatten(batch)
        return BatchSignature(structure, tuple((x.shape, x.dtype) for x in leaves))

    def global_batch(self, placement: Placement) -> Batch:
        """The shapes of the global batch, which joins the batches of all the processes."""
        return self.structure.unflatten(
            jax.ShapeDtypeStruct(placement.global_shape(shape), dtype)
            for shape, dtype in self.arrays
        )

    def __str__(self) -> str:
        return ", ".join(f"{dtype}{shape}" for shape, dtype in self.arrays)


def _is_tensor(x: object) -> bool:
    return isinstance(x, list) and all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(x))


def _fields(batch: object) -> tuple[list[Any], Any]:
    """Flattens a batch. A nested list of numbers counts as one array."""
    if isinstance(batch, Mapping):
        batch = (batch,)
    if not isinstance(batch, tuple | list):
        raise TypeError(
            f"a batch is a tuple of the loss's arguments, but got {type(batch).__name__}. "
            "For one argument, give (x,). To train on arrays, pass lj.data.Batches((x, y), "
            "size=...), or [(x, y)] for one batch."
        )
    fields, structure = jax.tree.flatten(with_dicts(tuple(batch)), is_leaf=_is_tensor)
    check_aligned(fields)
    return fields, structure


def as_batch(batch: object) -> Batch:
    """Validates one step's arguments, and converts the data in them to arrays."""
    fields, structure = _fields(batch)
    with naming(fields, structure):
        return structure.unflatten(
            x if isinstance(x, jax.Array | jax.ShapeDtypeStruct) else narrow(to_numpy(x))
            for x in fields
        )


class HostBatch(NamedTuple):
    """One batch as a flat list of NumPy arrays."""

    arrays: list[NumpyArray]
    signature: BatchSignature
    columns: Columns

    @staticmethod
    def of(batch: object) -> "HostBatch":
        fields, structure = _fields(batch)
        with naming(fields, structure):
            arrays = [narrow(to_numpy(field)) for field in fields]
        signature = BatchSignature(structure, tuple((x.shape, x.dtype) for x in arrays))
        return HostBatch(arrays, signature, columns_of(fields))


@dataclasses.dataclass
class Chunk:
    """The batches at indices `start` to `stop` of some stacked buffers.

    The length of the buffers depends only on the batches' shapes, and not on how many batches they
    hold. So one compiled program serves all the chunks with the same signature.
    """

    signature: BatchSignature
    buffers: list[NumpyArray]
    start: int = 0
    stop: int = 0
    #: For each batch in the buffers, the indices of its examples in the data set, if known.
    rows: list[Rows] | Rows | None = None
    #: The buffers on the devices, once they have been sent there.
    placed: list[jax.Array] | None = None

    @staticmethod
    def empty(signature: BatchSignature, length: int) -> "Chunk":
        buffers = [_mapped((length, *shape), dtype) for shape, dtype in signature.arrays]
        return Chunk(signature, buffers)

    @property
    def count(self) -> int:
        return self.stop - self.start

    def append(self, batch: HostBatch) -> None:
        for buffer, array in zip(self.buffers, batch.arrays, strict=True):
            buffer[self.stop] = array
        self.stop += 1

    def split(self, count: int) -> tuple["Chunk", "Chunk"]:
        """The first `count` batches and the rest, as two chunks that share the same buffers."""
        cut = min(self.start + count, self.stop)
        return dataclasses.replace(self, stop=cut), dataclasses.replace(self, start=cut)

    def arrays_at(self, index: int) -> list[NumpyArray]:
        return [x[self.start + index, ...] for x in self.buffers]

    def first_batch(self) -> Batch:
        return self.signature.structure.unflatten(self.arrays_at(0))

    def first_rows(self) -> Rows | None:
        return None if self.rows is None else self.rows[self.start]

    def __str__(self) -> str:
        return f"{self.count} batches of {self.signature}"


def capacity(signature: BatchSignature, is_copied: bool) -> int:
    """How many batches with this signature a chunk has room for.

    A chunk that `is_copied` to the devices is smaller, since its unused part is copied too.
    """
    steps, room = (32, 8 * 2**20) if is_copied else (MOST_STEPS, 32 * 2**20)
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in signature.arrays)
    return max(1, min(steps, room // max(1, size)))


def _mapped(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NumpyArray:
    """An empty array in memory from `mmap`.

    Mapped memory is page-aligned, so XLA uses it without a copy. It also returns to the operating
    system when freed, whereas memory from malloc would stay in the reading thread's arena.
    """
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(1, count * dtype.itemsize), access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype, count).reshape(shape)
