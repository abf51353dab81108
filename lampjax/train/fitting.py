"""Putting one call of `fit` together, checking it before the first step, and keeping its work."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from lampjax.data.fields import Columns
from lampjax.io.files import PathLike
from lampjax.metrics.metric import Mode
from lampjax.train.checkpoint.folder import Folder
from lampjax.train.checkpoint.resuming import Lineage
from lampjax.train.checkpoint.saving import Checkpoints
from lampjax.train.history import History
from lampjax.train.loop.callback import Answer, Callback, Run, may_measure
from lampjax.train.loop.chunks import Chunk
from lampjax.train.loop.evaluate import Evaluation
from lampjax.train.loop.feed import Feed
from lampjax.train.loop.fit import Fit
from lampjax.train.loop.goal import Goal
from lampjax.train.loop.progress import progress_bar
from lampjax.train.loop.record import Record
from lampjax.train.loop.rounds import Rounds, evaluated
from lampjax.train.loop.runner import ALL
from lampjax.train.loop.signals import Signals
from lampjax.train.loop.source import Source
from lampjax.train.loop.stalls import Stalls
from lampjax.train.loop.stopping import EarlyStopping
from lampjax.train.loop.training import Training
from lampjax.train.memory import donatable
from lampjax.train.placement import Placement
from lampjax.train.programs import Programs
from lampjax.train.state import TrainState, joined, split
from lampjax.train.step.preview import Preview
from lampjax.train.step.step import Step


@dataclasses.dataclass(frozen=True)
class Plan:
    """The arguments of `fit`."""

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
    on_epoch: Callable[[TrainState, History], Any] | None
    callbacks: Sequence[Callback]
    progress: bool
    donate: bool

    @property
    def periods(self) -> list[int | None]:
        return [self.validate_every, self.checkpoint_every, *(c.every for c in self.callbacks)]

    def first_pause(self, step: int) -> int:
        """After how many steps from that one the call may end."""
        return min([self.steps or ALL, *(n - step % n for n in self.periods if n)])


class Unfinished(tuple[TrainState, History]):
    """`(state, history)` as a failed `fit` left them."""

    #: Under `monitor` or `patience`, the best state so far.
    best: TrainState | None
    #: What was watched, and its values, for a call that goes on from here.
    _watched: tuple[object, list[float]]
    _folder: object


@dataclasses.dataclass
class Memory:
    """What a Trainer keeps from one call to the next."""

    programs: Programs = dataclasses.field(default_factory=Programs)
    unfinished: Unfinished | None = None
    #: A one-shot iterator, and the batches that were read from it but not trained on.
    unread: tuple[object, list[Chunk]] = (None, [])
    #: The entries that have been reported as unused.
    reported: set[str] = dataclasses.field(default_factory=set)
    #: The columns of the tables that it has trained on.
    columns: Columns = dataclasses.field(default_factory=dict)

    def keep_unread(self, feed: Feed) -> None:
        unread = feed.unread()
        self.unread = feed.source.batches if unread else None, unread


class _OnEpoch(Callback):
    def __init__(self, fn: Callable[[TrainState, History], Any]) -> None:
        self._fn = fn

    def on_epoch(self, run: Run) -> Answer:
        return self._fn(run.state, run.history)


class Fitting:
    def __init__(
        self, plan: Plan, start: TrainState, step: Step, placement: Placement, memory: Memory
    ) -> None:
        self._plan, self._step = plan, step
        self._start = joined(*placement.put(split(start)), start.epoch, start.position)
        self._placement, self._memory = placement, memory
        self._signals = Signals(placement.processes, saves=plan.checkpoint is not None)
        self._folder = (
            None if plan.checkpoint is None else Folder(plan.checkpoint, placement.processes)
        )
        self._checkpoints: Checkpoints | None = None
        earlier = memory.unfinished
        self._goes_on_from = earlier if earlier is not None and earlier[0] is start else None
        if not start.step:
            memory.columns = {}

    def run(self) -> tuple[TrainState, History]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._signals)
            self._build(stack)
            try:
                if not self._fit.is_done:
                    self._prepare(stack)
                    self._fit.run(self._callbacks(), self._save_for_signal)
                    if self._stopping is not None:
                        self._stopping.check_known()
                self._fit.end(None)
            except BaseException as error:
                with self._signals.held():
                    self._keep(error)
                raise
            self._memory.unfinished = None
            return self._record.best or self._training.train_state(), self._record.history

    def _build(self, stack: contextlib.ExitStack) -> None:
        plan, start, placement, memory = self._plan, self._start, self._placement, self._memory
        source = Source(plan.batches, "batches", memory.columns)
        held_out = (
            None
            if plan.validation is None
            else Source(plan.validation, "validation", memory.columns)
        )
        placement.processes.agree("whether there is validation data", held_out is not None)
        how_long = (
            f"epochs={plan.epochs} steps={plan.steps} patience={plan.patience} every={plan.periods}"
        )
        placement.processes.agree("how long to train, and the callbacks", how_long)

        position, length = map(int, start.position)
        if source.one_shot or length != (source.length or 0):
            position = 0  # An iterator keeps its own place, and other data starts at its top.
        self._record = record = Record(int(start.step), int(start.epoch), position)
        unread = memory.unread[1] if memory.unread[0] is plan.batches else []
        feed = Feed(source, placement, unread)
        stack.callback(memory.keep_unread, feed)
        moving, fixed = split(start)
        self._start_weights = None if plan.donate else moving.weights
        self._training = Training(
            self._step,
            donatable(moving, kept=fixed) if plan.donate else placement.copy(moving),
            fixed,
            feed,
            placement,
            memory.programs,
            self._signals,
            record,
        )
        stack.callback(self._training.close)
        if position == source.length != 0:
            self._training.end_epoch()
        self._validation = None
        if held_out is not None:
            feed_of_validation = Feed(held_out, placement)
            self._validation = Evaluation(
                self._step, evaluated(moving, fixed), feed_of_validation, placement, memory.programs
            )
            stack.callback(self._validation.close)
        self._goal = Goal(plan.epochs, plan.steps, record.epoch, record.position)
        self._fit = Fit(self._goal, record, self._training, self._signals)
        self._users = [
            Callback() if plan.on_epoch is None else _OnEpoch(plan.on_epoch),
            *plan.callbacks,
        ]
        self._stopping = None
        if plan.monitor is not None:
            self._stopping = EarlyStopping(
                plan.monitor, plan.mode, plan.patience, record, placement.processes
            )

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        """Traces the first batches, so that a mistake shows now, and goes to the checkpoint."""
        record, training, validation = self._record, self._training, self._validation
        lineage = None
        if (folder := self._folder) is not None:
            stack.enter_context(folder.locked())
            goes_on = self._goes_on_from is not None and self._goes_on_from._folder == folder.path
            lineage = Lineage(folder, self._start, goes_on, record, training, validation)
        training.feed.begin(record.epoch, record.position)
        first = training.feed.peek(min(training.steps_a_call, self._plan.first_pause(record.step)))
        if first is None:
            raise training.feed.source.empty_error(again=record.position > 0)
        modes = _modes(training.loops.traced(first.signature))
        if validation is not None:
            modes |= {f"val_{name}": mode for name, mode in _modes(validation.check()).items()}
        self._fit.own_names = set(modes)
        self._fit.unheard = {id(callback) for callback in self._users if may_measure(callback)}
        if self._stopping is not None:
            self._stopping.choose_mode(modes, may_come=bool(self._fit.unheard))
            if self._goes_on_from is not None and self._goes_on_from._watched[0] == self._watched():
                record.best, record.earlier_values = (
                    self._goes_on_from.best,
                    self._goes_on_from._watched[1],
                )
        if folder is not None and lineage is not None:
            fresh = training.state
            lineage.take_up(self._goal, self._settings(), first)
            if training.state is not fresh:  # It has resumed, and the caller may still hold these.
                jax.tree.map(lambda x: x.delete(), fresh)
            self._fit.name, every = lineage.run["name"], self._plan.checkpoint_every
            self._checkpoints = Checkpoints(folder, every, lineage, record, training, self._signals)

    def _callbacks(self) -> list[Callback]:
        """A checkpoint knows the callbacks by their places, so the optional ones come last."""
        plan, record, training = self._plan, self._record, self._training
        rounds = Rounds(plan.validate_every, record, training, self._validation, self._signals)
        total = self._goal.total_steps(training.feed.source.length)
        shows = plan.progress and self._placement.processes.leads
        optional = (
            self._stopping,
            progress_bar(total, functools.partial(self._goal.label, record))
            if shows
            else Callback(),
            self._checkpoints,
        )
        return [
            rounds,
            Stalls(self._start_weights, record, training, self._memory.reported),
            *self._users,
            *filter(None, optional),
        ]

    def _settings(self) -> dict[str, Any]:
        """What a run must have in common with the one whose checkpoint it takes up."""
        step, stopping = self._step, self._stopping
        return {
            "accumulate": step.accumulate,
            "precision": step.compute_dtype,
            "ema": step.ema and float(step.ema),
            "ema_warmup": step.ema_warmup or None,
            "phases": [f"{p.name} every {p.every}" for p in step.phases] if step.by_phase else None,
            "number of batches": self._training.feed.source.length,
            "validation": self._validation is not None,
            "validate_every": self._plan.validate_every,
            "early stopping": stopping and f"{stopping.mode} {stopping.monitor}",
        }

    def _watched(self) -> object:
        held_out, stopping = self._validation, self._stopping
        return stopping and (
            stopping.monitor,
            stopping.mode,
            held_out and held_out.feed.source.describe(),
        )

    def _save_for_signal(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.save_and_wait()

    def _keep(self, error: BaseException) -> None:
        """Saves the work so far, and hands it over. Nothing here takes the place of `error`."""
        record, training = self._record, self._training
        training.feed.close()
        alone = self._placement.processes.count == 1
        if alone and not isinstance(error, Exception) and not training.is_lost:
            with _noted(error, "Training on the batches that were already read"):
                self._fit.use_up_iterator()
        with _noted(error, "Saving the work so far, or a callback's on_end,"):
            self._fit.end(error)
        if training.is_lost:
            vars(error).update(state=None, history=record.history, best=record.best)
            saved = self._checkpoints and self._checkpoints.saved_step
            error.add_note(
                "The state was too large to keep a copy of, and went with the call that failed. "
                + (
                    f"The checkpoint of step {saved} stands."
                    if saved
                    else "This call saved no checkpoint."
                )
            )
            return
        unfinished = Unfinished((training.train_state(), record.history))
        unfinished.best, unfinished._folder = record.best, self._folder and self._folder.path
        unfinished._watched = self._watched(), self._stopping.values if self._stopping else []
        vars(error).update(state=unfinished[0], history=record.history, best=record.best)
        if record.steps or self._memory.unfinished is None:
            self._memory.unfinished = unfinished
        if record.steps:
            error.add_note(
                f"The work so far ({record.steps} steps) is kept in this exception's .state and "
                ".history, and as: state, history = trainer.unfinished"
                + ". The best state is trainer.unfinished.best"
                * (record.best is not None)
            )


def _modes(preview: Preview) -> dict[str, Mode | None]:
    """For each measure, which way is better, if that is known."""
    modes: dict[str, Mode | None] = dict.fromkeys(preview.scalars)
    modes |= dict.fromkeys(preview.scalars[: preview.losses], "min")
    return modes | {name: metric.mode for name, metric in preview.metrics.items()}


@contextlib.contextmanager
def _noted(error: BaseException, doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as further:
        error.add_note(f"{doing} failed too: {type(further).__name__}: {further}")
