"""Products with integer weights, in which a weight's float copy lives only during the product."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.core.types import PyTree
from lampjax.kernels.common.experts import GROUPS_IN_BLOCKS
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.integers import IntegerMatrix
from lampjax.kernels.reference.products import product

#: A function with the signature of `integer_product`.
Product: TypeAlias = Callable[[bool, Array, IntegerMatrix, Array | None], Array]


def passes_of(multiply: Product) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Makes the forward and backward passes from `multiply`.

    Both passes read the integer weights, so the forward pass saves nothing.
    """

    def forward(transposed: bool, *arrays: PyTree) -> tuple[Array, None]:
        return multiply(transposed, *arrays), None

    def backward(transposed: bool, arrays: tuple[PyTree, ...], saved: None, g: Array) -> PyTree:
        rows, weight, sizes = arrays

        def of_scales(scale: Array, row_scale: Array | None) -> Array:
            scaled = weight._replace(scale=scale, row_scale=row_scale)
            return _widened_product(transposed, widened(rows), scaled, sizes)

        # Scales are usually frozen, and XLA then drops their gradients.
        scale, row_scale = jax.vjp(of_scales, weight.scale, weight.row_scale)[1](widened(g))
        of_rows = multiply(not transposed, g, weight, sizes)
        return of_rows, weight._replace(scale=scale, row_scale=row_scale), None

    return forward, backward


def scaled_apart(
    multiply: Product, transposed: bool, rows: Array, weight: IntegerMatrix, sizes: Array | None
) -> Array:
    """`integer_product`, with the scales applied to the rows and the result, not to the weight.

    `multiply` takes rows in float32 or better, and ignores the weight's scales.
    """

    def for_each_row(factor: Array) -> Array:
        if sizes is None:
            return factor
        groups = (sizes.cumsum()[None] <= jnp.arange(len(rows))[:, None]).sum(1)
        return jnp.take(factor[:, 0], groups, 0, mode="clip")

    factors = [x.mT if transposed else x for x in weight.factors()]
    result = widened(rows)
    for of_inputs in (x for x in factors if x.shape[-2] > 1):
        result *= for_each_row(of_inputs.mT)
    result = multiply(transposed, result, weight, sizes)
    for of_outputs in (x for x in factors if x.shape[-2] == 1):
        result *= for_each_row(of_outputs)
    return result.astype(rows.dtype)


def _widened_product(
    transposed: bool, rows: Array, weight: IntegerMatrix, sizes: Array | None
) -> Array:
    floats = weight.floats().astype(rows.dtype)
    if sizes is None:
        return product(transposed, rows, floats)
    return GROUPS_IN_BLOCKS(None, rows, floats.mT if transposed else floats, sizes)


def _widened_late(transposed: bool, *arrays: PyTree) -> Array:
    """Converts the weight to floats behind a barrier, which delays that until the rows exist.

    Otherwise XLA may convert every layer's weight at the start, save the floats for the backward
    pass, or hoist the conversion out of a loop.
    """
    return _widened_product(transposed, *lax.optimization_barrier(arrays))


WIDENED_LATE = Implementation("weight widened for each product", None, *passes_of(_widened_late))
