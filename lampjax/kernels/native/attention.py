"""Attention in one pass, which holds no more than a tile of the scores."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.convert import widened
from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.native import library
from lampjax.kernels.reference.attention import (
    Operands,
    Options,
    first_place,
    has_place_for_each_row,
    may_hide_nan,
    text_spans,
)


def _supports(options: Options, x: Operands) -> bool:
    (batch, heads, queries, _), keys = x.q.shape, x.k.shape[2]
    return (
        jnp.promote_types(x.q.dtype, jnp.float32) == jnp.float32
        and x.bias is None
        and not has_place_for_each_row(x)
        and options.cap is None
        and (x.mask is None or x.mask.shape[3] == keys)
        and queries >= 8
        and 8 <= x.q.shape[3] <= 128
        and x.v.shape[3] <= 128
        and batch * heads * queries * keys >= 2**12
    )


def _by_time(x: Array) -> Array:
    """As the op was given it, so that XLA drops both transposes."""
    return widened(x).swapaxes(1, 2)


def _keys_of_texts(segments: Array) -> Array:
    """(2, B, T): where each query's text starts and ends. For padding, both are 0."""
    return jnp.stack([jnp.where(segments != 0, x, 0) for x in text_spans(segments)])


def _arguments(options: Options, x: Operands) -> tuple[list[Any], list[int]]:
    place = jnp.asarray(first_place(options, x), jnp.int32)
    operands = [
        *map(_by_time, x[:3]),
        x.mask,
        *(x.dropout or [None] * 3),
        np.float32(options.scale),
        place,
        None if x.segments is None else _keys_of_texts(x.segments[:, 0, 0]),
    ]
    return operands, [options.causal, options.window or 0, may_hide_nan(options, x)]


def _forward(options: Options, x: Operands) -> tuple[Array, Any]:
    (batch, heads, queries, _), (operands, settings) = x.q.shape, _arguments(options, x)
    shapes = [(batch, queries, heads, x.v.shape[3]), *[(batch, heads, queries)] * 2]
    saved = library.call("attend", operands, shapes, settings)
    return saved[0].swapaxes(1, 2).astype(x.q.dtype), saved


def _backward(options: Options, arrays: tuple[Operands], saved: Any, g: Array) -> tuple[Operands]:
    (x,), (operands, settings) = arrays, _arguments(options, *arrays)
    shapes = [a.shape for a in operands[:3]]
    grads = library.call("attend_backward", [*operands, *saved, _by_time(g)], shapes, settings)
    q, k, v = (a.swapaxes(1, 2).astype(x.q.dtype) for a in grads)
    return (x._replace(q=q, k=k, v=v),)


NATIVE_ATTENTION = OpaqueEntry(
    "native attention",
    "cpu",
    _forward,
    _backward,
    _supports,
    library.available,
    maps_in_a_loop=True,
)
