"""The protocol by which logs, and the user's own functions, take part in `fit`."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from lampjax.train.history import History
from lampjax.train.state import TrainState


class _Stop(enum.Enum):
    STOP = enum.auto()


#: A callback returns this to end the run in good order.
STOP = _Stop.STOP
#: Measures for the History, STOP, or nothing.
Answer: TypeAlias = Mapping[str, Any] | _Stop | None


class Run(Protocol):
    """What a callback sees of the call of `fit`."""

    #: Whether this is the one process that shows progress and writes logs.
    leads: bool
    #: With a checkpoint folder, a name that is the same each time that this call is resumed.
    name: str | None

    @property
    def state(self) -> TrainState:
        """A copy of the state so far, which is yours to keep."""

    @property
    def history(self) -> History: ...

    @property
    def step(self) -> int:
        """`state.step`, without the copy."""


class Callback:
    """Override any of these. `fit` pauses after each epoch, and after each `every` steps."""

    #: How often `on_steps` is called, counted by `state.step`.
    every: int | None = None
    #: False for one that is known to change nothing which the loss reads, which saves a check.
    may_change_globals = True

    def on_start(self, run: Run) -> None:
        """Before the first step. In a resumed run, the History has all that came before."""

    def on_steps(self, run: Run) -> Answer:
        """After each `every` steps. In a resumed run, only if it had not yet returned."""
        return None

    def on_epoch(self, run: Run) -> Answer:
        """After each epoch and its validation, and after a last part of one."""
        return None

    def on_pause(self, run: Run) -> _Stop | None:
        """After those two, when the History is complete up to here. It may come twice at a step."""
        return None

    def on_end(self, run: Run, error: BaseException | None) -> None:
        """When `fit` ends, for any reason."""


class OnEpoch(Callback):
    """The argument `on_epoch` of `fit`."""

    def __init__(self, fn: Callable[[TrainState, History], Any]) -> None:
        self._fn = fn

    def on_epoch(self, run: Run) -> Answer:
        return self._fn(run.state, run.history)


def overrides(callback: Callback, method: str) -> bool:
    return getattr(type(callback), method) is not getattr(Callback, method)


def may_measure(callback: Callback) -> bool:
    return overrides(callback, "on_epoch") or (
        bool(callback.every) and overrides(callback, "on_steps")
    )
