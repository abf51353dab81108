"""Keeping the best state, and stopping early."""

import math
from collections.abc import Mapping

import numpy as np

from lampjax.core.errors import ShapeError, did_you_mean
from lampjax.core.shapes import at_least
from lampjax.metrics.metric import Mode
from lampjax.train.loop.callback import STOP, Answer, Callback, Run
from lampjax.train.loop.record import Record
from lampjax.train.processes import Processes


class EarlyStopping(Callback):
    """Keeps the state with the best `monitor`, and stops after `patience` values that are not."""

    def __init__(
        self,
        monitor: str,
        mode: Mode | None,
        patience: int | None,
        record: Record,
        processes: Processes,
    ) -> None:
        self.monitor, self.mode, self._record, self._processes = monitor, mode, record, processes
        self._patience = None if patience is None else max(1, at_least("patience", patience, 0))
        self._judged = 0

    def choose_mode(self, measures: Mapping[str, Mode | None], may_come: bool) -> None:
        """`measures` are the rounds' own, with their modes. Others `may_come` from callbacks."""
        self._own_names = list(measures)
        if not may_come:
            self.check_known()
        self.mode = self.mode or measures.get(self.monitor)
        self.mode = self.mode or ("min" if self.monitor.endswith("loss") else None)
        if self.mode is None:
            hint = "" if self.monitor in measures else did_you_mean(self.monitor, measures)
            raise ValueError(
                f"monitor is {self.monitor!r}, which is not known to be a loss. Say which way is "
                f'better: mode="max" or mode="min".{hint}'
            )

    def check_known(self) -> None:
        names = [*dict.fromkeys([*self._own_names, *self._record.history])]
        if self.monitor in names or self._record.earlier_values:
            return
        if self.monitor.startswith("val_") and not any(name.startswith("val_") for name in names):
            raise ValueError(f"monitor is {self.monitor!r}, which needs validation batches.")
        hint = did_you_mean(self.monitor, names)
        raise KeyError(f"monitor is {self.monitor!r}, but the measures are {names}.{hint}")

    @property
    def values(self) -> list[float]:
        history = self._record.history
        return self._record.earlier_values + (
            history[self.monitor] if self.monitor in [*history] else []
        )

    def on_start(self, run: Run) -> None:
        # A resumed run may have stopped before it judged the values of its last step.
        at = run.history.at(self.monitor) if self.monitor in list(run.history) else []
        self._judged = len(self.values) - (at[-1:] == [run.step])

    def on_pause(self, run: Run) -> Answer:  # type: ignore[override]
        values = self.values
        if not values:
            if run.has_heard_all:
                self.check_known()
            return None
        if np.ndim(values[-1]):
            raise ShapeError(f"monitor needs a number, but {self.monitor!r} is an array.")
        sign = 1 if self.mode == "min" else -1
        best = int(np.argmin([math.inf if math.isnan(x) else sign * x for x in values]))
        self._processes.agree(f"which {self.monitor} is best", best)
        if best >= self._judged:
            self._record.best = run.state
        self._judged = len(values)
        return STOP if self._patience and len(values) - 1 - best >= self._patience else None

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if error is not None and self._processes.count == 1 and self._judged < len(self.values):
            self.on_pause(run)
