"""The mean at the end of a loss. Its denominator is tagged, so the Trainer can weight batches."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from lampjax.core.tracing.marks import Tag, mark


@dataclasses.dataclass(frozen=True)
class Denominator(Tag):
    """Tags the denominator of a mean loss: a number of entries, or the labels' total weight."""


def mean_loss(losses: Array, count: Array | int | None = None) -> Array:
    """Divides the sum of `losses` by `count`, by default their number.

    A `count` that is an array may be 0, which gives 0.
    """
    if not isinstance(count, Array):
        size = losses.size if count is None else count
        return losses.sum() / mark(jnp.asarray(size, losses.dtype), Denominator())
    count = mark(count, Denominator())
    return losses.sum() / jnp.where(count == 0, 1, count)
