"""What a checkpoint stores about the data: enough to recognise it, and the loader's position.

Data in memory is recognised by sketches of its arrays, which are stored as its "contents". Any
other loader is recognised by sketches of its first few batches, which are its "opening".
"""

import collections
import time

from lampjax.core.types import NumpyArray
from lampjax.data.epochs import Epochs
from lampjax.train import global_rng
from lampjax.train.checkpoint.identity import RunMismatch
from lampjax.train.checkpoint.sketch import Sketch, are_same, sketch, spread
from lampjax.train.checkpoint.snapshots import LoaderSnapshot, has_state_dict
from lampjax.train.checkpoint.store import Metadata
from lampjax.train.chunks import Chunk
from lampjax.train.loader import Loader
from lampjax.train.record import FitRecord
from lampjax.train.state import Bookmark

#: How many batches of a list are sketched, and how many batches make a loader's opening.
_LISTED_BATCHES, _OPENING_BATCHES = 32, 8
#: The time between two snapshots is at least this many times the cost of taking one.
_WORK_PER_SNAPSHOT = 10


def contents_of(loader: Loader) -> Metadata | None:
    """Sketches of the data and its order if it is in memory, and otherwise None."""
    data = loader.batches
    if isinstance(data, Epochs):
        order = [data.size, bool(data.shuffle), data.seed * bool(data.shuffle)]
        return {"arrays": [*map(sketch, data.contents())], "order": order}
    if isinstance(data, list | tuple):
        batches = (loader.converted(data[i]) for i in spread(len(data), _LISTED_BATCHES))
        return {
            "arrays": [sketch(x) for batch in batches for x in batch.arrays],
            "order": len(data),
        }
    return None


def same_contents(saved: Metadata, now: Metadata, tolerance_scale: float) -> bool:
    same_order = saved["order"] == now["order"]
    return same_order and are_same(saved["arrays"], now["arrays"], tolerance_scale)


def next_sketches(loader: Loader, batches: int) -> list[Sketch]:
    """Sketches of the arrays of the next few batches, which stay in the loader's queue."""
    return [sketch(x) for chunk in loader.first_batches(batches) for x in chunk.arrays_at(0)]


def validation_metadata(
    loader: Loader | None, saved: Metadata, tolerance_scale: float = 1
) -> Metadata | None:
    """Sketches of the validation data. It raises RunMismatch if they differ from `saved`."""
    if loader is None:
        return None
    contents, opening, differs = contents_of(loader), None, False
    in_any = loader.placement.processes.in_any
    if contents is not None and saved.get("contents"):
        differs = in_any(not same_contents(saved["contents"], contents, tolerance_scale))
    elif not loader.is_in_memory and not loader.is_one_shot:
        with global_rng.preserved():
            opening = next_sketches(loader, _OPENING_BATCHES)
            before = saved.get("opening")
            if before and in_any(not are_same(before, opening, tolerance_scale)):
                # A random loader differs on every read. So the data counts as changed only if two
                # reads agree with each other.
                loader.seek(0)
                again = next_sketches(loader, _OPENING_BATCHES)
                differs = not in_any(not are_same(opening, again))
    if differs:
        raise RunMismatch("its validation data was other data")
    return {"contents": contents, "opening": opening}


class DataTracker:
    """Follows the training batches, to keep what a checkpoint needs for resuming the loader.

    `begin` is the epoch and the position of the call's first batch. To continue from a checkpoint
    or a Bookmark, pass its metadata as `saved`.
    """

    def __init__(
        self, loader: Loader, begin: tuple[int, int], saved: Metadata | None = None
    ) -> None:
        self.loader = loader
        #: The epoch whose first batches make the opening. A resumed run keeps the saved opening.
        self._opening_epoch = begin[0] if saved is None else None
        saved = saved or {}
        self._begin = saved.get("begin", begin)
        self._opening: list[Sketch] = saved.get("opening", [])
        self._opening_batches: int = saved.get("opening_batches", 0)
        #: The last batch that was trained on. It is sketched only for a save.
        self._last_arrays: list[NumpyArray] | None = None
        self._last_sketches: list[Sketch] | None = saved.get("last")
        #: Snapshots from the start of the call's first epoch, and of the current epoch.
        self._call_start, self._epoch_start, recent = (
            LoaderSnapshot.from_metadata(saved.get(name)) for name in ("first", "top", "recent")
        )
        #: The snapshot that was loaded on resuming. It stays valid until the next read, because
        #: some loaders' `state_dict` reflects a loaded state only from then on.
        self._loaded = LoaderSnapshot.from_metadata(saved.get("now"))
        #: Snapshots within the current epoch, oldest first. Of the snapshots taken before the last
        #: trained batch, only the newest two need to be kept.
        self._snapshots = collections.deque([recent] if recent else [])
        self._has_position: bool = saved.get("has_position", False)
        self._trained, self._next_snapshot_at, self._seconds_per_snapshot = 0, 0.0, 1e-6
        if not loader.is_in_memory:
            loader.before_batch = self._take_snapshot

    def _take_snapshot(self, position: int, was_idle: bool) -> None:
        """Snapshots the loader before it gives the batch at `position`, if a snapshot is due.

        This runs on the reading thread, which may be far ahead of the training steps.
        """
        loader, snapshots, began = self.loader, self._snapshots, time.perf_counter()
        self._loaded = None
        if position == 0:
            snapshots.clear()
            self._epoch_start, self._trained = LoaderSnapshot.of(loader, loader.epoch, 0), 0
            self._call_start = self._call_start or self._epoch_start
        # While the reader was idle, a callback may have drawn from the global generators.
        elif (was_idle and loader.uses_global_rng) or (
            began >= self._next_snapshot_at and has_state_dict(loader)
        ):
            snapshots.append(LoaderSnapshot.of(loader, loader.epoch, position))
            while len(snapshots) > 2 and snapshots[2].position < self._trained:
                snapshots.popleft()
            now = time.perf_counter()
            # Limit the estimated cost of a snapshot to twice the previous estimate, since another
            # thread may have inflated this timing.
            self._seconds_per_snapshot = min(now - began, 2 * self._seconds_per_snapshot)
            self._next_snapshot_at = now + _WORK_PER_SNAPSHOT * self._seconds_per_snapshot

    def note(self, chunk: Chunk, record: FitRecord) -> None:
        """Records batches that were just trained on. `record` must already count them."""
        loader = self.loader
        self._trained, self._last_arrays = record.position, chunk.arrays_at(chunk.count - 1)
        if record.epoch != self._opening_epoch:
            return
        # Resuming rereads the opening batches, so keep only one batch in two cases. A stream should
        # be reread as little as possible. And if the loader uses a global random generator, its
        # second batch may depend on the numbers that a callback drew after the first batch.
        is_brief = loader.is_one_shot or loader.uses_global_rng or has_state_dict(loader)
        wanted = (1 if is_brief else _OPENING_BATCHES) - self._opening_batches
        for i in range(min(wanted, chunk.count)):
            self._opening = [*self._opening, *map(sketch, chunk.arrays_at(i))]
            self._opening_batches += 1

    def metadata(self, record: FitRecord) -> Metadata:
        """What a checkpoint or a Bookmark at `record` stores about the training data.

        Its snapshots are "first" from the start of the call's first epoch, "top" from the start of
        the current epoch, "recent" from the latest point before the current position, and "now"
        from that position. "has_position" says whether the loader's `state_dict` holds its position
        within the epoch.
        """
        loader, position = self.loader, record.position
        if self._last_arrays is not None:
            self._last_sketches, self._last_arrays = [*map(sketch, self._last_arrays)], None
        metadata: Metadata = {
            "begin": self._begin,
            "opening": self._opening,
            "opening_batches": self._opening_batches,
            "last": self._last_sketches,
        }
        if loader.is_in_memory:
            return metadata
        noted = [
            x for x in (self._epoch_start, *tuple(self._snapshots)) if x and x.epoch == record.epoch
        ]
        before = [x for x in noted if 0 < x.position < position]
        now = next((x for x in reversed(noted) if x.position == position), None)
        if loader.is_idle:
            now = LoaderSnapshot.of(loader, record.epoch, position)
            if self._loaded is not None and self._loaded[:2] == now[:2]:
                now = now._replace(own=self._loaded.own)
        if len(last_two := [*before, *filter(None, [now])][-2:]) == 2 and position:
            # If the state_dict does not change between batches, it records only the epoch, and not
            # the position within the epoch.
            self._has_position |= last_two[0].own != last_two[1].own
        snapshots = {
            "first": self._call_start,
            "top": self._epoch_start if position else now,
            "recent": before[-1] if before else None,
            "now": now,
        }
        metadata |= {
            name: snapshot and snapshot.metadata(loader) for name, snapshot in snapshots.items()
        }
        return metadata | {
            "has_position": self._has_position,
            "kind": type(loader.batches).__name__,
        }

    def bookmark(self, record: FitRecord) -> Bookmark:
        """The state's Bookmark. It is empty unless a snapshot can restore the loader mid-epoch."""
        loader, epoch_start = self.loader, self._epoch_start
        can_seek = epoch_start and (
            epoch_start.own
            or (not loader.is_one_shot and (epoch_start.generators or loader.uses_global_rng))
        )
        if not (can_seek and record.position) or loader.placement.processes.count > 1:
            return Bookmark()
        return Bookmark(record.step, self.metadata(record))
