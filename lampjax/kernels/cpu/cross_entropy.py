"""An output layer and its cross-entropy, by the products that are fastest on a CPU."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.common.linear_cross_entropy import Tiled, weight_gradient
from lampjax.kernels.entry import Entry
from lampjax.kernels.native.library import lacks_bfloat16_products
from lampjax.kernels.reference.capping import capped
from lampjax.kernels.reference.cross_entropy import OutputLayer
from lampjax.kernels.reference.products import add_bias, product

_TILED = Tiled(widens=True)


def _is_worth_widening(rows: Array) -> bool:
    """A few rows would not repay the widening of the weight."""
    return rows.dtype == jnp.bfloat16 and len(rows) >= 32 and lacks_bfloat16_products()


def _product_backward(
    transposed: bool, arrays: tuple[Array, Array], saved: None, g: Array
) -> tuple[Array, Array]:
    rows, weight = arrays
    return product(not transposed, g, weight), weight_gradient(transposed, rows, g)


_LOGITS = Entry("logits", "cpu", lambda *arguments: (product(*arguments), None), _product_backward)


def _of_all_logits(
    cross_entropies: Callable[..., Array],
    layer: OutputLayer,
    rows: Array,
    weight: Array,
    bias: Array | None,
    labels: Array,
) -> Array:
    logits = add_bias(_LOGITS(layer.transposed, widened(rows), widened(weight)), bias)
    return cross_entropies(None, capped(logits, layer.cap), labels, jnp.ones(labels.shape, bool))


def _fits_one_tile(layer: OutputLayer, rows: Array, weight: Array, *others: Array | None) -> bool:
    return (
        (rows.dtype == jnp.float32 or _is_worth_widening(rows))
        and not _TILED.supports(layer, rows, weight)
        and mesh_of((rows, weight, others)) is None
    )


def logits_then(cross_entropies: Callable[..., Array]) -> Entry:
    """For layers too small to be cut into tiles. It hands their logits to that kernel."""
    forward = functools.partial(_of_all_logits, cross_entropies)
    return Entry("logits and then their kernel", "cpu", forward, supports=_fits_one_tile)


WIDENED_TILES = Entry(
    "widened tiles of classes",
    "cpu",
    _TILED.forward,
    _TILED.backward,
    lambda layer, rows, *others: _TILED.supports(layer, rows, *others) and _is_worth_widening(rows),
    lacks_bfloat16_products,
)
