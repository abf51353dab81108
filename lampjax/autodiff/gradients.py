"""Gradients of pure functions of Variables, Registries and Scopes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.autodiff.arguments import Arguments, conjugated
from lampjax.core.convert import is_float, to_array, to_operand
from lampjax.core.errors import ShapeError
from lampjax.core.storage import Storage, TensorLike, is_variable, unwrap
from lampjax.core.types import PyTree

P = ParamSpec("P")
Out = TypeVar("Out")


def as_loss(value: Any) -> jax.Array:
    """`value` as an array of rank 0. Raises unless it holds exactly one float."""
    if not isinstance(value, Storage | jax.Array | np.ndarray | np.generic | float | int):
        extra = " For (loss, extras), pass has_aux=True." if isinstance(value, tuple) else ""
        raise TypeError(f"a loss must be a scalar, but got {type(value).__name__}.{extra}")
    array = jnp.asarray(to_operand(value))
    if array.size != 1:
        raise ShapeError(
            f"a loss must be a scalar, but got shape {array.shape}. Reduce it, with .mean() say."
        )
    if not is_float(array.dtype):
        raise TypeError(f"a loss must be a float, but got dtype {array.dtype}.")
    return array.reshape(())


def value_and_grad(
    f: Callable[P, Out], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[P, tuple[Out, PyTree]]:
    """Makes a function that gives both the result of `f` and its gradient.

    Args:
        f: A function that returns a float with one element.
        argnums: The position of the argument to differentiate, or a sequence of positions.
        has_aux: Whether `f` returns a pair `(loss, aux)`, of which only `loss` is differentiated.

    Returns:
        A function that is called like `f` and returns `(value, gradient)`, or
        `((loss, aux), gradient)` with `has_aux`. [`lj.grad`][lj.grad] describes the gradient and
        the errors.

    Examples:
        >>> lj.value_and_grad(lambda x: (x * x).sum())(lj.Variable([1.0, 2.0]))
        (Variable(5., dtype=float32), Variable([2., 4.], dtype=float32))
    """

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        arguments = Arguments(args, argnums).require_some()

        def loss(primals: list[Any]) -> tuple[jax.Array, Any]:
            out, writes = arguments.call(f, primals, **kwargs)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise TypeError("with has_aux=True the function must return a pair (loss, aux).")
            return as_loss(out[0] if has_aux else out), (out, writes)

        grads, (out, writes) = jax.grad(loss, has_aux=True)(arguments.primals)
        arguments.commit(writes)
        return out, arguments.like_arguments(conjugated(grads))

    return call


def grad(
    f: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[P, PyTree]:
    """Makes a function that gives the gradient of `f`.

    The gradient has the structure of the argument. A Variable's gradient is a Variable, and an
    array's is an array. For a Registry or a Scope it is a Registry of the trainable entries. A
    Constant or an integer gets None. For a complex number `x + iy` the gradient is
    `∂f/∂x + i ∂f/∂y`, the conjugate of what `jax.grad` gives, so that a step against it descends.

    It can be nested, and composes with `jax.jit`, `jax.vmap` and `jax.jvp` in any order.

    Args:
        f: A function that returns a float with one element. Any of its positional arguments may be
            a Scope.
        argnums: The position of the argument to differentiate. A sequence of positions gives a
            tuple of gradients.
        has_aux: Whether `f` returns a pair `(loss, aux)`, of which only `loss` is differentiated.

    Returns:
        A function that is called like `f` and returns the gradient, or `(gradient, aux)` with
        `has_aux`.

    Raises:
        ShapeError: From a call, if the result of `f` has more than one element.
        TypeError: From a call, if the result of `f` is not a float, or the argument holds only
            Constants, integers and frozen entries.

    Examples:
        >>> lj.grad(lambda x: x["a"] * x["n"])({"a": lj.Variable(2.0), "n": 3})
        {'a': Variable(3., dtype=float32), 'n': None}
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        out, grads = both(*args, **kwargs)
        return (grads, out[1]) if has_aux else grads

    return call


def backprop(
    f: Callable[..., Out], params: PyTree, /, *args: Any, **kwargs: Any
) -> tuple[Out, PyTree]:
    """Computes `f(params, *args, **kwargs)` and its gradient with respect to `params`.

    It is short for `lj.value_and_grad(f)(params, *args, **kwargs)`.

    Args:
        f: A function that returns a float with one element, such as a loss.
        params: What to differentiate: a Registry, a Scope or any other pytree.
        *args: Further arguments of `f`, which are not differentiated.
        **kwargs: Keyword arguments of `f`, which are not differentiated.

    Returns:
        The pair `(value, gradient)`. [`lj.grad`][lj.grad] describes the gradient and the errors.

    Examples:
        >>> value, grads = lj.backprop(lambda p, x: p["w"] * x, lj.Registry({"w": 2.0}), 5.0)
        >>> value.item(), grads["w"].item()
        (10.0, 5.0)
    """
    return value_and_grad(f)(params, *args, **kwargs)


def vjp(f: Callable[..., Out], *args: PyTree) -> tuple[Out, Callable[..., tuple[PyTree, ...]]]:
    """Computes `f(*args)`, and a function that backpropagates a gradient of that result.

    Args:
        f: A function that returns a tensor of any shape, or a pytree of tensors.
        *args: The arguments of `f`. All are differentiated, as [`lj.grad`][lj.grad] describes, and
            any may be a Scope.

    Returns:
        The pair `(result, pullback)`. `pullback(g)` takes a gradient with the structure and shapes
        of the result, and returns a tuple with a gradient for each argument. `g` defaults to ones.

    Raises:
        TypeError: If the arguments have nothing to differentiate.
        ShapeError: From `pullback`, if `g` does not have the result's shape.

    Examples:
        >>> y, pullback = lj.vjp(lambda x: x * x, lj.Variable([1.0, 2.0]))
        >>> pullback([1.0, 10.0])
        (Variable([ 2., 40.], dtype=float32),)
    """
    arguments = Arguments(args, range(len(args))).require_some()

    def outputs(primals: list[Any]) -> tuple[Any, Any]:
        out, writes = arguments.call(f, primals)
        return unwrap(out), (out, writes)

    bare, pull, (out, writes) = jax.vjp(outputs, arguments.primals, has_aux=True)
    arguments.commit(writes)

    def pullback(g: PyTree = None) -> tuple[PyTree, ...]:
        given = jax.tree.map(jnp.ones_like, bare) if g is None else g
        (grads,) = pull(conjugated(jax.tree.map(_cotangent, bare, given, is_leaf=is_variable)))
        return arguments.like_arguments(conjugated(grads))

    return out, pullback


def _cotangent(out: jax.Array, g: TensorLike) -> Any:
    """The user's gradient `g` for the output `out`, in the dtype that JAX's pullback needs."""
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        return np.zeros(out.shape, jax.dtypes.float0)
    g = to_array(g, out.dtype)
    if g.shape != out.shape:
        raise ShapeError(f"the pullback takes a gradient of shape {out.shape} but got {g.shape}.")
    return g


def _derivative(
    f: Callable[..., Any], argnums: int | Sequence[int], differentiate: Callable[..., Any]
) -> Callable[..., Any]:
    """Applies `jax.jacrev` or `jax.jacfwd` to a function of Variables, Registries and Scopes."""

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, argnums).require_some()

        def outputs(primals: list[Any]) -> tuple[Any, Any]:
            out, writes = arguments.call(f, primals, **kwargs)
            return unwrap(out), (unwrap(out), writes)

        blocks, (out, writes) = differentiate(outputs, has_aux=True)(arguments.primals)
        arguments.commit(writes)
        structure: Any = jax.tree.structure(out)
        wrapped = [
            arguments.like_arguments(conjugated(block), always_wrap=True)
            for block in structure.flatten_up_to(blocks)
        ]
        return structure.unflatten(wrapped)

    return call


def jacobian(f: Callable[P, Any], argnums: int | Sequence[int] = 0) -> Callable[P, PyTree]:
    """Makes a function that gives the Jacobian of `f`, by reverse mode.

    Args:
        f: A function that returns a tensor of any shape, or a pytree of tensors.
        argnums: The position of the argument to differentiate. A sequence of positions gives a
            tuple of Jacobians.

    Returns:
        A function that is called like `f` and returns a Variable of shape
        `(*output.shape, *argument.shape)`. With pytrees, each leaf of the output is replaced by a
        tree with the structure of the argument's gradient.

    Raises:
        TypeError: From a call, if the argument has nothing to differentiate.

    Examples:
        >>> lj.jacobian(lambda x: x * x)(lj.Variable([1.0, 2.0])).numpy()
        array([[2., 0.],
               [0., 4.]], dtype=float32)
    """
    return _derivative(f, argnums, jax.jacrev)


def hessian(f: Callable[P, Any], argnums: int | Sequence[int] = 0) -> Callable[P, PyTree]:
    """Makes a function that gives the Hessian of `f`, the Jacobian of its Jacobian.

    Args:
        f: A function that returns a tensor, usually a scalar.
        argnums: The position of the argument to differentiate. A sequence of positions gives a
            tuple of tuples, with a block for each pair of arguments.

    Returns:
        A function that is called like `f` and returns a Variable of shape
        `(*output.shape, *argument.shape, *argument.shape)`.

    Raises:
        TypeError: From a call, if the argument has nothing to differentiate.

    Examples:
        >>> lj.hessian(lambda x: (x * x * x).sum())(lj.Variable([1.0, 2.0])).numpy()
        array([[ 6.,  0.],
               [ 0., 12.]], dtype=float32)
    """
    return _derivative(jacobian(f, argnums), argnums, jax.jacfwd)


def zero_grad(tree: PyTree) -> PyTree:
    """Makes zeros in the structure of a gradient, as the start of a sum of gradients.

    Unlike PyTorch's function of that name it clears nothing, since no gradient is stored between
    steps.

    Args:
        tree: A Registry, a Variable or any other pytree that [`lj.grad`][lj.grad] could
            differentiate.

    Returns:
        What the gradient with respect to `tree` would be if it were zero. A Registry gives its
        trainable entries, and a Constant or an integer gives None.

    Examples:
        >>> lj.zero_grad([lj.Variable([1.0, 2.0]), lj.Constant(1.0)])
        [Variable([0., 0.], dtype=float32), None]
    """
    arguments = Arguments([tree], 0)
    return arguments.like_arguments(jax.tree.map(jnp.zeros_like, arguments.primals))
