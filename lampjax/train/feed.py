"""Any source of batches as chunks: runs of batches of one shape, stacked for one compiled call."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from lampjax.core.convert import narrow, to_numpy
from lampjax.data import Batches
from lampjax.data.epochs import Epochs, Rows
from lampjax.train.background import Background

_CHUNK_BYTES = 32 * 2**20
MOST_STEPS = 1024
_ALIGNMENT = 64  # What XLA needs to use host memory without a copy.

Buffers = list[npt.NDArray[Any]]


def _is_tensor(x: Any) -> bool:
    return isinstance(x, list) and all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(x))


def as_batch(batch: Any) -> tuple[Any, ...]:
    """The arguments of one step, with all data in them as checked arrays."""
    return jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else narrow(to_numpy(x)),
        tuple(batch),
        is_leaf=_is_tensor,
    )


def _on_host(batch: Any) -> tuple[Buffers, Any]:
    if isinstance(batch, Mapping):
        batch = (dict(batch),)
    if not isinstance(batch, tuple | list):
        raise TypeError(
            f"a batch is a tuple of the loss's arguments, but got {type(batch).__name__}. "
            "To train on arrays, pass lj.data.Batches((x, y), size=...), or [(x, y)] for one batch."
        )
    leaves, structure = jax.tree.flatten(tuple(batch), is_leaf=_is_tensor)
    return [narrow(to_numpy(leaf)) for leaf in leaves], structure


def _signature(leaves: Buffers, structure: Any) -> Any:
    return structure, [(x.shape, x.dtype) for x in leaves]


@dataclasses.dataclass
class Chunk:
    """`count` batches, at the front of buffers whose length depends on the batch's shape alone."""

    structure: Any
    buffers: Buffers
    count: int = 0
    #: Which examples of the data set each batch holds, where that is known.
    rows: Rows | None = None
    #: The buffers on the devices, once they have been sent there.
    arrays: list[jax.Array] | None = None

    @staticmethod
    def empty(structure: Any, shapes: list[tuple[tuple[int, ...], Any]]) -> "Chunk":
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)
        capacity = max(1, min(MOST_STEPS, _CHUNK_BYTES // max(1, size)))
        return Chunk(structure, [_aligned((capacity, *shape), dtype) for shape, dtype in shapes])

    @property
    def capacity(self) -> int:
        return len(self.buffers[0]) if self.buffers else MOST_STEPS

    def batch(self, i: int) -> tuple[Any, ...]:
        return self.structure.unflatten([buffer[i, ...] for buffer in self.buffers])

    def only(self, i: int) -> "Chunk":
        """Batch `i` as a chunk of its own."""
        one = Chunk.empty(*_signature([buffer[i, ...] for buffer in self.buffers], self.structure))
        for target, buffer in zip(one.buffers, self.buffers, strict=True):
            target[0] = buffer[i]
        one.count, one.rows = 1, None if self.rows is None else self.rows[i : i + 1]
        return one

    def __str__(self) -> str:
        shapes = ", ".join(f"{x.dtype}{x.shape[1:]}" for x in self.buffers)
        return f"{self.count} batches of {shapes}"


def _aligned(shape: tuple[int, ...], dtype: Any) -> npt.NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


class Feed:
    """Reads `source` one epoch after another, from any position, on a thread of its own."""

    def __init__(self, source: Iterable[Any], name: str = "batches") -> None:
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise TypeError(f"{name} must be iterable, but got {type(source).__name__}.")
        self.source, self.name = source, name
        self.one_shot = isinstance(source, Iterator)
        self.length = _length(source)
        self._taken = 0
        self._held: tuple[Buffers, Any] | None = None
        self._background, self._closed = Background(), False

    def close(self) -> None:
        """Ends the thread, after the batch that it is reading."""
        self._closed = True
        self._background.close()

    def describe(self) -> str:
        if isinstance(self.source, Epochs):
            return f"{self.source.examples} examples in batches of {self.source.size}"
        return "an unknown number of batches" if self.length is None else f"{self.length} batches"

    def seek(self, epoch: int, position: int) -> None:
        """Goes to a batch of an epoch. A one-shot iterator stays where it is; see `skip_to`."""
        self._position = position
        if isinstance(self.source, Epochs):
            self._order, self._cuts = self.source.plan(epoch)
        elif self.one_shot:
            self._batches = iter(self.source)
        else:
            lazy = itertools.chain(self.source)  # So that the reading thread calls its __iter__.
            self._batches, self._held = itertools.islice(lazy, position, None), None

    def skip_to(self, taken: int) -> None:
        """Passes over batches of a one-shot iterator until so many are gone since the start."""
        while self.one_shot and self._taken < taken and self.ask(1).result():
            pass

    def ask(self, most: int, then: Callable[[Chunk], object] = id) -> Future[Chunk | None]:
        """Starts `take(most)` on the reading thread, which passes the chunk to `then`."""

        def job() -> Chunk | None:
            try:
                chunk = self.take(most)
            except Exception as error:
                if "thread" in str(error).lower():
                    error.add_note(
                        f"lampjax reads {self.name} on a thread of its own. Open a connection that "
                        "is bound to one thread inside the loader's __iter__, or the generator."
                    )
                raise
            if chunk is not None:
                then(chunk)
            return chunk

        return self._background.submit(job)

    def take(self, most: int) -> Chunk | None:
        """Up to `most` further batches of this epoch, or None at its end."""
        source = self.source
        chunk = self._gather(source, most) if isinstance(source, Batches) else self._stack(most)
        if chunk is not None:
            self._taken += chunk.count
        return chunk

    def _gather(self, source: Batches, most: int) -> Chunk | None:
        """The fast path: one gather for each field fills the whole chunk."""
        cuts = self._cuts[self._position : self._position + most + 1]
        if len(cuts) < 2:
            return None
        size = int(cuts[1] - cuts[0])
        shapes = [((size, *x.shape[1:]), narrow(x[:0]).dtype) for x in source.arrays]
        chunk = Chunk.empty(source.structure, shapes)
        chunk.count = min(chunk.capacity, len(cuts) - 1)
        if cuts[chunk.count] - cuts[0] != chunk.count * size:  # The last batch has another size.
            chunk.count -= 1
        rows = self._order[cuts[0] : cuts[chunk.count]]
        targets = [x[: chunk.count].reshape(len(rows), *x.shape[2:]) for x in chunk.buffers]
        source.take_into(rows, targets)
        chunk.rows = rows.reshape(chunk.count, size)
        self._position += chunk.count
        return chunk

    def _stack(self, most: int) -> Chunk | None:
        chunk, signature, rows = None, None, []
        while chunk is None or (chunk.count < min(most, chunk.capacity) and not self._closed):
            batch = self._held = self._held or self._next()
            if batch is None or (chunk is not None and _signature(*batch) != signature):
                break
            if chunk is None:
                signature = _signature(*batch)
                chunk = Chunk.empty(*signature)
            for buffer, leaf in zip(chunk.buffers, batch[0], strict=True):
                buffer[chunk.count] = leaf
            rows.append(self._rows())
            chunk.count, self._held, self._position = chunk.count + 1, None, self._position + 1
        if chunk is not None and isinstance(self.source, Epochs):
            chunk.rows = np.array(rows)
        return chunk

    def _rows(self) -> Any:
        if not isinstance(self.source, Epochs):
            return None
        return self._order[self._cuts[self._position] : self._cuts[self._position + 1]]

    def _next(self) -> tuple[Buffers, Any] | None:
        if isinstance(self.source, Epochs):
            done = self._position >= len(self.source)
            return None if done else _on_host(self.source.take(self._rows()))
        return next(map(_on_host, self._batches), None)

    def empty_error(self, again: bool) -> ValueError:
        if again:
            return ValueError(
                f"{self.name} is empty the second time through: an iterator or generator runs only "
                "once. Pass a list, lj.data.Batches, or an object whose __iter__ starts afresh."
            )
        return ValueError(f"{self.name} is empty.")


def _length(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # A loader over a stream has a __len__ that refuses.
        return None
