"""When `fit` saves, and writing in the background."""

import copy
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax

from lampjax.train.background import Background
from lampjax.train.checkpoint import format
from lampjax.train.checkpoint.checksums import checksum
from lampjax.train.checkpoint.folder import Folder
from lampjax.train.checkpoint.resuming import Lineage
from lampjax.train.loop.callback import Callback, Run
from lampjax.train.loop.record import Record
from lampjax.train.loop.signals import Signals
from lampjax.train.loop.training import Training
from lampjax.train.processes import is_shared
from lampjax.train.state import TrainState

# By default saving takes at most a twentieth of the time, and a long epoch is saved on the way.
_WORK_PER_SAVE = 20
_LONGEST_UNSAVED = 600.0


class Checkpoints(Callback):
    def __init__(
        self,
        folder: Folder,
        every: int | None,
        lineage: Lineage,
        record: Record,
        training: Training,
        signals: Signals,
    ) -> None:
        self.every, self._folder, self._lineage, self._record = every, folder, lineage, record
        self._training, self._signals = training, signals
        self._processes = training.placement.processes
        self._background = Background("lampjax-writer")
        self._writing: Future[None] | None = None
        self._saved_at, self._save_took = time.monotonic(), 0.0
        #: The step of the last checkpoint that is known to be whole.
        self.saved_step: int | None = None

    def _point(self, finished: bool) -> tuple[object, ...]:
        """Differs whenever there is something new to save."""
        r = self._record
        return r.steps, r.epoch, r.history.epochs, r.owed, r.met_bad_batch, finished

    def on_start(self, run: Run) -> None:
        self._last = self._point(self._lineage.was_finished)
        self._seen = self._record.epoch, self._record.history.epochs
        self.saved_step = run.step if self._record.steps else None

    def _has_waited(self, least: float) -> bool:
        is_idle = self._writing is None or self._writing.done()
        return is_idle and time.monotonic() - self._saved_at >= max(
            _WORK_PER_SAVE * self._save_took, least
        )

    def on_progress(self, run: Run) -> bool:
        return self.every is None and self._has_waited(_LONGEST_UNSAVED)

    def on_pause(self, run: Run) -> None:
        seen, self._seen = self._seen, (self._record.epoch, self._record.history.epochs)
        if self.every is not None:
            is_due = run.step % self.every == 0
        else:
            least = _LONGEST_UNSAVED if seen == self._seen else 0
            is_due = self._processes.anywhere(self._has_waited(least))
        if is_due and not run.is_done and self._point(False)[:3] != self._last[:3]:
            self._save()

    def save_and_wait(self, finished: bool = False) -> None:
        self._save(finished, waits=True)
        self._wait()

    def on_end(self, run: Run, error: BaseException | None) -> None:
        try:
            # A save needs every process at the same step.
            in_step = self._processes.count == 1 or error is None or is_shared(error)
            if in_step and not self._training.is_lost:
                self.save_and_wait(finished=error is None)
        finally:
            if self._writing is not None:
                self._writing.exception()
            self._background.close()

    def _wait(self) -> None:
        """Raises if the last write failed."""
        with self._signals.held(), self._processes.together():
            if self._writing is not None:
                writing, self._writing = self._writing, None
                if writing.exception() is not None:
                    self._last = ()
                writing.result()

    def _save(self, finished: bool = False, waits: bool = False) -> None:
        record, lineage, training = self._record, self._lineage, self._training
        if lineage.is_pruned or not record.steps or self._point(finished) == self._last:
            return
        self._wait()
        with self._signals.held():
            began, step = time.monotonic(), record.step
            # On a CPU, Orbax would write from the very memory that the next step reuses.
            on_cpu = jax.default_backend() == "cpu"
            state = training.train_state(copy=on_cpu and not waits)
            arrays, call = format.record_parts(record)
            facts = {
                "run": lineage.run,
                "calls": lineage.calls,
                "call": copy.deepcopy(call),
                "batches": lineage.batches.facts(),
                "validation": lineage.validation and lineage.validation.facts(),
                "finished": finished,
            }
            start = _starter(self._folder, state, record.best, arrays, facts)
            # Among processes, a checksum takes collectives, which all must start in one order.
            finish = None if on_cpu and self._processes.count == 1 else start()

            def write() -> None:
                (finish or start())()
                self._saved_at, self.saved_step = time.monotonic(), step
                self._save_took = self._saved_at - began

            self._last, self._writing = self._point(finished), self._background.submit(write)


def _starter(
    folder: Folder,
    state: TrainState,
    best: TrainState | None,
    history: dict[str, Any],
    facts: dict[str, Any],
) -> Callable[[], Callable[[], None]]:
    def start() -> Callable[[], None]:
        arrays = format.arrays_of(state, "state/") | history
        arrays |= {} if best is None else format.arrays_of(best, "best/")
        checksums = {name: checksum(x) for name, x in arrays.items()}
        states = {"state": state, "best": best}
        ends = {k: x and format.facts_of(x, checksums, f"{k}/") for k, x in states.items()}
        return folder.save(arrays, checksums, facts | ends)

    return start
