"""`fold`: recursion over trees, batched and compiled once for all their shapes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.autodiff.control import rewrapped, scan
from lampjax.autodiff.passes import run_pass, state_of
from lampjax.core.convert import is_inexact, narrow_leaves
from lampjax.core.errors import ShapeError
from lampjax.core.storage import unwrap
from lampjax.data import Forest, Tree, Trees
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
    values, size = jax.tree.map(jnp.asarray, forest.values), len(forest.node_mask)
    first, written = _call(leaf, params, leaves.real, _rows(values, leaves.nodes))
    _check_state("leaf", first, len(leaves.real))
    if isinstance(params, Scope):
        params.commit(written)
    last = [first]

    def step(params: Params, table: Any, inputs: Any) -> tuple[Any, None]:
        nodes, real, value, children = inputs
        # The last row is padding, and so holds zeros.
        below = rewrapped(_rows(table, jnp.where(children < 0, size - 1, children)), first)
        new, written = _call(node, params, real, value, below, children >= 0)
        last[0] = new
        _check_state("node", new, len(real), like=first)
        if written and isinstance(params, Scope):
            # Rows of padding repeat real ones, lest they make NaNs, but must not count as those.
            mask = (children >= 0) & real[:, None]
            below = rewrapped(_rows(table, jnp.where(mask, children, size - 1)), first)
            written = _call(node, params, real, value, below, mask)[1]
            params.commit(
                {n: jnp.where(real.any(), x, params[n].value) for n, x in written.items()}
            )
        dtypes = jax.tree.map(jnp.result_type, table, unwrap(new))
        if dtypes != jax.tree.map(jnp.result_type, table):
            raise _WiderState(dtypes)
        return _with_rows(table, nodes, real, unwrap(new)), None

    table = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), unwrap(first))
    table = _with_rows(table, *leaves, unwrap(first))
    inputs = (
        *parents,
        _rows(values, parents.nodes) if forest.parents_have_values else None,
        children,
    )
    while len(children):
        try:
            table, _ = scan(step, params, table, inputs)
            break
        except _WiderState as wider:
            table = jax.tree.map(jnp.astype, table, wider.dtypes)
    return rewrapped(_rows(table, roots), first, *last), rewrapped(table, first, *last)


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
    f: Callable[..., Any], params: Params, real: Array, *args: Any
) -> tuple[Any, dict[str, Array]]:
    """`f` on rows of which some are `real`, and the Buffers that it would write."""
    if not isinstance(params, Scope):
        return narrow_leaves(f(params, *args)), {}
    state = params.pass_state()
    mode = state.mode._replace(in_fold_step=state.mode.in_fold_step or len(args) > 1)
    state = dataclasses.replace(state, real_rows={len(real): real}, mode=mode)
    out, written = run_pass(f, state, *args)
    return narrow_leaves(out), written


def _rows(tree: Any, numbers: Array) -> Any:
    return jax.tree.map(
        lambda x: x.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False), tree
    )


def _with_rows(table: Any, nodes: Array, real: Array, new: Any) -> Any:
    def one(old: Array, rows: Array) -> Array:
        # Each row is written once, over zeros. The gradient of a sum leaves the table's in place.
        at, rows = old.at[jnp.where(real, nodes, len(old))], jnp.astype(rows, old.dtype)
        return at.add(rows, mode="drop") if is_inexact(old.dtype) else at.set(rows, mode="drop")

    return jax.tree.map(one, table, new)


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
