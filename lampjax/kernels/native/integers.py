"""Products with integer weights, which read each byte once and hold no float copy."""

import functools

from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.common.integers import passes_of, scaled_apart
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.integers import IntegerMatrix


def _supports(_: object, rows: Array, *others: object) -> bool:
    return rows.dtype.itemsize <= 4 and mesh_of((rows, others)) is None


def _unscaled_product(
    transposed: bool, rows: Array, weight: IntegerMatrix, sizes: Array | None
) -> Array:
    operands = [rows, weight.values, weight.multipliers, sizes]
    shape = (len(rows), weight.shape[-2 if transposed else -1])
    return library.call("integer_product", operands, [shape], [transposed])[0]


NATIVE_INTEGERS = OpaqueImplementation(
    "native product with integers",
    "cpu",
    *passes_of(functools.partial(scaled_apart, _unscaled_product)),
    _supports,
    library.available,
)
