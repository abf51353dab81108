"""A binary Tree-LSTM, after its inputs have been multiplied by their weight."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.kernels.reference.cells import State


class Order(NamedTuple):
    """The numbers of a forest's nodes, with -1 for none. A tree's start at its root's."""

    roots: Array
    leaves: Array
    #: (steps, width), and (steps, width, 2). A node's children are leaves, or in earlier steps.
    parents: Array
    children: Array


def climb(nodes: int, leaves: Array, own: Array, weight: Array, order: Order) -> Array:
    """Every node's h and c (2, nodes, hidden), with 0 for those that `order` leaves out.

    `leaves` has their three gates: input, candidate and output. A parent has five: input, forget
    left, candidate, output and forget right. They are `own`, which has a row for each place in
    `order.parents` or one for all, plus both children's h times `weight`.
    """
    # Two spare rows stand for the number -1: one is read and stays 0, and the other is written.
    zero_row, unread_row = nodes, nodes + 1

    def places(numbers: Array, spare: int) -> Array:
        return jnp.where((numbers < 0) | (numbers >= nodes), spare, numbers)

    def stored(table: State, numbers: Array, states: State) -> State:
        return jax.tree.map(lambda x, y: x.at[places(numbers, unread_row)].add(y), table, states)

    def step(carry: Any, now: Any) -> tuple[Any, None]:
        # A step's rows are stored by the next. To write after reading, XLA would copy the table.
        table, (numbers, children, row) = stored(*carry), now
        h, c = (x[places(children, zero_row)] for x in table)
        gates = lax.collapse(h, 1) @ weight + (own if row is None else row)
        write, left, candidate, read, right = jnp.split(gates, 5, -1)
        memories = jnp.split(lax.collapse(c, 1), 2, -1)
        kept = lax.logistic(left) * memories[0] + lax.logistic(right) * memories[1]
        return (table, numbers, _state(write, candidate, read, kept)), None

    (steps, width), first = order.parents.shape, _state(*jnp.split(leaves, 3, -1))
    table, none = (
        tuple(jnp.zeros_like(x, shape=(n, x.shape[1])) for x in first) for n in (nodes + 2, width)
    )
    start = stored(table, order.leaves, first), jnp.full_like(order.parents, -1, shape=width), none
    rows = None if len(own) == 1 else own.reshape(steps, width, own.shape[1])
    table = stored(*lax.scan(step, start, (order.parents, order.children, rows))[0])
    return jnp.stack([x[:nodes] for x in table])


def _state(write: Array, candidate: Array, read: Array, kept: Any = 0) -> State:
    memory = lax.logistic(write) * jnp.tanh(candidate) + kept
    return lax.logistic(read) * jnp.tanh(memory), memory
