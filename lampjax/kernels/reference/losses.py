"""Elementwise losses, which compare each element with its own target."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from lampjax.core.convert import widened


class ElementwiseLoss(NamedTuple):
    #: The name by which a native implementation recognises the loss.
    name: str
    function: Callable[[Array, Array], Array]


def entry_losses(loss: ElementwiseLoss, x: Array, target: Array) -> Array:
    """The loss of each element, in float32 or better. The two arrays have the same shape."""
    return loss.function(widened(x), widened(target))
