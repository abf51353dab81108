"""How far one call of `fit` has come, and what its steps have measured."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import numpy as np

from lampjax.core.errors import ShapeError
from lampjax.core.types import NumpyArray
from lampjax.metrics.metric import Value, in_64_bits
from lampjax.train.history import History
from lampjax.train.runner import Report
from lampjax.train.state import TrainState
from lampjax.train.step.batch_weights import RATIO_TOLERANCE
from lampjax.train.step.traced_step import TracedStep


@dataclasses.dataclass
class Totals:
    """The measures of many batches, added up on the host.

    Rows are added one after another, so the totals have the same bits however the steps were
    grouped into calls.
    """

    steps: int = 0
    #: For each scalar: its weighted sum, the sum of its weights, and the steps in which it ran.
    scalars: dict[str, NumpyArray] = dataclasses.field(default_factory=dict)
    #: For each scalar, the least and the greatest `WeightedScalar.ratio`.
    ratios: dict[str, NumpyArray] = dataclasses.field(default_factory=dict)
    #: For each Metric and each leaf of its sums: the total, or the rows of each call.
    metrics: dict[str, list[list[NumpyArray]]] = dataclasses.field(default_factory=dict)

    def add(self, report: Report, steps: int, traced: TracedStep) -> None:
        metrics = {name: self._metric(name, report, steps, traced) for name in traced.metrics}
        table = np.asarray(report.scalars[:steps], np.float64).transpose(1, 2, 0)
        for name, (values, weights, ratios) in zip(traced.scalars, table, strict=True):
            total, counts = self.scalars.get(name, np.zeros(3)), weights > 0
            if name not in self.ratios and total[1] > 0 and counts[0]:
                # A checkpoint of format 1 has no ratios, and weighed its batches in another unit.
                total = total * np.append([weights[0] * total[2] / total[1]] * 2, 1)
            ran = counts | ~np.isnan(values)
            rows = np.stack([np.where(counts, values, 0) * weights, weights, ran], 1)
            least, most = self.ratios.get(name, (np.inf, -np.inf))
            seen = ratios[counts]
            self.scalars[name] = _plus(total, rows)
            self.ratios[name] = np.array([seen.min(initial=least), seen.max(initial=most)])
        self.metrics, self.steps = metrics, self.steps + steps

    def _metric(
        self, name: str, report: Report, steps: int, traced: TracedStep
    ) -> list[list[NumpyArray]]:
        ran, tables = report.sums[name]
        held, gathers = self.metrics.get(name, [[]] * len(tables)), traced.metrics[name].gathers
        rows = (np.asarray(table[:steps][ran[:steps]]) for table in tables)
        return [
            _with_rows(name, parts, new, gathers) for parts, new in zip(held, rows, strict=True)
        ]

    def ambiguously_weighted(self) -> str | None:
        """A scalar whose mean depends on which of its candidates for a weight is taken."""
        spreads = self.ratios.items()
        return next((name for name, (a, b) in spreads if b - a > RATIO_TOLERANCE), None)

    def values(self, traced: TracedStep) -> dict[str, Value]:
        """The value of each measure. It is NaN for one that no step has given."""
        values: dict[str, Value] = {}
        for name in traced.scalars:
            total, weight, ran = self.scalars.get(name, (0, 0, 0))
            values[name] = float(total / (weight or 1)) if ran else np.nan
        for name, metric in traced.metrics.items():
            if name not in self.metrics:  # It was added to the loss just before a resume.
                continue
            leaves = [np.concatenate(x) if metric.gathers else x[0] for x in self.metrics[name]]
            whole = jax.tree.unflatten(jax.tree.structure(metric), leaves)
            try:
                values[name] = np.nan if metric.gathers and not len(leaves[0]) else whole.value()
            except Exception as error:
                error.add_note(f"while finishing the metric {name!r}")
                raise
        return values

    def drop_changed_metrics(self, traced: TracedStep) -> None:
        """Forgets the sums of a checkpoint's metrics that the loss now gives in another form."""
        for name, metric in traced.metrics.items():
            held = [parts[0].shape[metric.gathers :] for parts in self.metrics.get(name, ())]
            if held != [x.shape[metric.gathers :] for x in jax.tree.leaves(metric)]:
                self.metrics.pop(name, None)


def _plus(total: NumpyArray, rows: NumpyArray) -> NumpyArray:
    return np.cumsum(np.concatenate([total[None], rows]), 0)[-1].copy()


def _with_rows(
    name: str, parts: list[NumpyArray], rows: NumpyArray, gathers: bool
) -> list[NumpyArray]:
    if gathers:
        rows = rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
    if parts and parts[0].shape[gathers:] != rows.shape[1:]:
        raise ShapeError(
            f"the metric {name!r} has {'rows' if gathers else 'sums'} of shape "
            f"{parts[0].shape[gathers:]} for one batch and {rows.shape[1:]} for another."
            + " Ravel them in the loss."
            * gathers
        )
    if gathers:
        return [*parts, rows]
    rows = in_64_bits(rows)
    return [_plus(parts[0] if parts else np.zeros(rows.shape[1:], rows.dtype), rows)]


def check_same_measures(first: TracedStep, other: TracedStep) -> None:
    if other.modes.keys() != first.modes.keys():
        raise ValueError(
            f"the loss gave the metrics {sorted(first.modes)} for one batch and "
            f"{sorted(other.modes)} for another. It must always give the same ones."
        )


class Hook(NamedTuple):
    """A method of a callback, which is known by its place in the list."""

    callback: int
    method: Literal["on_steps", "on_epoch"]


@dataclasses.dataclass
class FitRecord:
    """All that a call needs, apart from the state, to go on after a failure."""

    first_step: int
    epoch: int
    #: The batches of this epoch that are done.
    position: int
    history: History = dataclasses.field(default_factory=History)
    #: The measures since the History's last round.
    totals: Totals = dataclasses.field(default_factory=Totals)
    #: The hooks that are yet to be called at this step, so that a failure loses or repeats none.
    due: set[Hook] = dataclasses.field(default_factory=set)
    #: The hook that returned STOP. A resumed run asks it again.
    stopped_by: Hook | None = None
    #: `steps`, as it was when `on_epoch` last fell due.
    steps_at_last_epoch: int = 0
    #: The state with the best value of `monitor`.
    best: TrainState | None = None
    #: The values of `monitor` in the unfinished call that this one goes on from.
    earlier_values: list[float] = dataclasses.field(default_factory=list)
    #: Whether the next batch made its step fail.
    next_batch_failed: bool = False

    @property
    def steps(self) -> int:
        """The steps of this call."""
        return self.history.steps.count

    @property
    def step(self) -> int:
        """`state.step`."""
        return self.first_step + self.steps

    @property
    def due_on_resume(self) -> frozenset[Hook]:
        return frozenset(self.due if self.stopped_by is None else {*self.due, self.stopped_by})

    def add_steps(self, report: Report, count: int, traced: TracedStep) -> None:
        self.totals.add(report, count, traced)
        values = np.asarray(report.scalars[:count, :, 0], np.float64).T
        self.history.steps.extend(dict(zip(traced.scalars, values, strict=True)))
        self.position += count
        self.next_batch_failed = False
