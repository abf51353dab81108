"""Keeping the best state, and stopping early."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lampjax.core.errors import ShapeError, did_you_mean
from lampjax.core.shapes import at_least
from lampjax.metrics.metric import Mode
from lampjax.train.callback import Callback, may_measure
from lampjax.train.processes import Processes
from lampjax.train.record import FitRecord
from lampjax.train.state import TrainState


class EarlyStopping:
    """Tracks the best value of `monitor`, and stops after `patience` values that are no better.

    `measures` has the name of each metric that a round gives, with its mode if that is known.
    """

    def __init__(
        self,
        monitor: str,
        mode: Mode | None,
        patience: int | None,
        measures: Mapping[str, Mode | None],
        callbacks: Sequence[Callback],
        processes: Processes,
    ) -> None:
        self.monitor, self._measures, self._processes = monitor, list(measures), processes
        self._patience = None if patience is None else max(1, at_least("patience", patience, 0))
        #: The indices of the callbacks that could return `monitor` and have not been called yet.
        self.awaited_callbacks = {i for i, each in enumerate(callbacks) if may_measure(each)}
        if not self.awaited_callbacks:
            self._check_among(self._measures)
        self.mode = mode or measures.get(monitor) or ("min" if monitor.endswith("loss") else None)
        if self.mode is None:
            hint = "" if monitor in measures else did_you_mean(monitor, measures)
            raise ValueError(
                f"monitor is {monitor!r}, which is not known to be a loss. Say which way is "
                f'better: mode="max" or mode="min".{hint}'
            )
        #: How many values of `monitor` have been compared so far, and the index of the best value.
        self._compared = self._best = 0

    def check_known(self, record: FitRecord) -> None:
        """Raises if neither the rounds nor a callback has given a metric named `monitor`."""
        if not record.earlier_values:
            self._check_among([*dict.fromkeys([*self._measures, *record.history])])

    def _check_among(self, names: list[str]) -> None:
        if self.monitor in names:
            return
        if self.monitor.startswith("val_") and not any(name.startswith("val_") for name in names):
            raise ValueError(f"monitor is {self.monitor!r}, which needs validation batches.")
        hint = did_you_mean(self.monitor, names)
        raise KeyError(f"monitor is {self.monitor!r}, but the metrics are {names}.{hint}")

    def values(self, record: FitRecord) -> list[float]:
        """All the values of `monitor`, including those of a failed call that this one continues."""
        is_there = self.monitor in [*record.history]
        return record.earlier_values + (record.history[self.monitor] if is_there else [])

    def start(self, record: FitRecord) -> None:
        # A checkpoint may have been saved before the value of its last step was compared.
        at = record.history.at(self.monitor) if self.monitor in [*record.history] else []
        values = self.values(record)
        self._compared = len(values) - (at[-1:] == [record.step])
        self._best = self._index_of_best(values[: self._compared]) if self._compared else 0

    def _index_of_best(self, values: Sequence[float]) -> int:
        if np.ndim(values[-1]):
            raise ShapeError(f"monitor needs a number, but {self.monitor!r} is an array.")
        signed = np.array(values) * (1 if self.mode == "min" else -1)
        return int(np.argmin(np.where(np.isnan(signed), np.inf, signed)))

    def keep_best(self, record: FitRecord, state: Callable[[], TrainState]) -> None:
        """Stores `state()` as the best state, if one of the new values is the best so far."""
        values = self.values(record)
        if len(values) > self._compared:
            candidates = [self._best, *range(self._compared, len(values))]
            best = candidates[self._index_of_best([values[i] for i in candidates])]
            self._processes.check_same(f"which {self.monitor} is best", best)
            if best >= self._compared:
                record.best = state()
            self._best, self._compared = best, len(values)

    def should_stop(self, record: FitRecord, state: Callable[[], TrainState]) -> bool:
        """Updates the best state, and returns whether patience has run out."""
        self.keep_best(record, state)
        if not (self._compared or self.awaited_callbacks):
            self.check_known(record)
        return self._patience is not None and self._compared - 1 - self._best >= self._patience
