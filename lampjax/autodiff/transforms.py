"""`lj.vmap`: `jax.vmap` for functions that take a Registry or a Scope."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from lampjax.autodiff.passes import Writes, commit, in_order, prepare_arguments, reopening
from lampjax.core.convert import is_inexact, widened
from lampjax.core.types import PyTree
from lampjax.params import Registry, Scope
from lampjax.params.scope import PassState

P = ParamSpec("P")
Out = TypeVar("Out")


def vmap(f: Callable[P, Out], in_axes: PyTree = 0, out_axes: PyTree = 0) -> Callable[P, Out]:
    """Maps `f` over a batch as `jax.vmap` does, with the params shared among the examples.

    In a training pass, each example has its own random keys. A float Buffer that the examples write
    becomes the mean of their values, and an integer Buffer must get the same value from all of
    them. Keyword arguments are shared, not mapped.

    Args:
        f: A function of one example, usually called as `f(params, *args)`.
        in_axes: The axis to map in every argument that is not a Registry or a Scope. A tuple gives
            one axis for each argument after the params, with None for an argument that is shared. A
            tuple that has an axis for the params too can map a stack of Registries.
        out_axes: Where the mapped axis goes in the result.

    Returns:
        A function that is called like `f`, with an extra axis in its mapped arguments and its
        result.

    Raises:
        ValueError: From a call, if `in_axes` has the wrong length or maps a Scope.

    Examples:
        >>> layer = nn.Linear(3, 2)
        >>> lj.vmap(layer)(layer.init(jax.random.key(0)), np.ones((5, 3))).shape
        (5, 2)
    """

    def transformed(*args: Any, **kwargs: Any) -> tuple[Any, Writes]:
        axes = _axes(args, in_axes)
        count = jax.eval_shape(lambda: jax.vmap(lambda *_: 0, axes)(*args)).shape[0]

        def one(i: jax.Array, *args: Any) -> tuple[Any, Writes, Writes]:
            named = {name: for_example(x, i) for name, x in kwargs.items()}
            out, writes = reopening(f)(*(for_example(x, i) for x in args), **named)
            floats = [{n: x for n, x in w.items() if is_inexact(x.dtype)} for w in writes]
            counts = [{n: x for n, x in w.items() if not is_inexact(x.dtype)} for w in writes]
            return out, floats, counts

        mapped = jax.vmap(one, (0, *axes), (out_axes, 0, None))
        out, floats, counts = mapped(jnp.arange(count), *args)
        means = jax.tree.map(lambda x: widened(x).mean(0).astype(x.dtype), floats)
        return out, [a | b for a, b in zip(means, counts, strict=True)]

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        prepared, named = prepare_arguments(args, kwargs)
        out, writes = transformed(*prepared, **named)
        commit(in_order(args, kwargs), writes)
        return out

    return call


def for_example(arg: Any, i: jax.Array) -> Any:
    """Gives a PassState the random key of example or step `i`. Any other argument is unchanged."""
    if not isinstance(arg, PassState) or arg.key is None:
        return arg
    return dataclasses.replace(arg, key=jax.random.fold_in(arg.key, i))


def _axes(args: Sequence[Any], in_axes: PyTree) -> tuple[Any, ...]:
    """The user's `in_axes` as one axis for each argument, with None for shared params."""
    shared = [isinstance(arg, Registry | Scope | PassState) for arg in args]
    if not isinstance(in_axes, tuple | list):
        return tuple(None if is_shared else in_axes for is_shared in shared)
    axes = (None, *in_axes) if shared[0] and len(in_axes) == len(args) - 1 else tuple(in_axes)
    if len(axes) != len(args):
        raise ValueError(f"lj.vmap got in_axes {in_axes} for {len(args)} arguments.")
    if any(
        isinstance(a, PassState) and axis is not None for a, axis in zip(args, axes, strict=True)
    ):
        raise ValueError("lj.vmap shares a Scope among the examples; its in_axes must be None.")
    return axes
