"""The mean that ends a loss. Its denominator is marked, so that the Trainer can weigh batches."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from lampjax.core.tracing.marks import Tag, mark


@dataclasses.dataclass(frozen=True)
class Denominator(Tag):
    """Marks what a loss is a mean over: a number of elements, or the total weight of labels."""


def mean_loss(losses: Array, count: Array | None = None) -> Array:
    """The sum of `losses` over `count`, by default their number. A `count` of 0 gives 0."""
    if count is None:
        return losses.sum() / mark(jnp.asarray(losses.size, losses.dtype), Denominator())
    count = mark(count, Denominator())
    return losses.sum() / jnp.where(count == 0, 1, count)
