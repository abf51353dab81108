"""The interface through which logs and user code run during `fit`."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from lampjax.train.history import History
from lampjax.train.state import TrainState


class _Stop(enum.Enum):
    STOP = enum.auto()


#: A callback returns this to end the run, as if it had reached its last step.
STOP = _Stop.STOP
#: What a callback may return: metrics to add to the History, STOP, or None.
Answer: TypeAlias = Mapping[str, Any] | _Stop | None


class Run(Protocol):
    """The running call of `fit`, as a callback sees it.

    Attributes:
        leads: Whether this is the process that shows progress and writes logs. That is process 0
            when there are several.
        name: With a checkpoint folder, an identifier that stays the same each time that this call
            is resumed. Otherwise None.
    """

    leads: bool
    name: str | None

    @property
    def state(self) -> TrainState:
        """A copy of the current state. You may keep it, but changing it cannot affect the run."""

    @property
    def history(self) -> History:
        """The History of this call so far."""

    @property
    def step(self) -> int:
        """The same number as `state.step`, without the cost of copying the state."""


class Callback:
    """The base class for code that runs during `fit`. Override any of its methods.

    `fit` pauses after each epoch, and every `every` steps, to call its callbacks in order. With
    several processes, callbacks run in all of them. For a plain function, use
    [`Every`][lj.callbacks.Every] or `fit`'s `on_epoch` instead.

    Attributes:
        every: `on_steps` is called whenever `state.step` is a multiple of this. With None, the
            default, it is never called.
        may_change_globals: After a callback has run, `fit` traces the loss again to check that no
            global that it reads has changed. Set this to False to skip that check.

    Examples:
        >>> class StopWhenSmall(lj.callbacks.Callback):
        ...     every = 100
        ...
        ...     def on_steps(self, run):
        ...         return lj.callbacks.STOP if run.history.steps["loss"][-1] < 0.01 else None
    """

    every: int | None = None
    may_change_globals = True

    def on_start(self, run: Run) -> None:
        """Is called once, before the first step.

        Args:
            run: The call of `fit`. In a resumed run, its History already has the earlier steps.
        """

    def on_steps(self, run: Run) -> Answer:
        """Is called whenever `state.step` is a multiple of `every`.

        A resumed run calls it for the step of its checkpoint only if it had not yet returned there.

        Args:
            run: The call of `fit`.

        Returns:
            A dict of metrics to add to the History, `lj.callbacks.STOP` to end the run, or None.
        """
        return None

    def on_epoch(self, run: Run) -> Answer:
        """Is called after each epoch and its validation, and after a last partial epoch.

        Args:
            run: The call of `fit`.

        Returns:
            A dict of metrics to add to the History, `lj.callbacks.STOP` to end the run, or None.
        """
        return None

    def on_pause(self, run: Run) -> _Stop | None:
        """Is called at every pause, after all the callbacks' `on_steps` and `on_epoch`.

        The History is then complete up to this step, so this is the place to write a log. It is
        also called before the first step, and may be called twice at the same step.

        Args:
            run: The call of `fit`.

        Returns:
            `lj.callbacks.STOP` to end the run, or None.
        """
        return None

    def on_end(self, run: Run, error: BaseException | None) -> None:
        """Is called when `fit` ends, for any reason, if `on_start` had returned.

        Args:
            run: The call of `fit`.
            error: The exception that ended the call, or None if it ended normally.
        """


class OnEpoch(Callback):
    """Wraps the function that `fit` was given as `on_epoch`."""

    def __init__(self, fn: Callable[[TrainState, History], Any]) -> None:
        self._fn = fn

    def on_epoch(self, run: Run) -> Answer:
        return self._fn(run.state, run.history)


def overrides(callback: Callback, method: str) -> bool:
    return getattr(type(callback), method) is not getattr(Callback, method)


def may_measure(callback: Callback) -> bool:
    """Whether the callback has a method that will be called and that could return metrics."""
    return overrides(callback, "on_epoch") or (
        bool(callback.every) and overrides(callback, "on_steps")
    )
