"""The mean at the end of a loss. Its denominator is tagged, so the Trainer can weight batches."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from lampjax.core.tracing.marks import Tag, mark


@dataclasses.dataclass(frozen=True)
class Denominator(Tag):
    """Tags the denominator of a mean loss: a number of entries, or the labels' total weight."""


def mean_loss(losses: Array, count: Array | None = None) -> Array:
    """Divides the sum of `losses` by `count`, by default their number. A `count` of 0 gives 0."""
    if count is None:
        return losses.sum() / mark(jnp.asarray(losses.size, losses.dtype), Denominator())
    count = mark(count, Denominator())
    return losses.sum() / jnp.where(count == 0, 1, count)
