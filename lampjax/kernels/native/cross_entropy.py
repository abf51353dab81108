"""Cross-entropy in one pass each way. XLA does not vectorise its loop over a few classes."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.common.linear_cross_entropy import TiledCrossEntropy
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.native.product import multiply, weight_gradient
from lampjax.kernels.reference.cross_entropy import OutputLayer, picked


def _supports(_: None, logits: Array, labels: Array, kept: Array) -> bool:
    return (
        logits.size >= 2**14
        and logits.shape[-1] >= 8
        and logits.dtype.itemsize <= 4
        and mesh_of((logits, labels, kept)) is None
    )


def _forward(_: None, logits: Array, labels: Array, kept: Array) -> tuple[Array, Sequence[Array]]:
    top, total = library.call("exponential_sums", [library.readable(logits)], [labels.shape] * 2)
    losses = jnp.log(total) - (widened(picked(logits, labels)) - top)
    return jnp.where(kept, losses, 0), (top, total)


def _backward(
    _: None, arrays: tuple[Array, Array, Array], saved: Sequence[Array], g: Array
) -> tuple[Array, None, None]:
    logits, labels, kept = arrays
    operands = [library.readable(logits), *saved, labels.astype(jnp.int32), kept, g]
    (slopes,) = library.call("cross_entropy_backward", operands, [library.like(operands[0])])
    return slopes.astype(logits.dtype), None, None


NATIVE_CROSS_ENTROPY = OpaqueImplementation(
    "native cross-entropy", "cpu", _forward, _backward, _supports, library.available
)


_TILED = TiledCrossEntropy(
    wide_product=lambda transposed, rows, weight: multiply(rows, weight, turn_b=transposed),
    weight_gradient=lambda transposed, rows, g: weight_gradient(
        transposed, rows, g.astype(rows.dtype)
    ),
)


def _supports_tiles(layer: OutputLayer, rows: Array, weight: Array, *others: Array | None) -> bool:
    return (
        rows.dtype == weight.dtype == jnp.bfloat16
        and _TILED.supports(layer, rows, weight)
        and mesh_of((rows, weight, others)) is None
    )


NATIVE_TILES = OpaqueImplementation(
    "tiles of native bfloat16 products",
    "cpu",
    _TILED.forward,
    _TILED.backward,
    _supports_tiles,
    library.multiplies_bfloat16,
)
