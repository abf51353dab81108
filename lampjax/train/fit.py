"""One call of `Trainer.fit`: steps up to the next pause, and then all that is due there."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from lampjax.data.fields import Columns
from lampjax.io.files import PathLike
from lampjax.metrics.metric import Mode, as_value
from lampjax.train import failures, generators
from lampjax.train.callback import STOP, Callback, overrides
from lampjax.train.checkpoint.data import DataTracker
from lampjax.train.checkpoint.resume import Call, OpenedRun, open_run
from lampjax.train.checkpoint.saving import Checkpoints
from lampjax.train.checkpoint.seeking import begin_tracking
from lampjax.train.checkpoint.store import Folder
from lampjax.train.chunks import Chunk
from lampjax.train.early_stopping import EarlyStopping
from lampjax.train.evaluation import Evaluation
from lampjax.train.health import LossChanges, Stalls
from lampjax.train.history import History
from lampjax.train.loader import Loader
from lampjax.train.memory import donatable
from lampjax.train.optim.states import constant_settings, evaluation_point
from lampjax.train.placement import Placement
from lampjax.train.processes import shared
from lampjax.train.programs import ProgramCache
from lampjax.train.progress import ProgressBar, Status, progress_bar
from lampjax.train.record import Hook, Record, Totals, check_same_measures
from lampjax.train.runner import ALL, Report, Runner, UnsoundStep
from lampjax.train.signals import Signals
from lampjax.train.state import Bookmark, FrozenState, TrainableState, TrainState, params_of, split
from lampjax.train.step.preview import Preview
from lampjax.train.step.step import EvaluationInputs, Step

#: Validation folds this into the key, since no step has that number.
_VALIDATION_KEY = 2**32 - 1


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked arguments of `fit`. One of `epochs` and `steps` is None."""

    batches: Iterable[Any]
    epochs: int | None
    steps: int | None
    validation: Iterable[Any] | None
    validate_every: int | None
    monitor: str | None
    mode: Mode | None
    patience: int | None
    checkpoint: PathLike | None
    checkpoint_every: int | None
    callbacks: Sequence[Callback]
    progress: bool
    donate: bool

    @property
    def periods(self) -> list[int]:
        """The call pauses when `state.step` is a multiple of any of these."""
        own = (self.validate_every, self.checkpoint_every)
        return [n for n in (*own, *(callback.every for callback in self.callbacks)) if n]


class Unfinished(tuple[TrainState, History]):
    """`(state, history)` as a failed `fit` left them."""

    #: Under `monitor` or `patience`, the best state so far.
    best: TrainState | None
    #: For a call that goes on from here: what was monitored, its values, and the checkpoint folder.
    _monitored: object
    _values: list[float]
    _folder: object


@dataclasses.dataclass
class TrainerMemory:
    """What a Trainer keeps from one call to the next."""

    programs: ProgramCache = dataclasses.field(default_factory=ProgramCache)
    unfinished: Unfinished | None = None
    #: A one-shot iterator, and the batches that were read from it but not trained on.
    unread: tuple[object, list[Chunk]] = (None, [])
    reported_unused: set[str] = dataclasses.field(default_factory=set)
    #: The columns of the tables that it has trained on.
    columns: Columns = dataclasses.field(default_factory=dict)


class Fit:
    """It trains from `start`, which is the caller's state `given` with this Trainer's settings.

    It is also the `Run` that callbacks see. Signals are held while the Record changes, which is
    why a failure at any moment loses or repeats nothing.
    """

    def __init__(
        self,
        options: Options,
        given: TrainState,
        start: TrainState,
        step: Step,
        placement: Placement,
        memory: TrainerMemory,
    ) -> None:
        self._options, self._step, self._placement, self._memory = options, step, placement, memory
        self._given, self._start = given, start.with_parts(*placement.put(split(start)))
        self._processes = processes = placement.processes
        self._signals = Signals(processes, saves=options.checkpoint is not None)
        processes.agree("whether there is validation data", options.validation is not None)
        how_long = options.epochs, options.steps, options.patience, options.periods
        processes.agree("the epochs, steps, patience and callbacks", how_long)
        if not start.step:
            memory.columns = {}
        unread = memory.unread[1] if memory.unread[0] is options.batches else []
        self._loader = Loader(options.batches, "batches", placement, memory.columns, unread)
        # An iterator keeps its own place, and data of another length starts at its top.
        position, length = map(int, start.position)
        if self._loader.is_one_shot or length != (self._loader.length or 0):
            position = 0
        self._record = Record(int(start.step), int(start.epoch), position)
        is_at_end = position == self._loader.length != 0
        #: The epoch and the position of the call's first batch.
        self._first = (self._record.epoch + 1, 0) if is_at_end else (self._record.epoch, position)
        earlier = memory.unfinished
        self._earlier = earlier if earlier is not None and earlier[0] is given else None
        self._validation: Evaluation | None = None
        self._folder = None if options.checkpoint is None else Folder(options.checkpoint, processes)
        self._stopping: EarlyStopping | None = None
        self._checkpoints: Checkpoints | None = None
        self._data: DataTracker | None = None
        self._bar: ProgressBar | None = None
        self._started_callbacks: list[Callback] = []
        self._is_running = self._is_stopped = False
        self._state_copy: TrainState | None = None
        self._copied_settings: dict[str, Any] = {}
        self.leads = processes.leads
        #: For the logs: with a checkpoint folder, the same each time that this call is resumed.
        self.name: str | None = None

    def run(self) -> tuple[TrainState, History]:
        if self._steps_left(self._record) <= 0:
            return self._start, self._record.history
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self._signals)
            cleanup.callback(self._close_loader)
            try:
                self._prepare(cleanup)
                self._train()
                self._end(None)
            except BaseException as error:
                with self._signals.held():
                    self._keep_work(error)
                raise
        self._memory.unfinished = None
        return self._record.best or self._bookmarked(), self._record.history

    def _train(self) -> None:
        self._pause(epoch_ended=False)
        while not self._is_done:
            self._loss_changes.check(self.step, is_last=False)
            steps = self._steps_to_pause()
            # What is read from a one-shot iterator is gone, and a callback may yet stop the run.
            # Draws from a global generator must come in the same order as the callbacks' draws.
            may_read_ahead = not (self._loader.is_one_shot or self._loader.draws)
            beyond = (self._steps_left(self._record) - steps) * may_read_ahead
            self._pause(epoch_ended=self._run_steps(steps, beyond))
            self._signals.pass_on_after(self._save_for_signal)
        if self._stopping is not None:
            self._stopping.check_known(self._record)

    # Steps

    def _run_steps(self, steps: int, read_ahead: int) -> bool:
        """Returns whether the epoch ended."""
        self._state_copy = None
        try:
            return self._runner.run(self._add_steps, steps, read_ahead, self._wants_pause)
        except UnsoundStep as bad:
            record, runner = self._record, self._runner
            record.met_bad_batch = True
            place = f"step {record.step} (epoch {record.epoch}, batch {record.position})"
            batch, rows = bad.chunk.first_batch(), bad.chunk.first_rows()
            arguments = self._step, runner.state, runner.frozen, batch, self._placement, rows
            raise shared(failures.bad_step(place, *arguments)) from None

    def _add_steps(self, chunk: Chunk, report: Report, preview: Preview) -> None:
        check_same_measures(self._preview, preview)
        self._record.add_steps(report, chunk.count, preview)
        self._record.due |= self._hooks("on_steps")
        if self._data is not None:
            self._data.note(chunk, self._record)

    def _wants_pause(self) -> bool:
        """It is called while the device works."""
        self._stalls.during_steps(self._record)
        if self._bar is not None:
            self._bar.update(self._status())
        is_overdue = self._checkpoints is not None and self._checkpoints.is_overdue()
        return self._processes.anywhere(is_overdue or self._signals.is_waiting)

    def _steps_left(self, record: Record) -> int:
        """It is 0 once the record has come as far as the call asks, and negative beyond that."""
        if self._options.epochs is None:
            return (self._options.steps or 0) - record.steps
        end = self._first[0] + self._options.epochs
        if record.epoch < end:
            return ALL
        is_beyond = record.epoch > end or (record.position > 0 and record.steps > 0)
        return -1 if is_beyond else 0

    def _steps_to_pause(self) -> int:
        to_pauses = (n - self.step % n for n in self._options.periods)
        return min([*to_pauses, self._steps_left(self._record)])

    @property
    def _is_done(self) -> bool:
        return self._is_stopped or self._steps_left(self._record) <= 0

    # Pauses

    def _pause(self, epoch_ended: bool) -> None:
        record, loader = self._record, self._loader
        if epoch_ended or (record.position == loader.length and not loader.peek()):
            self._end_epoch()
        if self._is_done:
            self._loss_changes.check(self.step, is_last=True)
        self._do_what_is_due()
        was_stopped = self._is_stopped
        for callback in self._options.callbacks:
            if overrides(callback, "on_pause") and self._ask(callback, "on_pause") is STOP:
                self._is_stopped = True
        if self._stopping is not None:
            self._is_stopped |= self._stopping.judge(record, lambda: self._bookmarked(self.state))
        if self._is_stopped and not was_stopped:
            self._pause(epoch_ended=False)  # The last part of a round or an epoch is now due.
        elif not self._is_done:
            if loader.epoch != record.epoch:
                loader.begin_epoch(record.epoch)
            if self._checkpoints is not None and self._checkpoints.is_due(record):
                self._checkpoints.save(self._bookmarked(), record)

    def _end_epoch(self) -> None:
        record = self._record
        if not record.position:
            raise self._loader.empty_error(again=record.steps > 0)
        with self._signals.held():
            self._state_copy = None
            if self._runner.state.pending is not None and not self._runner.apply_pending():
                place = f"the end of epoch {record.epoch}"
                raise shared(failures.bad_pending_update(place, self._step, self._runner.state))
            record.epoch, record.position = record.epoch + 1, 0
            self._note_end_of_epoch()

    def _note_end_of_epoch(self) -> None:
        if self._record.steps > self._record.steps_at_last_epoch:
            self._record.due |= self._hooks("on_epoch")
            self._record.steps_at_last_epoch = self._record.steps

    def _hooks(self, method: str) -> set[Hook]:
        """The callbacks that may have that method called at this step."""
        return {
            Hook(i, method)  # type: ignore[arg-type]
            for i, each in enumerate(self._options.callbacks)
            if overrides(each, method)
            and (method == "on_epoch" or (each.every and self.step % each.every == 0))
        }

    def _do_what_is_due(self) -> None:
        """Closes the round if it has ended, and then calls the hooks in the callbacks' order."""
        record, every = self._record, self._options.validate_every
        while True:
            if self._is_done:
                with self._signals.held():
                    self._note_end_of_epoch()
            epoch_ended = record.steps == record.steps_at_last_epoch
            round_ended = record.step % every == 0 if every else epoch_ended
            if record.totals.steps and (round_ended or self._is_done):
                with self._repeatable():
                    self._close_round()
            if not record.due:
                break
            hook = min(record.due, key=lambda hook: (hook.callback, hook.method != "on_steps"))
            with self._repeatable():
                answer = self._ask(self._options.callbacks[hook.callback], hook.method)
            with self._signals.held():
                if isinstance(answer, dict):
                    record.history.add(answer, self.step)
                if answer is STOP:
                    record.stopped_by, self._is_stopped = hook, True
                record.due.remove(hook)
                if self._stopping is not None:
                    self._stopping.awaited_callbacks.discard(hook.callback)
        if epoch_ended:
            self._stalls.after_epoch(record, self._is_done)

    @contextlib.contextmanager
    def _repeatable(self) -> Iterator[None]:
        """A resumed run repeats a block that failed, and must then draw the same numbers."""
        before = generators.global_state() if self._checkpoints and self._loader.draws else None
        try:
            yield
        except BaseException:
            if before is not None:
                generators.set_global_state(before)
            raise

    def _close_round(self) -> None:
        record, runner = self._record, self._runner
        scores = record.totals.values(self._preview)
        if self._validation is not None:
            found = self._validation.scores(_evaluation_inputs(runner.state, runner.frozen))
            scores |= {f"val_{name}": value for name, value in found.items()}
        with self._signals.held():
            record.history.add_epoch(scores, record.step)
            record.totals = Totals()

    def _ask(self, callback: Callback, method: str) -> object:
        """Calls the method, and returns STOP, its measures as a dict, or something to ignore."""
        if callback.may_change_globals:
            self._loss_changes.note_callback(self.step)
        with self._processes.together():
            answer = getattr(callback, method)(self)
            self._check_state_is_unchanged(answer)
            if isinstance(answer, Mapping):
                answer = {name: self._as_measure(name, x) for name, x in answer.items()}
        return STOP if self._processes.anywhere(answer is STOP) else answer

    def _check_state_is_unchanged(self, answer: object) -> None:
        copy, settings = self._state_copy, self._copied_settings
        is_new = isinstance(answer, TrainState) and int(answer.step) == self.step
        is_changed = is_new and answer is not copy
        if copy is not None and settings:
            is_changed |= any(
                x is not settings[at] for at, x in constant_settings(copy.opt_state).items()
            )
        if is_changed:
            raise ValueError(
                "a callback gets a copy of the state, and cannot change the one that trains. For "
                "another learning rate use an optax schedule, or change it between calls of fit."
            )

    def _as_measure(self, name: object, value: Any) -> Any:
        if not isinstance(name, str) or name in self._round_measures or name == "step":
            raise ValueError(
                f"a callback returned the measure {name!r}, and needs a string other than 'step' "
                f"and the History's own {sorted(self._round_measures)}."
            )
        return as_value(value, f"a callback's {name!r}")

    # What callbacks see

    @property
    def state(self) -> TrainState:
        if self._state_copy is None:
            self._state_copy = self._train_state(self._placement.copy(self._runner.state))
            if self._start.built_with:
                self._copied_settings = constant_settings(self._state_copy.opt_state)
        return self._state_copy

    @property
    def history(self) -> History:
        return self._record.history

    @property
    def step(self) -> int:
        return self._record.step

    def _train_state(self, trainable: TrainableState | None = None) -> TrainState:
        """By default the Runner's own arrays, which the next step invalidates."""
        record, runner = self._record, self._runner
        position = (record.position, self._loader.length or 0) if record.position else (0, 0)
        state = self._start.with_parts(trainable or runner.state, runner.frozen)
        return state.replace(epoch=record.epoch, position=position)

    def _bookmarked(self, state: TrainState | None = None) -> TrainState:
        """The state so far, for a later call to go on from."""
        bookmark = Bookmark() if self._data is None else self._data.bookmark(self._record)
        return (state or self._train_state()).replace(bookmark=bookmark)

    # Before the first step

    def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        """Goes to the checkpoint, and traces the first batches, so that a mistake shows now."""
        options, memory, placement = self._options, self._memory, self._placement
        (trainable, frozen), modes = split(self._start), {}
        if options.validation is not None:
            held_out = Loader(options.validation, "validation", placement, memory.columns)
            cleanup.callback(held_out.close)
            like = _evaluation_inputs(trainable, frozen)
            self._validation = Evaluation(self._step, like, held_out, memory.programs)
            modes = {f"val_{name}": mode for name, mode in self._validation.check().modes.items()}
        signature, resumed, position = None, None, self._first[1]
        if self._folder is not None:
            opened = self._open_folder(self._folder, cleanup)
            self._data, position = opened.data, opened.position
            signature, resumed = opened.signature, opened.resumed
        elif not self._loader.is_in_memory:
            self._data, position = begin_tracking(self._loader, self._start, self._first)
        if resumed is not None:
            trainable = resumed.trainable
        elif options.donate:
            trainable = donatable(trainable, frozen)
        else:
            trainable = placement.copy(trainable)
        runner = Runner(self._step, trainable, frozen, self._loader, memory.programs, self._signals)
        if signature is None:
            batches = min(runner.steps_a_call, self._steps_to_pause())
            signature = self._loader.first_signature(self._first[0], position, batches)
        self._preview = runner.programs.traced(signature)
        modes = self._preview.modes | modes
        self._round_measures = set(modes)
        if options.monitor is not None:
            watched = options.monitor, options.mode, options.patience
            self._stopping = EarlyStopping(*watched, modes, options.callbacks, self._processes)
        with self._signals.held():
            self._runner, self._is_running = runner, True
            if resumed is not None:
                self._record = resumed.record
                self._record.totals.drop_changed_metrics(self._preview)
                if options.donate:
                    jax.tree.map(lambda x: x.delete(), donatable(*split(self._start)))
            elif (earlier := self._earlier) and earlier._monitored == self._monitored():
                self._record.best, self._record.earlier_values = earlier.best, earlier._values
        if self._record.epoch < self._first[0]:  # The state is from after an epoch's last batch.
            self._end_epoch()
        self._record.position = position
        self._start_callbacks()

    def _open_folder(self, folder: Folder, cleanup: contextlib.ExitStack) -> OpenedRun:
        options, validation = self._options, self._validation
        cleanup.enter_context(folder.locked())
        settings = {name: getattr(options, name) for name in ("validate_every", "monitor", "mode")}
        call = Call(
            self._given.with_parts(*self._placement.put(split(self._given))),
            self._step,
            settings | {f"opt_state{at}": str(x) for at, x in self._start.built_with.items()},
            self._loader,
            validation.loader if validation else None,
            self._first,
            self._steps_left,
            goes_on=self._earlier is not None and self._earlier._folder == folder.path,
        )
        opened = open_run(folder, call)
        self._checkpoints = Checkpoints(folder, options.checkpoint_every, opened, self._signals)
        self.name = opened.facts["run"]["name"]
        return opened

    def _monitored(self) -> object:
        held_out = self._validation and self._validation.loader.describe()
        return self._stopping and (self._stopping.monitor, self._stopping.mode, held_out)

    def _start_callbacks(self) -> None:
        options, record, runner = self._options, self._record, self._runner
        record.history.unit = "epoch" if options.validate_every is None else "round"
        # A hook that a resumed run still has due may be that of a callback which is gone.
        record.due &= self._hooks("on_steps") | self._hooks("on_epoch")
        start = None if options.donate else self._start.params.trainable
        self._stalls = Stalls(self._step, start, runner, record.step, self._memory.reported_unused)
        if self._stopping is not None:
            self._stopping.start(record)
        for callback in options.callbacks:
            with self._processes.together():
                callback.on_start(self)
            self._started_callbacks.append(callback)
        programs = [x.programs for x in (runner, self._validation) if x is not None]
        if any(x.may_change_globals and overrides(x, "on_start") for x in options.callbacks):
            for each in programs:
                each.trace_again()
        self._loss_changes = LossChanges(programs, self._processes)
        if options.progress and self.leads:
            total = options.steps
            if options.epochs is not None and self._loader.length is not None:
                total = max(0, options.epochs * self._loader.length - self._first[1])
            self._bar = progress_bar(total, record.steps)

    def _status(self) -> Status:
        return Status(self.history.steps.count, self._epoch_label(), self.history)

    def _epoch_label(self) -> str:
        number = self._record.epoch - self._first[0] + bool(self._record.position)
        epochs = self._options.epochs
        return f"epoch {max(1, number)}" + (f"/{epochs}" if epochs else "")

    # The end

    def _save_for_signal(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.save(self._bookmarked(), self._record, waits=True)

    def _end(self, error: BaseException | None) -> None:
        """Tells every callback and then saves, also if one of those fails."""
        callbacks, checkpoints, bar = self._started_callbacks, self._checkpoints, self._bar
        self._started_callbacks, self._bar = [], None
        with contextlib.ExitStack() as stack:
            if checkpoints is not None:
                has_state = self._is_running and not self._runner.is_lost
                state = self._bookmarked() if has_state else None
                stack.callback(checkpoints.end, state, self._record, error)
            if bar is not None:
                stack.callback(bar.close, self._status())
            for callback in reversed(callbacks):
                stack.callback(callback.on_end, self, error)

    def _keep_work(self, error: BaseException) -> None:
        """Saves the work so far, and hands it over. Nothing here takes the place of `error`."""
        record, stopping = self._record, self._stopping
        self._loader.close()
        is_lost = self._is_running and self._runner.is_lost
        if record.steps and not is_lost and self._processes.count == 1:
            if not isinstance(error, Exception):
                with _noting_failure(error, "Training on the batches that were already read"):
                    self._use_up_iterator()
            if stopping is not None:
                with _noting_failure(error, "Keeping the best state"):
                    stopping.keep_best(record, lambda: self._bookmarked(self.state))
        with _noting_failure(error, "Saving the work so far, or a callback's on_end,"):
            self._end(error)
        state = None if is_lost else self._bookmarked() if self._is_running else self._start
        vars(error).update(state=state, history=record.history, best=record.best)
        if state is None:
            saved = self._checkpoints and self._checkpoints.saved_step
            error.add_note(
                "The state was too large to keep a copy of, and went with the call that failed. "
                + (f"The checkpoint of step {saved} stands." if saved else "It had no checkpoint.")
            )
            return
        if record.steps or self._memory.unfinished is None:
            self._memory.unfinished = kept = Unfinished((state, record.history))
            kept.best, kept._monitored = record.best, self._monitored()
            kept._values = stopping.values(record) if stopping else []
            kept._folder = self._folder and self._folder.path
        if record.steps:
            best = ". The best state is trainer.unfinished.best" if record.best else ""
            error.add_note(
                f"The work so far ({record.steps} steps) is kept in this exception's .state and "
                f".history, and as: state, history = trainer.unfinished{best}"
            )

    def _use_up_iterator(self) -> None:
        """Trains on what has been read from a one-shot iterator, which would otherwise be lost."""
        record, every = self._record, self._options.validate_every
        steps = min(sum(chunk.count for chunk in self._loader.unread()), self._steps_to_pause())
        is_round_due = every and record.totals.steps and record.step % every == 0
        if steps > 0 and not (record.due or is_round_due):
            self._run_steps(steps, read_ahead=0)

    def _close_loader(self) -> None:
        self._loader.close()
        unread = self._loader.unread()
        self._memory.unread = self._options.batches if unread else None, unread


def _evaluation_inputs(state: TrainableState, frozen: FrozenState) -> EvaluationInputs:
    params = evaluation_point(state.opt_state, params_of(state, frozen))
    return EvaluationInputs(params, jax.random.fold_in(frozen.key, _VALIDATION_KEY), state.step)


@contextlib.contextmanager
def _noting_failure(error: BaseException, doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as further:
        error.add_note(f"{doing} failed too: {type(further).__name__}: {further}")
