"""A binary Tree-LSTM, after its inputs have been multiplied by their weight."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bottom_up import Nodes, children_in, scan_bottom_up, start_table
from lampjax.core.types import PyTree
from lampjax.kernels.reference.cells import State


class NodeOrder(NamedTuple):
    """The order in which a forest's nodes are computed, as node indices, with -1 for none.

    Each tree's indices start at its root.
    """

    roots: Array
    leaves: Array
    #: `parents` (steps, width) holds the nodes computed at each step, and `children` (steps, width,
    #: 2) their children. A child is either a leaf or computed in an earlier step.
    parents: Array
    children: Array


def tree_lstm(nodes: int, leaves: Array, own: Array, weight: Array, order: NodeOrder) -> Array:
    """The h and c of every node, (2, nodes, hidden), with zeros for nodes that are not in `order`.

    `leaves` holds each leaf's three gates: input, candidate and output. A parent has five gates:
    input, left forget, candidate, output and right forget. They are its children's h times
    `weight`, plus `own`, which has a row for each item of `order.parents`, or one row for all.
    """

    def real(numbers: Array) -> Nodes:
        return numbers, (numbers >= 0) & (numbers < nodes)

    def parents(table: State, _: Array, now: tuple[Array, Array | None]) -> State:
        children, row = now
        h, c = (lax.collapse(x, 1) for x in children_in(table, *real(children)))
        return binary_state(h @ weight + (own if row is None else row), c)

    table = start_table(nodes + 1, real(order.leaves), node_state(*jnp.split(leaves, 3, -1)))
    rows = None if len(own) == 1 else own.reshape(*order.parents.shape, own.shape[1])
    if len(order.parents):
        table = scan_bottom_up(
            parents, table, real(order.parents), (order.children, rows), lax.scan
        )
    return jnp.stack([x[:nodes] for x in table])


def node_state(write: Array, candidate: Array, read: Array, kept: PyTree = 0) -> State:
    """h and c, from three gates and what a node has `kept` of its children's c."""
    memory = lax.logistic(write) * jnp.tanh(candidate) + kept
    return lax.logistic(read) * jnp.tanh(memory), memory


def binary_state(gates: Array, memories: Array) -> State:
    """h and c, from a parent's five gates and its two children's c, side by side."""
    # Split rather than slice, because the gradient of a split is a single concatenation.
    write, left, candidate, read, right = jnp.split(gates, 5, -1)
    first, second = jnp.split(memories, 2, -1)
    return node_state(
        write, candidate, read, lax.logistic(left) * first + lax.logistic(right) * second
    )
