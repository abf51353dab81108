"""Inverses, factors and solvers, on the last two axes. Batch axes broadcast.

A GPU's solvers can turn a NaN into plausible numbers, so each op looks for NaN in its input.
"""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Inexact, Tensor, op
from lampjax.core.shapes import check_shape
from lampjax.ops.checks import check_range


def _square(x: Array, name: str = "x") -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"{name} must be square in its last two axes, but has shape {x.shape}.")
    return x


def _has_no_nan(x: Array) -> Array:
    return ~jnp.isnan(x).any((-2, -1), keepdims=True)


def _solution(x: Array, a: Array, b: Array) -> Array:
    """Gives the solutions `x` the rank of `b`, and NaN where their matrix or column had a NaN."""
    if b.ndim == 1:
        return _solution(x, a, b[:, None])[..., 0]
    return poison(x, _has_no_nan(a) & ~jnp.isnan(b).any(-2, keepdims=True))


def _system(a: Array, b: Array) -> tuple[Array, Array]:
    """Broadcasts `a` and `b` to one batch shape and dtype, with a vector `b` made a column."""
    size = a.shape[-1]
    check_shape(b.shape, (size,) if b.ndim == 1 else (..., size, None), "b")
    b = b[:, None] if b.ndim == 1 else b
    batch, dtype = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), jnp.result_type(a, b)
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]).astype(dtype) for x in (a, b))
    return a, b


@op
def diag(x: Tensor, offset: int = 0) -> Array:
    """Builds a square matrix from its diagonal, or reads the diagonal of a matrix.

    Args:
        x: A vector of shape `(n,)`, or a matrix.
        offset: Which diagonal. 0 is the main one, positive numbers are above it, and negative
            numbers below it.

    Returns:
        For a vector, a matrix with `n + abs(offset)` rows that is 0 off that diagonal. For a
        matrix, that diagonal as a vector.

    Raises:
        ShapeError: If `x` is neither a vector nor a matrix.

    Examples:
        >>> lj.diag([[1, 2], [3, 4]], offset=1).tolist()
        [2]
    """
    if x.ndim not in (1, 2):
        raise ShapeError(f"x must have rank 1 or 2, not {x.ndim}.")
    return jnp.diag(x, offset)


@op(widen=True)
def inv(x: Inexact) -> Array:
    """Inverts a square matrix, or each matrix in a batch.

    Args:
        x: Real or complex matrices, of shape `(..., n, n)`.

    Returns:
        The inverses, of shape `(..., n, n)`.

    Raises:
        ShapeError: If the matrices are not square.

    Examples:
        >>> lj.inv([[2.0]]).tolist()
        [[0.5]]
    """
    return poison(jnp.linalg.inv(_square(x)), _has_no_nan(x))


@op(widen=True)
def logdet(x: Floats) -> Array:
    """Computes the natural logarithm of the determinant of each matrix.

    Args:
        x: Real matrices, of shape `(..., n, n)`.

    Returns:
        A tensor of shape `(...)`. A determinant of 0 gives `-inf`, and a negative one gives NaN.

    Raises:
        ShapeError: If the matrices are not square.

    Examples:
        >>> round(lj.logdet([[2.0, 0.0], [0.0, 1.0]]).item(), 3)
        0.693
    """
    sign, magnitude = jnp.linalg.slogdet(_square(x))
    return poison(magnitude, (sign >= 0) & _has_no_nan(x)[..., 0, 0])


@op(widen=True)
def pinv(x: Inexact, rcond: float = 1e-5) -> Array:
    """Computes the Moore-Penrose pseudo-inverse of each matrix.

    Args:
        x: Real or complex matrices, of shape `(..., n, m)`.
        rcond: Singular values below `rcond` times the largest are treated as 0.

    Returns:
        A tensor of shape `(..., m, n)`. A matrix that holds a NaN or an infinity gives NaN.

    Examples:
        >>> lj.pinv([[2.0, 0.0]]).tolist()
        [[0.5], [0.0]]
    """
    check_shape(x.shape, (..., None, None), "x")
    # LAPACK can hang on a matrix that contains an infinity.
    finite = jnp.isfinite(x).all((-2, -1), keepdims=True)
    result = jnp.linalg.pinv(jnp.where(finite, x, 0), rtol=check_range("rcond", rcond, 0))
    return poison(result, finite)


@op(widen=True)
def cholesky(x: Inexact) -> Array:
    """Computes the Cholesky factor of each positive definite matrix.

    Args:
        x: Real or complex matrices, of shape `(..., n, n)`. They are first made symmetric, as
            `(x + x.mT) / 2`.

    Returns:
        Lower triangular matrices `L` of the same shape, for which `L @ L.mT` is that symmetric
        matrix. For complex numbers, both transposes also conjugate. A matrix that is not positive
        definite gives NaN.

    Raises:
        ShapeError: If the matrices are not square.

    Examples:
        >>> lj.cholesky([[4.0, 2.0], [2.0, 2.0]]).tolist()
        [[2.0, 0.0], [1.0, 1.0]]
    """
    return jnp.tril(poison(jnp.linalg.cholesky(_square(x)), _has_no_nan(x)))


@op(widen=True)
def solve(a: Inexact, b: Inexact) -> Array:
    """Solves the linear system `a @ x = b` for `x`.

    Args:
        a: Square matrices, of shape `(..., n, n)`.
        b: One vector of shape `(n,)`, or right-hand sides as columns, of shape `(..., n, k)`. Batch
            axes broadcast.

    Returns:
        The solutions, of shape `(..., n)` if `b` is a vector and `(..., n, k)` otherwise.

    Raises:
        ShapeError: If `a` is not square, or `b` does not fit it.

    Examples:
        >>> lj.solve([[2.0, 0.0], [0.0, 4.0]], [2.0, 2.0]).tolist()
        [1.0, 0.5]
    """
    return _solution(jnp.linalg.solve(*_system(_square(a, "a"), b)), a, b)


@op(widen=True)
def cholesky_solve(b: Floats, factor: Floats) -> Array:
    """Solves `(L @ L.mT) @ x = b` for `x`, given the Cholesky factor `L`.

    Args:
        b: One vector of shape `(n,)`, or right-hand sides as columns, of shape `(..., n, k)`. Batch
            axes broadcast.
        factor: Matrices of shape `(..., n, n)`, whose lower triangle is `L`. The upper triangle is
            never read.

    Returns:
        The solutions, of shape `(..., n)` if `b` is a vector and `(..., n, k)` otherwise.

    Raises:
        ShapeError: If `factor` is not square, or `b` does not fit it.

    Examples:
        >>> lj.cholesky_solve([8.0], [[2.0]]).tolist()
        [2.0]
    """
    lower, x = _system(jnp.tril(_square(factor, "factor")), b)
    for transpose in (False, True):
        x = lax.linalg.triangular_solve(lower, x, left_side=True, lower=True, transpose_a=transpose)
    return _solution(x, lower, b)
