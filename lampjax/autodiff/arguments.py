"""Splits a function's arguments into the parts that have a gradient and the parts that do not."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.autodiff.passes import Writes, commit, reopening, with_states
from lampjax.core.convert import to_array
from lampjax.core.storage import Storage, wrap
from lampjax.core.types import PyTree
from lampjax.params import Registry, Scope
from lampjax.params.scope import PassState

TreeT = TypeVar("TreeT")


def _is_leaf(x: Any) -> bool:
    """Whether `x` is treated as one leaf, because it knows which of its parts have a gradient."""
    return isinstance(x, Storage | Registry | Scope | PassState)


def _primal(leaf: Any) -> Any:
    """The part of `leaf` that JAX should differentiate: an array, a Registry, or None."""
    if isinstance(leaf, PassState):
        with leaf.open() as scope:
            return scope.trainable
    if isinstance(leaf, Registry | Scope):
        return leaf.trainable
    if isinstance(leaf, Storage) and not leaf.needs_grad:
        return None
    if not isinstance(leaf, Storage | jax.Array | np.ndarray | np.generic | float | complex):
        return None
    if isinstance(leaf, float | complex):
        return jnp.asarray(leaf)  # Weakly typed, as under jax.grad.
    array = to_array(leaf)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else None


def _restored(leaf: Any, primal: Any) -> Any:
    """The reverse of `_primal`: `leaf`, with `primal` in place of its differentiable part."""
    if primal is None:
        return leaf
    if isinstance(leaf, PassState):
        return dataclasses.replace(leaf, registry=_restored(leaf.registry, primal))
    if isinstance(leaf, Registry):
        return leaf.with_arrays(primal.arrays())
    if isinstance(leaf, Scope):
        return leaf.set(primal)
    return wrap(primal) if isinstance(leaf, Storage) else primal


def conjugated(tree: TreeT) -> TreeT:
    """Conjugates JAX's complex gradients, so that subtracting a gradient lowers the loss."""
    return jax.tree.map(lambda x: x.conj() if x.dtype.kind == "c" else x, tree)


class Arguments:
    """A call's arguments, split into `primals` for JAX to differentiate and the rest."""

    def __init__(self, args: Sequence[Any], argnums: int | Sequence[int]) -> None:
        self._given, self._args = args, with_states(args)
        self._single = isinstance(argnums, int)
        wanted = [argnums] if isinstance(argnums, int) else list(argnums)
        if not all(-len(args) <= i < len(args) for i in wanted):
            raise TypeError(f"argnums is {argnums} but there are {len(args)} positional arguments.")
        self._positions = [i % len(args) for i in wanted]
        if len(set(self._positions)) < len(wanted):
            raise ValueError(f"argnums {argnums} names one argument twice.")
        chosen = tuple(self._args[i] for i in self._positions)
        self._leaves, self._structure = jax.tree.flatten(chosen, is_leaf=_is_leaf)
        self.primals = [_primal(leaf) for leaf in self._leaves]

    def require_some(self) -> "Arguments":
        """Returns `self`, or raises if there is nothing to differentiate."""
        if not jax.tree.leaves(self.primals):
            raise TypeError(
                "there is nothing to differentiate: the argument holds only Constants, integers "
                "or frozen entries. Pass floats, x.with_grad() or params.unfreeze(...)."
            )
        return self

    def call(self, f: Callable[..., Any], primals: list[Any], **kwargs: Any) -> tuple[Any, Writes]:
        """Calls `f` with these primals in place. Returns its result and the Buffers it wrote."""
        args = list(self._args)
        chosen = jax.tree.unflatten(self._structure, map(_restored, self._leaves, primals))
        for i, arg in zip(self._positions, chosen, strict=True):
            args[i] = arg
        return reopening(f)(*args, **kwargs)

    def commit(self, writes: Writes) -> None:
        """Passes the writes that `call` returned on to the Scopes among the arguments."""
        commit(self._given, writes)

    def like_arguments(self, grads: Sequence[Any], always_wrap: bool = False) -> PyTree:
        """Puts the primals' gradients into the structure of the arguments.

        A Variable's gradient becomes a Variable. With `always_wrap`, so does an array's.
        """
        wrapped = (
            wrap(g) if isinstance(g, jax.Array) and (always_wrap or isinstance(x, Storage)) else g
            for x, g in zip(self._leaves, grads, strict=True)
        )
        gradients = jax.tree.unflatten(self._structure, wrapped)
        return gradients[0] if self._single else gradients
