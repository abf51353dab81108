"""The affine map of a dense layer."""

import math

from jax import Array

from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, op
from lampjax.kernels import product
from lampjax.kernels.reference.products import add_bias, promoted


@op
def linear(x: Inexact, weight: Inexact, bias: Inexact | None = None) -> Array:
    """x @ weight + bias, for x (..., in), weight (in, out) and bias (out,).

    >>> lj.linear([[1.0, 2.0]], [[1.0], [10.0]], [0.5]).numpy()
    array([[21.5]], dtype=float32)
    """
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[:1]:
        raise ShapeError("x must be (..., in) and weight (in, out).")
    if bias is not None and bias.shape != weight.shape[1:]:
        raise ShapeError(f"bias must be ({weight.shape[1]},), one entry for each output.")
    x, weight = promoted(x, weight)
    return add_bias(project(x, weight), bias)


def project(x: Array, weight: Array, transposed: bool = False) -> Array:
    """x (..., in) times weight (in, out), or one that is transposed, as one matrix product."""
    y = product(transposed, x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight)
    return y.reshape(*x.shape[:-1], y.shape[1])
