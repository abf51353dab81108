"""Which parts of a function's arguments have a gradient."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.autodiff.passes import Writes, commit, reopening, with_states
from lampjax.core.convert import to_array
from lampjax.core.storage import Storage, wrap
from lampjax.params import Registry, Scope
from lampjax.params.scope import PassState

Tree = TypeVar("Tree")


def _is_whole(x: Any) -> bool:
    return isinstance(x, Storage | Registry | Scope | PassState)


def _primal(leaf: Any) -> Any:
    """What JAX differentiates of `leaf`: an array, a Registry, or None."""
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
    if primal is None:
        return leaf
    if isinstance(leaf, PassState):
        return dataclasses.replace(leaf, registry=_restored(leaf.registry, primal))
    if isinstance(leaf, Registry):
        return leaf.with_arrays(primal.arrays())
    if isinstance(leaf, Scope):
        return leaf.set(primal)
    return wrap(primal) if isinstance(leaf, Storage) else primal


def conjugated(tree: Tree) -> Tree:
    """JAX's derivative for a complex number as a gradient, against which a step descends."""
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
        self._leaves, self._structure = jax.tree.flatten(chosen, is_leaf=_is_whole)
        self.primals = [_primal(leaf) for leaf in self._leaves]

    def require_some(self) -> "Arguments":
        if not jax.tree.leaves(self.primals):
            raise TypeError(
                "there is nothing to differentiate: the argument holds only Constants, integers "
                "or frozen entries. Pass floats, x.with_grad() or params.unfreeze(...)."
            )
        return self

    def call(self, f: Callable[..., Any], primals: list[Any], **kwargs: Any) -> tuple[Any, Writes]:
        """`f` on the arguments with these primals in place, and what its Scopes wrote."""
        args = list(self._args)
        chosen = jax.tree.unflatten(self._structure, map(_restored, self._leaves, primals))
        for i, arg in zip(self._positions, chosen, strict=True):
            args[i] = arg
        return reopening(f)(*args, **kwargs)

    def commit(self, writes: Writes) -> None:
        commit(self._given, writes)

    def like_arguments(self, grads: Sequence[Any], always_wrap: bool = False) -> Any:
        """Gradients of the primals, in the structure of the arguments."""
        dressed = (
            wrap(g) if isinstance(g, jax.Array) and (always_wrap or isinstance(x, Storage)) else g
            for x, g in zip(self._leaves, grads, strict=True)
        )
        gradients = jax.tree.unflatten(self._structure, dressed)
        return gradients[0] if self._single else gradients
