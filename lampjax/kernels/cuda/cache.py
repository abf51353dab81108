"""cuDNN's attention for one new token in each row of a cache. It skips a row's empty slots."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.kernels.cuda.attention import generation, takes_operands
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.reference.attention import (
    Operands,
    Options,
    backward_by_reference,
    first_place,
    has_place_for_each_row,
)


def _supports(options: Options, x: Operands) -> bool:
    return (
        has_place_for_each_row(x)
        and x.q.shape[2] == 1
        and options.causal
        and options.window is None
        and x.mask is None
        and takes_operands(options, x)
    )


def _forward(
    implementation: Literal["cudnn", "xla"], options: Options, x: Operands
) -> tuple[Array, None]:
    """Treats each key head as an example with one head, so that the cache needs no transposing.

    The query heads that share a key head become that example's queries.
    """
    batch, groups, keys, width = x.k.shape
    q, k, v = (a.reshape(batch * groups, -1, 1, width) for a in x[:3])
    lengths = jnp.clip(jnp.ravel(first_place(options, x)) + 1, 1, keys).astype(jnp.int32)
    y = jax.nn.dot_product_attention(
        *(q, k, v),
        scale=options.scale,
        key_value_seq_lengths=jnp.broadcast_to(lengths, (batch,)).repeat(groups),
        implementation=implementation,
    )
    return y.reshape(x.q.shape), None


def _trial(options: Options, x: Operands) -> tuple[Options, tuple[Operands]]:
    (_, heads, _, width), groups = x.q.shape, x.k.shape[1]
    q: Any = jax.ShapeDtypeStruct((3, 2 * heads // groups, 1, width), x.q.dtype)
    k: Any = jax.ShapeDtypeStruct((3, 2, 256 + x.k.shape[2] % 128, width), x.q.dtype)
    position: Any = jax.ShapeDtypeStruct((3, 1, 1, 1), jnp.int32)
    return options, (Operands(q, k, k, position=position),)


def fused_cache(implementation: Literal["cudnn", "xla"], platform: str) -> OpaqueImplementation:
    """Makes the implementation. Tests pass "xla", to run the code around cuDNN on any device."""
    return OpaqueImplementation(
        "cuDNN's attention to a cache",
        platform,
        functools.partial(_forward, implementation),
        backward_by_reference,
        _supports,
        lambda: implementation == "xla" or generation() >= 8,
        trial=_trial,
    )


CUDNN_CACHE = fused_cache("cudnn", "cuda")
