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
    """The metrics of many batches, summed on the host.

    Steps are added strictly in order, so the totals have the same bits however the steps were
    grouped into compiled calls.
    """

    steps: int = 0
    #: For each scalar: its weighted sum, the sum of its weights, and how many steps computed it.
    scalars: dict[str, NumpyArray] = dataclasses.field(default_factory=dict)
    #: For each scalar, the least and the greatest `WeightedScalar.ratio`.
    ratios: dict[str, NumpyArray] = dataclasses.field(default_factory=dict)
    #: For each Metric and each leaf of its sums: a list with the running total or, for a metric
    #: that gathers rows, with the rows from each call.
    metrics: dict[str, list[list[NumpyArray]]] = dataclasses.field(default_factory=dict)

    def add(self, report: Report, steps: int, traced: TracedStep) -> None:
        metrics = {name: self._metric(name, report, steps, traced) for name in traced.metrics}
        table = np.asarray(report.scalars[:steps], np.float64).transpose(1, 2, 0)
        for name, (values, weights, ratios) in zip(traced.scalars, table, strict=True):
            total, counts = self.scalars.get(name, np.zeros(3)), weights > 0
            if name not in self.ratios and total[1] > 0 and counts[0]:
                # These totals come from a checkpoint of format 1, which has no ratios and weighted
                # batches in another unit. Convert them to the present unit.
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
        """The name of a scalar whose mean depends on which candidate weight is used, if any."""
        spreads = self.ratios.items()
        return next((name for name, (a, b) in spreads if b - a > RATIO_TOLERANCE), None)

    def values(self, traced: TracedStep) -> dict[str, Value]:
        """The value of each metric. A scalar that no step has given is NaN."""
        values: dict[str, Value] = {}
        for name in traced.scalars:
            total, weight, ran = self.scalars.get(name, (0, 0, 0))
            values[name] = float(total / (weight or 1)) if ran else np.nan
        for name, metric in traced.metrics.items():
            if name not in self.metrics:
                # The metric is new since the checkpoint, and no step has run yet.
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
        """After a resume, forgets the saved sums of any metric whose shapes have changed."""
        for name, metric in traced.metrics.items():
            held = [parts[0].shape[metric.gathers :] for parts in self.metrics.get(name, ())]
            if held != [x.shape[metric.gathers :] for x in jax.tree.leaves(metric)]:
                self.metrics.pop(name, None)


def _plus(total: NumpyArray, rows: NumpyArray) -> NumpyArray:
    """Adds the rows to `total` in order. `cumsum` does that, while `sum` adds them pairwise."""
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
    """One method of one callback. `callback` is the index in the list of callbacks."""

    callback: int
    method: Literal["on_steps", "on_epoch"]


@dataclasses.dataclass
class FitRecord:
    """The progress of one call of `fit`. With the state, it is all that is needed to resume."""

    first_step: int
    epoch: int
    #: The number of this epoch's batches that are done.
    position: int
    history: History = dataclasses.field(default_factory=History)
    #: The metrics since the History's last round.
    totals: Totals = dataclasses.field(default_factory=Totals)
    #: The hooks still to be called at this step. A resumed run calls exactly these.
    due: set[Hook] = dataclasses.field(default_factory=set)
    #: The hook that returned STOP. A resumed run calls it again, to see whether it still stops.
    stopped_by: Hook | None = None
    #: The value of `steps` when the `on_epoch` hooks last became due.
    steps_at_last_epoch: int = 0
    #: The state with the best value of `monitor`.
    best: TrainState | None = None
    #: If this call continues a failed call, the values of `monitor` in that call.
    earlier_values: list[float] = dataclasses.field(default_factory=list)
    #: Whether the step on the next batch has failed. A resumed run then accepts corrected data.
    next_batch_failed: bool = False

    @property
    def steps(self) -> int:
        """The number of steps that this call has run."""
        return self.history.steps.count

    @property
    def step(self) -> int:
        """The value of `state.step`, which also counts the steps of earlier calls."""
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
