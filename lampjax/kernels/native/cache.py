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
    may_hide_nan,
)
from lampjax.kernels.reference.cache import written_at


def _supports(options: Options, x: Operands) -> bool:
    queries, keys = x.q.shape[2], x.k.shape[2]
    # Without a cache, the kernel is faster than XLA for a few queries, as in attention pooling.
    has_few_queries = (
        queries < 8 and x.k.size >= 2**15 and x.segments is None and mesh_of(x) is None
    )
    return (
        (options.causal if x.position is not None else has_few_queries)
        and (options.causal or options.window is None)
        and x.q.dtype in (jnp.float32, jnp.bfloat16)
        and x.dropout is None
        and all(a is None or a.shape[3] == keys for a in (x.bias, x.mask))
    )


def _arguments(options: Options, x: Operands) -> tuple[list[Any], list[int]]:
    q = widened(x.q).swapaxes(1, 2)
    bias = None if x.bias is None else x.bias.astype(jnp.float32)
    # A query that is placed after the last key sees them all.
    places = jnp.ravel(first_place(options, x) if options.causal else x.k.shape[2])
    numbers = np.array([options.scale, options.cap or 0], np.float32)
    # Keys that are not in a cache are stored with time first, and XLA cancels the two transposes.
    is_by_time = x.position is None
    k, v = (a.swapaxes(1, 2) if is_by_time else a for a in (x.k, x.v))
    operands = [q, k, v, bias, x.mask, places.astype(jnp.int32), numbers]
    return operands, [options.window or 0, is_by_time, may_hide_nan(options, x)]


def _forward(options: Options, x: Operands) -> tuple[Array, None]:
    operands, settings = _arguments(options, x)
    shape = (*operands[0].shape[:3], x.v.shape[3])
    (y,) = library.call("attend_to_cache", operands, [shape], settings)
    return y.swapaxes(1, 2).astype(x.q.dtype), None


def _backward(options: Options, arrays: tuple[Operands], saved: None, g: Array) -> tuple[Operands]:
    (x,) = arrays
    if x.position is not None or x.bias is not None or options.cap is not None:
        return backward_by_reference(options, arrays, saved, g)
    operands, settings = _arguments(options, x)
    results = [*map(library.like, operands[:3])]
    operands.append(widened(g).swapaxes(1, 2))
    grads = library.call("attend_to_cache_backward", operands, results, settings)
    q, k, v = (a.swapaxes(1, 2).astype(x.q.dtype) for a in grads)
    return (x._replace(q=q, k=k, v=v),)


NATIVE_CACHE = OpaqueImplementation(
    "native attention to a cache",
    "cpu",
    _forward,
    _backward,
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
