"""The loop that computes a state for each node of a forest, from the leaves up to the roots.

The states are kept in a *table*: a pytree of arrays with a row for each node. The last row is
padding, and always holds zeros. Each step of the loop computes a fixed number of nodes whose
children are already in the table.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import is_inexact
from lampjax.core.shapes import along
from lampjax.core.types import PyTree

#: The row indices of some nodes, and a mask of those that are real and not padding.
Nodes: TypeAlias = tuple[Array, Array]


def start_table(rows: int, leaves: Nodes, states: PyTree) -> PyTree:
    """A table of `rows` rows, with the leaves' `states` and zeros elsewhere."""
    return _with_rows(_zeros(states, rows), leaves, states)


def scan_bottom_up(
    parents: Callable[..., Any],
    table: PyTree,
    steps: Nodes,
    inputs: PyTree,
    scan: Callable[..., Any],
) -> PyTree:
    """Fills in `table` for the nodes in `steps`, whose arrays have shape `(steps, width)`.

    `parents(*given, table, real, step_inputs)` computes the states of one step's nodes, where
    `step_inputs` is that step's slice of `inputs`. `scan` works like `lax.scan`, and `given` is
    whatever it passes to its body before the carry, such as the params.
    """

    def step(*arguments: Any) -> tuple[Any, None]:
        *given, carry, (nodes, step_inputs) = arguments
        # Each step first stores the states that the previous step computed. If a step wrote to the
        # table after reading from it, XLA would copy the whole table.
        table = _with_rows(*carry)
        return (table, nodes, parents(*given, table, nodes[1], step_inputs)), None

    indices, real = steps
    width = real.shape[1]
    start = table, (indices[0], jnp.zeros_like(real[0])), _zeros(table, width)
    return _with_rows(*scan(step, start, ((indices, real), inputs))[0])


def children_in(table: PyTree, children: Array, mask: Array) -> PyTree:
    """The rows of `table` for the indices `children`, with zeros where `mask` is false."""
    return rows_of(table, jnp.where(mask, children, len(jax.tree.leaves(table)[0]) - 1))


def rows_of(tree: PyTree, indices: Array) -> PyTree:
    """The given rows of each array in `tree`. The indices must be in range, and are not checked."""
    return jax.tree.map(
        lambda x: x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False), tree
    )


def _zeros(like: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros_like(x, shape=(rows, *x.shape[1:])), like)


def _with_rows(table: PyTree, nodes: Nodes, new: PyTree) -> PyTree:
    """`table` with the `new` states stored in the rows of the real `nodes`."""
    indices, real = nodes

    def one(old: Array, rows: Array) -> Array:
        at = old.at[jnp.where(real, indices, len(old) - 1)]
        rows = jnp.where(along(real, 0, rows.ndim), rows, jnp.zeros_like(rows))
        # Each row is written once, over zeros, so `add` gives the same result as `set`. Its
        # backward pass is cheaper: `set` would copy the table's gradient to zero the written rows.
        return at.add(rows) if is_inexact(old.dtype) else at.set(rows)

    return jax.tree.map(one, table, new)
