"""Matrix products and contractions. `...` stands for batch axes, which broadcast."""

import jax.numpy as jnp
from jax import Array

from lampjax import kernels
from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, Tensor, Tensors, op
from lampjax.core.shapes import as_axis, check_broadcast, check_shape
from lampjax.ops.arithmetic import arithmetic_operands


def _product(x: Array, y: Array) -> Array:
    if not x.ndim or not y.ndim:
        raise ShapeError("a scalar has no matrix product. Use * instead.")
    inner = y.shape[-min(y.ndim, 2)]
    if x.shape[-1] != inner:
        raise ShapeError(f"the inner lengths {x.shape[-1]} and {inner} differ.")
    jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    # The operands need no upcast: XLA already accumulates half-precision products in float32.
    return kernels.matmul(None, *arithmetic_operands(x, y))


def _biased(x: Array, bias: Array | None) -> Array:
    if bias is None:
        return x
    check_broadcast(x, bias)
    return jnp.add(*arithmetic_operands(x, bias))


@op
def matmul(x: Tensor, y: Tensor) -> Array:
    """Computes the matrix product `x @ y`, by NumPy's rules.

    Args:
        x: Matrices of shape `(..., n, k)`, or a vector of shape `(k,)`.
        y: Matrices of shape `(..., k, m)`, or a vector of shape `(k,)`. Batch axes broadcast.

    Returns:
        A tensor of shape `(..., n, m)`, without `n` if `x` is a vector and without `m` if `y` is.

    Raises:
        ShapeError: If the inner lengths differ, or an argument is a scalar.

    Examples:
        >>> lj.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0]).tolist()
        [3.0, 7.0]
    """
    return _product(x, y)


@op
def mm(x: Tensor, y: Tensor) -> Array:
    """Multiplies two matrices. Unlike `matmul`, it refuses vectors and batches.

    Args:
        x: A matrix of shape `(n, k)`.
        y: A matrix of shape `(k, m)`.

    Returns:
        A matrix of shape `(n, m)`.

    Raises:
        ShapeError: If the arguments have any other shapes.

    Examples:
        >>> lj.mm([[1.0, 2.0]], [[3.0], [4.0]]).tolist()
        [[11.0]]
    """
    check_shape(x.shape, (None, None), "x")
    check_shape(y.shape, (x.shape[1], None), "y")
    return kernels.matmul(None, *arithmetic_operands(x, y))


@op
def bmm(x: Tensor, y: Tensor) -> Array:
    """Multiplies two equally long batches of matrices. Unlike `matmul`, it does not broadcast.

    Args:
        x: Matrices of shape `(batch, n, k)`.
        y: Matrices of shape `(batch, k, m)`.

    Returns:
        Matrices of shape `(batch, n, m)`.

    Raises:
        ShapeError: If the arguments have any other shapes.

    Examples:
        >>> lj.bmm([[[1.0, 2.0]]], [[[3.0], [4.0]]]).tolist()
        [[[11.0]]]
    """
    check_shape(x.shape, (None, None, None), "x")
    check_shape(y.shape, (x.shape[0], x.shape[2], None), "y")
    return kernels.matmul(None, *arithmetic_operands(x, y))


@op(widen="later")
def einsum(spec: str, *xs: Tensor) -> Array:
    """Computes a sum of products in Einstein notation, as `numpy.einsum` does.

    Args:
        spec: A letter for each axis of each tensor and of the result, such as `"ij,jk->ik"`. The
            axes whose letters the result leaves out are summed over.
        *xs: One tensor for each comma-separated term of `spec`.

    Returns:
        A tensor with the axes that `spec` gives the result.

    Examples:
        >>> lj.einsum("ij,j->i", [[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0]).tolist()
        [3.0, 7.0]
    """
    return kernels.einsum(spec, *arithmetic_operands(*xs))


@op(widen=True)
def dot_product(x: Inexact, y: Inexact) -> Array:
    """Computes `sum(x * y)` over the last axis. Complex numbers are not conjugated.

    Args:
        x: Vectors, of shape `(..., n)`.
        y: Vectors, of shape `(..., n)`. Batch axes broadcast.

    Returns:
        A tensor of shape `(...)`.

    Raises:
        ShapeError: If the lengths of the vectors differ.

    Examples:
        >>> lj.dot_product([1.0, 2.0], [3.0, 4.0]).item()
        11.0
    """
    check_shape(y.shape, (..., x.shape[as_axis(-1, x.ndim)]), "y")
    return (x * y).sum(-1)


@op(widen=True)
def trace_of_product(x: Inexact, y: Inexact) -> Array:
    """Computes `trace(x @ y.mT)`, which is the sum of `x * y` over the last two axes.

    Args:
        x: Matrices, of shape `(..., n, m)`.
        y: Matrices, of shape `(..., n, m)`. Batch axes broadcast.

    Returns:
        A tensor of shape `(...)`.

    Raises:
        ShapeError: If the shapes of the matrices differ.

    Examples:
        >>> lj.trace_of_product([[1.0, 2.0]], [[3.0, 4.0]]).item()
        11.0
    """
    check_shape(x.shape, (..., None, None), "x")
    check_shape(y.shape, (..., *x.shape[-2:]), "y")
    return (x * y).sum((-2, -1))


@op(widen=True)
def affine_transform(xs: Tensors) -> Array:
    """Computes `b + x1 @ w1 + x2 @ w2 + ...`.

    Args:
        xs: The list `[b, x1, w1, x2, w2, ...]`, which is a bias and then pairs to multiply.

    Returns:
        The sum, in the shape that the bias and the products broadcast to.

    Raises:
        ValueError: If the list has an even number of entries.

    Examples:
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
    """Adds a vector to each column of a matrix, as `x[..., i, j] + bias[..., i]`.

    Args:
        x: Matrices, of shape `(..., n, m)`.
        bias: Vectors, of shape `(..., n)`. Batch axes broadcast.

    Returns:
        A tensor of shape `(..., n, m)`.

    Raises:
        ShapeError: If `bias` does not have an entry for each row.

    Examples:
        >>> lj.colwise_add([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]).tolist()
        [[11.0, 12.0], [23.0, 24.0]]
    """
    check_shape(bias.shape, (..., x.shape[as_axis(-2, x.ndim)]), "bias")
    return jnp.add(*arithmetic_operands(x, bias[..., None]))


def _contracted(x: Array, y: Array) -> Array:
    check_shape(x.shape, (..., None, None, None), "x")
    check_shape(y.shape, (..., x.shape[-1]), "y")
    return jnp.einsum("...ijk,...k->...ij", x, y)


@op(widen=True)
def contract3d_1d(x: Inexact, y: Inexact, bias: Inexact | None = None) -> Array:
    """Contracts a tensor of rank 3 with a vector.

    `out[..., i, j]` is the sum over `k` of `x[..., i, j, k] * y[..., k]`, plus `bias[..., i, j]`.
    Batch axes broadcast.

    Args:
        x: A tensor of shape `(..., I, J, K)`.
        y: Vectors, of shape `(..., K)`.
        bias: A tensor that broadcasts with `(..., I, J)`, or None for no bias.

    Returns:
        A tensor of shape `(..., I, J)`.

    Examples:
        >>> lj.contract3d_1d([[[1.0, 2.0], [3.0, 4.0]]], [1.0, 1.0]).tolist()
        [[3.0, 7.0]]
    """
    return _biased(_contracted(x, y), bias)


@op(widen=True)
def contract3d_1d_1d(x: Inexact, y: Inexact, z: Inexact, bias: Inexact | None = None) -> Array:
    """Contracts a tensor of rank 3 with two vectors, as a bilinear layer does.

    `out[..., i]` is the sum over `j` and `k` of `x[..., i, j, k] * y[..., k] * z[..., j]`, plus
    `bias[..., i]`. Batch axes broadcast.

    Args:
        x: A tensor of shape `(..., I, J, K)`.
        y: Vectors, of shape `(..., K)`.
        z: Vectors, of shape `(..., J)`.
        bias: A tensor that broadcasts with `(..., I)`, or None for no bias.

    Returns:
        A tensor of shape `(..., I)`.

    Examples:
        >>> lj.contract3d_1d_1d([[[1.0, 2.0], [3.0, 4.0]]], [1.0, 1.0], [1.0, 0.0]).tolist()
        [3.0]
    """
    inner = _contracted(x, y)
    check_shape(z.shape, (..., x.shape[-2]), "z")
    return _biased(jnp.einsum("...ij,...j->...i", inner, z), bias)


@op(widen=True)
def cross(x: Inexact, y: Inexact, axis: int = -1) -> Array:
    """Computes the cross product of three-dimensional vectors.

    Args:
        x: Vectors, with length 3 along `axis`.
        y: Vectors, with length 3 along `axis`. The other axes broadcast with those of `x`.
        axis: The axis along which the vectors lie.

    Returns:
        A tensor with the broadcast shape of `x` and `y`.

    Raises:
        ShapeError: If `axis` does not have length 3 in both.

    Examples:
        >>> lj.cross([1.0, 2.0, 3.0], [4.0, 5.0, 6.0]).tolist()
        [-3.0, 6.0, -3.0]
    """
    ndim = len(check_broadcast(x, y))
    back = as_axis(axis, ndim) - ndim
    if any(operand.ndim < -back or operand.shape[back] != 3 for operand in (x, y)):
        raise ShapeError(f"axis {axis} must have length 3 in both.")
    x, y = jnp.broadcast_arrays(x, y)
    return jnp.cross(x, y, axis=back)
