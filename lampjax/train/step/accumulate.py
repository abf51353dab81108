"""Gradient accumulation: a weighted sum of the gradients of several batches."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.params import Registry
from lampjax.train.optim import sparse
from lampjax.train.optim.sparse import Ids
from lampjax.train.state import TrainableState
from lampjax.train.step.batch_weights import RATIO_TOLERANCE, WeightedScalar
from lampjax.train.step.measures import Measures

# The id of an unused slot for a sparse row. It is out of range for every table.
_NO_ROW = jnp.iinfo(jnp.int32).max


class Pending(NamedTuple):
    """The accumulated gradients that await their update.

    `dense` and `loss` are sums in which each batch is multiplied by its weight, and `weight` is the
    sum of those weights. Checkpoints store the fields by name, so do not rename them.
    """

    dense: dict[str, Array]
    #: For each sparse table, the ids and the gradient rows of each batch so far.
    rows: dict[str, tuple[Array, Array]]
    loss: Array
    weight: Array
    batches: Array
    #: The `WeightedScalar.ratio` that the batches have in common. It is infinite after resuming
    #: from checkpoint format 1, which weighted batches by their number of examples. The remaining
    #: batches of the pending update are then also weighted by their number of examples.
    ratio: Array

    @staticmethod
    def start(weights: Registry, batches: int) -> "Pending":
        arrays, tables = weights.arrays(), sparse.tables(weights)
        rows = {
            name: (
                jnp.zeros((batches, 0), jnp.int32),
                jnp.zeros((batches, 0, *x.shape[1:]), x.dtype),
            )
            for name, x in arrays.items()
            if name in tables
        }
        dense = {name: jnp.zeros_like(x) for name, x in arrays.items() if name not in tables}
        zero = jnp.zeros((), jnp.result_type(*arrays.values())).real
        return Pending(dense, rows, zero, zero, jnp.int32(0), zero)

    def agrees_with(self, loss: WeightedScalar) -> Array:
        """Whether this batch's share of the mean is the same under every candidate weight."""
        is_free = (self.weight == 0) | (loss.weight == 0) | jnp.isinf(self.ratio)
        return is_free | (jnp.abs(loss.ratio - self.ratio) <= RATIO_TOLERANCE)

    def plus(
        self, grads: Registry, ids: Ids, measures: Measures, loss: WeightedScalar
    ) -> "Pending":
        """Adds one batch's gradients and loss."""
        weight = jnp.where(jnp.isinf(self.ratio), measures.examples, loss.weight)
        weighted = {name: x * weight.astype(x.dtype) for name, x in grads.arrays().items()}
        rows = {}
        for name, (all_ids, all_grads) in self.rows.items():
            room = all_ids.shape[1]
            rows[name] = (
                all_ids.at[self.batches].set(_padded(ids[name], room, 0, _NO_ROW)),
                all_grads.at[self.batches].set(_padded(weighted[name], room, 0, 0)),
            )
        dense = {name: total + weighted[name] for name, total in self.dense.items()}
        totals = self.loss + loss.value * weight, self.weight + weight, self.batches + 1
        return Pending(dense, rows, *totals, jnp.where(self.weight > 0, self.ratio, loss.ratio))

    def mean(self, weights: Registry) -> tuple[Registry, Ids, Array]:
        """The mean gradients, the row ids of the sparse tables' gradients, and the mean loss."""
        totals, ids = dict(self.dense), {}
        for name, (all_ids, grads) in self.rows.items():
            size = weights.entry(name).shape[0]
            ids[name] = sparse.distinct(all_ids.ravel(), size)
            places = jnp.searchsorted(ids[name], all_ids.ravel())
            flat = grads.reshape(all_ids.size, *grads.shape[2:])
            # A slot that holds no row has a gradient of 0, which may be added to any row.
            totals[name] = jax.ops.segment_sum(flat, places, len(ids[name]), mode="clip")
        weight = jnp.where(self.weight > 0, self.weight, 1)
        means = {name: total / weight.astype(total.dtype) for name, total in totals.items()}
        return weights.with_arrays(means), ids, self.loss / weight

    def emptied(self) -> "Pending":
        empty = jax.tree.map(jnp.zeros_like, self)
        rows = {name: (jnp.full_like(ids, _NO_ROW), x) for name, (ids, x) in empty.rows.items()}
        return empty._replace(rows=rows)


def with_pending_capacity(
    state: TrainableState, rows: Mapping[str, Mapping[str, int]]
) -> TrainableState:
    """Enlarges the state's slots for sparse gradients, to fit a new shape of batch.

    `rows[phase][table]` is the number of rows that the phase looks up in that table.
    """

    def widened(pending: Pending, counts: Mapping[str, int]) -> Pending:
        tables = {
            name: (_padded(ids, counts[name], 1, _NO_ROW), _padded(grads, counts[name], 1, 0))
            for name, (ids, grads) in pending.rows.items()
        }
        return pending._replace(rows=tables)

    if not rows:
        return state
    if isinstance(state.pending, Pending):
        return state._replace(pending=widened(state.pending, *rows.values()))
    return state._replace(pending={name: widened(state.pending[name], rows[name]) for name in rows})


def _padded(x: Array, length: int, axis: int, value: int) -> Array:
    if x.shape[axis] >= length:
        return x
    widths = [(0, length - x.shape[axis] if i == axis else 0) for i in range(x.ndim)]
    return jnp.pad(x, widths, constant_values=value)
