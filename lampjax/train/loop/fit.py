"""One call of `Trainer.fit`: steps up to the next pause, and then the callbacks that are due."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from lampjax.metrics.metric import as_value
from lampjax.train.history import History
from lampjax.train.loop.callback import STOP, Callback, overrides
from lampjax.train.loop.chunks import Chunk
from lampjax.train.loop.goal import Goal
from lampjax.train.loop.record import Call, Record
from lampjax.train.loop.runner import ALL
from lampjax.train.loop.signals import Signals
from lampjax.train.loop.training import Training
from lampjax.train.state import TrainState

#: The first callback closes the rounds.
_CLOSE_ROUND = Call(0, "on_steps")


class Fit:
    """It is the `Run` that its callbacks see."""

    name: str | None = None

    def __init__(
        self,
        goal: Goal,
        record: Record,
        training: Training,
        signals: Signals,
    ) -> None:
        self._goal, self._record, self._training = goal, record, training
        self._signals = signals
        self._callbacks: Sequence[Callback] = ()
        self._feed, self._processes = training.feed, training.placement.processes
        self.leads = self._processes.leads
        #: The names of the measures that rounds give, which no callback may take.
        self.own_names: set[str] = set()
        #: The ids of the user's callbacks that may give measures, and have not yet been called.
        self.unheard: set[int] = set()
        self._started: list[Callback] = []
        self._stopped = False
        self._copy: TrainState | None = None
        training.listeners.append(self._note_due)

    @property
    def state(self) -> TrainState:
        if self._copy is None:
            self._copy = self._training.train_state(copy=True)
        return self._copy

    @property
    def history(self) -> History:
        return self._record.history

    @property
    def step(self) -> int:
        return self._record.step

    @property
    def is_done(self) -> bool:
        return self._stopped or self._goal.steps_left(self._record) <= 0

    @property
    def has_heard_all(self) -> bool:
        return not self.unheard

    def run(self, callbacks: Sequence[Callback], save: Callable[[], None]) -> None:
        """`save` is for a signal that waits."""
        self._callbacks = callbacks
        # A call that a resumed run still owes may be to a callback that is no longer there.
        self._record.due &= {_CLOSE_ROUND, *self._calls("on_steps"), *self._calls("on_epoch")}
        for callback in self._callbacks:
            with self._processes.together():
                callback.on_start(self)
            self._started.append(callback)
        self._pause(epoch_ended=False)
        while not self.is_done:
            self._copy, steps = None, self._steps_to_pause()
            # What is read from a one-shot iterator is gone, and a callback may yet stop the run.
            ahead = 0 if self._feed.source.one_shot else self._goal.steps_left(self._record) - steps
            self._pause(self._training.run(steps, ahead, self._wants_pause))
            self._signals.pass_on_after(save)

    def _steps_to_pause(self) -> int:
        periods = (callback.every for callback in self._callbacks if callback.every)
        soonest = min((every - self.step % every for every in periods), default=ALL)
        return min(soonest, self._goal.steps_left(self._record))

    def _wants_pause(self) -> bool:
        asked = [callback.on_progress(self) for callback in self._callbacks]
        return self._processes.anywhere(any(asked) or self._signals.is_waiting)

    def _calls(self, hook: str) -> set[Call]:
        """The calls of that hook that this step may have."""
        return {
            Call(i, hook)  # type: ignore[arg-type]
            for i, each in enumerate(self._callbacks)
            if overrides(each, hook)
            and (hook == "on_epoch" or (each.every and self.step % each.every == 0))
        }

    def _note_due(self, chunk: Chunk) -> None:
        self._record.due |= self._calls("on_steps")

    # Pauses

    def _pause(self, epoch_ended: bool) -> None:
        record = self._record
        if epoch_ended or (record.position == self._feed.source.length and not self._feed.peek()):
            self._end_epoch()
        self._settle()
        if self._feed.epoch != record.epoch and not self.is_done:
            self._feed.begin(record.epoch)
        stops = False
        for callback in self._callbacks:
            if overrides(callback, "on_pause") and self._ask(callback, "on_pause") is STOP:
                stops, self._stopped = not self._stopped, True
        if stops:  # The last part of a round or an epoch is now due.
            self._pause(epoch_ended=False)

    def _end_epoch(self) -> None:
        record = self._record
        if not record.position:
            raise self._feed.source.empty_error(again=record.steps > 0)
        with self._signals.held():
            self._copy = None
            self._training.end_epoch()
            self._note_epoch()

    def _note_epoch(self) -> None:
        if self._record.steps > self._record.reported:
            self._record.due |= self._calls("on_epoch")
            self._record.reported = self._record.steps

    def _settle(self) -> None:
        """Makes the calls that are due, in the callbacks' order."""
        record = self._record
        while True:
            with self._signals.held():
                if self.is_done:
                    self._note_epoch()
                    record.due |= {_CLOSE_ROUND} if record.totals.steps else set()
            if not record.due:
                return
            call = min(record.due, key=lambda call: (call.callback, call.hook != "on_steps"))
            answer = self._ask(self._callbacks[call.callback], call.hook)
            with self._signals.held():
                if isinstance(answer, dict):
                    record.history.add(answer, self.step)
                if answer is STOP:
                    record.stopper, self._stopped = call, True
                record.due.remove(call)
                self.unheard.discard(id(self._callbacks[call.callback]))

    def _ask(self, callback: Callback, hook: str) -> object:
        with self._processes.together():
            answer = getattr(callback, hook)(self)
            if isinstance(answer, Mapping):
                answer = {
                    self._checked(k): as_value(x, f"a callback's {k!r}") for k, x in answer.items()
                }
        return STOP if self._processes.anywhere(answer is STOP) else answer

    def _checked(self, name: object) -> str:
        if not isinstance(name, str) or name in self.own_names or name == "step":
            raise ValueError(
                f"a callback returned the measure {name!r}, and needs a string other than 'step' "
                f"and the History's own {sorted(self.own_names)}."
            )
        return name

    # The end

    def use_up_iterator(self) -> None:
        """Trains on what has been read from a one-shot iterator, which would otherwise be lost."""
        steps = min(sum(chunk.count for chunk in self._feed.unread()), self._steps_to_pause())
        if steps > 0 and self._started and not self._record.due:
            self._copy = None
            self._training.run(steps)

    def end(self, error: BaseException | None) -> None:
        """Tells every callback, also if one of them fails."""
        with contextlib.ExitStack() as stack:
            for callback in reversed(self._started):
                stack.callback(callback.on_end, self, error)
            self._started, self._callbacks, self._copy = [], (), None
