"""The loop that computes a forest's states from its leaves up, a step of nodes at a time.

A table is a pytree with a row for each node. Its last row is padding, and holds zeros.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import is_inexact
from lampjax.core.shapes import along

#: The numbers of some nodes, and which of those are real.
Nodes: TypeAlias = tuple[Array, Array]


def start_table(rows: int, leaves: Nodes, states: Any) -> Any:
    return _with_rows(_zeros(states, rows), leaves, states)


def climbed(
    parents: Callable[..., Any], table: Any, steps: Nodes, inputs: Any, scan: Callable[..., Any]
) -> Any:
    """`table` with the states of the nodes in `steps`, whose arrays are (steps, width).

    `parents(*given, table, real, a step of inputs)` computes those of one step. `scan` is like
    `lax.scan`, and `given` is whatever it passes to its body before the carry.
    """

    def step(*arguments: Any) -> tuple[Any, None]:
        *given, carry, (nodes, own) = arguments
        # A step's rows are stored by the next. To write after reading, XLA would copy the table.
        table = _with_rows(*carry)
        return (table, nodes, parents(*given, table, nodes[1], own)), None

    numbers, real = steps
    width = real.shape[1]
    start = table, (numbers[0], jnp.zeros_like(real[0])), _zeros(table, width)
    return _with_rows(*scan(step, start, ((numbers, real), inputs))[0])


def children_in(table: Any, children: Array, mask: Array) -> Any:
    """Their rows, and zeros where `mask` is false."""
    return rows_of(table, jnp.where(mask, children, len(jax.tree.leaves(table)[0]) - 1))


def rows_of(tree: Any, numbers: Array) -> Any:
    return jax.tree.map(
        lambda x: x.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False), tree
    )


def _zeros(like: Any, rows: int) -> Any:
    return jax.tree.map(lambda x: jnp.zeros_like(x, shape=(rows, *x.shape[1:])), like)


def _with_rows(table: Any, nodes: Nodes, new: Any) -> Any:
    numbers, real = nodes

    def one(old: Array, rows: Array) -> Array:
        at = old.at[jnp.where(real, numbers, len(old) - 1)]
        rows = jnp.where(along(real, 0, rows.ndim), rows, jnp.zeros_like(rows))
        # Each row is written once, over zeros. The gradient of a sum leaves the table's in place.
        return at.add(rows) if is_inexact(old.dtype) else at.set(rows)

    return jax.tree.map(one, table, new)
