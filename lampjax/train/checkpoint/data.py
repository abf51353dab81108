"""What a checkpoint knows of its data: a bounded sample of it, and how far a loader has come.

Data in memory is known by sketches of its arrays, and a loader by sketches of its first batches.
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

#: A list is known by so many of its batches, and a loader by so many of its first ones.
_LISTED_BATCHES, _OPENING_BATCHES = 32, 8
#: Between two Places, it lets so many times as long pass as it takes to note one.
_WORK_PER_SNAPSHOT = 10


def contents_of(loader: Loader) -> Metadata | None:
    """Sketches of data that is in memory."""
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
    return saved["order"] == now["order"] and are_same(
        saved["arrays"], now["arrays"], tolerance_scale
    )


def next_sketches(loader: Loader, batches: int) -> list[Sketch]:
    """Of the arrays of the next batches, which stay in the loader's queue."""
    return [sketch(x) for chunk in loader.first_batches(batches) for x in chunk.arrays_at(0)]


def validation_metadata(
    loader: Loader | None, saved: Metadata, tolerance_scale: float = 1
) -> Metadata | None:
    """What the validation data is known by. It raises if `saved` has facts of other data."""
    if loader is None:
        return None
    contents, opening, differs = contents_of(loader), None, False
    in_any = loader.placement.processes.in_any
    if contents is not None and saved.get("contents"):
        differs = in_any(not same_contents(saved["contents"], contents, tolerance_scale))
    elif not loader.is_in_memory and not loader.is_one_shot:
        with global_rng.preserved():
            opening = next_sketches(loader, _OPENING_BATCHES)
            if saved.get("opening") and in_any(
                not are_same(saved["opening"], opening, tolerance_scale)
            ):
                loader.seek(0)  # It is other data only if it is the same each time.
                again = next_sketches(loader, _OPENING_BATCHES)
                differs = not in_any(not are_same(opening, again))
    if differs:
        raise RunMismatch("its validation data was other data")
    return {"contents": contents, "opening": opening}


class DataTracker:
    """Follows training batches from `begin`, which is an epoch and a position in it.

    To go on from a checkpoint or a Bookmark, it takes their facts as `saved`.
    """

    def __init__(
        self, loader: Loader, begin: tuple[int, int], saved: Metadata | None = None
    ) -> None:
        self.loader = loader
        #: The opening ends with the first epoch, and a run that goes on keeps the one that it had.
        self._opening_epoch = begin[0] if saved is None else None
        saved = saved or {}
        self._begin = saved.get("begin", begin)
        self._opening: list[Sketch] = saved.get("opening", [])
        self._opening_batches: int = saved.get("opening_batches", 0)
        #: The last batch that was trained on. It is sketched only for a save.
        self._last_arrays: list[NumpyArray] | None = None
        self._last_sketches: list[Sketch] | None = saved.get("last")
        #: The Places at the top of the call's first epoch, and of the present one.
        self._call_start, self._epoch_start, recent = (
            LoaderSnapshot.from_metadata(saved.get(name)) for name in ("first", "top", "recent")
        )
        #: Until the next read, the saved Place stands. Some loaders show a loaded state only then.
        self._loaded = LoaderSnapshot.from_metadata(saved.get("now"))
        #: Places inside the present epoch, from two before the last batch that was trained on.
        self._snapshots = collections.deque([recent] if recent else [])
        self._has_position: bool = saved.get("has_position", False)
        self._trained, self._next_snapshot_at, self._seconds_per_snapshot = 0, 0.0, 1e-6
        if not loader.is_in_memory:
            loader.before_batch = self._take_snapshot

    def _take_snapshot(self, position: int, was_idle: bool) -> None:
        """It runs on the reading thread, which may be far ahead of the steps."""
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
            # One slow call may only have been interrupted by another thread.
            self._seconds_per_snapshot = min(now - began, 2 * self._seconds_per_snapshot)
            self._next_snapshot_at = now + _WORK_PER_SNAPSHOT * self._seconds_per_snapshot

    def note(self, chunk: Chunk, record: FitRecord) -> None:
        """Takes note of batches that were just trained on, and that `record` has counted."""
        loader = self.loader
        self._trained, self._last_arrays = record.position, chunk.arrays_at(chunk.count - 1)
        if record.epoch != self._opening_epoch:
            return
        # A resume reads the opening again. A stream should not repeat more than it must, and a
        # loader's second batch may depend on what a callback drew after its first.
        is_brief = loader.is_one_shot or loader.uses_global_rng or has_state_dict(loader)
        wanted = (1 if is_brief else _OPENING_BATCHES) - self._opening_batches
        for i in range(min(wanted, chunk.count)):
            self._opening = [*self._opening, *map(sketch, chunk.arrays_at(i))]
            self._opening_batches += 1

    def metadata(self, record: FitRecord) -> Metadata:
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
            # A state_dict that stays the same from batch to batch describes only the epoch.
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
        """It is empty unless a Place can bring this loader back inside its epoch."""
        loader, epoch_start = self.loader, self._epoch_start
        can_seek = epoch_start and (
            epoch_start.own
            or (not loader.is_one_shot and (epoch_start.generators or loader.uses_global_rng))
        )
        if not (can_seek and record.position) or loader.placement.processes.count > 1:
            return Bookmark()
        return Bookmark(record.step, self.metadata(record))
