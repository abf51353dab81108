"""`fold`: recursion over trees, batched and compiled once for all their shapes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.autodiff.control import rewrapped, scan
from lampjax.autodiff.passes import run_pass, state_of
from lampjax.core.bottom_up import children_in, rows_of, scan_bottom_up, start_table
from lampjax.core.convert import narrow_leaves
from lampjax.core.errors import ShapeError
from lampjax.core.refusals import explaining_refusals
from lampjax.core.storage import unwrap
from lampjax.core.types import PyTree
from lampjax.data import Forest, Tree, Trees
from lampjax.data.forest import Group
from lampjax.params import Params, Scope

Leaf = Callable[[Any, PyTree], PyTree]
Node = Callable[[Any, PyTree, PyTree, Array], PyTree]


def fold(
    leaf: Leaf, node: Node, params: Params, forest: Forest | Tree | Sequence[Tree]
) -> tuple[PyTree, PyTree]:
    """Computes a state for every node of some trees, from the leaves up to the roots.

    This replaces a recursive function. `leaf` and `node` each take many nodes at once, along a
    first axis, and return those nodes' states. A state is any pytree, and the two functions must
    give it the same structure and the same shapes for each node. Random keys and Buffers behave as
    in [`lj.scan`][lj.scan], and each node has its own dropout.

    Args:
        leaf: Called as `leaf(params, value)`, where `value` holds the leaves' values, of shape
            `(nodes, ...)`.
        node: Called as `node(params, value, children, mask)` for nodes that have children. `value`
            is None if such nodes have no values. `children` holds the children's states in order,
            with the axes `(nodes, most_children, ...)`. `mask`, of shape `(nodes, most_children)`,
            is true where there is a child, and `children` is 0 elsewhere.
        params: A Registry or a Scope, which is passed on to `leaf` and `node`.
        forest: A batch from [`lj.data.Trees`][lj.data.Trees], whose batches share a few compiled
            shapes. One Tree, or a list of them, also works, and is compiled for that call.

    Returns:
        The states of the roots, with the axes `(trees, ...)`, and the states of all nodes, with the
        axes `(nodes, ...)`. Nodes of padding have the state 0.

    Raises:
        ShapeError: If a state lacks the first axis of nodes, or `leaf` and `node` give states of
            different forms.
        TypeError: If `forest` holds no trees, or `params` is not a Registry or a Scope.

    Examples:
        >>> tree = lj.data.Tree(1.0, lj.data.Tree(2.0), lj.data.Tree(3.0))
        >>> total = lambda params, value, children, mask: value + children.sum(1)
        >>> lj.fold(lambda params, value: value, total, lj.Registry({}), [tree])[0].tolist()
        [6.0]
    """
    state_of(params, "lj.fold")
    forest = as_forest(forest)
    leaves, parents, children, roots = forest.schedule()
    values = jax.tree.map(jnp.asarray, forest.values)
    leaf_states = on_leaves(leaf, params, leaves, values)
    table = start_table(len(forest.node_mask), (leaves.nodes, leaves.real), unwrap(leaf_states))
    states = [leaf_states]

    def step(params: Params, table: PyTree, real: Array, inputs: Any) -> Any:
        value, children = inputs
        states.append(_parents(node, params, real, value, children, table, leaf_states))
        new = unwrap(states[-1])
        dtypes = jax.tree.map(jnp.result_type, table, new)
        if dtypes != jax.tree.map(jnp.result_type, table):
            raise _WiderState(dtypes)
        return jax.tree.map(jnp.astype, new, dtypes)

    def loop(body: Callable[..., Any], start: Any, xs: Any) -> Any:
        return scan(body, params, start, xs)

    parent_values = rows_of(values, parents.nodes) if forest.parents_have_values else None
    # The loop normally runs once. It repeats only if `_WiderState` asks for a new trace with wider
    # dtypes.
    while len(parents.real):
        try:
            table = scan_bottom_up(
                step, table, (parents.nodes, parents.real), (parent_values, children), loop
            )
            break
        except _WiderState as wider:
            table = jax.tree.map(jnp.astype, table, wider.dtypes)
    return rewrapped(rows_of(table, roots), *states), rewrapped(table, *states)


def on_leaves(leaf: Leaf, params: Params, leaves: Group, values: PyTree) -> PyTree:
    """Calls `leaf` on the leaves' rows of `values`, in a pass that knows which rows are padding."""
    state, written = _call(leaf, params, leaves.real, rows_of(values, leaves.nodes))
    _check_state("leaf", state, len(leaves.real))
    if isinstance(params, Scope):
        params.commit(written)
    return state


def _parents(
    node: Node,
    params: Params,
    real: Array,
    value: PyTree,
    children: Array,
    table: PyTree,
    like: PyTree,
) -> Any:
    """Calls `node` to compute the states of the parent nodes in one step of the fold.

    `children` holds the row of each child in `table`, or -1 where there is no child.
    """

    def run(mask: Array) -> tuple[Any, dict[str, Array]]:
        below = rewrapped(children_in(table, children, mask), like)
        return _call(node, params, real, value, below, mask, is_step=True)

    state, written = run(children >= 0)
    _check_state("node", state, len(real), like)
    if written and isinstance(params, Scope):
        # Padding rows are copies of real rows, to avoid NaN. Run `node` again with the padding
        # masked, so that the copies do not affect the values written to the Buffers.
        _, written = run((children >= 0) & real[:, None])
        params.commit({n: jnp.where(real.any(), x, params[n].value) for n, x in written.items()})
    return state


def as_forest(trees: Forest | Tree | Sequence[Tree]) -> Forest:
    """A Forest as it is, or one Tree or a list of them as a Forest."""
    if isinstance(trees, Forest):
        return trees
    listed = [trees] if isinstance(trees, Tree) else trees
    if not Trees.holds(listed):
        raise TypeError(
            "expected a forest from lj.data.Trees, a Tree or a list of them, but got "
            f"{type(trees).__name__}."
        )
    return next(iter(Trees((listed,), len(listed))))[0]


class _WiderState(TypeError):
    """Abandons the trace of a fold whose inner nodes need wider dtypes than its leaves have."""

    def __init__(self, dtypes: Any) -> None:
        self.dtypes = dtypes


def _call(
    f: Callable[..., Any], params: Params, real: Array, *args: Any, is_step: bool = False
) -> tuple[Any, dict[str, Array]]:
    """Calls `f` on a padded group of nodes. `real` is False for the rows of padding.

    Returns the result of `f` and the Buffers that `f` wrote, which the caller may commit or drop.
    """
    if not isinstance(params, Scope):
        with explaining_refusals():
            return narrow_leaves(f(params, *args)), {}
    state = params.pass_state()
    mode = state.mode._replace(in_fold_step=state.mode.in_fold_step or is_step)
    state = dataclasses.replace(state, real_rows={len(real): real}, mode=mode)
    out, written = run_pass(f, state, *args)
    return narrow_leaves(out), written


def _check_state(name: str, state: PyTree, rows: int, like: PyTree = None) -> None:
    """Raises unless `state` has `rows` nodes, each with the same shapes as the nodes of `like`."""

    def shapes(tree: Any, start: int = 0) -> Any:
        return jax.tree.map(lambda x: str(jnp.shape(x)[start:]), unwrap(tree))

    parts = jax.tree.leaves(state)
    if not parts or any(jnp.shape(x)[:1] != (rows,) for x in parts):
        raise ShapeError(
            f"lj.fold gave {name} {rows} nodes, so each array of its state needs a first axis of "
            f"{rows}, but it returned {shapes(state)}.".replace("'", "")
        )
    if like is not None and shapes(state, 1) != shapes(like, 1):
        raise ShapeError(
            f"in lj.fold, leaf and node must return states of one form, but for each node, leaf "
            f"gave {shapes(like, 1)} and node gave {shapes(state, 1)}.".replace("'", "")
        )
