"""Cross-entropy in few passes over the logits, which are never stored in a wider dtype."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core import context
from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import widened
from lampjax.core.sharding import devices_sharing
from lampjax.kernels.backward import with_backward
from lampjax.kernels.common.linear_cross_entropy import TiledCrossEntropy
from lampjax.kernels.cuda.helpers import for_gpu, recomputing
from lampjax.kernels.cuda.products import PADDED_PRODUCT
from lampjax.kernels.reference.capping import capped
from lampjax.kernels.reference.cross_entropy import OutputLayer
from lampjax.kernels.reference.products import add_bias, product

#: If an output layer's logits take more bytes than this on a device, they are computed in tiles.
_MOST_BYTES = 2**31
#: A row's largest logit is estimated from this many leading logits. The sum of exponentials exceeds
#: `_LARGEST_TOTAL` only if the estimate is too low by about 69.
_FIRST_FEW = 128
#: A larger sum of exponentials counts as an overflow, because the backward pass needs the sum's
#: reciprocal, which must not underflow.
_LARGEST_TOTAL = 2.0**100
#: For each row, the shift that is subtracted from its logits, and the sum of exp(logit - shift).
_Saved = tuple[Array, Array]


def _is_label(logits: Array, labels: Array) -> Array:
    return lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1) == labels[..., None]


def _forward(guesses: bool, logits: Array, labels: Array, kept: Array) -> tuple[Array, _Saved]:
    """With `guesses`, the shift is the largest of the first logits, and the sum may overflow."""
    known = lax.stop_gradient(logits[..., :_FIRST_FEW] if guesses else logits)
    shift = widened(known.max(-1))
    shifted = widened(logits) - shift[..., None]
    total = jnp.exp(shifted).sum(-1)
    total = jnp.where(total > _LARGEST_TOTAL, jnp.inf, total)
    losses = jnp.log(total) - jnp.where(_is_label(logits, labels), shifted, 0).sum(-1)
    return jnp.where(kept, losses, 0), (shift, total)


def _backward(
    _: bool, arrays: tuple[Array, Array, Array], saved: _Saved, g: Array
) -> tuple[Array, None, None]:
    # Without the barrier, XLA would store the forward pass's exponentials to use them here.
    (logits, labels, kept), (shift, total) = arrays, lax.optimization_barrier(saved)
    probs = jnp.exp(widened(logits) - shift[..., None]) * (1 / total)[..., None]
    slopes = jnp.where(_is_label(logits, labels), probs - 1, probs) * g[..., None]
    return jnp.where(kept[..., None], slopes, 0).astype(logits.dtype), None, None


def _cross_entropies(_: None, logits: Array, labels: Array, kept: Array) -> Array:
    """In an optimistic step with many classes, this skips the pass that finds the largest logit.

    An overflow fails an index check, so the Trainer repeats the step with the exact program.
    """
    guesses = context.current().optimistic and logits.shape[-1] >= 8 * _FIRST_FEW
    rows = lax.collapse(logits, 0, logits.ndim - 1), labels.ravel(), kept.ravel()
    losses = with_backward(_forward, _backward, guesses, rows).reshape(labels.shape)
    if not guesses:
        return losses
    overflowed = (~jnp.isfinite(losses)).astype(int)
    return poison(losses, check_index(overflowed, 1, "cross-entropy", "overflow")[1])


HALF_LOGITS = for_gpu("cross-entropy of narrow logits", forward=_cross_entropies)


_HALF_CAP = recomputing("soft cap", lambda cap, x: capped(widened(x), cap).astype(x.dtype))


def _fits(layer: OutputLayer, rows: Array, weight: Array, *_: Array | None) -> bool:
    logits = len(rows) * weight.shape[0 if layer.transposed else 1]
    return logits * rows.dtype.itemsize <= _MOST_BYTES * devices_sharing((rows, weight))


def _of_all_logits(
    layer: OutputLayer, rows: Array, weight: Array, bias: Array | None, labels: Array
) -> Array:
    transposed = layer.transposed
    multiply = PADDED_PRODUCT if PADDED_PRODUCT.supports(transposed, rows, weight) else product
    logits = add_bias(multiply(transposed, rows, weight), bias)
    logits = logits if layer.cap is None else _HALF_CAP(layer.cap, logits)
    return _cross_entropies(None, logits, labels, jnp.ones(labels.shape, bool))


ALL_LOGITS = for_gpu("all logits at once", forward=_of_all_logits, supports=_fits)
_LARGE = TiledCrossEntropy(logits=_MOST_BYTES // 8)
LARGE_TILES = for_gpu(
    "large tiles of classes",
    forward=_LARGE.forward,
    backward=_LARGE.backward,
    supports=_LARGE.supports,
)
