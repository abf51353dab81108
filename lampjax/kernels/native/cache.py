"""Attention to a cache, and writing to a cache. Neither touches the cache's empty slots."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.convert import is_float, widened
from lampjax.core.sharding import mesh_of
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.reference.attention import (
    Operands,
    Options,
    backward_by_reference,
    first_place,
)
from lampjax.kernels.reference.cache import written_at


def _supports(options: Options, x: Operands) -> bool:
    keys = x.k.shape[2]
    return (
        x.position is not None
        and options.causal
        and x.q.dtype in (jnp.float32, jnp.bfloat16)
        and x.dropout is None
        and all(a is None or a.shape[3] == keys for a in (x.bias, x.mask))
    )


def _forward(options: Options, x: Operands) -> tuple[Array, None]:
    q = widened(x.q).swapaxes(1, 2)
    bias = None if x.bias is None else x.bias.astype(jnp.float32)
    places = jnp.ravel(first_place(options, x)).astype(jnp.int32)
    numbers = np.array([options.scale, options.cap or 0], np.float32)
    operands, shape = [q, x.k, x.v, bias, x.mask, places, numbers], (*q.shape[:3], x.v.shape[3])
    (y,) = library.call("attend_to_cache", operands, [shape], [options.window or 0])
    return y.swapaxes(1, 2).astype(x.q.dtype), None


NATIVE_CACHE = OpaqueImplementation(
    "native attention to a cache",
    "cpu",
    _forward,
    backward_by_reference,
    _supports,
    library.available,
)


def _supports_write(axis: int, slots: Array, new: Array, position: Array) -> bool:
    """Whether the C++ kernel can do this write.

    A mesh shards the batch and the heads, so on a mesh the write must be along the time axis.
    """
    return slots.ndim == 4 and is_float(slots.dtype) and (axis == -2 or mesh_of(slots) is None)


def _write(axis: int, slots: Array, new: Array, position: Array) -> tuple[Array, None]:
    examples, *heads = slots.shape[:axis] or (1,)
    row_bytes = math.prod(slots.shape[axis:][1:]) * slots.dtype.itemsize
    sizes = [examples, math.prod(heads), slots.shape[axis], new.shape[axis], row_bytes]
    operands = [slots, new, position.astype(jnp.int32)]
    result = library.like(slots)
    return library.call("write_to_cache", operands, [result], sizes, in_place={0: 0})[0], None


def _write_backward(axis: int, arrays: tuple[Array, ...], saved: None, g: Array) -> Any:
    return jax.vjp(functools.partial(written_at, axis), *arrays)[1](g)


#: XLA's own write may copy the whole cache inside a loop. Older versions also convert a whole
#: bfloat16 cache to float32 and back.
NATIVE_WRITE = OpaqueImplementation(
    "native write to a cache", "cpu", _write, _write_backward, _supports_write, library.available
)
