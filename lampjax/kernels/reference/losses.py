"""Losses that compare each entry with its own target."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from lampjax.core.convert import widened


class Comparison(NamedTuple):
    #: By which an entry knows it.
    name: str
    function: Callable[[Array, Array], Array]


def entry_losses(comparison: Comparison, x: Array, target: Array) -> Array:
    """For arrays of one shape. The result is in float32 or better."""
    return comparison.function(widened(x), widened(target))
