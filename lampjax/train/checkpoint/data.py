"""What a checkpoint knows of its data: a bounded sample of it, and how far a loader has come.

Data in memory is known by sketches of its arrays, and a loader by sketches of its first batches.
"""

import collections
import time

from lampjax.data.epochs import Epochs
from lampjax.train import generators
from lampjax.train.checkpoint.identity import AnotherRun
from lampjax.train.checkpoint.places import Place, has_state_dict
from lampjax.train.checkpoint.sketch import Sketch, are_same, sketch, spread
from lampjax.train.checkpoint.store import Facts
from lampjax.train.chunks import Array, Chunk
from lampjax.train.loader import Loader
from lampjax.train.record import Record
from lampjax.train.state import Bookmark

#: A list is known by so many of its batches, and a loader by so many of its first ones.
_LISTED_BATCHES, _OPENING_BATCHES = 32, 8
#: Between two Places, it lets so many times as long pass as it takes to note one.
_WORK_PER_PLACE = 10


def contents_of(loader: Loader) -> Facts | None:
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


def same_contents(saved: Facts, now: Facts, slack: float) -> bool:
    return saved["order"] == now["order"] and are_same(saved["arrays"], now["arrays"], slack)


def next_sketches(loader: Loader, batches: int) -> list[Sketch]:
    """Of the arrays of the next batches, which stay in the loader's queue."""
    return [sketch(x) for chunk in loader.first_batches(batches) for x in chunk.arrays_at(0)]


def validation_facts(loader: Loader | None, saved: Facts, slack: float = 1) -> Facts | None:
    """What the validation data is known by. It raises if `saved` has facts of other data."""
    if loader is None:
        return None
    contents, opening, differs = contents_of(loader), None, False
    anywhere = loader.placement.processes.anywhere
    if contents is not None and saved.get("contents"):
        differs = anywhere(not same_contents(saved["contents"], contents, slack))
    elif not loader.is_in_memory and not loader.is_one_shot:
        with generators.rewound():
            opening = next_sketches(loader, _OPENING_BATCHES)
            if saved.get("opening") and anywhere(not are_same(saved["opening"], opening, slack)):
                loader.seek(0)  # It is other data only if it is the same each time.
                again = next_sketches(loader, _OPENING_BATCHES)
                differs = not anywhere(not are_same(opening, again))
    if differs:
        raise AnotherRun("its validation data was other data")
    return {"contents": contents, "opening": opening}


class DataTracker:
    """Follows training batches from `begin`, which is an epoch and a position in it.

    To go on from a checkpoint or a Bookmark, it takes their facts as `saved`.
    """

    def __init__(self, loader: Loader, begin: tuple[int, int], saved: Facts | None = None) -> None:
        self.loader = loader
        #: The opening ends with the first epoch, and a run that goes on keeps the one that it had.
        self._opening_epoch = begin[0] if saved is None else None
        saved = saved or {}
        self._begin = saved.get("begin", begin)
        self._opening: list[Sketch] = saved.get("opening", [])
        self._opening_batches: int = saved.get("opening_batches", 0)
        #: The last batch that was trained on. It is sketched only for a save.
        self._last_arrays: list[Array] | None = None
        self._last_sketches: list[Sketch] | None = saved.get("last")
        #: The Places at the top of the call's first epoch, and of the present one.
        self._first, self._top, recent = (
            Place.from_facts(saved.get(name)) for name in ("first", "top", "recent")
        )
        #: Until the next read, the saved Place stands. Some loaders show a loaded state only then.
        self._loaded = Place.from_facts(saved.get("now"))
        #: Places inside the present epoch, from two before the last batch that was trained on.
        self._places = collections.deque([recent] if recent else [])
        self._has_position: bool = saved.get("has_position", False)
        self._trained, self._next_place_at, self._seconds_a_place = 0, 0.0, 1e-6
        if not loader.is_in_memory:
            loader.before_batch = self._note_place

    def _note_place(self, position: int, was_idle: bool) -> None:
        """It runs on the reading thread, which may be far ahead of the steps."""
        loader, places, began = self.loader, self._places, time.perf_counter()
        self._loaded = None
        if position == 0:
            places.clear()
            self._top, self._trained = Place.of(loader, loader.epoch, 0), 0
            self._first = self._first or self._top
        # While the reader was idle, a callback may have drawn from the global generators.
        elif (was_idle and loader.draws) or (
            began >= self._next_place_at and has_state_dict(loader)
        ):
            places.append(Place.of(loader, loader.epoch, position))
            while len(places) > 2 and places[2].position < self._trained:
                places.popleft()
            now = time.perf_counter()
            # One slow call may only have been interrupted by another thread.
            self._seconds_a_place = min(now - began, 2 * self._seconds_a_place)
            self._next_place_at = now + _WORK_PER_PLACE * self._seconds_a_place

    def note(self, chunk: Chunk, record: Record) -> None:
        """Takes note of batches that were just trained on, and that `record` has counted."""
        loader = self.loader
        self._trained, self._last_arrays = record.position, chunk.arrays_at(chunk.count - 1)
        if record.epoch != self._opening_epoch:
            return
        # A resume reads the opening again. A stream should not repeat more than it must, and a
        # loader's second batch may depend on what a callback drew after its first.
        is_brief = loader.is_one_shot or loader.draws or has_state_dict(loader)
        wanted = (1 if is_brief else _OPENING_BATCHES) - self._opening_batches
        for i in range(min(wanted, chunk.count)):
            self._opening = [*self._opening, *map(sketch, chunk.arrays_at(i))]
            self._opening_batches += 1

    def facts(self, record: Record) -> Facts:
        loader, position = self.loader, record.position
        if self._last_arrays is not None:
            self._last_sketches, self._last_arrays = [*map(sketch, self._last_arrays)], None
        facts: Facts = {
            "begin": self._begin,
            "opening": self._opening,
            "opening_batches": self._opening_batches,
            "last": self._last_sketches,
        }
        if loader.is_in_memory:
            return facts
        noted = [x for x in (self._top, *tuple(self._places)) if x and x.epoch == record.epoch]
        before = [x for x in noted if 0 < x.position < position]
        now = next((x for x in reversed(noted) if x.position == position), None)
        if loader.is_idle:
            now = Place.of(loader, record.epoch, position)
            if self._loaded is not None and self._loaded[:2] == now[:2]:
                now = now._replace(own=self._loaded.own)
        if len(last_two := [*before, *filter(None, [now])][-2:]) == 2 and position:
            # A state_dict that stays the same from batch to batch describes only the epoch.
            self._has_position |= last_two[0].own != last_two[1].own
        places = {
            "first": self._first,
            "top": self._top if position else now,
            "recent": before[-1] if before else None,
            "now": now,
        }
        facts |= {name: place and place.facts(loader) for name, place in places.items()}
        return facts | {"has_position": self._has_position, "kind": type(loader.batches).__name__}

    def bookmark(self, record: Record) -> Bookmark:
        """It is empty unless a Place can bring this loader back inside its epoch."""
        loader, top = self.loader, self._top
        is_placed = top and (
            top.own or (not loader.is_one_shot and (top.generators or loader.draws))
        )
        if not (is_placed and record.position) or loader.placement.processes.count > 1:
            return Bookmark()
        return Bookmark(record.step, self.facts(record))
