"""Batch norm's sums over the rows. XLA fuses the rest with the layers round it."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.sharding import mesh_of
from lampjax.kernels.common.batch_norm import moments_backward, rescale_backward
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


NATIVE_MOMENTS = OpaqueEntry(
    "native moments", "cpu", _moments, moments_backward, _supports, library.available
)
NATIVE_RESCALING = OpaqueEntry(
    "native rescaling",
    "cpu",
    lambda *arguments: (rescale(*arguments), None),
    functools.partial(rescale_backward, _sums),
    _supports,
    library.available,
)
