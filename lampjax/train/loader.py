"""Reads any source of batches on another thread, as chunks that are ready for the devices."""

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, wait
from typing import Any

from lampjax.core.convert import narrow
from lampjax.core.types import PyTree
from lampjax.data import Batches
from lampjax.data.epochs import Epochs
from lampjax.data.fields import Columns, check_columns
from lampjax.train import global_rng
from lampjax.train.background import BackgroundThread
from lampjax.train.chunks import BatchSignature, Chunk, HostBatch, capacity
from lampjax.train.placement import Placement

#: Stop filling a chunk after this many seconds, so that training can go ahead with the batches that
#: a slow source has given so far.
_LONGEST_READ_SECONDS = 1.0
_END = object()


def length_of(batches: object) -> int | None:
    with contextlib.suppress(TypeError):  # A DataLoader over a stream has a `__len__` that raises.
        return len(batches) if isinstance(batches, Sized) else None
    return None


class Loader:
    """A queue of the next chunks in an epoch of `batches`.

    `name` is what error messages call the batches. `columns` has the column names of the data
    frames seen so far, which these batches must match. `unread` has chunks that an earlier call
    read from the same iterator and did not use.
    """

    def __init__(
        self,
        batches: Iterable[PyTree],
        name: str,
        placement: Placement,
        columns: Columns,
        unread: Iterable[Chunk] = (),
        sends_to_devices: bool = True,
    ) -> None:
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise TypeError(f"{name} must be iterable, but got {type(batches).__name__}.")
        self.batches, self.name, self.placement = batches, name, placement
        self.length = length_of(batches)
        self.is_one_shot = isinstance(batches, Iterator)
        #: Whether the source allows random access, and gives the same batches every time.
        self.is_in_memory = isinstance(batches, Epochs | list | tuple)
        self.is_padded = isinstance(batches, Epochs) and batches.is_padded
        #: Whether the source has been seen to draw from a global random generator.
        self.uses_global_rng = False
        #: A hook that the reading thread calls before reading each batch. It receives the batch's
        #: position in the epoch, and whether the thread was idle until now.
        self.before_batch: Callable[[int, bool], None] | None = None
        self.epoch = self._announced_epoch = self._planned_epoch = -1
        #: The position in the epoch of the next batch that the source will give.
        self.position = 0
        self._columns, self._sends, self._processes = columns, sends_to_devices, placement.processes
        #: The queue. An item is a chunk, None for the end of the epoch, or the source's exception.
        self._ready: collections.deque[Chunk | BaseException | None] = collections.deque(unread)
        self._reading: Future[None] | None = None
        self._thread = BackgroundThread("lampjax-reader")
        self._processes.check_same(f"the length of {name}", self.describe())
        if isinstance(batches, Epochs):
            check_columns(columns, batches.columns, name)
            if self._processes.count > 1:
                shuffles = self.is_padded and batches.shuffle
                self._processes.check_same(f"whether to shuffle {name}", shuffles)
                self.batches = batches.among(self._processes.gather)

    def describe(self) -> str:
        if isinstance(self.batches, Epochs):
            return f"{self.batches.examples} examples in batches of {self.batches.size}"
        return "an unknown number of batches" if self.length is None else f"{self.length} batches"

    def empty_error(self, again: bool) -> ValueError:
        if again:
            return ValueError(
                f"{self.name} is empty the second time through: an iterator or generator runs only "
                "once. Pass a list, lj.data.Batches, or an object whose __iter__ starts afresh."
            )
        return ValueError(f"{self.name} is empty.")

    def parts(self) -> list[Any]:
        """The source and, for a DataLoader, the samplers and the dataset that decide its order."""
        batcher = getattr(self.batches, "batch_sampler", None)
        outer = (self.batches, batcher)
        inner = [getattr(x, name, None) for x in outer for name in ("sampler", "dataset")]
        return [*{id(x): x for x in (*outer, *inner) if x is not None}.values()]

    # Seeking

    def begin_epoch(self, epoch: int, position: int = 0) -> None:
        """`seek` for training data. For a new epoch, it calls the source's `set_epoch` first."""
        self._wait()
        if epoch != self._announced_epoch:
            self.set_epoch(epoch)
        self.seek(epoch, position)

    def first_signature(
        self, epoch: int, position: int, batches_to_read: int = 1
    ) -> BatchSignature:
        """The signature of the next batch, after beginning `epoch` if the loader is in another."""
        if self.epoch != epoch:
            self.begin_epoch(epoch, position)
        if (chunk := self.peek(batches_to_read)) is None:
            raise self.empty_error(again=position > 0)
        return chunk.signature

    def set_epoch(self, epoch: int) -> None:
        self._announced_epoch = epoch
        for part in self.parts():
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def seek(self, epoch: int, position: int = 0, source_position: int = 0) -> None:
        """Starts a new iteration of the source, whose first batch to be queued is at `position`.

        `source_position` is the position of the batch that the source itself will give first, which
        is not 0 after a `load_state_dict`. Chunks already read from a one-shot iterator stay in the
        queue.
        """
        self._wait()
        unread = self.unread()
        self._ready = collections.deque(unread)
        self.epoch, self._skip_until, self._is_at_start = epoch, position, True
        self.position = source_position + sum(chunk.count for chunk in unread)
        if isinstance(self.batches, Epochs):
            if self._planned_epoch != epoch:
                self._planned_epoch, (self._order, self._cuts) = epoch, self.batches.plan(epoch)
            order, self.position = self._order, position
            rows = (order[i:j] for i, j in itertools.pairwise(self._cuts[position:]))
            self._iterator = iter(self.batches.take_each(rows))
        elif isinstance(self.batches, list | tuple):
            self._iterator, self.position = itertools.islice(self.batches, position, None), position
        else:  # A chain is lazy, so the source's `__iter__` runs on the reading thread.
            self._iterator = itertools.chain(self.batches)

    def forget_epoch(self) -> None:
        """Makes the next `begin_epoch` start anew, whichever epoch that is."""
        self.epoch = self._announced_epoch = -1

    def drop_iterator(self) -> None:
        """Releases the source's iterator and empties the queue. Call `seek` to read again."""
        self._wait()
        self._ready.clear()
        self._iterator = iter(())

    def skip_to(self, position: int) -> None:
        """Reads and discards batches until the next one is at `position` in the epoch."""
        self._wait()
        self._skip_until = position
        behind = (
            position - self.position + sum(x.count for x in self._ready if isinstance(x, Chunk))
        )
        while behind > 0 and self._ready and isinstance(self._ready[0], Chunk):
            behind -= self.take(behind).count
        self._thread.submit(self._skip).result()

    # The queue

    def prefetch(self, most: int) -> None:
        """Starts filling the queue to `most` batches, unless it is already more than half full."""
        if self._reading is not None and not self._reading.done():
            return
        chunks = [x for x in self._ready if isinstance(x, Chunk)]
        is_all_read = self.is_in_memory and self.position == self.length
        has_ended = is_all_read or len(chunks) < len(self._ready) or self._thread.is_closed
        ready = sum(chunk.count for chunk in chunks)
        if most and ready <= most // 2 and not has_ended:
            self._reading = self._thread.submit(lambda: self._read(most - ready))

    def peek(self, most: int = 1) -> Chunk | None:
        """The next chunk, which stays in the queue, or None at the end of the epoch."""
        with self._processes.failing_together():
            if not self._ready or self._processes.count > 1:
                self._wait()
            if self.is_in_memory and not self._ready:
                self._read(most)  # Handing this to the reading thread and waiting would be slower.
            elif not self._ready:
                self.prefetch(most)
                self._wait()
            if isinstance(chunk := self._ready[0], BaseException):
                raise chunk
        self._processes.check_same(f"what comes next in {self.name}", chunk or "nothing more")
        return chunk and self._on_devices(chunk)

    def take(self, most: int) -> Chunk:
        """Removes and returns up to `most` batches of the chunk that `peek` gave."""
        chunk = self._ready.popleft()
        assert isinstance(chunk, Chunk)
        taken, rest = chunk.split(most)
        self.put_back([rest])
        return taken

    def put_back(self, chunks: list[Chunk]) -> None:
        """Returns chunks to the front of the queue."""
        self._ready.extendleft(chunk for chunk in reversed(chunks) if chunk.count)

    def first_batches(self, count: int) -> list[Chunk]:
        """The next `count` batches or fewer, each as a chunk of its own. They stay in the queue."""
        chunks: list[Chunk] = []
        while len(chunks) < count and self.peek():
            chunks.append(self.take(1))
        self.put_back(chunks)
        return chunks

    def unread(self) -> list[Chunk]:
        """The queued chunks, if the source is a one-shot iterator that cannot give them again."""
        ready = tuple(self._ready) if self.is_one_shot else ()
        return [chunk for chunk in ready if isinstance(chunk, Chunk)]

    def is_slow(self) -> bool:
        """Whether no batch becomes ready within a short wait.

        It is always False with several processes, which must all make the same decisions.
        """
        reading = self._reading if self._processes.count == 1 and not self._ready else None
        return reading is not None and not wait([reading], timeout=0.1).done

    @property
    def is_idle(self) -> bool:
        """Whether nothing has been read ahead, so the source is just after the last batch taken."""
        return (self._reading is None or self._reading.done()) and not any(tuple(self._ready))

    def close(self) -> None:
        """Ends the reading thread, after the thread has finished its current batch."""
        self.before_batch = None
        self._thread.close()

    def _wait(self) -> None:
        if self._reading is not None:
            self._reading.result()

    # Reading

    def _read(self, most: int) -> None:
        try:
            is_plain = isinstance(self.batches, Batches) and not self.is_padded
            for chunk in self._gathered(most) if is_plain else self._stacked(most):
                # With several processes, transfers must start in the same order everywhere, so
                # `peek` starts them on the main thread.
                sends_now = chunk is not None and self._processes.count == 1
                self._ready.append(self._on_devices(chunk) if chunk and sends_now else chunk)
        except BaseException as error:
            if "thread" in str(error).lower():
                error.add_note(
                    f"lampjax reads {self.name} on a thread of its own. Open a connection that is "
                    "bound to one thread inside the loader's __iter__, or the generator."
                )
            self._ready.append(error)

    def _stacked(self, most: int) -> Iterator[Chunk | None]:
        """Reads up to `most` batches, and yields them as chunks. None marks the epoch's end."""
        # A multi-process run has no deadline, because every process must end its chunks at the same
        # batches.
        deadline = time.monotonic() + (_LONGEST_READ_SECONDS if self._processes.count == 1 else 1e9)
        chunk = None
        try:
            while (batch := self._next_batch(was_idle=chunk is None)) is not None:
                if chunk is not None and batch.signature != chunk.signature:
                    yield chunk
                    chunk, most = None, 1
                if chunk is None:
                    room = self._capacity(batch.signature)
                    chunk, most = Chunk.empty(batch.signature, room), min(most, room)
                chunk.append(batch)
                if isinstance(self.batches, Epochs):
                    start, stop = self._cuts[self.position - 1 : self.position + 1]
                    chunk.rows = [*(chunk.rows or []), self._order[start:stop]]
                if chunk.count >= most or self._thread.is_closed or time.monotonic() > deadline:
                    return
        finally:  # Batches that were read before an error in the source are still used.
            if chunk is not None:
                yield chunk
        yield None

    def _next_batch(self, was_idle: bool) -> HostBatch | None:
        self._skip()
        given = self._next(was_idle)
        return None if given is _END else self.converted(given)

    def _skip(self) -> None:
        while self.position < self._skip_until and not self._thread.is_closed:
            if self._next(was_idle=False) is _END:
                return

    def _next(self, was_idle: bool) -> Any:
        """The source's next item, or `_END`. The first read detects use of a global generator."""
        if self.before_batch is not None:
            self.before_batch(self.position, was_idle)
        watches = self._is_at_start and not (self.is_in_memory or self.uses_global_rng)
        before = global_rng.get_state() if watches else None
        given = next(self._iterator, _END)
        if watches:
            self.uses_global_rng = global_rng.get_state() != before
        self.position, self._is_at_start = self.position + (given is not _END), False
        return given

    def converted(self, given: object) -> HostBatch:
        batch = HostBatch.of(given)
        check_columns(self._columns, batch.columns, self.name)
        return batch

    def _gathered(self, most: int) -> Iterator[Chunk | None]:
        """A faster `_stacked` for `Batches`, which fills a chunk with one gather per field."""
        batches, cuts = self.batches, self._cuts[self.position : self.position + most + 1]
        assert isinstance(batches, Batches)
        if len(cuts) < 2:
            yield None
            return
        size = int(cuts[1] - cuts[0])
        arrays = tuple(((size, *x.shape[1:]), narrow(x[:0]).dtype) for x in batches.arrays)
        signature = BatchSignature(batches.structure, arrays)
        chunk = Chunk.empty(signature, room := self._capacity(signature))
        count = min(room, len(cuts) - 1)
        if cuts[count] - cuts[0] != count * size:  # The last batch has another size.
            count -= 1
        rows = self._order[cuts[0] : cuts[count]]
        batches.take_into(rows, [x[:count].reshape(len(rows), *x.shape[2:]) for x in chunk.buffers])
        chunk.stop, chunk.rows = count, rows.reshape(count, size)
        self.position += count
        yield chunk

    def _capacity(self, signature: BatchSignature) -> int:
        return capacity(signature, self._sends and not self.placement.shares_host_memory)

    def _on_devices(self, chunk: Chunk) -> Chunk:
        if chunk.placed is None and self._sends:
            chunk.placed = [self.placement.put_chunk(x) for x in chunk.buffers]
        return chunk
