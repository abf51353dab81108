"""Adapters between functions on JAX arrays and functions on Variables."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import jax
import numpy as np

from lampjax.core import context
from lampjax.core.convert import narrow_leaves, to_array
from lampjax.core.storage import TensorLike, is_variable, unwrap, wrap
from lampjax.core.types import PyTree

if TYPE_CHECKING:
    from lampjax.variable import Variable

P = ParamSpec("P")
Op = TypeVar("Op")


def lift(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Turns a function on JAX arrays into a function on Variables.

    The results are never Constants, since `fn` may close over something differentiable.

    Args:
        fn: A function that takes and returns JAX arrays, or pytrees of them.

    Returns:
        A function that unwraps each Variable among its arguments, calls `fn`, and wraps each array
        of the result in a Variable.

    Examples:
        >>> lj.lift(jnp.flip)(lj.Variable([1.0, 2.0])).numpy()
        array([2., 1.], dtype=float32)
    """

    @functools.wraps(fn, updated=())
    def lifted(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = narrow_leaves(unwrap((args, kwargs)))

        def run() -> Any:
            return unwrap(fn(*args, **kwargs))

        observer = context.current().observer
        name = getattr(fn, "__name__", "lift")
        result = observer.op(name, run, (args, kwargs)) if observer else run()
        return jax.tree.map(lambda x: wrap(x) if isinstance(x, jax.Array) else x, result)

    return lifted


def bare(fn: Callable[P, PyTree]) -> Callable[P, PyTree]:
    """Makes a function return plain JAX arrays in place of Variables, the opposite of `lift`.

    Use it where JAX accepts only arrays, as in `jax.grad`, `lax.scan` or optax's line search.

    Args:
        fn: Any function or Module.

    Returns:
        A function with the same arguments, whose result has each Variable replaced by its array.

    Examples:
        >>> jax.grad(lj.bare(lambda x: lj.square(x).sum()))(jnp.array([1.0, 2.0])).tolist()
        [2.0, 4.0]
    """

    @functools.wraps(fn, updated=())
    def returning_arrays(*args: P.args, **kwargs: P.kwargs) -> PyTree:
        return unwrap(fn(*args, **kwargs))

    return returning_arrays


def array_method(name: str) -> "Callable[..., Variable]":
    """Wraps the method `name` of `jax.Array`, so that it takes and returns Variables."""

    def call_method(x: TensorLike, *args: Any, **kwargs: Any) -> Any:
        return getattr(to_array(x), name)(*args, **kwargs)

    call_method.__name__, call_method.__doc__ = name, f"The same as `jax.Array.{name}`."
    lifted = lift(call_method)

    @functools.wraps(call_method)
    def method(*args: Any, **kwargs: Any) -> Any:
        tensors = jax.tree.leaves((args, kwargs), is_leaf=is_variable)
        flags = [x.needs_grad for x in tensors if is_variable(x)]
        needs_grad = not flags or any(flags) or any(isinstance(x, jax.Array) for x in tensors)
        result = lifted(*args, **kwargs)
        return jax.tree.map(lambda y: wrap(y.value, needs_grad), result, is_leaf=is_variable)

    return method


def _is_axis_and_keepdims(args: tuple[Any, ...]) -> bool:
    """Whether a reduction's positional arguments are lampjax's `(axis, keepdims)`.

    After the axis, NumPy's reductions take a dtype or an `out` instead.
    """
    return len(args) < 2 or (len(args) == 2 and isinstance(args[1], int | np.bool_))


def starts_with_numbers(args: tuple[Any, ...]) -> bool:
    """Whether the positional arguments begin with a shape or an axis, not a dtype or an order."""
    return not args or not isinstance(args[0], str | type | np.dtype | None)


def with_array_fallback(
    name: str, takes: Callable[[tuple[Any, ...]], bool] = _is_axis_and_keepdims
) -> Callable[[Op], Op]:
    """Makes an op fall back to the method `name` of `jax.Array` for arguments that it lacks.

    Other libraries call a Variable's methods with such arguments, as in `x.sum(where=mask)`.
    `takes` says whether the positional arguments after the tensor are meant for the op.
    """

    def decorate(op: Any) -> Any:
        keywords, fallback = inspect.signature(op).parameters.keys(), array_method(name)

        @functools.wraps(op)
        def either(x: TensorLike, *args: Any, **kwargs: Any) -> Any:
            suits_op = kwargs.keys() <= keywords and (
                takes(args) or (bool(kwargs) and len(args) < 2)
            )
            return (op if suits_op else fallback)(x, *args, **kwargs)

        return either

    return decorate
