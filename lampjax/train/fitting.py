"""One call of `Trainer.fit`: epochs, validation, early stopping, and keeping what is done."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from lampjax.train.checkpoints import Checkpoints
from lampjax.train.engine import Engine
from lampjax.train.feed import Chunk, Feed
from lampjax.train.history import History, Steps
from lampjax.train.interrupts import uninterrupted
from lampjax.train.loop import Queue, Result
from lampjax.train.progress import Progress, progress_bar
from lampjax.train.record import Record
from lampjax.train.state import TrainState, joined, params_of
from lampjax.train.stopping import Stopping

_VALIDATION_KEY = 2**32 - 1  # No step has this number.


@dataclasses.dataclass(frozen=True)
class Plan:
    batches: Feed
    validation: Feed | None
    #: One of these two is None.
    epochs: int | None
    steps: int | None
    stopping: Stopping | None
    on_epoch: Callable[[TrainState, History], Any] | None
    progress: bool


class Fit:
    def __init__(self, engine: Engine, plan: Plan, start: TrainState) -> None:
        self.engine, self.plan, self.feed = engine, plan, plan.batches
        self._before, fixed = engine.parts(start)
        loop = engine.loop(self._before, self.feed.source)
        self.queue = Queue(loop, engine.copy(self._before), fixed)
        epoch, (position, length) = int(start.epoch), map(int, start.position)
        if self.feed.one_shot or length != (self.feed.length or 0):
            position = 0  # An iterator keeps its own place, and other data starts at its top.
        elif position == self.feed.length:
            epoch, position = epoch + 1, 0
        self.record = Record(epoch, position)
        self._first_epoch, self._first_position = epoch, position
        self._first_step = int(start.step)
        self._checkpoints: Checkpoints | None = None
        self._bar = Progress(None, 0)

    def state(self, own: bool = True) -> TrainState:
        """The state so far. Unless it has buffers of its own, the next step invalidates it."""
        moving = self.engine.copy(self.queue.carry) if own else self.queue.carry
        position = (self.record.position, self.feed.length or 0) if self.record.position else (0, 0)
        return joined(moving, self.queue.fixed, self.record.epoch, position)

    def run(self, checkpoints: Checkpoints | None) -> tuple[TrainState, History]:
        self.feed.seek(self.record.epoch, self.record.position)
        try:
            if checkpoints is not None and not self._is_done():
                self._resume(checkpoints)
            show = self.plan.progress and self.engine.placement.leads
            self._bar = progress_bar(show, self._total_steps(), self.record.steps)
            while not self._is_done() or self.record.open_steps.count:
                self._close_epoch(ended=self._train_epoch())
            self._save(finished=True)
        finally:
            with uninterrupted():
                while self.queue:
                    self._account(self.queue.receive())
            self._bar.update(self.record.history, self._label(), final=True)
        return self.record.best or self.state(own=False), self.record.history

    def save_unfinished(self) -> None:
        if self.engine.placement.processes == 1:  # A save needs every process at the same step.
            self._save()

    # The goal

    def _is_done(self) -> bool:
        plan, record = self.plan, self.record
        if plan.stopping and plan.stopping.is_over(record.history.get(plan.stopping.monitor, [])):
            return True
        return self._beyond_goal() >= 0

    def _beyond_goal(self) -> int:
        if self.plan.epochs is not None:
            return self.record.epoch - self._first_epoch - self.plan.epochs
        return self.record.steps - (self.plan.steps or 0)

    def _total_steps(self) -> int | None:
        if self.plan.epochs is None or self.feed.length is None:
            return self.plan.steps
        return max(0, self.plan.epochs * self.feed.length - self._first_position)

    def _label(self) -> str:
        number = self.record.epoch - self._first_epoch + bool(self.record.position)
        return f"epoch {max(1, number)}" + (f"/{self.plan.epochs}" if self.plan.epochs else "")

    # Steps

    def _train_epoch(self) -> bool:
        """Trains to the end of the epoch or to the last step. Returns whether the epoch ended."""
        sent, checkpoints = self.record.steps, self._checkpoints
        self._ask(sent)
        while sent != self.plan.steps:
            chunk = self.queue.fetch(self.feed)
            if chunk is None:
                break
            sent += chunk.count
            while self.queue.full:
                self._receive()
            self._ask(sent)  # Before the call, which on a GPU returns only when its loop ends.
            self._send(chunk)
            if checkpoints is not None and checkpoints.due(sent, at_epoch_end=False):
                self._drain()
                if self.record.position != self.feed.length:
                    self._save()
        self._drain()
        return sent != self.plan.steps or self.record.position == self.feed.length

    def _ask(self, sent: int) -> None:
        """Starts on the batches after so many steps, up to the next save or the last step."""
        most, checkpoints = self.queue.loop.steps_a_call, self._checkpoints
        if self.plan.steps is not None:
            most = min(most, self.plan.steps - sent)
        if checkpoints is not None and checkpoints.every is not None:
            most = min(most, checkpoints.every - sent % checkpoints.every)
        if most:
            self.queue.ask(self.feed, most)

    def _send(self, chunk: Chunk) -> None:
        with uninterrupted():
            queue = self.queue
            queue.carry = self.engine.with_room(queue.carry, queue.fixed, chunk.batch(0))
            queue.send(chunk)

    def _drain(self) -> None:
        while self.queue:
            self._receive()

    def _receive(self) -> None:
        with uninterrupted():
            result = self.queue.receive()
            self._account(result)
        if not result.sound:
            if self.queue.loop.rewinds and result.chunk.count > 1:
                for i in range(result.chunk.count):  # One at a time, up to the bad one.
                    self._send(result.chunk.only(i))
                    self._receive()
                raise RuntimeError("a step failed, then passed when repeated: is the loss pure?")
            raise self._diagnose(result)
        self._bar.update(self.record.history, self._label())

    def _account(self, result: Result) -> None:
        self.record.add_steps(result.values, result.weights)

    def _diagnose(self, result: Result) -> Exception:
        moving, chunk, i = self.queue.carry, result.chunk, len(result.weights)
        step = self._first_step + self.record.steps
        place = f"step {step} (epoch {self.record.epoch}, batch {self.record.position})"
        rows = None if chunk.rows is None else chunk.rows[i]
        return self.engine.diagnose(place, moving, self.queue.fixed, chunk.batch(i), rows)

    # Epochs

    def _close_epoch(self, ended: bool) -> None:
        record, plan = self.record, self.plan
        if not record.open_steps.count and not record.position:
            raise self.feed.empty_error(again=record.steps > 0)
        if ended and self.queue.carry.pending is not None:
            with uninterrupted():
                self.queue.carry, finite = self.engine.flush(self.queue.carry)
            if not finite:
                place = f"the end of epoch {record.epoch}"
                raise self.engine.diagnose_flush(place, self.queue.carry)
        scores = self._scores() if record.open_steps.count else {}
        with uninterrupted():
            record.history.add_epoch(scores)
            record.open_steps = Steps()
            if ended:
                record.epoch, record.position = record.epoch + 1, 0
            if plan.stopping is not None and scores:
                plan.stopping.check(scores)
                values = record.history[plan.stopping.monitor]
                if plan.stopping.best_epoch(values) == len(values) - 1:
                    record.best = self.state()
        self._bar.update(record.history, self._label())
        if plan.on_epoch is not None and scores:
            plan.on_epoch(self.state(), record.history)
        if not self._is_done():
            if self._checkpoints is not None and self._checkpoints.due(record.steps, True):
                self._save()
            self.feed.seek(record.epoch, 0)

    def _scores(self) -> dict[str, float]:
        scores = self.record.open_means()
        if self.plan.validation is not None:
            moving, fixed = self.queue.carry, self.queue.fixed
            key = jax.random.fold_in(fixed.key, _VALIDATION_KEY)
            again = self.record.history.epochs > 0
            params = params_of(moving, fixed)
            found = self.engine.evaluate(params, self.plan.validation, key, moving.step, again)
            scores |= {f"val_{name}": value for name, value in found.items()}
        return scores

    # Checkpoints

    def _resume(self, checkpoints: Checkpoints) -> None:
        """Takes the first step, by which a run is known, and jumps to its last checkpoint."""
        self.queue.ask(self.feed, 1)
        chunk = self.queue.fetch(self.feed)
        if chunk is None:
            raise self.feed.empty_error(again=self.record.position > 0)
        self._send(chunk)
        self._drain()
        loss = float(self.record.history.steps["loss"][0])
        after, fixed = self.queue.carry, self.queue.fixed
        redrawn = checkpoints.predates_tiled_dropout and self.engine.drops_attention(
            after, fixed, chunk.batch(0)
        )
        found = checkpoints.after_first_step(chunk, loss, self._before, after, redrawn)
        if found is not None:
            with uninterrupted():
                state, self.record = found
                self.queue.carry = self.engine.copy(self.engine.parts(state)[0])
            partway = self.plan.epochs is not None and self.record.position > 0
            if self._beyond_goal() + partway > 0:
                raise ValueError(
                    f"the run in {checkpoints.folder.path} has gone further than this call asks: "
                    f"{self.record.steps} steps. Ask for at least as much, or use a new folder."
                )
            self.feed.skip_to(self.record.steps)
            self.feed.seek(self.record.epoch, self.record.position)
        self._checkpoints = checkpoints
        if found is None and checkpoints.every == 1:
            self._save()

    def _save(self, finished: bool = False) -> None:
        if self._checkpoints is not None:
            with uninterrupted():
                self._checkpoints.save(self.state(own=False), self.record, finished)
