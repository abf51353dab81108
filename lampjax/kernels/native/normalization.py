"""Layer norm and RMS norm, in one pass over memory each way."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.native import library
from lampjax.kernels.reference.normalization import Norm, result_dtype


def _supports(norm: Norm, x: Array, gain: Array | None, bias: Array | None) -> bool:
    return (
        norm.axes == (x.ndim - 1,)
        and x.size >= 2**14
        and (x.shape[-1] >= 128 or x.shape[-1] % 32 == 0)  # The end of a row is slow.
        and all(a.shape == x.shape[-1:] for a in jax.tree.leaves((gain, bias)))
        and all(a.dtype.itemsize <= 4 for a in jax.tree.leaves((x, gain, bias)))
        and mesh_of((x, gain, bias)) is None
    )


def _operands(x: Array, gain: Array | None) -> tuple[Array, Array]:
    rows = widened(x).reshape(-1, x.shape[-1])
    return rows, jnp.ones_like(rows[0]) if gain is None else widened(gain)


def _forward(norm: Norm, x: Array, gain: Array | None, bias: Array | None) -> tuple[Array, Array]:
    rows, factor = _operands(x, gain)
    shift = jnp.zeros_like(factor) if bias is None else widened(bias)
    operands = [rows, factor, shift, np.float32(norm.eps)]
    y, saved = library.call("normalize", operands, [rows.shape, (len(rows), 3)], [norm.centres])
    return y.reshape(x.shape).astype(result_dtype(x, gain, bias)), saved


def _backward(
    norm: Norm, arrays: tuple[Array, Array | None, Array | None], saved: Array, g: Array
) -> tuple[Array | None, ...]:
    x, gain, bias = arrays
    rows, factor = _operands(x, gain)
    operands = [rows, factor, saved, widened(g).reshape(rows.shape)]
    shapes = [rows.shape, (2, len(factor))]
    of_x, pair = library.call("normalize_backward", operands, shapes, [norm.centres])
    return (
        of_x.reshape(x.shape).astype(x.dtype),
        None if gain is None else pair[0].astype(gain.dtype),
        None if bias is None else pair[1].astype(bias.dtype),
    )


NATIVE_NORM = OpaqueEntry("native norm", "cpu", _forward, _backward, _supports, library.available)
