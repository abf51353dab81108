"""Batch norm's sums over the rows. XLA fuses the rest with the layers round it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.sharding import mesh_of
from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.native import library
from lampjax.kernels.reference.batch_norm import rescale


def _supports(_: object, x: Array, *others: Array | None) -> bool:
    return (
        x.size >= 2**15
        and x.shape[-1] % 8 == 0
        and all(a.dtype == jnp.float32 for a in jax.tree.leaves((x, others)))
        and mesh_of((x, others)) is None
    )


def _sums(x: Array, centre: Array, weights: Array | None = None) -> Array:
    rows = [None if a is None else lax.collapse(a, 0, a.ndim - 1) for a in (x, weights)]
    return library.call("column_sums", [rows[0], centre, rows[1]], [(2, len(centre))])[0]


def _moments(_: None, x: Array) -> tuple[Array, Array]:
    count, first = x.size / x.shape[-1], x[(0,) * (x.ndim - 1)]
    mean = first + _sums(x, first)[0] / count
    return jnp.stack([mean, _sums(x, mean)[1] / count]), mean


def _moments_backward(_: None, arrays: tuple[Array], mean: Array, g: Array) -> tuple[Array]:
    (x,), count = arrays, arrays[0].size / len(mean)
    return (_over(x, g[0] / count) + _over(x, 2 * g[1] / count) * (x - _over(x, mean)),)


def _rescale_backward(
    eps: float, arrays: tuple[Array, Array, Array, Array | None, Array | None], _: None, g: Array
) -> tuple[Array | None, ...]:
    x, mean, var, gain, bias = arrays
    scale, (total, aligned) = lax.rsqrt(var + eps), _sums(x, mean, g)
    slope = scale if gain is None else scale * gain
    return (
        g * _over(x, slope),
        -total * slope,
        -0.5 * (aligned * scale) * slope * scale,
        None if gain is None else aligned * scale,
        None if bias is None else total,
    )


def _over(x: Array, vector: Array) -> Array:
    return jnp.broadcast_to(vector, x.shape)


NATIVE_MOMENTS = OpaqueEntry(
    "native moments", "cpu", _moments, _moments_backward, _supports, library.available
)
NATIVE_RESCALING = OpaqueEntry(
    "native rescaling",
    "cpu",
    lambda *arguments: (rescale(*arguments), None),
    _rescale_backward,
    _supports,
    library.available,
)
