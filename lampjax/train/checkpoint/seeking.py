"""Checks that a resumed call has the same data, and moves its loader to the next batch.

The loader is restored from the nearest snapshot, and read forward from there. The last batch that
was trained on is read again and compared, to verify that the loader repeats its earlier order.
"""

import contextlib
import warnings
from collections.abc import Sequence

from lampjax.train import global_rng
from lampjax.train.checkpoint.data import DataTracker, next_sketches, same_contents
from lampjax.train.checkpoint.identity import RunMismatch
from lampjax.train.checkpoint.sketch import Sketch, are_same
from lampjax.train.checkpoint.snapshots import LoaderSnapshot
from lampjax.train.checkpoint.store import Metadata
from lampjax.train.chunks import BatchSignature
from lampjax.train.loader import Loader
from lampjax.train.record import FitRecord
from lampjax.train.state import TrainState


def begin_tracking(
    loader: Loader, start: TrainState, begin: tuple[int, int]
) -> tuple[DataTracker, int]:
    """Makes the DataTracker of a new call, and returns it with the position of the first batch.

    If the state's Bookmark fits this loader, the loader is first moved to the Bookmark.
    """
    metadata, (position, length) = start.bookmark.facts, map(int, start.position)
    if start.bookmark.step == int(start.step) and length == (loader.length or 0) != position:
        record = FitRecord(start.bookmark.step, int(start.epoch), position)
        is_same_kind = metadata["kind"] == type(loader.batches).__name__
        if is_same_kind and LoaderSeeker(loader, metadata, record, begin).go_to_bookmark():
            return DataTracker(loader, begin, metadata), position
    return DataTracker(loader, begin), begin[1]


class LoaderSeeker:
    """Moves a loader back to the position of a checkpoint or a Bookmark.

    `saved` is what `DataTracker.metadata` gave at `record`. In an older format, any key may be
    missing. `begin` is the epoch and the position of the call's first batch.
    """

    def __init__(
        self,
        loader: Loader,
        saved: Metadata,
        record: FitRecord,
        begin: tuple[int, int],
        tolerance_scale: float = 1,
    ) -> None:
        self._loader, self._saved, self._record = loader, saved, record
        self._tolerance_scale = tolerance_scale
        self._first_epoch, self._first_position = saved.get("begin", begin)
        self._call_start, self._epoch_start, self._recent, self._now = (
            LoaderSnapshot.from_metadata(saved.get(name))
            for name in ("first", "top", "recent", "now")
        )
        self._can_rewind = not loader.is_one_shot or bool(self._call_start and self._call_start.own)
        # A DataLoader with persistent workers draws other random numbers on its first iteration
        # than on later ones.
        self._has_persistent_workers = getattr(loader.batches, "persistent_workers", False)
        #: Whether the loader's first batches match the saved ones.
        self._same_opening = True

    def check(self, contents: Metadata | None, is_finished: bool) -> BatchSignature:
        """Raises RunMismatch if the data has changed. Returns the signature of a batch."""
        if contents is not None and self._saved.get("contents"):
            self._check_contents(contents)
        else:
            self._check_opening(is_finished)
        if (chunk := self._loader.peek()) is None:
            raise self._loader.empty_error(again=False)
        return chunk.signature

    def _check_contents(self, contents: Metadata) -> None:
        loader, record, saved = self._loader, self._record, self._saved
        is_same = same_contents(saved["contents"], contents, self._tolerance_scale)
        differs = loader.placement.processes.in_any(not is_same)
        # The user may have corrected the batch that failed. Accept the changed data if the batches
        # before the failed batch are unchanged.
        may_be_mended = record.next_batch_failed and record.epoch == self._first_epoch
        if differs and (not may_be_mended or self._differs("opening", self._read_opening())):
            raise RunMismatch("its batches held other data, or had another size or order")
        loader.begin_epoch(record.epoch, max(0, record.position - 1))
        if differs and self._differs("last", next_sketches(loader, 1)):
            raise RunMismatch("its batches held other data, or had another size or order")

    def _check_opening(self, is_finished: bool) -> None:
        generators_before = global_rng.get_state()
        opening = self._read_opening()
        self._same_opening = not self._differs("opening", opening)
        if self._same_opening or self._has_persistent_workers:
            return
        if self._can_rewind:
            # A random loader differs on every read. So the data counts as changed only if two reads
            # agree with each other.
            is_other_data = not self._differ(opening, self._read_opening())
        else:
            is_other_data = is_finished
        global_rng.set_state(generators_before)
        if is_other_data:
            raise RunMismatch("its batches held other data")

    def seek(self, has_steps_left: bool) -> int:
        """Moves to the record's next batch, and returns its position. Call `check` first.

        The position is 0 if the epoch has to start again. The loader moves even if this call has no
        steps left, because a later call may continue from there.
        """
        loader, position = self._loader, self._record.position
        if loader.is_in_memory:
            loader.begin_epoch(self._record.epoch, position)
            return position
        if not self._can_rewind:
            self._fast_forward()
        elif position and (has_steps_left or loader.is_one_shot or position == loader.length):
            if not self._seek_inside_epoch():
                self._warn_of_other_order()
                loader.forget_epoch()
                return 0
        else:
            if has_steps_left and not loader.is_one_shot:
                self._check_epoch_start()
            self._load(self._now if position else self._epoch_start)
            loader.forget_epoch()
        if self._now is not None:
            self._now.load_global_generators()
        return position

    def go_to_bookmark(self) -> bool:
        """Moves to a Bookmark. If the data differs, it undoes the move and returns False."""
        loader, now, record = self._loader, self._now, self._record
        before, is_there = LoaderSnapshot.of(loader, record.epoch, 0), False
        with contextlib.suppress(Exception):  # A different data set may reject this state_dict.
            is_there = self._seek_inside_epoch()
        if not is_there:
            self._load(before)
            loader.forget_epoch()
            # A stream with its own random generator does not repeat its batches, but its state_dict
            # may show that it is already at the Bookmark.
            if is_there := bool(now and self._saved["has_position"] and before.own == now.own):
                loader.seek(record.epoch, source_position=record.position)
        before.load_global_generators()
        return is_there

    def _fast_forward(self) -> None:
        """Skips the batches already trained on, in an iterator that cannot be rewound."""
        loader, record = self._loader, self._record
        if not self._same_opening:
            warnings.warn(
                f"the iterator does not begin as it did, so the saved weights go on from step "
                f"{record.step} with its next batch. The result will differ from an unbroken run.",
                stacklevel=2,
            )
            loader.seek(record.epoch, source_position=record.position)
        elif not self._skip_and_verify(record.steps):
            raise RunMismatch("its batches held other data")

    def _seek_inside_epoch(self) -> bool:
        """Moves to the middle of the epoch, and returns whether the epoch can continue there."""
        loader, record = self._loader, self._record
        if self._recent is not None and self._saved.get("has_position"):
            loader.set_epoch(record.epoch)
            self._load(self._recent)
            loader.seek(record.epoch, source_position=self._recent.position)
            if self._skip_and_verify(record.position):
                return True
            if not self._same_opening:
                warnings.warn(
                    f"the loader goes on from its state_dict at step {record.step}, but gives "
                    "other batches each time. The result will differ from an unbroken run.",
                    stacklevel=2,
                )
                return True
        elif record.epoch == self._first_epoch == loader.epoch:
            # `check` has just read this epoch's first batches, so read on from there.
            return self._same_opening and self._skip_and_verify(record.position)
        elif not (self._same_opening or self._has_persistent_workers):
            return False
        self._go_to_epoch_start(self._epoch_start, record.epoch)
        if loader.peek() is None:  # The state_dict was still at the end of the previous epoch.
            loader.seek(record.epoch)
        return self._skip_and_verify(record.position)

    def _check_epoch_start(self) -> None:
        """Warns unless the snapshot from the start of the epoch gives the same batches twice.

        No batch of this epoch was trained on, so there is no saved sketch to compare with.
        """

        def read() -> list[Sketch]:
            self._go_to_epoch_start(self._epoch_start, self._record.epoch)
            return next_sketches(self._loader, self._saved.get("opening_batches", 1))

        if not (first := read()):
            # The state_dict was still at the end of the previous epoch. Reading has moved the
            # loader into the new epoch, so do not load that state_dict again.
            self._epoch_start = self._epoch_start and self._epoch_start._replace(own=None)
        elif self._differ(first, read()):
            self._warn_of_other_order()

    def _skip_and_verify(self, position: int) -> bool:
        """Skips to `position`, and returns whether the batch before it matches the saved sketch."""
        loader, recent = self._loader, self._recent
        if recent is not None and recent.position >= loader.position:
            loader.skip_to(recent.position)
            # Restore the global random generators, because callbacks may have drawn from them
            # between batches in the original run.
            recent.load_global_generators()
        loader.skip_to(position - 1)
        last = next_sketches(loader, 1)
        loader.skip_to(position)
        return not self._differs("last", last)

    def _read_opening(self) -> list[Sketch]:
        self._go_to_epoch_start(self._call_start, self._first_epoch, self._first_position)
        return next_sketches(self._loader, self._saved.get("opening_batches", 0))

    def _go_to_epoch_start(
        self, epoch_start: LoaderSnapshot | None, epoch: int, position: int = 0
    ) -> None:
        self._load(epoch_start)
        self._loader.set_epoch(epoch)
        self._loader.seek(epoch, position)

    def _load(self, snapshot: LoaderSnapshot | None) -> None:
        if snapshot is not None:
            if snapshot.own is not None:
                self._loader.drop_iterator()
            snapshot.load(self._loader)

    def _differs(self, name: str, sketches: list[Sketch]) -> bool:
        """Whether `sketches` differ from those saved under `name`, if any were saved."""
        return bool(self._saved.get(name)) and self._differ(self._saved[name], sketches)

    def _differ(self, these: Sequence[Sketch], those: Sequence[Sketch]) -> bool:
        is_same = are_same(these, those, self._tolerance_scale)
        return self._loader.placement.processes.in_any(not is_same)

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
