"""Ops that leave a value as it is and change the gradient that flows back through it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from lampjax.core.convert import is_float, to_array
from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, Reals, Tensor, op
from lampjax.core.storage import TensorLike
from lampjax.core.tracing.visitor import replay


@op
def stop_gradient(x: Tensor) -> Array:
    """Returns `x` unchanged, but lets no gradient flow back through it.

    Args:
        x: A tensor of any shape and dtype.

    Returns:
        The values of `x`.

    Examples:
        >>> lj.grad(lambda x: x * lj.stop_gradient(x))(3.0).item()
        3.0
    """
    return lax.stop_gradient(x)


@jax.custom_jvp
def _flipped(x: Array) -> Array:
    return x


_flipped.defjvp(lambda primals, tangents: (_flipped(*primals), -tangents[0]))


@op
def flip_gradient(x: Inexact) -> Array:
    """Returns `x` unchanged, but negates the gradient that flows back through it.

    Args:
        x: Real or complex numbers of any shape. Integers are converted to floats.

    Returns:
        The values of `x`.

    Examples:
        >>> lj.grad(lambda x: 2 * lj.flip_gradient(x))(3.0).item()
        -2.0
    """
    return _flipped(x)


@op
def assign(x: Tensor, other: Tensor) -> Array:
    """Returns `other` in place of `x`. Nothing is modified, since tensors are immutable.

    Args:
        x: The tensor to replace, of any shape. It gets a gradient of zero.
        other: The replacement, of any shape. It gets the whole gradient.

    Returns:
        The values of `other`.

    Examples:
        >>> lj.assign([1.0, 2.0], 5.0).item()
        5.0
    """
    return other


# An identity whose transpose is `rule(g, *consts)`. It is a primitive because `jax.custom_vjp`
# would make forward mode impossible.
_zip_backward = core.Primitive("lampjax_zip_backward")


def _zip_backward_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, rule: Callable[..., Array]
) -> Any:
    tangent = _zip_backward.bind(ad.instantiate_zeros(tangents[0]), *primals[1:], rule=rule)
    return _zip_backward.bind(*primals, rule=rule), tangent


def _zip_backward_transpose(g: Any, x: Any, *consts: Any, rule: Callable[..., Array]) -> list[Any]:
    gradient = rule(ad.instantiate_zeros(g), *consts) if ad.is_undefined_primal(x) else None
    return [gradient, *(None for _ in consts)]


def _zip_backward_batch(
    args: Sequence[Any], axes: Sequence[int | None], *, rule: Callable[..., Array]
) -> Any:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    x = batching.bdim_at_front(args[0], axes[0], size)
    return _zip_backward.bind(x, *args[1:], rule=jax.vmap(rule, (0, *axes[1:]))), 0


_zip_backward.def_impl(lambda x, *consts, rule: x)
_zip_backward.def_abstract_eval(lambda x, *consts, rule: x)
mlir.register_lowering(_zip_backward, lambda ctx, x, *consts, rule: [x], cacheable=False)
ad.primitive_jvps[_zip_backward] = _zip_backward_jvp
ad.primitive_transposes[_zip_backward] = _zip_backward_transpose
batching.primitive_batchers[_zip_backward] = _zip_backward_batch


@op(jit=False)
def zip_backward(x: Reals, fn: Callable[[Array], TensorLike]) -> Array:
    """Returns `x` unchanged, but replaces the gradient `g` that flows back with `fn(g)`.

    Forward-mode derivatives pass through unchanged.

    Args:
        x: Floats of any shape. Integers have no gradient, and are returned as they are.
        fn: A function that JAX can trace. It takes a JAX array with the shape of `x`, and returns a
            tensor of that shape.

    Returns:
        The values of `x`.

    Raises:
        ShapeError: If `fn` changes the shape.

    Examples:
        >>> clipped = lambda x: lj.zip_backward(x, lambda g: lj.clip(g, -1, 1))
        >>> lj.grad(lambda x: 5 * clipped(x))(3.0).item()
        1.0
    """
    if not is_float(x.dtype):
        return x
    traced = jax.make_jaxpr(lambda g: to_array(fn(g)).astype(x.dtype))(x)
    if (shape := traced.out_avals[0].shape) != x.shape:
        raise ShapeError(f"fn must keep the gradient's shape, but returned shape {shape}.")
    program = traced.jaxpr

    # The arrays that `fn` closes over are passed as operands. They may be tracers, which would no
    # longer be valid when the backward pass calls the rule.
    def rule(g: Array, *consts: Any) -> Array:
        return replay(core.ClosedJaxpr(program, consts), [g])[0]

    return _zip_backward.bind(x, *map(jnp.asarray, traced.consts), rule=rule)
