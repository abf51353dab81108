"""The protocol by which all that is not a step takes part in `fit`."""

import enum
from collections.abc import Mapping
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

    @property
    def is_done(self) -> bool:
        """Whether no step will follow."""

    @property
    def has_heard_all(self) -> bool:
        """Whether each callback that may give measures has been called."""


class Callback:
    """Override any of these. `fit` pauses after each epoch, and after each `every` steps."""

    #: How often `on_steps` is called, counted by `state.step`.
    every: int | None = None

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

    def on_progress(self, run: Run) -> bool | None:
        """While the device works, so it must not read `run.state`. True asks for a pause."""
        return None

    def on_end(self, run: Run, error: BaseException | None) -> None:
        """When `fit` ends, for any reason."""


def overrides(callback: Callback, hook: str) -> bool:
    return getattr(type(callback), hook) is not getattr(Callback, hook)


def may_measure(callback: Callback) -> bool:
    return overrides(callback, "on_epoch") or (
        bool(callback.every) and overrides(callback, "on_steps")
    )
