"""Any source of batches, read an epoch at a time as chunks."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from lampjax.core.convert import narrow
from lampjax.data import Batches
from lampjax.data.epochs import Epochs, Rows
from lampjax.data.fields import Columns, check_columns
from lampjax.train.loop.chunks import Chunk, HostBatch
from lampjax.train.processes import Processes
from lampjax.train.programs import Signature


def length_of(batches: object) -> int | None:
    with contextlib.suppress(TypeError):  # A loader over a stream has a __len__ that refuses.
        return len(batches) if isinstance(batches, Sized) else None
    return None


class Source:
    """`columns` are those of the tables seen so far, which this one's must not contradict."""

    def __init__(self, batches: Iterable[Any], name: str, columns: Columns) -> None:
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise TypeError(f"{name} must be iterable, but got {type(batches).__name__}.")
        self.batches, self.name, self._columns = batches, name, columns
        self.one_shot = isinstance(batches, Iterator)
        #: Whether it can be read at will, and then gives the same again.
        self.in_memory = isinstance(batches, Epochs | list | tuple)
        self.is_padded = isinstance(batches, Epochs) and batches.is_padded
        self.length, self._told = length_of(batches), -1
        if isinstance(batches, Epochs):
            check_columns(columns, batches.columns, name)

    def describe(self) -> str:
        if isinstance(self.batches, Epochs):
            return f"{self.batches.examples} examples in batches of {self.batches.size}"
        return "an unknown number of batches" if self.length is None else f"{self.length} batches"

    def join(self, processes: Processes) -> None:
        """Agrees with the other processes on its length, and on the shapes of its batches."""
        processes.agree(f"the length of {self.name}", self.describe())
        if isinstance(self.batches, Epochs) and processes.count > 1:
            processes.agree(
                f"whether to shuffle {self.name}", self.is_padded and self.batches.shuffle
            )
            self.batches = self.batches.among(processes.gather)

    def empty_error(self, again: bool) -> ValueError:
        if again:
            return ValueError(
                f"{self.name} is empty the second time through: an iterator or generator runs only "
                "once. Pass a list, lj.data.Batches, or an object whose __iter__ starts afresh."
            )
        return ValueError(f"{self.name} is empty.")

    def parts(self) -> list[Any]:
        """The loader, and what a DataLoader holds that decides its order."""
        loader = self.batches
        batcher = getattr(loader, "batch_sampler", None)
        inner = [
            getattr(x, name, None) for x in (loader, batcher) for name in ("sampler", "dataset")
        ]
        return [*{id(x): x for x in (loader, batcher, *inner) if x is not None}.values()]

    def told_epochs(self) -> list[Any]:
        return [part for part in self.parts() if callable(getattr(part, "set_epoch", None))]

    def tell(self, epoch: int) -> None:
        if epoch != self._told:
            for part in self.told_epochs():
                part.set_epoch(epoch)
            self._told = epoch

    def start(self, epoch: int, position: int) -> None:
        """Goes to a batch of an epoch. A one-shot iterator stays where it is."""
        self._position = position
        batches: Iterable[Any] = self.batches
        if isinstance(self.batches, Epochs):
            # Nothing here refers back to this object, whose order is freed as soon as it is.
            order, cuts = self._order, self._cuts = self.batches.plan(epoch)
            rows = (order[start:stop] for start, stop in itertools.pairwise(cuts[position:]))
            batches = self.batches.take_each(rows)
        elif not self.one_shot:
            # Lazily, so that the reading thread calls its __iter__.
            batches = itertools.islice(itertools.chain(batches), position, None)
        self._iterator = iter(batches)

    @property
    def has_only_its_end(self) -> bool:
        """Whether the epoch is known to have no further batch."""
        return self.in_memory and self._position == self.length

    def _rows(self, position: int) -> Rows:
        return self._order[self._cuts[position] : self._cuts[position + 1]]

    def read(
        self, most: int, enough: Callable[[], bool], capacity: Callable[[Signature], int]
    ) -> Iterator[Chunk | None]:
        """Up to `most` further batches, or fewer once that is `enough`. None ends the epoch."""
        if isinstance(self.batches, Batches) and not self.is_padded:
            yield self._gather(self.batches, most, capacity)
            return
        chunk = None
        try:
            while chunk is None or (
                chunk.count < min(most, capacity(chunk.signature)) and not enough()
            ):
                batch = next(map(self.converted, self._iterator), None)
                if batch is None:
                    break
                if chunk is not None and batch.signature != chunk.signature:
                    yield chunk
                    chunk, most = None, 1
                chunk = chunk or Chunk.empty(batch.signature, capacity(batch.signature))
                chunk = self._appended(chunk, batch)
        finally:  # What was read before a loader's error is good.
            if chunk is not None:
                yield chunk
        if batch is None:
            yield None

    def converted(self, given: object) -> HostBatch:
        batch = HostBatch.of(given)
        check_columns(self._columns, batch.columns, self.name)
        return batch

    def _appended(self, chunk: Chunk, batch: HostBatch) -> Chunk:
        chunk.append(batch)
        if isinstance(self.batches, Epochs):
            chunk.rows = [*(chunk.rows or []), self._rows(self._position)]
        self._position += 1
        return chunk

    def _gather(
        self, batches: Batches, most: int, capacity: Callable[[Signature], int]
    ) -> Chunk | None:
        """The fast path: one gather for each field fills the whole chunk."""
        cuts = self._cuts[self._position : self._position + most + 1]
        if len(cuts) < 2:
            return None
        size = int(cuts[1] - cuts[0])
        arrays = tuple(((size, *x.shape[1:]), narrow(x[:0]).dtype) for x in batches.arrays)
        signature = Signature(batches.structure, arrays)
        chunk = Chunk.empty(signature, capacity(signature))
        count = min(capacity(signature), len(cuts) - 1)
        if cuts[count] - cuts[0] != count * size:  # The last batch has another size.
            count -= 1
        rows = self._order[cuts[0] : cuts[count]]
        batches.take_into(rows, [x[:count].reshape(len(rows), *x.shape[2:]) for x in chunk.buffers])
        chunk.stop, chunk.rows = count, rows.reshape(count, size)
        self._position += count
        return chunk
