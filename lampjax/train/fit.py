"""One call of `Trainer.fit`.

The call alternates between running steps and *pauses*. At a pause it does whatever is due: it
validates, calls the callbacks, checks for early stopping and saves a checkpoint.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax

from lampjax.core.types import PyTree
from lampjax.data.fields import Columns
from lampjax.io.files import PathLike
from lampjax.metrics.metric import Mode, Value, as_value
from lampjax.train import failures, global_rng
from lampjax.train.callback import STOP, Callback, overrides
from lampjax.train.checkpoint.data import DataTracker
from lampjax.train.checkpoint.resume import FitCall, OpenedRun, open_run
from lampjax.train.checkpoint.saving import CheckpointWriter
from lampjax.train.checkpoint.seeking import begin_tracking
from lampjax.train.checkpoint.store import CheckpointFolder
from lampjax.train.chunks import Chunk
from lampjax.train.early_stopping import EarlyStopping
from lampjax.train.evaluation import Evaluation
from lampjax.train.health import LossChangeDetector, StallDetector
from lampjax.train.history import History
from lampjax.train.loader import Loader
from lampjax.train.memory import donatable
from lampjax.train.optim.states import constant_settings, evaluation_point
from lampjax.train.placement import Placement
from lampjax.train.processes import synchronized
from lampjax.train.programs import ProgramCache
from lampjax.train.progress import ProgressBar, Status, progress_bar
from lampjax.train.record import FitRecord, Hook, Totals, check_same_measures
from lampjax.train.runner import REST_OF_EPOCH, FailedStep, Report, Runner
from lampjax.train.signals import Signals
from lampjax.train.state import Bookmark, FrozenState, TrainableState, TrainState, params_of, split
from lampjax.train.step.step import EvaluationInputs, TrainingStep
from lampjax.train.step.traced_step import TracedStep

#: Validation folds this number into the state's random key. Training folds in the step number,
#: which stays below this value, so the two never share a key.
_VALIDATION_KEY = 2**32 - 1


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The validated arguments of `fit`. Exactly one of `epochs` and `steps` is None."""

    batches: Iterable[PyTree]
    epochs: int | None
    steps: int | None
    validation: Iterable[PyTree] | None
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
    #: Kept for a later call that continues from this state: the result of `Fit._monitored`, the
    #: monitored metric's values so far, and the path of the checkpoint folder.
    _monitored: object
    _values: list[float]
    _folder: object


@dataclasses.dataclass
class TrainerCache:
    """What a Trainer keeps from one call to the next."""

    programs: ProgramCache = dataclasses.field(default_factory=ProgramCache)
    unfinished: Unfinished | None = None
    #: A one-shot iterator, and the batches that were read from it but not yet trained on.
    unread: tuple[object, list[Chunk]] = (None, [])
    reported_unused: set[str] = dataclasses.field(default_factory=set)
    #: The column names of the data frames that were trained on, which later data must match.
    columns: Columns = dataclasses.field(default_factory=dict)


class Fit:
    """Runs one call of `fit`. It is also the `Run` that callbacks receive.

    `given` is the state that the user passed. Training begins from `start`, which is that state
    with this Trainer's injected hyperparameters.

    Signals are deferred whenever the FitRecord changes, so it always matches the state. That is why
    a failure at any moment neither loses nor repeats a step or a callback.
    """

    def __init__(
        self,
        options: FitOptions,
        given: TrainState,
        start: TrainState,
        step: TrainingStep,
        placement: Placement,
        cache: TrainerCache,
    ) -> None:
        self._options, self._step, self._placement, self._cache = options, step, placement, cache
        self._given, self._start = given, start.with_parts(*placement.put(split(start)))
        self._processes = processes = placement.processes
        self._signals = Signals(processes, saves=options.checkpoint is not None)
        processes.check_same("whether there is validation data", options.validation is not None)
        how_long = options.epochs, options.steps, options.patience, options.periods
        processes.check_same("the epochs, steps, patience and callbacks", how_long)
        if not start.step:
            cache.columns = {}
        unread = cache.unread[1] if cache.unread[0] is options.batches else []
        self._loader = Loader(options.batches, "batches", placement, cache.columns, unread)
        # Ignore the state's position in two cases: a one-shot iterator tracks its own position, and
        # data with a different number of batches starts from its first batch.
        position, length = map(int, start.position)
        if self._loader.is_one_shot or length != (self._loader.length or 0):
            position = 0
        self._record = FitRecord(int(start.step), int(start.epoch), position)
        epoch, is_at_end = self._record.epoch, position == self._loader.length != 0
        #: The epoch and the position of the call's first batch.
        self._start_position = (epoch + 1, 0) if is_at_end else (epoch, position)
        failed = cache.unfinished
        #: The unfinished work of the previous call, if that call failed and this call continues
        #: from its state.
        self._failed_call = failed if failed is not None and failed[0] is given else None
        self._validation: Evaluation | None = None
        path = options.checkpoint
        self._folder = None if path is None else CheckpointFolder(path, processes)
        self._stopping: EarlyStopping | None = None
        self._writer: CheckpointWriter | None = None
        self._data_tracker: DataTracker | None = None
        self._bar: ProgressBar | None = None
        self._started_callbacks: list[Callback] = []
        self._is_running = self._is_stopped = False
        self._state_copy: TrainState | None = None
        self._copied_settings: dict[str, jax.Array] = {}
        self.leads = processes.leads
        #: `Run.name`, by which a log recognises a resumed call.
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
                with self._signals.deferred():
                    self._keep_work(error)
                raise
        self._cache.unfinished = None
        return self._record.best or self._bookmarked(), self._record.history

    def _train(self) -> None:
        self._pause(epoch_ended=False)
        while not self._is_done:
            self._change_detector.check(self.step, is_last=False)
            steps = self._steps_to_pause()
            # Reading past the next pause is unsafe in two cases. A one-shot iterator would lose
            # those batches if a callback stopped the run. And a loader that uses a global random
            # generator must draw in a fixed order with the callbacks.
            may_read_ahead = not (self._loader.is_one_shot or self._loader.uses_global_rng)
            beyond = (self._steps_left(self._record) - steps) * may_read_ahead
            self._pause(epoch_ended=self._run_steps(steps, beyond))
            self._signals.deliver_after(self._save_for_signal)
        if self._stopping is not None:
            self._stopping.check_known(self._record)

    # Steps

    def _run_steps(self, steps: int, read_ahead: int) -> bool:
        """Runs up to `steps` steps, and returns whether the epoch ended first."""
        self._state_copy = None
        try:
            return self._runner.run(self._add_steps, steps, read_ahead, self._wants_pause)
        except FailedStep as bad:
            record, runner = self._record, self._runner
            record.next_batch_failed = True
            where = f"step {record.step} (epoch {record.epoch}, batch {record.position})"
            batch, rows = bad.chunk.first_batch(), bad.chunk.first_rows()
            arguments = self._step, runner.state, runner.frozen, batch, self._placement, rows
            raise synchronized(failures.step_error(where, *arguments)) from None

    def _add_steps(self, chunk: Chunk, report: Report, traced: TracedStep) -> None:
        """Records steps that have succeeded. This is the Runner's listener."""
        check_same_measures(self._traced_step, traced)
        self._record.add_steps(report, chunk.count, traced)
        self._record.due |= self._hooks("on_steps")
        if self._data_tracker is not None:
            self._data_tracker.note(chunk, self._record)

    def _wants_pause(self) -> bool:
        """Whether to pause early, for a signal or an overdue checkpoint.

        The Runner calls this method while the device is busy, which makes it a good place to check
        for stalled training and update the progress bar too.
        """
        self._stall_detector.during_steps(self._record)
        if self._bar is not None:
            self._bar.update(self._status())
        is_overdue = self._writer is not None and self._writer.is_overdue()
        return self._processes.in_any(is_overdue or self._signals.is_pending)

    def _steps_left(self, record: FitRecord) -> int:
        """The steps that remain after `record`, or REST_OF_EPOCH if only whole epochs are counted.

        It is negative if the record, which may be a checkpoint's, is past the end of this call.
        """
        if self._options.epochs is None:
            return (self._options.steps or 0) - record.steps
        end = self._start_position[0] + self._options.epochs
        if record.epoch < end:
            return REST_OF_EPOCH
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
        """Does all that is due at this step: validation, callbacks, early stopping and saving."""
        record, loader = self._record, self._loader
        if epoch_ended or (record.position == loader.length and not loader.peek()):
            self._end_epoch()
        if self._is_done:
            self._change_detector.check(self.step, is_last=True)
        self._do_what_is_due()
        was_stopped = self._is_stopped
        for callback in self._options.callbacks:
            if overrides(callback, "on_pause") and self._call_hook(callback, "on_pause") is STOP:
                self._is_stopped = True
        if self._stopping is not None:
            self._is_stopped |= self._stopping.should_stop(record, self._state_to_keep)
        if self._is_stopped and not was_stopped:
            self._pause(epoch_ended=False)  # Stopping makes the last partial round and epoch due.
        elif not self._is_done:
            if loader.epoch != record.epoch:
                loader.begin_epoch(record.epoch)
            if self._writer is not None and self._writer.is_due(record):
                self._writer.save(self._bookmarked(), record)

    def _end_epoch(self) -> None:
        record = self._record
        if not record.position:
            raise self._loader.empty_error(again=record.steps > 0)
        with self._signals.deferred():
            self._state_copy = None
            if self._runner.state.pending is not None and not self._runner.apply_pending():
                where = f"the end of epoch {record.epoch}"
                raise synchronized(
                    failures.pending_update_error(where, self._step, self._runner.state)
                )
            record.epoch, record.position = record.epoch + 1, 0
            self._note_end_of_epoch()

    def _note_end_of_epoch(self) -> None:
        """Marks the `on_epoch` hooks as due, if a step has run since they were last marked."""
        if self._record.steps > self._record.steps_at_last_epoch:
            self._record.due |= self._hooks("on_epoch")
            self._record.steps_at_last_epoch = self._record.steps

    def _hooks(self, method: str) -> set[Hook]:
        """A Hook for each callback that overrides `method`.

        For `on_steps`, the current step must also be a multiple of the callback's `every`.
        """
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
                with self._signals.deferred():
                    self._note_end_of_epoch()
            epoch_ended = record.steps == record.steps_at_last_epoch
            round_ended = record.step % every == 0 if every else epoch_ended
            if record.totals.steps and (round_ended or self._is_done):
                with self._restoring_rng_on_error():
                    self._close_round()
            if not record.due:
                break
            hook = min(record.due, key=lambda hook: (hook.callback, hook.method != "on_steps"))
            with self._restoring_rng_on_error():
                answer = self._call_hook(self._options.callbacks[hook.callback], hook.method)
            with self._signals.deferred():
                if isinstance(answer, dict):
                    record.history.add(answer, self.step)
                if answer is STOP:
                    record.stopped_by, self._is_stopped = hook, True
                record.due.remove(hook)
                if self._stopping is not None:
                    self._stopping.awaited_callbacks.discard(hook.callback)
        if epoch_ended:
            self._stall_detector.after_epoch(record, self._is_done)

    @contextlib.contextmanager
    def _restoring_rng_on_error(self) -> Iterator[None]:
        """If the block fails, resets the global random generators to their state before it.

        A resumed run repeats the block, and must then draw the same numbers.
        """
        before = global_rng.get_state() if self._writer and self._loader.uses_global_rng else None
        try:
            yield
        except BaseException:
            if before is not None:
                global_rng.set_state(before)
            raise

    def _close_round(self) -> None:
        """Validates, and adds the round's metrics to the History."""
        record, runner = self._record, self._runner
        scores = record.totals.values(self._traced_step)
        if self._validation is not None:
            found = self._validation.scores(_evaluation_inputs(runner.state, runner.frozen))
            scores |= {f"val_{name}": value for name, value in found.items()}
        with self._signals.deferred():
            record.history.add_epoch(scores, record.step)
            record.totals = Totals()

    def _call_hook(self, callback: Callback, method: str) -> object:
        """Calls a callback's method. Returns STOP, a dict of metrics, or a value to be ignored."""
        if callback.may_change_globals:
            self._change_detector.note_callback(self.step)
        with self._processes.failing_together():
            answer = getattr(callback, method)(self)
            self._check_state_is_unchanged(answer)
            if isinstance(answer, Mapping):
                answer = {name: self._as_measure(name, x) for name, x in answer.items()}
        return STOP if self._processes.in_any(answer is STOP) else answer

    def _check_state_is_unchanged(self, answer: object) -> None:
        """Raises if a callback tried to change the state, which would silently have no effect."""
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

    def _as_measure(self, name: object, value: object) -> Value:
        if not isinstance(name, str) or name in self._round_measures or name == "step":
            raise ValueError(
                f"a callback returned the metric {name!r}, but a name must be a string other "
                f"than 'step' and the History's own {sorted(self._round_measures)}."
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
        """The current TrainState, with the arrays of `trainable`.

        By default it has the Runner's own arrays, which the next step invalidates.
        """
        record, runner = self._record, self._runner
        position = (record.position, self._loader.length or 0) if record.position else (0, 0)
        state = self._start.with_parts(trainable or runner.state, runner.frozen)
        return state.replace(epoch=record.epoch, position=position)

    def _bookmarked(self, state: TrainState | None = None) -> TrainState:
        """`state`, by default the current one, with the Bookmark that a later call needs."""
        tracker = self._data_tracker
        bookmark = Bookmark() if tracker is None else tracker.bookmark(self._record)
        return (state or self._train_state()).replace(bookmark=bookmark)

    def _state_to_keep(self) -> TrainState:
        """A bookmarked copy of the current state, which later steps leave valid."""
        return self._bookmarked(self.state)

    # Before the first step

    def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        """Resumes from any checkpoint, and traces the first batches to raise errors early."""
        options, cache, placement = self._options, self._cache, self._placement
        (trainable, frozen), modes = split(self._start), {}
        if options.validation is not None:
            validation_data = Loader(options.validation, "validation", placement, cache.columns)
            cleanup.callback(validation_data.close)
            like = _evaluation_inputs(trainable, frozen)
            self._validation = Evaluation(self._step, like, validation_data, cache.programs)
            modes = {f"val_{name}": mode for name, mode in self._validation.check().modes.items()}
        signature, resumed, position = None, None, self._start_position[1]
        if self._folder is not None:
            opened = self._open_folder(self._folder, cleanup)
            self._data_tracker, position = opened.data, opened.position
            signature, resumed = opened.signature, opened.resumed
        elif not self._loader.is_in_memory:
            self._data_tracker, position = begin_tracking(
                self._loader, self._start, self._start_position
            )
        if resumed is not None:
            trainable = resumed.trainable
        elif options.donate:
            trainable = donatable(trainable, frozen)
        else:
            trainable = placement.copy(trainable)
        runner = Runner(self._step, trainable, frozen, self._loader, cache.programs, self._signals)
        if signature is None:
            batches = min(runner.steps_per_call, self._steps_to_pause())
            signature = self._loader.first_signature(self._start_position[0], position, batches)
        self._traced_step = runner.programs.traced(signature)
        modes = self._traced_step.modes | modes
        self._round_measures = set(modes)
        if options.monitor is not None:
            watched = options.monitor, options.mode, options.patience
            self._stopping = EarlyStopping(*watched, modes, options.callbacks, self._processes)
        with self._signals.deferred():
            self._runner, self._is_running = runner, True
            if resumed is not None:
                self._record = resumed.record
                self._record.totals.drop_changed_metrics(self._traced_step)
                if options.donate:
                    jax.tree.map(lambda x: x.delete(), donatable(*split(self._start)))
            elif (failed_call := self._failed_call) and failed_call._monitored == self._monitored():
                self._record.best = failed_call.best
                self._record.earlier_values = failed_call._values
        if self._record.epoch < self._start_position[0]:
            # The given state has trained on its epoch's last batch, but its epoch counter has not
            # been advanced yet.
            self._end_epoch()
        self._record.position = position
        self._start_callbacks()

    def _open_folder(self, folder: CheckpointFolder, cleanup: contextlib.ExitStack) -> OpenedRun:
        options, validation, failed = self._options, self._validation, self._failed_call
        cleanup.enter_context(folder.locked())
        settings = {name: getattr(options, name) for name in ("validate_every", "monitor", "mode")}
        call = FitCall(
            self._given.with_parts(*self._placement.put(split(self._given))),
            self._step,
            settings | {f"opt_state{at}": str(x) for at, x in self._start.built_with.items()},
            self._loader,
            validation.loader if validation else None,
            self._start_position,
            self._steps_left,
            continues_failed_call=failed is not None and failed._folder == folder.path,
        )
        opened = open_run(folder, call)
        self._writer = CheckpointWriter(folder, options.checkpoint_every, opened, self._signals)
        self.name = opened.metadata["run"]["name"]
        return opened

    def _monitored(self) -> object:
        """The metric, mode and validation data that early stopping uses.

        A failed call's best state is reused only if all three are unchanged.
        """
        validation_data = self._validation and self._validation.loader.describe()
        return self._stopping and (self._stopping.monitor, self._stopping.mode, validation_data)

    def _start_callbacks(self) -> None:
        options, record, runner = self._options, self._record, self._runner
        record.history.unit = "epoch" if options.validate_every is None else "round"
        # A checkpoint may list a hook as due whose callback has since been removed.
        record.due &= self._hooks("on_steps") | self._hooks("on_epoch")
        start = None if options.donate else self._start.params.trainable
        self._stall_detector = StallDetector(
            self._step, start, runner, record.step, self._cache.reported_unused
        )
        if self._stopping is not None:
            self._stopping.start(record)
        for callback in options.callbacks:
            with self._processes.failing_together():
                callback.on_start(self)
            self._started_callbacks.append(callback)
        programs = [x.programs for x in (runner, self._validation) if x is not None]
        if any(x.may_change_globals and overrides(x, "on_start") for x in options.callbacks):
            for each in programs:
                each.trace_again()
        self._change_detector = LossChangeDetector(programs, self._processes)
        if options.progress and self.leads:
            total = options.steps
            if options.epochs is not None and self._loader.length is not None:
                total = max(0, options.epochs * self._loader.length - self._start_position[1])
            self._bar = progress_bar(total, record.steps)

    def _status(self) -> Status:
        return Status(self.history.steps.count, self._epoch_label(), self.history)

    def _epoch_label(self) -> str:
        number = self._record.epoch - self._start_position[0] + bool(self._record.position)
        epochs = self._options.epochs
        return f"epoch {max(1, number)}" + (f"/{epochs}" if epochs else "")

    # The end

    def _save_for_signal(self) -> None:
        if self._writer is not None:
            self._writer.save(self._bookmarked(), self._record, waits=True)

    def _end(self, error: BaseException | None) -> None:
        """Calls every callback's `on_end` and then saves, even if one of those calls fails."""
        callbacks, writer, bar = self._started_callbacks, self._writer, self._bar
        self._started_callbacks, self._bar = [], None
        with contextlib.ExitStack() as stack:
            if writer is not None:
                has_state = self._is_running and not self._runner.is_lost
                state = self._bookmarked() if has_state else None
                stack.callback(writer.end, state, self._record, error)
            if bar is not None:
                stack.callback(bar.close, self._status())
            for callback in reversed(callbacks):
                stack.callback(callback.on_end, self, error)

    def _keep_work(self, error: BaseException) -> None:
        """After a failure, saves the work so far, and attaches it to `error` and to the Trainer.

        A further exception in here becomes a note on `error`, and never replaces it.
        """
        record, stopping = self._record, self._stopping
        self._loader.close()
        is_lost = self._is_running and self._runner.is_lost
        if record.steps and not is_lost and self._processes.count == 1:
            if not isinstance(error, Exception):
                with _noting_failure(error, "Training on the batches that were already read"):
                    self._use_up_iterator()
            if stopping is not None:
                with _noting_failure(error, "Keeping the best state"):
                    stopping.keep_best(record, self._state_to_keep)
        with _noting_failure(error, "Saving the work so far, or a callback's on_end,"):
            self._end(error)
        state = None if is_lost else self._bookmarked() if self._is_running else self._start
        vars(error).update(state=state, history=record.history, best=record.best)
        if state is None:
            saved = self._writer and self._writer.saved_step
            error.add_note(
                "The state was too large to keep a copy of, so it was lost when the call failed. "
                + (f"The checkpoint of step {saved} stands." if saved else "It had no checkpoint.")
            )
            return
        if record.steps or self._cache.unfinished is None:
            self._cache.unfinished = kept = Unfinished((state, record.history))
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
        """Trains on the batches already read from a one-shot iterator, so that none is lost."""
        record, every = self._record, self._options.validate_every
        steps = min(sum(chunk.count for chunk in self._loader.unread()), self._steps_to_pause())
        is_round_due = every and record.totals.steps and record.step % every == 0
        if steps > 0 and not (record.due or is_round_due):
            self._run_steps(steps, read_ahead=0)

    def _close_loader(self) -> None:
        self._loader.close()
        unread = self._loader.unread()
        self._cache.unread = self._options.batches if unread else None, unread


def _evaluation_inputs(state: TrainableState, frozen: FrozenState) -> EvaluationInputs:
    params = evaluation_point(state.opt_state, params_of(state, frozen))
    return EvaluationInputs(params, jax.random.fold_in(frozen.key, _VALIDATION_KEY), state.step)


@contextlib.contextmanager
def _noting_failure(error: BaseException, doing: str) -> Iterator[None]:
    """Turns an exception in the block into a note on `error`."""
    try:
        yield
    except Exception as further:
        error.add_note(f"{doing} failed too: {type(further).__name__}: {further}")
