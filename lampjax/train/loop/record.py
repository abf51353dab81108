"""How far one call of `fit` has come, apart from the state itself."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from lampjax.train.history import History
from lampjax.train.loop.compiled import Report
from lampjax.train.loop.totals import Totals
from lampjax.train.state import TrainState
from lampjax.train.step.preview import Preview


class Call(NamedTuple):
    """A method of a callback, which is known by its place in the list."""

    callback: int
    hook: Literal["on_steps", "on_epoch"]


@dataclasses.dataclass
class Record:
    first_step: int
    epoch: int
    #: The batches of this epoch that are done.
    position: int
    history: History = dataclasses.field(default_factory=History)
    #: The measures since the History's last round.
    totals: Totals = dataclasses.field(default_factory=Totals)
    #: The calls that the present step is still owed, so that a failure loses or repeats none.
    due: set[Call] = dataclasses.field(default_factory=set)
    #: The call that returned STOP. A resumed run asks it again.
    stopper: Call | None = None
    #: The steps after which `on_epoch` last fell due.
    reported: int = 0
    #: The state with the best value of `monitor`.
    best: TrainState | None = None
    #: The values of `monitor` in the unfinished call that this one goes on from.
    earlier_values: list[float] = dataclasses.field(default_factory=list)
    #: Whether the next batch made its step fail.
    met_bad_batch: bool = False

    @property
    def steps(self) -> int:
        """The steps of this call."""
        return self.history.steps.count

    @property
    def step(self) -> int:
        """`state.step`."""
        return self.first_step + self.steps

    @property
    def owed(self) -> frozenset[Call]:
        """The calls that a run resumed from here must make first."""
        return frozenset(self.due if self.stopper is None else {*self.due, self.stopper})

    def add_steps(self, report: Report, count: int, preview: Preview) -> None:
        self.totals.add(report, count, preview)
        values = np.asarray(report.scalars[:count, :, 0], np.float64).T
        self.history.steps.extend(dict(zip(preview.scalars, values, strict=True)))
        self.position += count
        self.met_bad_batch = False
