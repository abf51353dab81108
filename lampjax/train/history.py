"""What training measured, by round and by step."""

import array
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import numpy.typing as npt

from lampjax.core.errors import ShapeError, did_you_mean
from lampjax.core.types import NumpyArray
from lampjax.display.plot import curves_html
from lampjax.metrics.metric import Value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Column = TypeVar("_Column")


class Steps(Mapping[str, npt.NDArray[np.float64]]):
    """`History.steps`: for each metric, a growing column with one float64 for each step."""

    def __init__(self) -> None:
        self._columns: dict[str, array.array[float]] = {}

    def extend(self, values: Mapping[str, NumpyArray]) -> None:
        """Appends the values of some steps, with NaN for a metric that a step lacks.

        A metric can be missing because a run was resumed with a new one.
        """
        before, added = self.count, len(next(iter(values.values()), ()))
        for name in values:
            if name not in self._columns:
                self._columns[name] = array.array("d", [np.nan]) * before
        for name, column in self._columns.items():
            new = values[name] if name in values else np.full(added, np.nan)
            column.frombytes(np.ascontiguousarray(new, np.float64).view("u1").data)

    @property
    def count(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def since(self, name: str, start: int) -> npt.NDArray[np.float64]:
        """A copy of a metric's values from index `start` on."""
        return np.array(self._columns[name][start:])

    def __getitem__(self, name: str) -> npt.NDArray[np.float64]:
        return np.array(_find(self._columns, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Steps)
            and self.keys() == other.keys()
            and all(np.array_equal(self[name], other[name], equal_nan=True) for name in self)
        )

    def __repr__(self) -> str:
        return f"Steps({self.count} of {', '.join(self)})"


class History(Mapping[str, list[Any]]):
    """The metrics that one call of `fit` recorded, as a Mapping from names to lists of values.

    `history["loss"]`, `history["val_loss"]` and each metric have one value for each *round*. A
    round is an epoch, or `validate_every` steps, and a run that ends inside a round adds a value
    for that part. A metric that a callback returns has one value for each time that it was
    returned. In a notebook, a History draws its curves.

    Attributes:
        steps: A Mapping from the loss, and each metric that is a plain scalar, to a NumPy array
            with one value for each step. `history.steps.count` is the number of steps.
        epochs: The number of rounds.
        unit: What a round is called in plots: "epoch", or "round" under `validate_every`.
        rows: A list of `(step, metrics)`, in order, for each `state.step` at which a round ended
            or a callback returned metrics.

    Examples:
        >>> history = lj.History()
        >>> history.add_epoch({"loss": 2.0}, step=100)
        >>> history.add_epoch({"loss": 0.5}, step=200)
        >>> history["loss"], history.at("loss"), history.latest()
        ([2.0, 0.5], [100, 200], {'loss': 0.5})
    """

    def __init__(self) -> None:
        self._values: dict[str, list[Value]] = {}
        self._at: dict[str, list[int]] = {}
        self.steps = Steps()
        self.epochs = 0
        self.unit = "epoch"
        self.rows: list[tuple[int, dict[str, Value]]] = []

    @staticmethod
    def of(
        values: Mapping[str, NumpyArray], at: Mapping[str, NumpyArray], epochs: int
    ) -> "History":
        """Builds a History from arrays, as when a checkpoint is read. Only lampjax calls this.

        Args:
            values: For each metric, a NumPy array of its values, of shape `(values, ...)`.
            at: For each metric, a NumPy vector with the step of each value.
            epochs: The number of rounds.

        Returns:
            A History with those values, whose `steps` is empty.
        """
        history, rows = History(), dict[int, dict[str, Value]]()
        for name, column in values.items():
            history._values[name] = column.tolist() if column.ndim == 1 else [*column]
            history._at[name] = at[name].tolist()
            for step, value in zip(history._at[name], history._values[name], strict=True):
                rows.setdefault(step, {})[name] = value
        history.rows, history.epochs = sorted(rows.items()), epochs
        return history

    def add_epoch(self, scores: Mapping[str, Value], step: int | None = None) -> None:
        """Adds the metrics of one round, and counts the round. `fit` calls this.

        Args:
            scores: The value of each metric, by name.
            step: The `state.step` at which the round ended. None uses the number of the round.
        """
        self.epochs += 1
        self.add(scores, self.epochs if step is None else step)

    def add(self, measures: Mapping[str, Value], step: int) -> None:
        """Adds metrics without counting a round. `fit` calls this with what a callback returns.

        Args:
            measures: Numbers or NumPy arrays, by name.
            step: The `state.step` at which they were measured. If a metric's last value is of the
                same step, it is replaced.

        Raises:
            ShapeError: If a metric's shape differs from that of its earlier values.
        """
        for name, value in measures.items():
            if name in self._values and np.shape(value) != np.shape(self._values[name][0]):
                shapes = np.shape(self._values[name][0]), np.shape(value)
                raise ShapeError(f"the metric {name!r} had shape {shapes[0]}, and now {shapes[1]}.")
        for name, value in measures.items():
            values, at = self._values.setdefault(name, []), self._at.setdefault(name, [])
            if at[-1:] == [step]:
                del values[-1], at[-1]
            values.append(value)
            at.append(step)
        if measures:
            earlier = self.rows.pop()[1] if self.rows and self.rows[-1][0] == step else {}
            self.rows.append((step, {**earlier, **measures}))

    def at(self, name: str) -> list[int]:
        """Gives the steps at which a metric was recorded.

        Args:
            name: The metric's name, such as `"val_loss"`.

        Returns:
            The `state.step` of each value in `history[name]`.

        Raises:
            KeyError: If the History has no such metric.
        """
        return list(_find(self._at, name))

    def latest(self) -> dict[str, float]:
        """Gives the most recent value of each metric.

        Returns:
            The values by name. Metrics that are arrays, such as a confusion matrix, are left out.
        """
        last = {name: values[-1] for name, values in self._values.items()}
        return {name: x for name, x in last.items() if not isinstance(x, np.ndarray)}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Mapping)
            and self.keys() == other.keys()
            and all(np.array_equal(self[name], other[name], equal_nan=True) for name in self)
        )

    def __getitem__(self, name: str) -> list[Any]:
        if name in self.steps and not self._values:
            return []
        return list(_find(self._values, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        last = "".join(f", {name}={value:.4g}" for name, value in self.latest().items())
        return f"History({self.epochs} {self.unit}s, {self.steps.count} steps{last})"

    def _repr_html_(self) -> str:
        return curves_html(*self._curves())

    def _curves(self) -> tuple[Mapping[str, Any], str]:
        """The values to plot, and the unit of the x axis: rounds if there are several, or steps."""
        if self.epochs > 1:
            return {name: self[name] for name in self.latest()}, self.unit
        return self.steps, "step"

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def plot(self) -> "Figure":
        """Plots the metrics with matplotlib, which the `plots` extra installs.

        The curves are by round, or by step if there is at most one round.

        Returns:
            A matplotlib figure with a panel for each scalar metric. A validation metric shares
            the panel of its training metric.
        """
        from matplotlib import pyplot

        curves, unit = self._curves()
        names = [*dict.fromkeys(name.removeprefix("val_") for name in curves)] or ["loss"]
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


def _find(columns: Mapping[str, _Column], name: str) -> _Column:
    if name not in columns:
        raise KeyError(
            f"the history has {list(columns)}, not {name!r}.{did_you_mean(name, columns)}"
        )
    return columns[name]
