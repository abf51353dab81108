"""Batch norm's sums over the rows. XLA fuses the rest with the neighbouring layers.

The rescaling is native too where XLA's loop is slow: in bfloat16, and for 16 channels.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.common.batch_norm import moments_backward, rescale_backward
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.batch_norm import rescale
from lampjax.kernels.reference.products import promoted


def _supports(_: object, x: Array, *others: Array | None) -> bool:
    return (
        x.size >= 2**15
        and (x.shape[-1] >= 32 or x.shape[-1] % 8 == 0)  # A partial vector is slow.
        and all(a.dtype.itemsize <= 4 for a in jax.tree.leaves((x, others)))
        and mesh_of((x, others)) is None
    )


def column_sums(x: Array, mean: Array, g: Array) -> Array:
    """For each feature, the sums of g and of g * (x - mean)."""
    x, g = map(library.readable, promoted(x, g))
    return library.call("column_sums", [x, widened(mean), g], [(2, len(mean))])[0]


def _moments(_: None, x: Array) -> tuple[Array, Array]:
    (pair,) = library.call("column_moments", [library.readable(x)], [(2, x.shape[-1])])
    return pair, pair[0]


def _rescale(
    eps: float, x: Array, mean: Array, var: Array, gain: Array | None, bias: Array | None
) -> tuple[Array, None]:
    is_slow = x.dtype == jnp.bfloat16 or (x.dtype == jnp.float32 and x.shape[-1] == 16)
    if gain is None or bias is None or gain.dtype != x.dtype or not is_slow:
        return rescale(eps, x, mean, var, gain, bias), None
    vectors = map(widened, (mean, lax.rsqrt(widened(var) + eps) * gain, bias))
    return library.call("rescale_columns", [x, *vectors], [library.like(x)])[0], None


NATIVE_MOMENTS = OpaqueImplementation(
    "native moments", "cpu", _moments, moments_backward, _supports, library.available
)
NATIVE_RESCALING = OpaqueImplementation(
    "native rescaling",
    "cpu",
    _rescale,
    functools.partial(rescale_backward, column_sums),
    _supports,
    library.available,
)
