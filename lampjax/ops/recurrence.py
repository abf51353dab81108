"""The ops behind the recurrent layers."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import widened
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, op
from lampjax.kernels import affine, tree_lstm, unroll
from lampjax.kernels.reference.cells import CELLS as CELLS
from lampjax.kernels.reference.products import Projection, promoted
from lampjax.kernels.reference.recurrence import Direction
from lampjax.kernels.reference.trees import NodeOrder, binary_state, node_state


@op(widen="later")
def recurrence(
    x: Floats,
    start: Floats | None,
    lengths: Index | None,
    weight_ih: Floats,
    weight_hh: Floats,
    bias_ih: Floats | None,
    bias_hh: Floats | None,
    cell: str,
    reverse: bool,
) -> Array:
    """Runs one direction of one recurrent layer over `x` (..., time, features).

    An op returns one array, so the final states are appended to the outputs along the time axis.
    """
    *batch, time, features = x.shape
    rows, hidden, states = math.prod(batch), len(weight_hh), CELLS[cell].states
    if start is None:
        # Use `zeros_like(x)`, so that under `shard_map` the state varies over the same mesh axes as
        # x.
        start = jnp.zeros_like(x, shape=(*batch, states, hidden))
    x, start, weight_ih, weight_hh = promoted(x, start, weight_ih, weight_hh)
    direction = Direction(CELLS[cell], reverse, was_bfloat16=x.dtype == jnp.bfloat16)
    start, weight_hh, biases = jax.tree.map(widened, (start, weight_hh, (bias_ih, bias_hh)))
    x, active = x.reshape(rows, time, features).swapaxes(0, 1), None
    if lengths is not None:
        lengths, valid = check_index(lengths, time + 1, "recurrence", "length")
        active = jnp.arange(time)[:, None, None] < lengths.reshape(rows, 1)
        x = jnp.where(active, x, 0)
    outputs, end = unroll(
        direction,
        affine(Projection(widens=True), x, weight_ih, None),
        tuple(jnp.unstack(start.reshape(rows, states, hidden), axis=1)),
        weight_hh,
        biases,
        active,
    )
    outputs = outputs if active is None else jnp.where(active, outputs, 0)
    packed = jnp.concatenate([outputs.swapaxes(0, 1), jnp.stack(end, 1)], 1)
    packed = packed.reshape(*batch, time + states, hidden)
    return packed if lengths is None else poison(packed, valid[..., None, None])


@op(widen=True)
def cell_step(state: Floats, from_input: Floats, from_state: Floats, cell: str) -> Array:
    """One step of a recurrent cell, whose `state` is (parts, ..., hidden).

    `from_input` and `from_state` are the input's and the state's contributions to the gates.
    """
    rows, parts = math.prod(state.shape[1:-1]), promoted(state, from_input, from_state)
    gates = (x.reshape(rows, x.shape[-1]) for x in parts[1:])
    before = tuple(parts[0].reshape(len(state), rows, state.shape[-1]))
    return jnp.stack(CELLS[cell].step(before, *gates)[0]).reshape(state.shape)


@op(widen=True)
def tree_cell(gates: Floats, kept: Floats) -> Array:
    """A Tree-LSTM's h and c (2, nodes, hidden), from three gates and the children's memory.

    `kept` is the children's c, already multiplied by their forget gates and summed.
    """
    write, candidate, read = jnp.split(gates, 3, -1)
    return jnp.stack(node_state(write, candidate, read, kept))


@op(widen=True)
def binary_tree_cell(gates: Floats, memories: Floats) -> Array:
    """A binary Tree-LSTM's h and c, from five gates and the two children's c, concatenated."""
    return jnp.stack(binary_state(gates, memories))


@op(widen=True)
def binary_tree_states(
    leaf_gates: Floats,
    own: Floats,
    weight: Floats,
    roots: Index,
    leaves: Index,
    parents: Index,
    children: Index,
    nodes: int,
) -> Array:
    """A Tree-LSTM's h and c (2, nodes, hidden). `kernels.tree_lstm` describes the arguments."""
    hidden = len(weight) // 2
    if (
        (leaf_gates.shape, weight.shape) != ((len(leaves), 3 * hidden), (2 * hidden, 5 * hidden))
        or own.shape not in ((1, 5 * hidden), (parents.size, 5 * hidden))
        or children.shape[:-1] != parents.shape
    ):
        raise ShapeError("the input must be (nodes, features), with one vector for each node.")
    children = jnp.pad(children, ((0, 0), (0, 0), (0, 2 - children.shape[2])), constant_values=-1)
    return tree_lstm(
        nodes, *promoted(leaf_gates, own, weight), NodeOrder(roots, leaves, parents, children)
    )
