"""The affine map of a dense layer."""

from jax import Array

from lampjax.core.errors import ShapeError
from lampjax.core.op import Inexact, op
from lampjax.kernels import adapter_down, adapter_up, affine, pass_on
from lampjax.kernels.reference.products import Projection, as_rows, promoted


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
    return affine(Projection(), *promoted(x, weight), bias)


@op(name="linear")
def low_rank_input(x: Inexact, down: Inexact) -> Array:
    """x @ down, for an adapter's first matrix (in, rank)."""
    return adapter_down(_product, as_rows(x), down).reshape(*x.shape[:-1], down.shape[1])


@op(name="linear")
def adapted_linear(
    x: Inexact, weight: Inexact, bias: Inexact | None, low: Inexact, up: Inexact
) -> Array:
    """linear(x, weight, bias) + low @ up, in the dtype of the first term."""
    base = affine(Projection(), *promoted(as_rows(x), weight), bias)
    return adapter_up(_product, base, as_rows(low), up).reshape(*x.shape[:-1], weight.shape[1])


@op(name="linear")
def add_low_rank(base: Inexact, low: Inexact, up: Inexact) -> Array:
    """base + low @ up, in the dtype of `base`."""
    return adapter_up(_product, as_rows(base), as_rows(low), up).reshape(base.shape)


def for_each_product(x: Array, count: int) -> list[Array]:
    """So many arrays that equal `x`, one for each of the products that read it."""
    copies = [x]
    while len(copies) < count:
        copies.append(pass_on(None, copies[-1]))
    return copies


def project(x: Array, weight: Array, transposed: bool = False) -> Array:
    """x (..., in) times weight (in, out), or one that is transposed, as one matrix product."""
    return affine(Projection(transposed), x, weight, None)


def _product(transposed: bool, rows: Array, weight: Array) -> Array:
    return project(rows, weight, transposed)
