"""The measures of many batches, added up on the host.

Rows are added one after another, so the totals have the same bits however the steps were grouped
into calls.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from lampjax.core.errors import ShapeError
from lampjax.metrics.metric import Value, in_64_bits
from lampjax.train.history import changed_metrics
from lampjax.train.loop.chunks import Array
from lampjax.train.loop.compiled import Report
from lampjax.train.step.preview import Preview
from lampjax.train.step.weighing import RATIO_TOLERANCE


@dataclasses.dataclass
class Totals:
    steps: int = 0
    #: For each scalar: its weighted sum, the sum of its weights, and the steps in which it ran.
    scalars: dict[str, Array] = dataclasses.field(default_factory=dict)
    #: For each scalar, the least and the greatest `Weighed.ratio`.
    ratios: dict[str, Array] = dataclasses.field(default_factory=dict)
    #: For each Metric and each leaf of its sums: the total, or the rows of each call.
    metrics: dict[str, list[list[Array]]] = dataclasses.field(default_factory=dict)

    def add(self, report: Report, steps: int, preview: Preview) -> None:
        if self.steps and (known := {*self.scalars, *self.metrics}) != set(preview.names):
            raise changed_metrics(known, preview.names)
        metrics = {name: self._metric(name, report, steps, preview) for name in preview.metrics}
        table = np.asarray(report.scalars[:steps], np.float64)
        for name, (values, weights, ratios) in zip(
            preview.scalars, table.transpose(1, 2, 0), strict=True
        ):
            counts = weights > 0
            ran = counts | ~np.isnan(values)
            rows = np.stack([np.where(counts, values, 0) * weights, weights, ran], 1)
            self.scalars[name] = _plus(self.scalars.get(name, np.zeros(3)), rows)
            least, most = self.ratios.get(name, (np.inf, -np.inf))
            seen = ratios[counts]
            self.ratios[name] = np.array([seen.min(initial=least), seen.max(initial=most)])
        self.metrics, self.steps = metrics, self.steps + steps

    def _metric(self, name: str, report: Report, steps: int, preview: Preview) -> list[list[Array]]:
        ran, tables = report.sums[name]
        held, gathers = self.metrics.get(name, [[]] * len(tables)), preview.metrics[name].gathers
        rows = (np.asarray(table[:steps][ran[:steps]]) for table in tables)
        return [
            _with_rows(name, parts, new, gathers) for parts, new in zip(held, rows, strict=True)
        ]

    def uneven(self) -> str | None:
        """A scalar whose mean depends on which of its candidates for a weight is taken."""
        spreads = self.ratios.items()
        return next((name for name, (a, b) in spreads if b - a > RATIO_TOLERANCE), None)

    def finished(self, preview: Preview) -> dict[str, Value]:
        """The value of each measure. That of a phase which never ran is NaN."""
        values: dict[str, Value] = {}
        for name in preview.scalars:
            total, weight, ran = self.scalars[name]
            values[name] = float(total / (weight or 1)) if ran else np.nan
        for name, metric in preview.metrics.items():
            leaves = [np.concatenate(x) if metric.gathers else x[0] for x in self.metrics[name]]
            whole = jax.tree.unflatten(jax.tree.structure(metric), leaves)
            try:
                values[name] = np.nan if metric.gathers and not len(leaves[0]) else whole.value()
            except Exception as error:
                error.add_note(f"while finishing the metric {name!r}")
                raise
        return values


def _plus(total: Any, rows: Array) -> Array:
    return np.cumsum(np.concatenate([total[None], rows]), 0)[-1].copy()


def _with_rows(name: str, parts: list[Array], rows: Array, gathers: bool) -> list[Array]:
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
