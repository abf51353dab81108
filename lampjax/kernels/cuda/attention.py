"""cuDNN's fused attention, with lampjax's rules for hidden keys wrapped round it.

cuDNN hides a key by giving it no weight, through which a NaN would pass, and it masks by adding a
large negative number. So it is given only tame numbers, and no query without a key. The queries
that would have seen anything else get their NaN, or their zeros, afterwards.
"""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.kernels.entry import OpaqueEntry
from lampjax.kernels.reference.attention import Operands, Options, allowed_keys, first_place

#: With a mask, cuDNN refuses odd lengths, and has given NaN gradients at 64 modulo 128.
_BLOCK = 128
_LEAST_QUERIES = 16
#: A mask takes 2**41 from a bfloat16 score, and from a float16 one too little to rely on.
_LARGEST_SCORE = 2.0**39
#: Its product with a cotangent must stay finite for a weight of zero to cancel it.
_LARGEST_VALUE = 2.0**60


@functools.cache
def _generation() -> int:
    """The major compute capability of this process's oldest NVIDIA GPU, or 0 if it has none."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return 0
    return min(int(device.compute_capability.partition(".")[0]) for device in devices)


def _needs_mask(options: Options, x: Operands) -> bool:
    """Whether it hides keys in a way that cuDNN has no option for."""
    aligned = x.position is None and options.first == 0 and x.q.shape[2] == x.k.shape[2]
    return x.mask is not None or (not aligned if options.causal else options.window is not None)


def _supports(options: Options, x: Operands) -> bool:
    (_, heads, queries, width), keys = x.q.shape, x.k.shape[2]
    if _needs_mask(options, x):
        # cuDNN reads a mask for every query. One that is made for it may be the size of q, k, v
        # and the result together, so that memory still grows with the length.
        given = x.mask is not None and x.mask.shape[2:] == (queries, keys)
        copies = 1 if x.mask is None else x.mask.shape[1]
        if x.q.dtype != jnp.bfloat16 or not (given or copies * keys <= 4 * heads * width):
            return False
    return (
        x.q.dtype in (jnp.bfloat16, jnp.float16)
        and x.bias is None
        and x.dropout is None  # JAX's call has none.
        and options.scale > 0
        and queries >= _LEAST_QUERIES
        and width == x.v.shape[3]
        and width % 8 == 0
        and width <= (256 if _generation() >= 9 else 128)
    )


def _trial(options: Options, x: Operands) -> tuple[Options, tuple[Operands]]:
    (_, heads, queries, width), (_, groups, keys, _) = x.q.shape, x.k.shape
    masked = _needs_mask(options, x)
    # cuDNN has other code for lengths that leave a part of a block.
    queries, keys = (
        _BLOCK + (75 if n % _BLOCK and not masked else _BLOCK) for n in (queries, keys)
    )
    heads = 2 if heads == groups else 4
    q: Any = jax.ShapeDtypeStruct((2, heads, queries, width), x.q.dtype)
    k: Any = jax.ShapeDtypeStruct((2, 2, keys, width), x.q.dtype)
    if not masked:
        return options._replace(window=options.window and 50), (Operands(q, k, k),)
    examples, copies = (1, 1) if x.mask is None else x.mask.shape[:2]
    shape = (min(examples, 2), heads if copies > 1 else 1, queries, keys)
    mask: Any = jax.ShapeDtypeStruct(shape, bool)
    return Options(options.scale, _is_causal(options, x)), (Operands(q, k, k, mask=mask),)


def _is_causal(options: Options, x: Operands) -> bool:
    """Whether cuDNN may skip the keys after a query's own index."""
    return options.causal and not _needs_mask(options._replace(window=None), x._replace(mask=None))


def _fused(
    implementation: Literal["cudnn", "xla"],
    options: Options,
    x: Operands,
    wild: tuple[Array, ...],
    q: Array,
    k: Array,
    v: Array,
) -> Array:
    """Attention on the tamed q, k and v of `x`. `wild` flags the vectors that had to be tamed."""
    (_, heads, queries, _), (_, groups, keys, _) = q.shape, k.shape
    wild_queries, wild_keys = wild[0], jnp.repeat(wild[1] | wild[2], heads // groups, 1)

    def call(*qkv: Array, **rules: Any) -> Array:
        y = jax.nn.dot_product_attention(
            *(a.swapaxes(1, 2) for a in qkv),
            scale=options.scale,
            is_causal=_is_causal(options, x),
            implementation=implementation,
            **rules,
        )
        return y.swapaxes(1, 2)

    if not _needs_mask(options, x):
        window = None if options.window is None else (options.window - 1, 0)
        y = call(q, k, v, local_window_size=window)
        return _spoiled(y, wild_queries | _in_view(options, wild_keys))

    places = first_place(options, x) + jnp.arange(queries)
    allowed = allowed_keys(options, x.mask, places, jnp.arange(keys))
    mask = _padded(_padded(jnp.broadcast_to(allowed, (*allowed.shape[:2], queries, keys)), 2), 3)
    mask |= ~mask.any(3, keepdims=True)
    y = call(_padded(q, 2), _padded(k, 2), _padded(v, 2), mask=mask)[:, :, :queries]
    y = _spoiled(y, (allowed & (wild_queries[..., None] | wild_keys[:, :, None])).any(3))
    return jnp.where(allowed.any(3, keepdims=True), y, 0)


def _tamed(x: Array, limit: float) -> tuple[Array, Array]:
    """`x` with zeros for what is beyond the limit, and which of its vectors had any such."""
    tame = jnp.abs(x) <= min(limit, float(jnp.finfo(x.dtype).max))
    return jnp.where(tame, x, 0), ~tame.all(-1)


def _in_view(options: Options, flags: Array) -> Array:
    """For flags (B, H, S) on the keys, whether each query sees a flagged one, without a mask."""
    if not options.causal:
        return flags.any(2, keepdims=True)
    places = jnp.arange(flags.shape[2])[None, None]
    if options.window is None:
        return places >= jnp.where(flags, places, places.size).min(2, keepdims=True)
    return places - lax.cummax(jnp.where(flags, places, -options.window), 2) < options.window


def _spoiled(y: Array, rows: Array) -> Array:
    """`y` with NaN in those rows, and in their gradients."""
    return y * jnp.where(rows, jnp.nan, 1).astype(y.dtype)[..., None]


def _padded(x: Array, axis: int) -> Array:
    return jnp.pad(x, [(0, -n % _BLOCK if i == axis else 0) for i, n in enumerate(x.shape)])


def fused_attention(implementation: Literal["cudnn", "xla"], platform: str) -> OpaqueEntry:
    """The entry. With JAX's own "xla" in cuDNN's place, all that is round it runs anywhere."""

    def forward(options: Options, x: Operands) -> tuple[Array, Any]:
        limit = _LARGEST_VALUE
        if _needs_mask(options, x):
            limit = math.sqrt(_LARGEST_SCORE / (x.q.shape[3] * options.scale))
        tamed, wild = zip(*map(_tamed, x[:3], (limit, limit, _LARGEST_VALUE)), strict=True)
        # Taming needs no derivative: what it changed gets a gradient of zero or of NaN anyway.
        return jax.vjp(functools.partial(_fused, implementation, options, x, wild), *tamed)

    def backward(options: Options, arrays: tuple[Operands], pullback: Any, g: Array) -> Any:
        q, k, v = pullback(g)
        return (arrays[0]._replace(q=q, k=k, v=v),)

    def available() -> bool:
        return implementation == "xla" or _generation() >= 8

    name = "cuDNN's attention"
    return OpaqueEntry(name, platform, forward, backward, _supports, available, trial=_trial)


CUDNN_ATTENTION = fused_attention("cudnn", "cuda")
