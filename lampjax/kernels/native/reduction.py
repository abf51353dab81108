"""Sums, means and extremes over neighbouring axes, for the shapes at which XLA is slow."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import Implementation, OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.sums import Reduction, reduce

#: How source/reduction.h numbers each kind.
_KINDS = {"sum": 0, "mean": 0, "max": 1, "min": 2}
#: With a longer result than this, jax 0.10 sums over the leading axes 30 to 200 times too slowly.
_WIDE = 2**14


def _lengths(axes: tuple[int, ...], x: Array) -> tuple[int, int, int]:
    """The sizes of the axes before `axes`, of those, and of the axes after them."""
    first, end = min(axes), max(axes) + 1
    return math.prod(x.shape[:first]), math.prod(x.shape[first:end]), math.prod(x.shape[end:])


def _supports(reduction: Reduction, x: Array) -> bool:
    kind, axes = reduction
    if not axes or max(axes) - min(axes) >= len(axes):
        return False
    outer, length, inner = _lengths(axes, x)
    fills_vectors = inner >= 24 or inner % 8 == 0
    if kind in ("max", "min"):  # XLA needs a second pass, to look for NaN.
        gains = x.size >= 2**15 and (fills_vectors or (inner == 1 and length >= 32))
    else:
        # Other sums are left to XLA, which fuses them with the arithmetic before them.
        pools_images = x.ndim == 4 and axes == (1, 2) and x.size >= 2**12 and fills_vectors
        gains = pools_images or (outer == 1 and inner > _WIDE)
    return gains and length > 1 and x.dtype in (jnp.float32, jnp.bfloat16) and mesh_of(x) is None


def reduce_natively(reduction: Reduction, x: Array) -> Array:
    kind, axes = reduction
    outer, count, inner = _lengths(axes, x)
    y, length = x, count
    while length > 1:
        # A piece of the axis is one job, and short pieces keep the rounding of a sum small.
        pieces = -(-length * min(inner, 1024) // 2**16)
        (y,) = library.call("reduce", [y], [(outer, pieces, inner)], [_KINDS[kind], length])
        length = pieces
    y = y.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])
    return (y / count if kind == "mean" else y).astype(x.dtype)


def _forward(reduction: Reduction, x: Array) -> tuple[Array, Array]:
    y = reduce_natively(reduction, x)
    return y, y


def _backward(reduction: Reduction, arrays: tuple[Array], y: Array, g: Array) -> tuple[Array]:
    """In plain JAX where it can be, so that XLA fuses it with the previous layer's gradient."""
    (x,), (kind, axes) = arrays, reduction
    if kind in ("sum", "mean"):
        return jax.linear_transpose(functools.partial(reduce, reduction), x)(g)
    is_extreme = x == jnp.expand_dims(y, axes)
    ties = reduce_natively(Reduction("sum", axes), is_extreme.astype(jnp.float32))
    share, has_no_nan = jnp.expand_dims(g / ties, axes), jnp.expand_dims(ties > 0, axes)
    return (jnp.where(is_extreme, share, jnp.where(has_no_nan, 0, jnp.nan)).astype(x.dtype),)


NATIVE_REDUCTION = OpaqueImplementation(
    "native reduction", "cpu", _forward, _backward, _supports, library.available
)


def summed_by(kernel: Callable[[Reduction, Array], Array]) -> Implementation:
    """An implementation of `repeat_whole`, whose gradient is a sum by this kernel."""

    def backward(shape: tuple[int, ...], arrays: tuple[Array], _: None, g: Array) -> tuple[Array]:
        (x,) = arrays
        axes = next(i for i in range(g.ndim) if math.prod(shape[i:]) == x.size)
        return (kernel(Reduction("sum", tuple(range(axes))), g).reshape(x.shape),)

    return Implementation(
        "repetition with a native sum",
        "cpu",
        lambda shape, x: (jnp.broadcast_to(x, shape), None),
        backward,
        lambda _, x: x.size > _WIDE and mesh_of(x) is None,
        library.available,
    )
