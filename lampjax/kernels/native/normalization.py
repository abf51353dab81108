"""Layer norm and RMS norm, in one pass over memory each way."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.sharding import mesh_of
from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.native import library
from lampjax.kernels.reference.normalization import Norm


def _supports(norm: Norm, x: Array, gain: Array | None, bias: Array | None) -> bool:
    return (
        norm.axes == (x.ndim - 1,)
        and x.size >= 2**14
        and (x.shape[-1] >= 128 or x.shape[-1] % 32 == 0)  # The end of a row is slow.
        and all(a.shape == x.shape[-1:] for a in jax.tree.leaves((gain, bias)))
        and all(a.dtype == jnp.float32 for a in jax.tree.leaves((x, gain, bias)))
        and mesh_of((x, gain, bias)) is None
    )


def _operands(x: Array, gain: Array | None) -> tuple[Array, Array]:
    return x.reshape(-1, x.shape[-1]), jnp.ones(x.shape[-1], x.dtype) if gain is None else gain


def _forward(norm: Norm, x: Array, gain: Array | None, bias: Array | None) -> tuple[Array, Array]:
    rows, gain = _operands(x, gain)
    operands = [rows, gain, jnp.zeros_like(gain) if bias is None else bias, np.float32(norm.eps)]
    y, saved = library.call("normalize", operands, [rows.shape, (len(rows), 3)], [norm.centres])
    return y.reshape(x.shape), saved


def _backward(
    norm: Norm, arrays: tuple[Array, Array | None, Array | None], saved: Array, g: Array
) -> tuple[Array | None, ...]:
    x, gain, bias = arrays
    rows, factor = _operands(x, gain)
    operands, shapes = [rows, factor, saved, g.reshape(rows.shape)], [rows.shape, (2, len(factor))]
    of_x, pair = library.call("normalize_backward", operands, shapes, [norm.centres])
    return (
        of_x.reshape(x.shape),
        None if gain is None else pair[0],
        None if bias is None else pair[1],
    )


NATIVE_NORM = OpaqueEntry("native norm", "cpu", _forward, _backward, _supports, library.available)
