"""`fold`: recursion over trees, batched and compiled once for all their shapes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.autodiff.control import rewrapped, scan
from lampjax.autodiff.passes import run_pass, state_of
from lampjax.core.climbing import children_in, climbed, rows_of, start_table
from lampjax.core.convert import narrow_leaves
from lampjax.core.errors import ShapeError
from lampjax.core.refusals import explaining_refusals
from lampjax.core.storage import unwrap
from lampjax.data import Forest, Tree, Trees
from lampjax.data.forest import Group
from lampjax.params import Params, Scope

Leaf = Callable[[Any, Any], Any]
Node = Callable[[Any, Any, Any, Any], Any]


def fold(
    leaf: Leaf, node: Node, params: Params, forest: Forest | Tree | Sequence[Tree]
) -> tuple[Any, Any]:
    """The state of each tree's root (trees, ...), and of every node (nodes, ...), 0 for padding.

    `leaf(params, value)` and `node(params, value, children, mask)` take many nodes along a first
    axis, and return their state, which is any pytree. `children` is a state with the axes
    (nodes, most children, ...), in order, and 0 where `mask` is false.

    >>> tree = lj.data.Tree(1.0, lj.data.Tree(2.0), lj.data.Tree(3.0))
    >>> total = lambda params, value, children, mask: value + children.sum(1)
    >>> lj.fold(lambda params, value: value, total, lj.Registry({}), [tree])[0].tolist()
    [6.0]
    """
    state_of(params, "lj.fold")
    forest = as_forest(forest)
    leaves, parents, children, roots = forest.schedule()
    values = jax.tree.map(jnp.asarray, forest.values)
    first = on_leaves(leaf, params, leaves, values)
    table = start_table(len(forest.node_mask), (leaves.nodes, leaves.real), unwrap(first))
    states = [first]

    def step(params: Params, table: Any, real: Array, inputs: Any) -> Any:
        value, children = inputs
        states.append(_parents(node, params, real, value, children, table, first))
        new = unwrap(states[-1])
        dtypes = jax.tree.map(jnp.result_type, table, new)
        if dtypes != jax.tree.map(jnp.result_type, table):
            raise _WiderState(dtypes)
        return jax.tree.map(jnp.astype, new, dtypes)

    def loop(body: Callable[..., Any], start: Any, xs: Any) -> Any:
        return scan(body, params, start, xs)

    own = rows_of(values, parents.nodes) if forest.parents_have_values else None
    while len(parents.real):
        try:
            table = climbed(step, table, (parents.nodes, parents.real), (own, children), loop)
            break
        except _WiderState as wider:
            table = jax.tree.map(jnp.astype, table, wider.dtypes)
    return rewrapped(rows_of(table, roots), *states), rewrapped(table, *states)


def on_leaves(leaf: Leaf, params: Params, leaves: Group, values: Any) -> Any:
    """`leaf` on the leaves' rows of `values`, in a pass that knows which of them are padding."""
    state, written = _call(leaf, params, leaves.real, rows_of(values, leaves.nodes))
    _check_state("leaf", state, len(leaves.real))
    if isinstance(params, Scope):
        params.commit(written)
    return state


def _parents(
    node: Node, params: Params, real: Array, value: Any, children: Array, table: Any, like: Any
) -> Any:
    """The state of one step's nodes, given the numbers of their `children` in `table`."""

    def run(mask: Array) -> tuple[Any, dict[str, Array]]:
        below = rewrapped(children_in(table, children, mask), like)
        return _call(node, params, real, value, below, mask, is_step=True)

    state, written = run(children >= 0)
    _check_state("node", state, len(real), like)
    if written and isinstance(params, Scope):
        # Rows of padding repeat real ones, lest they make NaNs, but must not count as those.
        _, written = run((children >= 0) & real[:, None])
        params.commit({n: jnp.where(real.any(), x, params[n].value) for n, x in written.items()})
    return state


def as_forest(trees: Forest | Tree | Sequence[Tree]) -> Forest:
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
    """The nodes' state needs other dtypes than the leaves' has."""

    def __init__(self, dtypes: Any) -> None:
        self.dtypes = dtypes


def _call(
    f: Callable[..., Any], params: Params, real: Array, *args: Any, is_step: bool = False
) -> tuple[Any, dict[str, Array]]:
    """`f` on rows of which some are `real`, and the Buffers that it would write."""
    if not isinstance(params, Scope):
        with explaining_refusals():
            return narrow_leaves(f(params, *args)), {}
    state = params.pass_state()
    mode = state.mode._replace(in_fold_step=state.mode.in_fold_step or is_step)
    state = dataclasses.replace(state, real_rows={len(real): real}, mode=mode)
    out, written = run_pass(f, state, *args)
    return narrow_leaves(out), written


def _check_state(name: str, state: Any, rows: int, like: Any = None) -> None:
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
