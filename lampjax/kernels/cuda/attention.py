"""cuDNN's fused attention, for any length."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.devices import target_gpu
from lampjax.core.types import PyTree
from lampjax.kernels.cuda.masking import is_aligned, zeroing_padding
from lampjax.kernels.implementation import OpaqueImplementation
from lampjax.kernels.reference.attention import Operands, Options, allowed_pairs

#: With a dense mask, cuDNN has given NaN gradients at lengths of 64 modulo 128.
_BLOCK = 128
_LEAST_QUERIES = 16


def generation() -> int:
    """The major number of the target GPU's compute capability, or 0 if there is no GPU."""
    gpu = target_gpu()
    return 0 if gpu is None else gpu.generation


def _needs_dense_mask(options: Options, x: Operands) -> bool:
    """Whether the call masks keys in a way that cuDNN has no option for."""
    if x.segments is not None or (x.mask is not None and not options.padded_at_end):
        return True
    return not is_aligned(options, x) if options.causal else options.window is not None


def _supports(options: Options, x: Operands) -> bool:
    (_, heads, queries, width), keys = x.q.shape, x.k.shape[2]
    if _needs_dense_mask(options, x):
        # cuDNN needs a full (queries, keys) mask. Unless the caller gave such a mask, limit its
        # size to 16 times that of `x.q`, so that memory still grows linearly with the length.
        given = x.segments is None and x.mask is not None and x.mask.shape[2:] == (queries, keys)
        copies = 1 if x.mask is None else x.mask.shape[1]
        # In float16, cuDNN subtracts too little from a masked score to hide it reliably.
        if x.q.dtype != jnp.bfloat16 or not (given or copies * keys <= 16 * heads * width):
            return False
    return suits_cudnn(options, x)


def suits_cudnn(options: Options, x: Operands) -> bool:
    """Whether cuDNN accepts the call's dtypes, sizes and options, leaving its mask aside."""
    return x.q.shape[2] >= _LEAST_QUERIES and takes_operands(options, x)


def takes_operands(options: Options, x: Operands) -> bool:
    """Like `suits_cudnn`, but with no minimum number of queries."""
    width = x.q.shape[3]
    return (
        x.q.dtype in (jnp.bfloat16, jnp.float16)
        and x.bias is None
        and options.cap is None
        and x.dropout is None  # The seed of cuDNN's dropout is fixed at compile time.
        and options.scale > 0
        and width == x.v.shape[3]
        and width % 8 == 0
        and width <= (256 if generation() >= 9 else 128)
    )


def _trial(options: Options, x: Operands) -> tuple[Options, tuple[Operands]]:
    (_, heads, queries, width), (_, groups, keys, _) = x.q.shape, x.k.shape
    is_dense, causal = _needs_dense_mask(options, x), options.causal and is_aligned(options, x)
    # cuDNN takes another code path for lengths that are not a multiple of its block.
    queries, keys = (
        _BLOCK + (74 + n % 2 if n % _BLOCK and not is_dense else _BLOCK) for n in (queries, keys)
    )
    heads = 2 if heads == groups else 4
    q: Any = jax.ShapeDtypeStruct((2, heads, queries, width), x.q.dtype)
    k: Any = jax.ShapeDtypeStruct((2, 2, keys, width), x.q.dtype)
    mask: Any = None if x.mask is None else jax.ShapeDtypeStruct((2, 1, 1, keys), bool)
    if not is_dense:
        return options._replace(window=options.window and 50), (Operands(q, k, k, mask=mask),)
    examples, copies = (1, 1) if x.mask is None else x.mask.shape[:2]
    examples = examples if x.segments is None else len(x.segments)
    mask = jax.ShapeDtypeStruct((min(examples, 2), heads if copies > 1 else 1, queries, keys), bool)
    return Options(options.scale, causal), (Operands(q, k, k, mask=mask),)


def _fused(implementation: Literal["cudnn", "xla"], options: Options, x: Operands) -> Array:
    (batch, _, queries, _), keys = x.q.shape, x.k.shape[2]
    is_dense, rules = _needs_dense_mask(options, x), dict[str, Any]()
    # JAX refuses odd lengths in training.
    multiple = _BLOCK if is_dense else 2
    x = zeroing_padding(options, x)
    # cuDNN needs a visible key for each query, so a fully masked query gets some keys unmasked.
    # That query's result is still zero.
    if is_dense:
        allowed = allowed_pairs(options, x)
        mask = jnp.broadcast_to(allowed, (*allowed.shape[:2], queries, keys))
        mask = padded(padded(mask, 2, multiple), 3, multiple)
        rules["mask"] = mask | ~mask.any(3, keepdims=True)
    elif x.mask is not None:
        lengths = jnp.maximum(x.mask.sum(3, dtype=jnp.int32).ravel(), 1)
        rules["key_value_seq_lengths"] = jnp.broadcast_to(lengths, (batch,))
    elif keys % 2 and not options.causal:
        rules["key_value_seq_lengths"] = np.full(batch, keys, np.int32)
    if options.window is not None and not is_dense:
        rules["local_window_size"] = options.window - 1, 0
    y = jax.nn.dot_product_attention(
        *(padded(a.swapaxes(1, 2), 1, multiple) for a in x[:3]),
        scale=options.scale,
        is_causal=options.causal and is_aligned(options, x),
        implementation=implementation,
        **rules,
    )[:, :queries].swapaxes(1, 2)
    return jnp.where(allowed.any(3, keepdims=True), y, 0) if is_dense else y


def padded(x: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(x, [(0, -n % multiple if i == axis else 0) for i, n in enumerate(x.shape)])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Empty:
    """A placeholder for an empty array that JAX saves, on which XLA would crash under a mesh."""

    shape: tuple[int, ...]
    dtype: jnp.dtype


def _restored(saved: Array | _Empty) -> Array:
    return jnp.zeros(saved.shape, saved.dtype) if isinstance(saved, _Empty) else saved


def cudnn_implementation(
    name: str, platform: str, form: Callable[[Options, Operands], Array], **fields: Any
) -> OpaqueImplementation:
    """Makes an implementation of `form`, which calls cuDNN through JAX and uses JAX's gradient."""

    def forward(options: Options, x: Operands) -> tuple[Array, PyTree]:
        def of_floats(q: Array, k: Array, v: Array) -> Array:
            return form(options, x._replace(q=q, k=k, v=v))

        y, pullback = jax.vjp(of_floats, *x[:3])
        return y, jax.tree.map(lambda a: a if a.size else _Empty(a.shape, a.dtype), pullback)

    def backward(options: Options, arrays: tuple[Operands], pullback: PyTree, g: Array) -> PyTree:
        q, k, v = jax.tree.map(_restored, pullback, is_leaf=lambda a: isinstance(a, _Empty))(g)
        return (arrays[0]._replace(q=q, k=k, v=v),)

    return OpaqueImplementation(name, platform, forward, backward, **fields)


def fused_attention(implementation: Literal["cudnn", "xla"], platform: str) -> OpaqueImplementation:
    """Makes the implementation. Tests pass "xla", to run the code around cuDNN on any device."""

    def available() -> bool:
        return implementation == "xla" or generation() >= 8

    name, form = "cuDNN's attention", functools.partial(_fused, implementation)
    return cudnn_implementation(
        name, platform, form, supports=_supports, available=available, trial=_trial
    )


CUDNN_ATTENTION = fused_attention("cudnn", "cuda")
