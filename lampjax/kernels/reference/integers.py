"""Matrices that are stored as integers of 8 or 4 bits, and products with them."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.kernels.reference.experts import grouped_product
from lampjax.kernels.reference.products import product

#: At 4 bits, this many consecutive rows of a column share a multiplier. As in source/integers.h.
GROUP = 16
#: For each bit width, the number that the stored integers are divided by. Dividing keeps each scale
#: about as large as the largest weight it scales, so the scale fits any dtype that the weights
#: would.
DIVISORS = {8: 2**7, 4: 2**10}


class IntegerMatrix(NamedTuple):
    """A matrix (..., rows, columns): values * multipliers / divisor * scale * row_scale."""

    #: int8. At 4 bits, the low half of a byte is an even row, and the high half is the next row.
    values: Array
    #: One float for each column, (..., 1, columns). An embedding table, which always has 8 bits,
    #: has one for each row instead, (..., rows, 1).
    scale: Array
    #: Used only at 4 bits. `multipliers` is int8 (..., rows / GROUP, columns), and `row_scale` is
    #: floats (..., rows, 1).
    multipliers: Array | None = None
    row_scale: Array | None = None

    @property
    def bits(self) -> int:
        return 8 if self.multipliers is None else 4

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, packed_rows, columns = self.values.shape
        return (*stack, packed_rows * 8 // self.bits, columns)

    def unscaled(self) -> Array:
        """values * multipliers, in float32."""
        if self.multipliers is None:
            return self.values.astype(jnp.float32)
        *stack, rows, columns = self.shape
        pairs = self.values.reshape(*stack, rows // GROUP, GROUP // 2, 1, columns)
        shifts = jnp.array([4, 0], jnp.int8).reshape(*[1] * (pairs.ndim - 2), 2, 1)
        values = ((pairs << shifts) >> 4).astype(jnp.float32)
        multipliers = self.multipliers[..., None, None, :].astype(jnp.float32)
        return (values * multipliers).reshape(self.shape)

    def factors(self) -> list[Array]:
        """The vectors that `unscaled` is multiplied by, in float32 or better."""
        of_rows = [] if self.row_scale is None else [widened(self.row_scale)]
        return [widened(self.scale) / DIVISORS[self.bits], *of_rows]

    def floats(self) -> Array:
        """The matrix in float32 or better, which holds it exactly."""
        factors = self.factors()
        return functools.reduce(jnp.multiply, factors, self.unscaled().astype(factors[0].dtype))


def integer_product(
    transposed: bool, rows: Array, weight: IntegerMatrix, sizes: Array | None
) -> Array:
    """rows (N, in) times weight (in, out), or (out, in) if transposed, in the dtype of the rows.

    With `sizes`, the weight is a stack, and its matrices take the rows as in `grouped_product`.
    """
    floats = weight.floats().astype(rows.dtype)
    if sizes is None:
        return product(transposed, rows, floats)
    return grouped_product(None, rows, floats.mT if transposed else floats, sizes)
