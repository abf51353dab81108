"""Cross-entropy that reads the logits once each way, as narrow as they are."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.core.sharding import devices_sharing
from lampjax.kernels.common.linear_cross_entropy import Tiled
from lampjax.kernels.cuda.entry import gpu_entry
from lampjax.kernels.cuda.products import PADDED_PRODUCT
from lampjax.kernels.reference.products import add_bias, product

#: A device holds all of an output layer's logits, unless they take more than this.
_MOST_BYTES = 2**31
_Pair = tuple[Array, Array]


def _merged(a: _Pair, b: _Pair) -> _Pair:
    """Each pair is the largest of some logits, and the sum of exp(logit - that)."""
    shrink = jnp.exp(-jnp.abs(a[0] - b[0]))
    total = jnp.where(a[0] >= b[0], a[1] + b[1] * shrink, a[1] * shrink + b[1])
    return jnp.maximum(a[0], b[0]), total


@jax.custom_jvp
def _top_and_total(logits: Array) -> _Pair:
    lowest, zero = jnp.finfo(logits.dtype).min, logits.dtype.type(0)
    terms = jnp.maximum(logits, lowest), jnp.ones_like(logits)
    # Without the barrier, XLA crashes where only one of the two results is used.
    return lax.optimization_barrier(lax.reduce(terms, (lowest, zero), _merged, [logits.ndim - 1]))


@_top_and_total.defjvp
def _with_constant_top(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Pair, _Pair]:
    top, total = _top_and_total(*primals)
    change = (jnp.exp(primals[0] - top[..., None]) * tangents[0]).sum(-1)
    return (top, total), (jnp.zeros_like(top), change)


def _is_label(logits: Array, labels: Array) -> Array:
    return lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1) == labels[..., None]


def _forward(_: None, logits: Array, labels: Array, kept: Array) -> tuple[Array, _Pair]:
    top, total = _top_and_total(widened(logits))
    losses = jnp.log(total) - (
        jnp.where(_is_label(logits, labels), widened(logits), 0).sum(-1) - top
    )
    return jnp.where(kept, losses, 0), (top, total)


def _backward(
    _: None, arrays: tuple[Array, Array, Array], saved: _Pair, g: Array
) -> tuple[Array, None, None]:
    (logits, labels, kept), (top, total) = arrays, saved
    chances = jnp.exp(widened(logits) - top[..., None]) * (1 / total)[..., None]
    slopes = jnp.where(_is_label(logits, labels), chances - 1, chances) * g[..., None]
    return jnp.where(kept[..., None], slopes, 0).astype(logits.dtype), None, None


ONE_PASS_EACH_WAY = gpu_entry("cross-entropy in one pass", forward=_forward, backward=_backward)


def _fits(transposed: bool, rows: Array, weight: Array, *_: Array | None) -> bool:
    logits = len(rows) * weight.shape[0 if transposed else 1]
    return logits * rows.dtype.itemsize <= _MOST_BYTES * devices_sharing((rows, weight))


def _of_all_logits(
    transposed: bool, rows: Array, weight: Array, bias: Array | None, labels: Array
) -> Array:
    multiply = PADDED_PRODUCT if PADDED_PRODUCT.supports(transposed, rows, weight) else product
    logits = add_bias(multiply(transposed, rows, weight), bias)
    return ONE_PASS_EACH_WAY(None, logits, labels, jnp.ones(labels.shape, bool))


ALL_LOGITS = gpu_entry("all logits at once", forward=_of_all_logits, supports=_fits)
_LARGE = Tiled(logits=_MOST_BYTES // 8)
LARGE_TILES = gpu_entry(
    "large tiles of classes",
    forward=_LARGE.forward,
    backward=_LARGE.backward,
    supports=_LARGE.supports,
)
