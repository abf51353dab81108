"""An output layer in bfloat16, on a processor whose products are faster in float32."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.kernels.common.linear_cross_entropy import Tiled
from lampjax.kernels.entry import Entry
from lampjax.kernels.native.library import lacks_bfloat16_products
from lampjax.kernels.reference.cross_entropy import OutputLayer, linear_cross_entropies

_TILED = Tiled(widens=True)


def _supports(_: OutputLayer, rows: Array, *others: Array | None) -> bool:
    """A few rows would not repay the widening of the weight."""
    return rows.dtype == jnp.bfloat16 and len(rows) >= 32


def _widened(
    layer: OutputLayer, rows: Array, weight: Array, bias: Array | None, labels: Array
) -> Array:
    if _TILED.supports(layer, rows, weight):
        return _IN_TILES(layer, rows, weight, bias, labels)
    return linear_cross_entropies(layer, widened(rows), widened(weight), bias, labels)


_IN_TILES = _TILED.entry("widened tiles")
WIDENED_OUTPUT_LAYER = Entry(
    "widened output layer", "cpu", _widened, None, _supports, lacks_bfloat16_products
)
