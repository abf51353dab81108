"""Cross-entropy whose gradient is one pass over the logits, and keeps no array of their size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.kernels.reference.capping import capped
from lampjax.kernels.reference.products import add_bias, wide_product


class OutputLayer(NamedTuple):
    #: Whether the layer's weight is (classes, in), rather than (in, classes).
    transposed: bool
    #: The soft cap on the layer's logits.
    cap: float | None = None


def picked(x: Array, labels: Array) -> Array:
    """x[..., label] for labels that are in range."""
    return jnp.take_along_axis(x, labels[..., None], -1, mode="promise_in_bounds")[..., 0]


def cross_entropies(_: None, logits: Array, labels: Array, kept: Array) -> Array:
    """`-log_softmax(logits)[label]` for each `kept` row, in float32 or better.

    The other rows give 0, whatever their logits are.
    """
    return _losses(widened(logits), labels, kept)


def linear_cross_entropies(
    layer: OutputLayer, rows: Array, weight: Array, bias: Array | None, labels: Array
) -> Array:
    """The cross-entropy of each row of a linear layer's result, in float32 or better."""
    logits = capped(add_bias(wide_product(layer.transposed, rows, weight), bias), layer.cap)
    return _losses(logits, labels, jnp.ones(labels.shape, bool))


@jax.custom_jvp
def _losses(logits: Array, labels: Array, kept: Array) -> Array:
    return _forward(logits, labels, kept)[0]


def _forward(logits: Array, labels: Array, kept: Array) -> tuple[Array, Array, Array]:
    top = lax.stop_gradient(logits).max(-1)
    log_total = jnp.log(jnp.exp(logits - top[..., None]).sum(-1))
    return jnp.where(kept, log_total - (picked(logits, labels) - top), 0), top, log_total


@_losses.defjvp
def _jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    logits, labels, kept = primals
    losses, top, log_total = _forward(*primals)
    # The `where` makes `top` look new to XLA, which would otherwise store `logits - top` in the
    # forward pass to reuse it here.
    probs = jnp.exp(logits - jnp.where(kept, top, 0)[..., None] - log_total[..., None])
    is_label = (
        lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1) == labels[..., None]
    )
    slopes = jnp.where(kept[..., None], jnp.where(is_label, probs - 1, probs), 0)
    return losses, jnp.where(kept, (slopes * tangents[0]).sum(-1), 0)
