"""Whether a run's data is what it was, and the way back to the batch where the run stopped.

Data in memory is sketched whole. Of a loader, there is what was read: it is read again, and a
difference is put down to the data only if the loader gives the same twice.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from lampjax.data.epochs import Epochs
from lampjax.train.checkpoint import places
from lampjax.train.checkpoint.sketches import (
    ArraySketch,
    Sketch,
    first_batch,
    same_arrays,
    sketches_of,
)
from lampjax.train.loop.chunks import Chunk
from lampjax.train.loop.feed import Feed
from lampjax.train.loop.record import Record
from lampjax.train.processes import Processes

Facts = dict[str, Any]


class Differs(Exception):
    """The evidence that a checkpoint is of another run."""


@dataclasses.dataclass
class Stretch:
    """The batches that were trained on in one epoch."""

    epoch: int
    start: int
    #: The loader's place before the epoch.
    place: Any = None
    sketch: Sketch = Sketch()


class Sketching:
    """Sketches of all the processes' data together."""

    def __init__(self, feed: Feed, processes: Processes) -> None:
        self.feed, self.source, self.processes = feed, feed.source, processes

    def total(self, own: Sketch) -> Sketch:
        sums = self.processes.gather(own.sums).copy()
        sums[:, :, 0] *= np.sqrt(1 + np.arange(len(sums)) / len(sums))[:, None]
        return Sketch(own.batches, sums.sum(0))

    def stored(self, own: Sketch) -> list[Any]:
        return [own.batches, self.total(own).sums.tolist()]

    def read(self, batches: int | None) -> Sketch:
        return functools.reduce(Sketch.plus, self.feed.chunks(batches), Sketch())

    def whole(self) -> Facts | None:
        """All of the data, if it is in memory."""
        data = self.source.batches
        if isinstance(data, Epochs):
            own = [ArraySketch.of(x) for x in data.contents()]
            numbers = self.processes.gather([x[1:] for x in own]).sum(0).tolist()
            arrays = [
                [x.type if self.processes.count == 1 else "", *n]
                for x, n in zip(own, numbers, strict=True)
            ]
            return {
                "arrays": arrays,
                "order": [data.size, bool(data.shuffle), data.seed * bool(data.shuffle)],
            }
        if not self.source.in_memory:
            return None
        chunks = (Chunk.of(self.source.converted(batch)) for batch in data)
        return {"batches": self.stored(functools.reduce(Sketch.plus, chunks, Sketch()))}

    def is_reordered(
        self, saved: Sketch, whole: bool, again: Callable[[], None]
    ) -> tuple[bool, Sketch]:
        """Reads as many batches as `saved` has, or a `whole` epoch, and raises if they are others.

        `again` goes back to where they begin. Also returns this process's sketch of them.
        """
        batches = None if whole else saved.batches
        own = self.read(batches)
        now = self.total(own)
        if now.same_order(saved):
            return False, own
        if not (whole and now.same_rows(saved)):
            again()
            second = self.total(self.read(batches))
            if second.same_order(now) or (whole and second.same_rows(now)):
                raise Differs(f"its {self.source.name} held other data")
            if whole:
                warnings.warn(
                    f"{self.source.name} gives other data each time that it is read, so it was not "
                    "compared with the checkpoint's.",
                    stacklevel=2,
                )
        return True, own


def sketch_from(stored: list[Any]) -> Sketch:
    return Sketch(stored[0], np.array(stored[1]))


def same_whole(a: Facts | None, b: Facts | None, slack: float) -> bool:
    if a is None or b is None or a.keys() != b.keys():
        return False
    if "batches" in a:
        return sketch_from(a["batches"]).same_order(sketch_from(b["batches"]))
    return a["order"] == b["order"] and same_arrays(a["arrays"], b["arrays"], slack)


class ValidationData(Sketching):
    def __init__(self, feed: Feed, processes: Processes, record: Record) -> None:
        super().__init__(feed, processes)
        self._whole, self._record = self.whole(), record
        self._read, self._earlier = Sketch(), None

    def note(self, chunk: Chunk) -> None:
        if self._whole is None and not self._record.history.epochs:
            self._read = self._read.plus(chunk)

    def facts(self) -> Facts:
        read = (
            self.stored(self._read) if self._read.batches and self._record.history.epochs else None
        )
        return {"whole": self._whole, "read": self._earlier or read}

    def check(self, saved: Facts, slack: float) -> None:
        if saved["whole"] is not None or self._whole is not None:
            if not same_whole(saved["whole"], self._whole, slack):
                raise Differs("its validation data was other data")
        elif saved["read"] is not None and not self.source.one_shot:
            self.is_reordered(sketch_from(saved["read"]), True, lambda: self.feed.seek(0))
            self.feed.seek(0)
        self._earlier = saved["read"]


class TrainingData(Sketching):
    """`saved` are the facts of the try that this call resumes, if there is one."""

    def __init__(
        self, feed: Feed, processes: Processes, record: Record, saved: Facts | None
    ) -> None:
        super().__init__(feed, processes)
        self._whole, self._record = self.whole(), record
        self._can_place = not (self.source.in_memory or self.source.one_shot or processes.count > 1)
        self._opening, self._varies = Sketch(), False
        if saved is not None and self._can_place:
            self.source.tell(record.epoch)
            places.go_to(self.source, saved["first"]["place"])
        self._first = self._current = self._new_stretch()
        feed.sketcher, feed.before_epoch = sketches_of, self._follow

    def _new_stretch(self) -> Stretch:
        record, place = self._record, None
        if self._can_place:
            if places.has_state(self.source):
                self.source.tell(record.epoch)
            place = places.place_of(self.source)
        return Stretch(record.epoch, record.position, place)

    def _follow(self) -> None:
        if self._current.epoch != self._record.epoch:
            self._varies |= not self._current.sketch.same_order(self._first.sketch)
            self._current = self._new_stretch()
            if self.source.in_memory:
                self.feed.sketcher = None

    def note(self, chunk: Chunk) -> None:
        if not self._opening.batches:
            self._opening = first_batch(chunk)
        if self.feed.sketcher is not None:
            self._current.sketch = self._current.sketch.plus(chunk)

    def facts(self) -> Facts:
        self._follow()
        first, current = (
            vars(x) | {"sketch": self.stored(x.sketch)} for x in (self._first, self._current)
        )
        varies, opening = self.processes.anywhere(self._varies), self.stored(self._opening)
        return {
            "whole": self._whole,
            "first": first,
            "current": current,
            "opening": opening,
            "varies": varies,
        }

    def _own(self, stored: list[Any]) -> Sketch:
        """A stored sketch to add to, which one process takes for all."""
        return sketch_from(stored) if self.processes.leads else Sketch(stored[0])

    def resume(
        self, saved: Facts, found: Record, finished: bool, goes_on: bool, slack: float
    ) -> None:
        """Checks the data, and leaves the feed at `found`'s next batch, which may become its first.

        The feed is at the batch where the call began.
        """
        first, current = (
            Stretch(**saved[n] | {"sketch": sketch_from(saved[n]["sketch"])})
            for n in ("first", "current")
        )
        is_exact = True
        if self.source.one_shot:
            self._wind_forward(first.sketch, sketch_from(saved["opening"]), found, finished)
        elif self.source.in_memory or saved["whole"] is not None:
            self._check_whole(saved["whole"], first, found, slack)
            self.feed.begin(found.epoch, found.position)
        else:
            is_exact = self._go_back(first, current, found, goes_on, saved["varies"])
        self._opening, self._varies = self._own(saved["opening"]), saved["varies"]
        self._first = dataclasses.replace(first, sketch=self._own(saved["first"]["sketch"]))
        self._current = dataclasses.replace(current, sketch=self._own(saved["current"]["sketch"]))
        if current.epoch == first.epoch:
            self._first = self._current
        if not is_exact:
            self.start_afresh(found)

    def _check_whole(
        self, saved: Facts | None, first: Stretch, found: Record, slack: float
    ) -> None:
        if same_whole(saved, self._whole, slack):
            return
        # The batch that failed may have been mended, if all that was trained on is as it was.
        may_be_mended = found.met_bad_batch and found.epoch == first.epoch
        if not (
            may_be_mended and self.total(self.read(first.sketch.batches)).same_order(first.sketch)
        ):
            raise Differs("its batches held other data, or had another size or order")

    def _wind_forward(self, read: Sketch, opening: Sketch, found: Record, finished: bool) -> None:
        chunk = self.feed.peek()
        if chunk and self.total(first_batch(chunk)).same_order(opening):
            if not self.total(self.read(read.batches)).same_order(read):
                raise Differs("its batches held other data")
        elif finished:
            raise Differs("its batches held other data")
        else:
            warnings.warn(
                f"the iterator does not begin as it did, so the saved weights go on from step "
                f"{found.step} with its next batch. The result will not be an unbroken run's.",
                stacklevel=2,
            )

    def _seek(self, stretch: Stretch) -> None:
        self.source.tell(stretch.epoch)
        if self._can_place:
            places.go_to(self.source, stretch.place)
        self.feed.seek(stretch.epoch, stretch.start)

    def _go_back(
        self, first: Stretch, current: Stretch, found: Record, goes_on: bool, varies: bool
    ) -> bool:
        """Returns whether the loader now gives what it would have given in an unbroken run."""
        is_later = current.epoch != first.epoch
        whole = is_later and not first.start
        reordered = (
            first.sketch.batches
            and self.is_reordered(first.sketch, whole, lambda: self._seek(first))[0]
        )
        if not is_later or not goes_on:
            return not (reordered and goes_on)
        self._seek(current)
        if current.sketch.batches:
            return self.total(self.read(current.sketch.batches)).same_order(current.sketch)
        # Nothing of this epoch shows its order.
        is_told = current.place is not None or bool(self.source.told_epochs())
        return not reordered and (is_told or not varies or current.epoch == first.epoch + 1)

    def start_afresh(self, found: Record) -> None:
        warnings.warn(
            f"the loader does not give epoch {found.epoch} in the order that it did, so the saved "
            f"weights go on from step {found.step} and that epoch starts afresh. For an exact "
            "resume, give it a set_epoch(n) method, or a DataLoader a seeded generator.",
            stacklevel=2,
        )
        if found.position:
            found.position = 0
            self.feed.seek(found.epoch)
        self._current = Stretch(found.epoch, 0)
        if self._first.epoch == found.epoch:
            self._first = self._current

    def skip_to(self, found: Record) -> None:
        """Goes to `found`'s next batch, for a checkpoint whose sketches do not apply."""
        if self.source.one_shot:
            for chunk in self.feed.chunks(found.steps):
                self.note(chunk)
            return
        self.feed.begin(found.epoch, found.position)
        self._current = Stretch(found.epoch, found.position)
        if self._first.epoch == found.epoch:
            self._first = self._current
