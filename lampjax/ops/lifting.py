"""Any JAX function, or method of an array, as a function on Variables, and the reverse."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import jax
import numpy as np

from lampjax.core import context
from lampjax.core.convert import narrow_leaves, to_array
from lampjax.core.storage import TensorLike, is_variable, unwrap, wrap

if TYPE_CHECKING:
    from lampjax.variable import Variable

P = ParamSpec("P")
Op = TypeVar("Op")


def lift(fn: Callable[..., Any]) -> Callable[..., Any]:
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


def bare(fn: Callable[P, Any]) -> Callable[P, Any]:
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
    def giving_arrays(*args: P.args, **kwargs: P.kwargs) -> Any:
        return unwrap(fn(*args, **kwargs))

    return giving_arrays


def as_array_does(name: str) -> "Callable[..., Variable]":
    """The method of `jax.Array`, with Variables going in and coming out."""

    def bare(x: TensorLike, *args: Any, **kwargs: Any) -> Any:
        return getattr(to_array(x), name)(*args, **kwargs)

    bare.__name__, bare.__doc__ = name, f"The same as `jax.Array.{name}`."
    lifted = lift(bare)

    @functools.wraps(bare)
    def method(*args: Any, **kwargs: Any) -> Any:
        tensors = jax.tree.leaves((args, kwargs), is_leaf=is_variable)
        flags = [x.needs_grad for x in tensors if is_variable(x)]
        varies = not flags or any(flags) or any(isinstance(x, jax.Array) for x in tensors)
        result = lifted(*args, **kwargs)
        return jax.tree.map(lambda y: wrap(y.value, varies), result, is_leaf=is_variable)

    return method


def _is_plain(args: tuple[Any, ...]) -> bool:
    """After its axis, our reductions take keepdims, where NumPy's take a dtype or an `out`."""
    return len(args) < 2 or (len(args) == 2 and isinstance(args[1], int | np.bool_))


def are_numbers(args: tuple[Any, ...]) -> bool:
    """Whether they begin with a shape or an axis, and not with a dtype or an order."""
    return not args or not isinstance(args[0], str | type | np.dtype | None)


def or_as_array_does(
    name: str, takes: Callable[[tuple[Any, ...]], bool] = _is_plain
) -> Callable[[Op], Op]:
    """Lets an op take the arguments of that method of `jax.Array` too, since libraries pass them.

    `takes` says whether the positional arguments after the tensor are the op's own.
    """

    def decorate(op: Any) -> Any:
        keywords, theirs = inspect.signature(op).parameters.keys(), as_array_does(name)

        @functools.wraps(op)
        def either(x: TensorLike, *args: Any, **kwargs: Any) -> Any:
            is_ours = kwargs.keys() <= keywords and (
                takes(args) or (bool(kwargs) and len(args) < 2)
            )
            return (op if is_ours else theirs)(x, *args, **kwargs)

        return either

    return decorate
