"""A queue of chunks, which another thread reads and sends to the devices ahead of their turn."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait

from lampjax.train.background import Background
from lampjax.train.loop.chunks import MOST_STEPS, Array, Chunk, capacity
from lampjax.train.loop.source import Source
from lampjax.train.placement import Placement

#: A slow loader's batches are handed on after so long, however few they are.
_LONGEST_READ = 1.0


class Feed:
    def __init__(
        self, source: Source, placement: Placement, unread: Iterable[Chunk] = (), sends: bool = True
    ) -> None:
        self.source, self._placement, self._processes = source, placement, placement.processes
        source.join(self._processes)
        #: What has been read and not taken: chunks, None for an epoch's end, or a loader's error.
        self._ready: collections.deque[Chunk | BaseException | None] = collections.deque(unread)
        self._reading: Future[None] | None = None
        self._background, self._stopping = Background("lampjax-reader"), False
        #: Gives each chunk its `sketches`, on the reading thread.
        self.sketcher: Callable[[Chunk], Array] | None = None
        #: Called before each `begin`, while the loader still stands between two epochs.
        self.before_epoch: Callable[[], None] | None = None
        self.epoch, self._sends = -1, sends

    def begin(self, epoch: int, position: int = 0) -> None:
        """`seek`, for training data, which is told its epoch."""
        self._wait()
        if self.before_epoch is not None:
            self.before_epoch()
        self.source.tell(epoch)
        self.seek(epoch, position)

    def seek(self, epoch: int, position: int = 0) -> None:
        """Goes to a batch of an epoch. A one-shot iterator stays where it is."""
        self._wait()
        kept = self.unread()
        self._ready.clear()
        self._ready.extend(kept)
        self.source.start(epoch, position)
        self.epoch = epoch

    def ask(self, most: int) -> None:
        """Starts to read until so many batches are ready, unless over half of them are."""
        if self._reading is not None and not self._reading.done():
            return
        chunks = [x for x in self._ready if isinstance(x, Chunk)]
        has_ended = len(chunks) < len(self._ready) or self.source.has_only_its_end
        ready = sum(chunk.count for chunk in chunks)
        if most and ready <= most // 2 and not (has_ended or self._stopping):
            self._reading = self._background.submit(lambda: self._read(most - ready))

    def _read(self, most: int) -> None:
        # Several processes must all cut their chunks alike, and send them in one order.
        alone, deadline = self._processes.count == 1, time.monotonic() + _LONGEST_READ
        is_copied = self._sends and not self._placement.shares_host_memory
        try:
            for chunk in self.source.read(
                most,
                lambda: self._stopping or (alone and time.monotonic() > deadline),
                lambda signature: capacity(signature, is_copied),
            ):
                self._ready.append(self._prepared(chunk) if chunk and alone else chunk)
        except BaseException as error:
            if "thread" in str(error).lower():
                error.add_note(
                    f"lampjax reads {self.source.name} on a thread of its own. Open a connection "
                    "that is bound to one thread inside the loader's __iter__, or the generator."
                )
            self._ready.append(error)

    def _prepared(self, chunk: Chunk) -> Chunk:
        if chunk.sketches is None and self.sketcher is not None:
            chunk.sketches = self.sketcher(chunk)
        if chunk.placed is None and self._sends:
            chunk.placed = [self._placement.chunk(x) for x in chunk.buffers]
        return chunk

    def _wait(self) -> None:
        if self._reading is not None:
            self._reading.result()

    def is_slow(self) -> bool:
        """Whether no batch is ready after a moment. Processes must not differ on that."""
        reading = self._reading if self._processes.count == 1 and not self._ready else None
        return reading is not None and not wait([reading], timeout=0.1).done

    def peek(self, most: int = 1) -> Chunk | None:
        """The next chunk, which stays in the queue, or None at the end of the epoch."""
        with self._processes.together():
            if not self._ready or self._processes.count > 1:
                self._wait()
            if self.source.in_memory and not self._ready:
                self._read(most)  # To wait for another thread would only take longer.
            elif not self._ready:
                self.ask(most)
                self._wait()
            if isinstance(chunk := self._ready[0], BaseException):
                raise chunk
        self._processes.agree(f"what comes next in {self.source.name}", chunk or "nothing more")
        return chunk and self._prepared(chunk)

    def take(self, most: int) -> Chunk:
        """Up to so many batches of the chunk that `peek` gave."""
        chunk = self._ready.popleft()
        assert isinstance(chunk, Chunk)
        taken, rest = chunk.split(most)
        self.give_back([rest])
        return taken

    def give_back(self, chunks: list[Chunk]) -> None:
        self._ready.extendleft(chunk for chunk in reversed(chunks) if chunk.count)

    def chunks(self, batches: int | None = None) -> Iterator[Chunk]:
        """Takes so many batches, or the rest of the epoch."""
        while batches != 0 and self.peek(most := min(batches or MOST_STEPS, MOST_STEPS)):
            chunk = self.take(most)
            batches = batches and batches - chunk.count
            self.ask(most if batches is None else min(batches, most))
            yield chunk

    def unread(self) -> list[Chunk]:
        """What was read from a one-shot iterator, which will not give it again, and not taken."""
        ready = tuple(self._ready) if self.source.one_shot else ()
        return [chunk for chunk in ready if isinstance(chunk, Chunk)]

    def close(self) -> None:
        """Ends the thread, after the batch that it is reading."""
        self._stopping = True
        self._background.close()
        self._reading = self.before_epoch = None
