"""Decides when `fit` saves a checkpoint, and writes it in the background."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax

from lampjax.train.background import BackgroundThread
from lampjax.train.checkpoint import format
from lampjax.train.checkpoint.resume import OpenedRun
from lampjax.train.checkpoint.store import CheckpointFolder, checksum
from lampjax.train.processes import is_synchronized
from lampjax.train.record import FitRecord
from lampjax.train.signals import Signals
from lampjax.train.state import TrainState, split

# Without `checkpoint_every`, the time between saves is at least `_WORK_PER_SAVE` times as long as a
# save takes. Within a long round, a save happens every `_LONGEST_UNSAVED` seconds.
_WORK_PER_SAVE = 20
_LONGEST_UNSAVED = 600.0


class CheckpointWriter:
    def __init__(
        self, folder: CheckpointFolder, every: int | None, run: OpenedRun, signals: Signals
    ) -> None:
        self._folder, self._every, self._signals = folder, every, signals
        self._metadata, self._is_pruned = run.metadata, run.is_pruned
        self._data, self._samples = run.data, run.samples
        self._placement = run.data.loader.placement
        self._processes = self._placement.processes
        self._writer = BackgroundThread("lampjax-writer")
        self._writing: Future[None] | None = None
        self._saved_at, self._save_took = time.monotonic(), 0.0
        resumed = run.resumed
        #: The `_version` of the last save. `_last_pause` is the epoch and the round at the last
        #: pause.
        self._saved_version = _version(resumed.record, resumed.was_finished) if resumed else ()
        self._last_pause = self._saved_version[1:3]
        #: The step of the last checkpoint that is known to be complete.
        self.saved_step = resumed and resumed.record.step

    def is_overdue(self) -> bool:
        """Whether a long round should pause for a save."""
        return self._every is None and self._has_waited(_LONGEST_UNSAVED)

    def is_due(self, record: FitRecord) -> bool:
        """Whether to save at this pause."""
        before, self._last_pause = self._last_pause, (record.epoch, record.history.epochs)
        if self._every is not None:
            is_time = record.step % self._every == 0
        else:
            least = _LONGEST_UNSAVED if before == self._last_pause else 0
            is_time = self._processes.in_any(self._has_waited(least))
        return is_time and _version(record, False)[:3] != self._saved_version[:3]

    def _has_waited(self, least: float) -> bool:
        is_idle = self._writing is None or self._writing.done()
        seconds = max(_WORK_PER_SAVE * self._save_took, least)
        return is_idle and time.monotonic() - self._saved_at >= seconds

    def save(
        self, state: TrainState, record: FitRecord, waits: bool = False, finished: bool = False
    ) -> None:
        """Saves a checkpoint, unless nothing has changed since the last one.

        With `waits`, it returns when the write is complete. Otherwise it returns as soon as the
        next step may reuse the state's memory.
        """
        self._wait()
        version = _version(record, finished)
        if self._is_pruned or not record.steps or version == self._saved_version:
            return
        with self._signals.deferred():
            began, step, on_cpu = time.monotonic(), record.step, jax.default_backend() == "cpu"
            if on_cpu and not waits:
                # On a CPU, Orbax makes no copy, so it would read memory that the next step
                # overwrites.
                trainable, frozen = split(state)
                state = state.with_parts(self._placement.copy(trainable), frozen)
            start_writing = self._prepared(state, record, finished)
            # With several processes, checksums use collective operations. Every process must start
            # its collectives in the same order, so they cannot run on the writing thread.
            finish = None if on_cpu and self._processes.count == 1 else start_writing()

            def write() -> None:
                (finish or start_writing())()
                self._saved_at, self.saved_step = time.monotonic(), step
                self._save_took = self._saved_at - began

            self._saved_version, self._writing = version, self._writer.submit(write)
        if waits:
            self._wait()

    def _prepared(
        self, state: TrainState, record: FitRecord, finished: bool
    ) -> Callable[[], Callable[[], None]]:
        """Copies the record now, and returns a function that starts the save on any thread.

        The returned function in turn returns a function that waits for the save to finish.
        """
        history, call = format.record_parts(record)
        states = {"state": state, "best": record.best}
        data = self._processes.gather_json(self._data.metadata(record) | self._samples)
        metadata = self._metadata | {"call": call, "data": data, "finished": finished}

        def start_writing() -> Callable[[], None]:
            arrays: dict[str, Any] = {}
            for which, each in states.items():
                arrays |= {} if each is None else format.arrays_of(each, f"{which}/")
            arrays |= history
            checksums = {name: checksum(x) for name, x in arrays.items()}
            state_metadata = {
                k: x and format.metadata_of(x, checksums, f"{k}/") for k, x in states.items()
            }
            return self._folder.save(arrays, checksums, metadata | state_metadata)

        return start_writing

    def end(self, state: TrainState | None, record: FitRecord, error: BaseException | None) -> None:
        """Saves the final state, if there is one, and ends the writing thread."""
        if self._writer.is_closed:  # An earlier call of this method raised `error`.
            return
        try:
            # A save needs every process at the same step.
            in_step = self._processes.count == 1 or error is None or is_synchronized(error)
            if state is not None and in_step:
                self.save(state, record, waits=True, finished=error is None)
        finally:
            if self._writing is not None:
                self._writing.exception()
            self._writer.close()

    def _wait(self) -> None:
        """Waits for the write in progress, and raises if it failed."""
        with self._signals.deferred(), self._processes.failing_together():
            if self._writing is not None:
                writing, self._writing = self._writing, None
                if writing.exception() is not None:
                    self._saved_version = ()
                writing.result()


def _version(record: FitRecord, finished: bool) -> tuple[object, ...]:
    """A value that changes whenever there is something new to save."""
    progress = record.steps, record.epoch, record.history.epochs
    return *progress, record.due_on_resume, record.next_batch_failed, finished
