"""Products with integer weights that convert one cache-sized tile at a time to floats.

XLA drops barriers early on a CPU, so only a loop keeps it from converting all the weights at once.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.sharding import mesh_of
from lampjax.kernels.common.integers import passes_of, scaled_apart
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.integers import GROUP, IntegerMatrix
from lampjax.kernels.reference.products import product

_MOST_WEIGHTS_IN_A_TILE = 2**19


def _unscaled_product(transposed: bool, rows: Array, weight: IntegerMatrix, sizes: object) -> Array:
    axis = 0 if transposed else 1
    outputs = weight.shape[axis]
    tiles = max(math.ceil(math.prod(weight.shape) / _MOST_WEIGHTS_IN_A_TILE), 2)
    width = min(math.ceil(outputs / tiles / GROUP) * GROUP, outputs)

    def write_tile(i: Array, result: Array) -> Array:
        start = jnp.minimum(i * width, outputs - width)  # The last two tiles may overlap.

        def part(x: Array) -> Array:
            packing = outputs // x.shape[axis]
            return lax.dynamic_slice_in_dim(x, start // packing, width // packing, axis)

        multipliers = None if weight.multipliers is None else part(weight.multipliers)
        tile = weight._replace(values=part(weight.values), multipliers=multipliers).unscaled()
        columns = product(transposed, rows, tile.astype(rows.dtype))
        return lax.dynamic_update_slice_in_dim(result, columns, start, 1)

    empty = jnp.zeros_like(rows, shape=(len(rows), outputs))
    return lax.fori_loop(0, math.ceil(outputs / width), write_tile, empty)


def _supports(_: bool, rows: Array, weight: IntegerMatrix, sizes: Array | None) -> bool:
    return sizes is None and mesh_of((rows, weight)) is None


WIDENED_IN_TILES = Implementation(
    "weight widened in tiles",
    "cpu",
    *passes_of(functools.partial(scaled_apart, _unscaled_product)),
    _supports,
)
