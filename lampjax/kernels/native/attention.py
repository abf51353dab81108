"""Attention in one pass, which holds no more than a tile of the scores."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.core.types import PyTree
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.native import library
from lampjax.kernels.native.reduction import reduce_natively
from lampjax.kernels.reference.attention import (
    Operands,
    Options,
    first_place,
    has_place_for_each_row,
    may_hide_nan,
    text_spans,
)
from lampjax.kernels.reference.sums import Reduction


def _supports(options: Options, x: Operands) -> bool:
    (batch, heads, queries, _), keys = x.q.shape, x.k.shape[2]
    width = max(x.q.shape[3], x.v.shape[3])
    return (
        jnp.promote_types(x.q.dtype, jnp.float32) == jnp.float32
        and (x.bias is None or _supports_bias(options, x.bias, x))
        and not has_place_for_each_row(x)
        and options.cap is None
        and (x.mask is None or x.mask.shape[3] == keys)
        and queries >= 8
        and x.q.shape[3] >= 8
        # AVX2's panels of queries are smaller, so wider heads still fit in the processor's cache.
        and (width <= 128 or (width <= 256 and library.status().instructions == "avx2"))
        and batch * heads * queries * keys >= 2**12
    )


def _supports_bias(options: Options, bias: Array, x: Operands) -> bool:
    """Whether the C++ kernel can take this bias.

    The backward pass stores the gradient of the scores, which must not be much larger than the
    bias, unless there are few keys. It also divides by `options.scale`, so the scale must not be
    near zero.
    """
    keys = x.k.shape[2]
    return (
        bias.shape[3] == keys
        and (keys <= 256 or math.prod(_summed_scores(bias, x)) <= max(4 * bias.size, 2**24))
        and bias.dtype in (jnp.float32, x.q.dtype)
        and abs(options.scale) > 1e-6
        and mesh_of(x) is None
    )


def _summed_scores(bias: Array, x: Operands) -> tuple[int, ...]:
    """The shape of the scores' gradient, once the C++ has summed some of what shares a bias.

    It sums the examples into a few shares, which with the key heads make 16 jobs or more.
    """
    batch, heads = x.q.shape[:2]
    shares = max(len(bias), min(batch, -(-16 // x.k.shape[1])))
    return shares, heads, *bias.shape[2:]


def _by_time(x: Array) -> Array:
    """`x` as (B, T, H, D). The attention op made the opposite transpose, so XLA removes both."""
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
        None if x.bias is None else widened(x.bias),
    ]
    return operands, [options.causal, options.window or 0, may_hide_nan(options, x)]


def _forward(options: Options, x: Operands) -> tuple[Array, PyTree]:
    (batch, heads, queries, _), (operands, settings) = x.q.shape, _arguments(options, x)
    shapes = [(batch, queries, heads, x.v.shape[3]), *[(batch, heads, queries)] * 2]
    saved = library.call("attend", operands, shapes, settings)
    return saved[0].swapaxes(1, 2).astype(x.q.dtype), saved


def _backward(
    options: Options, arrays: tuple[Operands], saved: PyTree, g: Array
) -> tuple[Operands]:
    (x,), (operands, settings) = arrays, _arguments(options, *arrays)
    scores = None if x.bias is None else _summed_scores(x.bias, x)
    shapes = [*(a.shape for a in operands[:3]), scores]
    grads = library.call("attend_backward", [*operands, *saved, _by_time(g)], shapes, settings)
    q, k, v = (a.swapaxes(1, 2).astype(x.q.dtype) for a in grads[:3])
    if x.bias is not None:
        shared = tuple(axis for axis in (0, 1) if x.bias.shape[axis] == 1)
        of_bias = reduce_natively(Reduction("sum", shared), grads[3]) if shared else grads[3]
        x = x._replace(bias=of_bias.reshape(x.bias.shape).astype(x.bias.dtype))
    return (x._replace(q=q, k=k, v=v),)


NATIVE_ATTENTION = OpaqueImplementation(
    "native attention",
    "cpu",
    _forward,
    _backward,
    _supports,
    library.available,
    maps_in_a_loop=True,
)
