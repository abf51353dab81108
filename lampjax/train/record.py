"""How far one call of `fit` has come, apart from the state itself."""

import dataclasses
from typing import Any

import numpy as np
import numpy.typing as npt

from lampjax.train.history import History, Steps, weighted_means
from lampjax.train.state import TrainState


@dataclasses.dataclass
class Record:
    epoch: int
    #: The batches of this epoch that are done.
    position: int
    history: History = dataclasses.field(default_factory=History)
    #: The weight of each step since the history's last epoch.
    open_steps: Steps = dataclasses.field(default_factory=Steps)
    #: The state after the best epoch, under early stopping.
    best: TrainState | None = None

    @property
    def steps(self) -> int:
        return self.history.steps.count

    def add_steps(self, values: dict[str, Any], weights: npt.NDArray[np.float64]) -> None:
        self.history.steps.extend(values)
        self.open_steps.extend({"weight": weights})
        self.position += len(weights)

    def open_means(self) -> dict[str, float]:
        return weighted_means(self.history.steps, self.open_steps["weight"])

    def arrays(self) -> dict[str, Any]:
        columns = {"steps": self.history.steps, "epochs": self.history, "open": self.open_steps}
        return {
            f"history/{group}/{name}": np.array(values, np.float64)
            for group, named in columns.items()
            for name, values in named.items()
        }

    @staticmethod
    def from_arrays(arrays: dict[str, Any], state: TrainState, best: TrainState | None) -> "Record":
        def group(name: str) -> dict[str, Any]:
            prefix = f"history/{name}/"
            return {n.removeprefix(prefix): x for n, x in arrays.items() if n.startswith(prefix)}

        record = Record(state.epoch, state.position[0], best=best)
        record.history.steps.extend(group("steps"))
        record.open_steps.extend(group("open"))
        epochs = group("epochs")
        for values in zip(*epochs.values(), strict=True):
            record.history.add_epoch(dict(zip(epochs, map(float, values), strict=True)))
        return record
