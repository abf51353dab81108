"""Whether a resumed call has the same data, and the way back to the batch where it stopped.

A loader is put in the nearest Place that was noted, and read forward. The last batch that was
trained on then shows whether the loader gives what it gave before.
"""

import contextlib
import warnings
from typing import Any

from lampjax.train import generators
from lampjax.train.checkpoint.data import DataTracker, next_sketches, same_contents
from lampjax.train.checkpoint.identity import AnotherRun
from lampjax.train.checkpoint.places import Place
from lampjax.train.checkpoint.sketch import Sketch, are_same
from lampjax.train.checkpoint.store import Facts
from lampjax.train.chunks import Signature
from lampjax.train.loader import Loader
from lampjax.train.record import Record
from lampjax.train.state import TrainState


def begin_tracking(
    loader: Loader, start: TrainState, begin: tuple[int, int]
) -> tuple[DataTracker, int]:
    """For a new call, which goes on from the state's Bookmark if that is of this loader.

    It also returns the position of the call's first batch.
    """
    facts, (position, length) = start.bookmark.facts, map(int, start.position)
    if start.bookmark.step == int(start.step) and length == (loader.length or 0) != position:
        record = Record(start.bookmark.step, int(start.epoch), position)
        is_same_kind = facts["kind"] == type(loader.batches).__name__
        if is_same_kind and Seeker(loader, facts, record, begin, slack=1).go_to_bookmark():
            return DataTracker(loader, begin, facts), position
    return DataTracker(loader, begin), begin[1]


class Seeker:
    """`saved` is what `DataTracker.facts` gave at `record`. An older format may lack any of it.

    `begin` is the epoch and the position of the call's first batch.
    """

    def __init__(
        self, loader: Loader, saved: Facts, record: Record, begin: tuple[int, int], slack: float
    ) -> None:
        self._loader, self._saved, self._record, self._slack = loader, saved, record, slack
        self._first_epoch, self._first_position = saved.get("begin", begin)
        self._first, self._top, self._recent, self._now = (
            Place.from_facts(saved.get(name)) for name in ("first", "top", "recent", "now")
        )
        self._can_go_back = not loader.is_one_shot or bool(self._first and self._first.own)
        # A DataLoader whose workers persist draws differently the first time that it is read.
        self._has_persistent_workers = getattr(loader.batches, "persistent_workers", False)
        #: Whether the loader begins with the batches that it began with.
        self._repeats = True

    def check(self, contents: Facts | None, is_finished: bool) -> Signature:
        """Raises if this is other data. Returns the signature of one of its batches."""
        if contents is not None and self._saved.get("contents"):
            self._check_contents(contents)
        else:
            self._check_opening(is_finished)
        if (chunk := self._loader.peek()) is None:
            raise self._loader.empty_error(again=False)
        return chunk.signature

    def _check_contents(self, contents: Facts) -> None:
        loader, record, saved = self._loader, self._record, self._saved
        is_same = same_contents(saved["contents"], contents, self._slack)
        differs = loader.placement.processes.anywhere(not is_same)
        # The batch that failed may have been mended, if those before it are as they were.
        may_be_mended = record.met_bad_batch and record.epoch == self._first_epoch
        if differs and (not may_be_mended or self._differs("opening", self._read_opening())):
            raise AnotherRun("its batches held other data, or had another size or order")
        loader.begin_epoch(record.epoch, max(0, record.position - 1))
        if differs and self._differs("last", next_sketches(loader, 1)):
            raise AnotherRun("its batches held other data, or had another size or order")

    def _check_opening(self, is_finished: bool) -> None:
        generators_before = generators.global_state()
        opening = self._read_opening()
        self._repeats = not self._differs("opening", opening)
        if self._repeats or self._has_persistent_workers:
            return
        if self._can_go_back:  # It is other data only if it is the same each time.
            is_other_data = not self._differ(opening, self._read_opening())
        else:
            is_other_data = is_finished
        generators.set_global_state(generators_before)
        if is_other_data:
            raise AnotherRun("its batches held other data")

    def seek(self, goes_on: bool) -> int:
        """After `check`, goes to the record's next batch, and returns its position in the epoch.

        Even if no step follows, a later call may read on from there.
        """
        loader, position = self._loader, self._record.position
        if loader.is_in_memory:
            loader.begin_epoch(self._record.epoch, position)
            return position
        if not self._can_go_back:
            self._wind_forward()
        elif position and (goes_on or loader.is_one_shot or position == loader.length):
            if not self._seek_inside_epoch():
                self._warn_of_other_order()
                loader.forget_epoch()
                return 0
        else:
            if goes_on and not loader.is_one_shot:
                self._check_top_of_epoch()
            self._load(self._now if position else self._top)
            loader.forget_epoch()
        if self._now is not None:
            self._now.load_global_generators()
        return position

    def go_to_bookmark(self) -> bool:
        """For a new call. If this is other data, it returns False and leaves that as it was."""
        loader, now, record = self._loader, self._now, self._record
        before, is_there = Place.of(loader, record.epoch, 0), False
        with contextlib.suppress(Exception):  # Another data set may refuse this state_dict.
            is_there = self._seek_inside_epoch()
        if not is_there:
            self._load(before)
            loader.forget_epoch()
            # A stream with randomness of its own gives other batches, but may stand in its place.
            if is_there := bool(now and self._saved["has_position"] and before.own == now.own):
                loader.seek(record.epoch, stands_at=record.position)
        before.load_global_generators()
        return is_there

    def _wind_forward(self) -> None:
        loader, record = self._loader, self._record
        if not self._repeats:
            warnings.warn(
                f"the iterator does not begin as it did, so the saved weights go on from step "
                f"{record.step} with its next batch. The result will not be an unbroken run's.",
                stacklevel=2,
            )
            loader.seek(record.epoch, stands_at=record.position)
        elif not self._reads_on_as_before(record.steps):
            raise AnotherRun("its batches held other data")

    def _seek_inside_epoch(self) -> bool:
        """Returns whether the epoch can go on."""
        loader, record = self._loader, self._record
        if self._recent is not None and self._saved.get("has_position"):
            loader.set_epoch(record.epoch)
            self._load(self._recent)
            loader.seek(record.epoch, stands_at=self._recent.position)
            if self._reads_on_as_before(record.position):
                return True
            if not self._repeats:
                warnings.warn(
                    f"the loader goes on from its state_dict at step {record.step}, but gives "
                    "other batches each time. The result will not be an unbroken run's.",
                    stacklevel=2,
                )
                return True
        elif record.epoch == self._first_epoch == loader.epoch:  # The opening was just read.
            return self._repeats and self._reads_on_as_before(record.position)
        elif not (self._repeats or self._has_persistent_workers):
            return False
        self._go_to_top(self._top, record.epoch)
        if loader.peek() is None:  # Its state_dict was still at the end of the epoch before.
            loader.seek(record.epoch)
        return self._reads_on_as_before(record.position)

    def _check_top_of_epoch(self) -> None:
        """No batch of this epoch was noted, but its Place must give the same ones twice."""

        def read() -> list[Sketch]:
            self._go_to_top(self._top, self._record.epoch)
            return next_sketches(self._loader, self._saved.get("opening_batches", 1))

        if not (first := read()):
            # Its state_dict was still at the end of the epoch before, and reading has passed that.
            self._top = self._top and self._top._replace(own=None)
        elif self._differ(first, read()):
            self._warn_of_other_order()

    def _reads_on_as_before(self, position: int) -> bool:
        loader, recent = self._loader, self._recent
        if recent is not None and recent.position >= loader.position:
            loader.skip_to(recent.position)
            recent.load_global_generators()  # Callbacks may have drawn from them on the way.
        loader.skip_to(position - 1)
        last = next_sketches(loader, 1)
        loader.skip_to(position)
        return not self._differs("last", last)

    def _read_opening(self) -> list[Sketch]:
        self._go_to_top(self._first, self._first_epoch, self._first_position)
        return next_sketches(self._loader, self._saved.get("opening_batches", 0))

    def _go_to_top(self, top: Place | None, epoch: int, position: int = 0) -> None:
        self._load(top)
        self._loader.set_epoch(epoch)
        self._loader.seek(epoch, position)

    def _load(self, place: Place | None) -> None:
        if place is not None:
            if place.own is not None:
                self._loader.drop_iterator()
            place.load(self._loader)

    def _differs(self, name: str, sketches: list[Sketch]) -> bool:
        return bool(self._saved.get(name)) and self._differ(self._saved[name], sketches)

    def _differ(self, these: Any, those: Any) -> bool:
        return self._loader.placement.processes.anywhere(not are_same(these, those, self._slack))

    def _warn_of_other_order(self) -> None:
        repair = "give it state_dict and load_state_dict, or a set_epoch(n) method"
        if self._has_persistent_workers:
            repair = (
                "pass persistent_workers=False, since the workers' random state cannot be saved"
            )
        warnings.warn(
            f"the loader does not give epoch {self._record.epoch} as it did, so the saved weights "
            f"go on from step {self._record.step} and that epoch starts afresh. For an exact "
            f"resume, {repair}.",
            stacklevel=2,
        )
