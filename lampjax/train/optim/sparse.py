"""Sparse embedding tables: a step works on a small table of the rows that its batch looks up.

The loss is traced twice. The first trace only yields the ids, and the compiler drops the rest of
it. The second trace reads from the small table. So the gradient, in which repeated ids are already
summed, and the optimizer's work grow with the batch and not with the table.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, ClassVar, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import check_index, poison
from lampjax.core.op import Floats, Index, Tensor, op
from lampjax.core.storage import TensorLike
from lampjax.core.tracing.marks import Tag, collect, mark
from lampjax.core.types import PyTree
from lampjax.ops.gathering import clipped_rows
from lampjax.params import Registry
from lampjax.params.scope import PassState
from lampjax.variable import Variable

Tree = TypeVar("Tree")
#: For each sparse table, the rows that a step works on.
Ids: TypeAlias = dict[str, Array]


def tables(params: Registry) -> list[str]:
    """The names of the trainable sparse tables."""
    return [entry.name for entry in params.entries if entry.kind == "lookup" and entry.trainable]


@dataclasses.dataclass(frozen=True)
class _LookedUp(Tag):
    table: str
    absent: ClassVar[int] = -1
    while_error: ClassVar[str] = (
        "a sparse table is looked up inside a while loop, so the number of its rows is unknown. "
        "Use lj.scan, or make the table dense: nn.Embedding(..., sparse=False)."
    )


@op(name="lookup")
def _lookup_and_mark(table: Floats, ids: Index, name: str) -> Array:
    safe, _ = check_index(ids, len(table), "lookup", "id")
    return table[mark(safe, _LookedUp(name))]


@op(name="lookup")
def _from_rows(rows: Floats, row_ids: Tensor, ids: Index, size: int) -> Array:
    safe, valid = check_index(ids, size, "lookup", "id")
    positions = jnp.minimum(
        jnp.searchsorted(row_ids, safe, method="scan_unrolled"), len(row_ids) - 1
    )
    valid &= row_ids[positions] == safe
    return poison(
        rows[positions], jnp.expand_dims(valid, range(ids.ndim, ids.ndim + rows.ndim - 1))
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _IdRecorder:
    """Stands for a table in the first trace, and marks the ids that are looked up."""

    name: str

    def rows(self, table: Variable, ids: TensorLike) -> Variable:
        return _lookup_and_mark(table, ids, self.name)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Gathered:
    """Stands for a table in the second trace. `values` has the rows for the sorted `row_ids`."""

    row_ids: Array
    values: Array

    def rows(self, table: Variable, ids: TensorLike) -> Variable:
        return _from_rows(self.values, self.row_ids, ids, len(table))


def distinct(ids: Array, size: int) -> Array:
    """The distinct ids in `[0, size)`, sorted, and padded to a fixed length with `size`."""
    # Two plain sorts take a quarter of the time of jnp.unique.
    ids = jnp.where(ids < 0, size, jnp.minimum(ids, size)).astype(jnp.int32)
    ids = lax.sort(jnp.append(ids, size), is_stable=False)
    firsts = jnp.where(ids != jnp.roll(ids, 1), ids, size)
    return lax.sort(firsts, is_stable=False)[: max(1, min(len(ids) - 1, size))]


def recording_ids(state: PassState, names: list[str]) -> PassState:
    """`state` for the first trace: the named tables allow only lookups, whose ids are marked."""
    return dataclasses.replace(state, sparse={name: _IdRecorder(name) for name in names})


def looked_up(run: Callable[[PassState], object], state: PassState, names: list[str]) -> Ids:
    """For each of the named tables, the distinct ids that `run` looks up."""
    if not names:
        return {}
    _, found = collect(lambda: run(recording_ids(state, names)), _LookedUp)
    none = jnp.zeros(0, int)
    return {
        name: distinct(
            jnp.concatenate([none, *(ids.ravel() for tag, ids in found if tag.table == name)]),
            state.registry.entry(name).shape[0],
        )
        for name in names
    }


def with_gathered_rows(state: PassState, view: Registry, ids: Ids) -> PassState:
    """`state` for the second trace, with the weights of `view`, whose tables are cut to `ids`."""
    arrays = view.arrays()
    sources: Any = {name: _Gathered(row_ids, arrays.pop(name)) for name, row_ids in ids.items()}
    return dataclasses.replace(state, registry=state.registry.with_arrays(arrays), sparse=sources)


def map_entries(
    fn: Callable[..., Any], names: Collection[str], tree: PyTree, *others: PyTree
) -> PyTree:
    """Applies `fn(name, *arrays)` to the named entries of each Registry in the trees.

    The trees have the same structure. Everything else in the result comes from the last tree.
    """

    def visit(*nodes: PyTree) -> PyTree:
        if not isinstance(nodes[0], Registry):
            return nodes[-1]
        arrays = [node.arrays() for node in nodes]
        # Skip the entries outside a masked optimizer's mask, for which its state has only a
        # placeholder.
        held = [name for name in names if jax.tree.leaves(arrays[0].get(name))]
        return nodes[-1].with_arrays({n: fn(n, *(each[n] for each in arrays)) for n in held})

    return jax.tree.map(visit, tree, *others, is_leaf=lambda x: isinstance(x, Registry))


def gathered(tree: Tree, ids: Ids) -> Tree:
    """`tree`, of weights or optimizer state, with each table cut down to the rows `ids`."""
    # The padding ids read the last row. Those copies get no gradient and are never written back.
    return map_entries(lambda name, x: clipped_rows(x, ids[name]), ids, tree)


def scattered(tree: Tree, view: Tree, ids: Ids, applies: Array | bool = True) -> Tree:
    """The inverse of `gathered`. It returns `view`, with the whole tables of `tree`.

    The rows of `view` are written into those tables only if the update `applies`.
    """

    def with_rows(name: str, table: Array, rows: Array) -> Array:
        # A GPU's deterministic scatter does not drop an id that is out of range. So each row that
        # must not be written becomes a duplicate of the first write. If no row is to be written,
        # that first write stores the row's old values.
        writes = applies & (ids[name] < len(table))
        first = jnp.minimum(ids[name][:2], len(table) - 1)
        # Read two rows so that the read stays a gather. XLA turns a gather of one row into a slice,
        # and slicing a sharded table would all-gather the whole table.
        row = jnp.where(
            writes[0], rows[:1], lax.optimization_barrier(clipped_rows(table, first))[:1]
        )
        rows = jnp.where(jnp.expand_dims(writes, range(1, rows.ndim)), rows, row)
        return table.at[jnp.where(writes, ids[name], first[0])].set(rows)

    return map_entries(with_rows, ids, tree, view)
