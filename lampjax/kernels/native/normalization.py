"""Layer, RMS and group norms, in one pass over memory each way."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.normalization import GroupNormOptions, NormOptions, result_dtype

#: x, gain and bias.
_Arrays: TypeAlias = tuple[Array, Array | None, Array | None]


_SMALL = 2**14


def _supports_arrays(x: Array, gain: Array | None, bias: Array | None) -> bool:
    return (
        all(a.shape == x.shape[-1:] for a in jax.tree.leaves((gain, bias)))
        and all(a.dtype.itemsize <= 4 for a in jax.tree.leaves((x, gain, bias)))
        and mesh_of((x, gain, bias)) is None
    )


def _supports_rows(norm: NormOptions, x: Array, gain: Array | None, bias: Array | None) -> bool:
    """Whether to use the C++ kernel for this norm over the last axis.

    Tiny calls qualify too, since XLA would copy a small norm into each fusion and compile slowly.
    """
    return (
        norm.axes == (x.ndim - 1,)
        # A partial vector at the end of a row is slow.
        and (x.shape[-1] >= 128 or x.shape[-1] % 16 == 0 or x.size < _SMALL)
        and _supports_arrays(x, gain, bias)
    )


def _operands(x: Array, gain: Array | None, bias: Array | None) -> tuple[Array, Array, Array]:
    """The C++ writes the dtype that it reads, so `x` is converted to the dtype of the result."""
    return (
        library.readable(x.astype(result_dtype(x, gain, bias))),
        jnp.ones(x.shape[-1], jnp.float32) if gain is None else widened(gain),
        jnp.zeros(x.shape[-1], jnp.float32) if bias is None else widened(bias),
    )


def _forward(
    kernel: str, setting: int, eps: float, arrays: _Arrays, saved: library.Result
) -> tuple[Array, Array]:
    x, gain, bias = _operands(*arrays)
    operands = [x, gain, bias, np.float32(eps)]
    y, statistics = library.call(kernel, operands, [library.like(x), saved], [setting])
    return y.astype(result_dtype(*arrays)), statistics


def _backward(
    kernel: str, setting: int, arrays: _Arrays, saved: Array, g: Array, sums: library.Result
) -> tuple[Array, Array]:
    x, gain, _ = _operands(*arrays)
    operands = [x, gain, saved, g.astype(x.dtype)]
    of_x, totals = library.call(f"{kernel}_backward", operands, [library.like(x), sums], [setting])
    return of_x, totals


def _in_dtypes_of(arrays: _Arrays, *gradients: Array) -> tuple[Array | None, ...]:
    pairs = zip(arrays, gradients, strict=True)
    return tuple(None if x is None else gradient.astype(x.dtype) for x, gradient in pairs)


def _rows_forward(
    norm: NormOptions, x: Array, gain: Array | None, bias: Array | None
) -> tuple[Array, Array]:
    return _forward("normalize", norm.centres, norm.eps, (x, gain, bias), (*x.shape[:-1], 3))


def _rows_backward(
    norm: NormOptions, arrays: _Arrays, saved: Array, g: Array
) -> tuple[Array | None, ...]:
    of_x, sums = _backward("normalize", norm.centres, arrays, saved, g, (2, g.shape[-1]))
    return _in_dtypes_of(arrays, of_x, sums[0], sums[1])


def _groups_forward(
    norm: GroupNormOptions, x: Array, gain: Array | None, bias: Array | None
) -> tuple[Array, Array]:
    saved = (len(x), 3, x.shape[-1])
    return _forward("normalize_groups", norm.groups, norm.eps, (x, gain, bias), saved)


def _groups_backward(
    norm: GroupNormOptions, arrays: _Arrays, saved: Array, g: Array
) -> tuple[Array | None, ...]:
    shape = (len(g), 4, g.shape[-1])
    of_x, sums = _backward("normalize_groups", norm.groups, arrays, saved, g, shape)
    of_bias, of_gain, *_ = sums.sum(0)
    return _in_dtypes_of(arrays, of_x, of_gain, of_bias)


NATIVE_NORM = OpaqueImplementation(
    "native norm", "cpu", _rows_forward, _rows_backward, _supports_rows, library.available
)
NATIVE_GROUP_NORM = OpaqueImplementation(
    "native group norm",
    "cpu",
    _groups_forward,
    _groups_backward,
    lambda _, x, *weights: x.size >= _SMALL and _supports_arrays(x, *weights),
    library.available,
)
