"""Cross-entropy whose gradient is one pass over the logits, and keeps no array of their size."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def picked(x: Array, labels: Array) -> Array:
    """x[..., label] for labels that are in range."""
    return jnp.take_along_axis(x, labels[..., None], -1, mode="promise_in_bounds")[..., 0]


@jax.custom_jvp
def cross_entropies(logits: Array, labels: Array, kept: Array) -> Array:
    """-log_softmax(logits)[label] for each row that is `kept`. Other rows give 0, unread."""
    return _forward(logits, labels, kept)[0]


def _forward(logits: Array, labels: Array, kept: Array) -> tuple[Array, Array, Array]:
    top = lax.stop_gradient(logits).max(-1)
    log_total = jnp.log(jnp.exp(logits - top[..., None]).sum(-1))
    return jnp.where(kept, log_total - (picked(logits, labels) - top), 0), top, log_total


@cross_entropies.defjvp
def _jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    logits, labels, kept = primals
    losses, top, log_total = _forward(*primals)
    # The other way round from the forward pass, or XLA would store the difference for both.
    chances = jnp.exp(-(top[..., None] - logits + log_total[..., None]))
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    slopes = jnp.where(kept[..., None], jnp.where(is_label, chances - 1, chances), 0)
    return losses, jnp.where(kept, (slopes * tangents[0]).sum(-1), 0)
