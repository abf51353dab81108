"""An output layer and its cross-entropy, by the products that are fastest on a CPU."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.common.linear_cross_entropy import TILES_OF_CLASSES, weight_gradient
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.native.library import multiplies_bfloat16
from lampjax.kernels.reference.capping import capped
from lampjax.kernels.reference.cross_entropy import OutputLayer
from lampjax.kernels.reference.products import Projection, add_bias, product


def _product_backward(
    transposed: bool, arrays: tuple[Array, Array], saved: None, g: Array
) -> tuple[Array, Array]:
    rows, weight = arrays
    return product(not transposed, g, weight), weight_gradient(transposed, rows, g)


_LOGITS = Implementation(
    "logits", "cpu", lambda *arguments: (product(*arguments), None), _product_backward
)


def _of_all_logits(
    affine: Callable[..., Array],
    cross_entropies: Callable[..., Array],
    layer: OutputLayer,
    rows: Array,
    weight: Array,
    bias: Array | None,
    labels: Array,
) -> Array:
    if rows.dtype == jnp.float32:
        logits = add_bias(_LOGITS(layer.transposed, rows, weight), bias)
    else:
        logits = affine(Projection(layer.transposed, widens=True), rows, weight, bias)
    return cross_entropies(None, capped(logits, layer.cap), labels, jnp.ones(labels.shape, bool))


def _fits_one_tile(layer: OutputLayer, rows: Array, weight: Array, *others: Array | None) -> bool:
    return (
        (rows.dtype == jnp.float32 or (rows.dtype == jnp.bfloat16 and multiplies_bfloat16()))
        and not TILES_OF_CLASSES.supports(layer, rows, weight)
        and mesh_of((rows, weight, others)) is None
    )


def logits_then(
    affine: Callable[..., Array], cross_entropies: Callable[..., Array]
) -> Implementation:
    """Makes the implementation for a layer too small to tile, which calls these two kernels."""
    forward = functools.partial(_of_all_logits, affine, cross_entropies)
    return Implementation("logits and then their kernel", "cpu", forward, supports=_fits_one_tile)
