"""What training measured, by epoch and by step."""

import array
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from lampjax.core.errors import did_you_mean
from lampjax.core.plot import curves_html


class Steps(Mapping[str, npt.NDArray[np.float64]]):
    """Columns of numbers that grow a chunk at a time, at eight bytes a value."""

    def __init__(self) -> None:
        self._columns: dict[str, array.array[float]] = {}

    def extend(self, values: Mapping[str, npt.NDArray[np.float64]]) -> None:
        if self._columns and self._columns.keys() != values.keys():
            raise ValueError(
                f"the loss gave the metrics {sorted(self._columns)} for one batch and "
                f"{sorted(values)} for another. It must always give the same ones."
            )
        for name, column in values.items():
            self._columns.setdefault(name, array.array("d")).frombytes(column.tobytes())

    @property
    def count(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def since(self, name: str, start: int) -> npt.NDArray[np.float64]:
        return np.array(self._columns[name][start:])

    def __getitem__(self, name: str) -> npt.NDArray[np.float64]:
        return np.array(_find(self._columns, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steps) and self._columns == other._columns

    def __repr__(self) -> str:
        return f"Steps({self.count} of {', '.join(self)})"


def weighted_means(steps: Steps, weights: npt.NDArray[np.float64]) -> dict[str, float]:
    """The mean of each column over its last `len(weights)` steps. Weight 0 leaves a step out."""
    counted, start = weights > 0, steps.count - len(weights)
    total = weights.sum() or 1.0
    return {
        name: float(np.sum(steps.since(name, start)[counted] * weights[counted]) / total)
        for name in steps
    }


class History(Mapping[str, list[float]]):
    """One value an epoch of the loss and each metric, and of `val_loss` and so on.

    `history.steps` has one value a step. A run that ends inside an epoch adds a value for the part.
    """

    def __init__(self) -> None:
        self._epochs: dict[str, list[float]] = {}
        self.steps = Steps()

    def add_epoch(self, scores: Mapping[str, float]) -> None:
        for name, value in scores.items():
            self._epochs.setdefault(name, []).append(value)

    @property
    def epochs(self) -> int:
        return len(self._epochs.get("loss", ()))

    def latest(self) -> dict[str, float]:
        """The last epoch's values."""
        return {name: values[-1] for name, values in self._epochs.items()}

    def __getitem__(self, name: str) -> list[float]:
        if name in self.steps and not self._epochs:
            return []
        return list(_find(self._epochs, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._epochs)

    def __len__(self) -> int:
        return len(self._epochs)

    def __repr__(self) -> str:
        last = "".join(f", {name}={value:.4g}" for name, value in self.latest().items())
        return f"History({self.epochs} epochs, {self.steps.count} steps{last})"

    def _repr_html_(self) -> str:
        return curves_html(self, "epoch") if self.epochs > 1 else curves_html(self.steps, "step")

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def plot(self) -> Any:
        """A matplotlib figure with a panel for each measure. It needs the `plots` extra."""
        from matplotlib import pyplot

        curves, unit = (self, "epoch") if self.epochs > 1 else (self.steps, "step")
        names = [name for name in curves if not name.startswith("val_")] or ["loss"]
        figure, panels = pyplot.subplots(
            1, len(names), figsize=(4.5 * len(names), 3), squeeze=False, layout="constrained"
        )
        for panel, name in zip(panels[0], names, strict=True):
            for key, label in ((name, "training"), (f"val_{name}", "validation")):
                if key in curves:
                    panel.plot(range(1, len(curves[key]) + 1), curves[key], label=label)
            panel.set_title(name, parse_math=False)
            panel.set_xlabel(unit)
            if panel.lines:
                panel.legend()
        return figure


def _find(columns: Mapping[str, Any], name: str) -> Any:
    if name not in columns:
        raise KeyError(
            f"the history has {list(columns)}, not {name!r}.{did_you_mean(name, columns)}"
        )
    return columns[name]
