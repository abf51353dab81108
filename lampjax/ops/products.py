"""Matrix products and contractions. `...` stands for batch axes, which broadcast."""

import jax.numpy as jnp
from jax import Array

from lampjax import kernels
from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, Tensor, Tensors, op
from lampjax.core.shapes import as_axis, check_broadcast, check_shape
from lampjax.ops.arithmetic import with_room


def _product(x: Array, y: Array) -> Array:
    if not x.ndim or not y.ndim:
        raise ShapeError("a scalar has no matrix product. Use * instead.")
    inner = y.shape[-min(y.ndim, 2)]
    if x.shape[-1] != inner:
        raise ShapeError(f"the inner lengths {x.shape[-1]} and {inner} differ.")
    jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    # Not widened: XLA accumulates half-precision products in float32 by itself.
    return kernels.matmul(None, *with_room(x, y))


def _biased(x: Array, bias: Array | None) -> Array:
    if bias is None:
        return x
    check_broadcast(x, bias)
    return jnp.add(*with_room(x, bias))


@op
def matmul(x: Tensor, y: Tensor) -> Array:
    """x @ y: (..., n, k) and (..., k, m) give (..., n, m). Either may be a vector, as in NumPy.

    >>> lj.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0]).tolist()
    [3.0, 7.0]
    """
    return _product(x, y)


@op
def mm(x: Tensor, y: Tensor) -> Array:
    """x @ y for matrices only: (n, k) and (k, m) give (n, m).

    >>> lj.mm([[1.0, 2.0]], [[3.0], [4.0]]).tolist()
    [[11.0]]
    """
    check_shape(x.shape, (None, None), "x")
    check_shape(y.shape, (x.shape[1], None), "y")
    return kernels.matmul(None, *with_room(x, y))


@op
def bmm(x: Tensor, y: Tensor) -> Array:
    """x @ y for equal batches of matrices only: (b, n, k) and (b, k, m) give (b, n, m).

    >>> lj.bmm([[[1.0, 2.0]]], [[[3.0], [4.0]]]).tolist()
    [[[11.0]]]
    """
    check_shape(x.shape, (None, None, None), "x")
    check_shape(y.shape, (x.shape[0], x.shape[2], None), "y")
    return kernels.matmul(None, *with_room(x, y))


@op(widen="later")
def einsum(spec: str, *xs: Tensor) -> Array:
    """A sum of products over the axes whose letters `spec` leaves out of the result, as in NumPy.

    >>> lj.einsum("ij,j->i", [[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0]).tolist()
    [3.0, 7.0]
    """
    return kernels.einsum(spec, *with_room(*xs))


@op(widen=True)
def dot_product(x: Inexact, y: Inexact) -> Array:
    """Σ x * y over the last axis: (..., n) and (..., n) give (...).

    >>> lj.dot_product([1.0, 2.0], [3.0, 4.0]).item()
    11.0
    """
    check_shape(y.shape, (..., x.shape[as_axis(-1, x.ndim)]), "y")
    return (x * y).sum(-1)


@op(widen=True)
def trace_of_product(x: Inexact, y: Inexact) -> Array:
    """trace(x @ yᵀ), which is Σ x * y over both axes: (..., n, m) and (..., n, m) give (...).

    >>> lj.trace_of_product([[1.0, 2.0]], [[3.0, 4.0]]).item()
    11.0
    """
    check_shape(x.shape, (..., None, None), "x")
    check_shape(y.shape, (..., *x.shape[-2:]), "y")
    return (x * y).sum((-2, -1))


@op(widen=True)
def affine_transform(xs: Tensors) -> Array:
    """b + x1 @ w1 + x2 @ w2 + ..., for the list [b, x1, w1, x2, w2, ...]. The terms broadcast.

    >>> lj.affine_transform([[0.5], [1.0, 2.0], [[3.0], [4.0]]]).tolist()
    [11.5]
    """
    if len(xs) % 2 == 0:
        raise ValueError(f"xs is a bias and then pairs (x, w), but it has {len(xs)} entries.")
    total = xs[0]
    for x, w in zip(xs[1::2], xs[2::2], strict=True):
        total = _biased(_product(x, w), total)
    return total


@op(widen=True)
def colwise_add(x: Tensor, bias: Tensor) -> Array:
    """x[..., i, j] + bias[..., i]: (..., n, m) and (..., n) give (..., n, m).

    >>> lj.colwise_add([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]).tolist()
    [[11.0, 12.0], [23.0, 24.0]]
    """
    check_shape(bias.shape, (..., x.shape[as_axis(-2, x.ndim)]), "bias")
    return jnp.add(*with_room(x, bias[..., None]))


def _contracted(x: Array, y: Array) -> Array:
    check_shape(x.shape, (..., None, None, None), "x")
    check_shape(y.shape, (..., x.shape[-1]), "y")
    return jnp.einsum("...ijk,...k->...ij", x, y)


@op(widen=True)
def contract3d_1d(x: Inexact, y: Inexact, bias: Inexact | None = None) -> Array:
    """out[..., i, j] = Σₖ x[..., i, j, k] * y[..., k] + bias[..., i, j].

    >>> lj.contract3d_1d([[[1.0, 2.0], [3.0, 4.0]]], [1.0, 1.0]).tolist()
    [[3.0, 7.0]]
    """
    return _biased(_contracted(x, y), bias)


@op(widen=True)
def contract3d_1d_1d(x: Inexact, y: Inexact, z: Inexact, bias: Inexact | None = None) -> Array:
    """out[..., i] = Σⱼₖ x[..., i, j, k] * y[..., k] * z[..., j] + bias[..., i].

    >>> lj.contract3d_1d_1d([[[1.0, 2.0], [3.0, 4.0]]], [1.0, 1.0], [1.0, 0.0]).tolist()
    [3.0]
    """
    inner = _contracted(x, y)
    check_shape(z.shape, (..., x.shape[-2]), "z")
    return _biased(jnp.einsum("...ij,...j->...i", inner, z), bias)


@op(widen=True)
def cross(x: Inexact, y: Inexact, axis: int = -1) -> Array:
    """The cross product along an axis of length 3. The other axes broadcast.

    >>> lj.cross([1.0, 2.0, 3.0], [4.0, 5.0, 6.0]).tolist()
    [-3.0, 6.0, -3.0]
    """
    ndim = len(check_broadcast(x, y))
    back = as_axis(axis, ndim) - ndim
    if any(operand.ndim < -back or operand.shape[back] != 3 for operand in (x, y)):
        raise ShapeError(f"axis {axis} must have length 3 in both.")
    x, y = jnp.broadcast_arrays(x, y)
    return jnp.cross(x, y, axis=back)
