"""Batch norm's sums over the rows. XLA fuses the rest with the layers round it."""

import functools

import jax
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.common.batch_norm import moments_backward, rescale_backward
from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.native import library
from lampjax.kernels.reference.batch_norm import rescale
from lampjax.kernels.reference.products import promoted


def _supports(_: object, x: Array, *others: Array | None) -> bool:
    return (
        x.size >= 2**15
        and (x.shape[-1] >= 32 or x.shape[-1] % 8 == 0)  # The end of a row is slow.
        and all(a.dtype.itemsize <= 4 for a in jax.tree.leaves((x, others)))
        and mesh_of((x, others)) is None
    )


def _sums(x: Array, mean: Array, g: Array) -> Array:
    x, g = map(library.readable, promoted(x, g))
    return library.call("column_sums", [x, widened(mean), g], [(2, len(mean))])[0]


def _moments(_: None, x: Array) -> tuple[Array, Array]:
    (pair,) = library.call("column_moments", [library.readable(x)], [(2, x.shape[-1])])
    return pair, pair[0]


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
