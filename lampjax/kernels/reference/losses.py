"""Elementwise losses, which compare each element with its own target."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from lampjax.core.convert import widened


class ElementwiseLoss(NamedTuple):
    #: The name by which a native implementation recognises the loss.
    name: str
    function: Callable[[Array, Array], Array]
    #: Whether the result is the sum of all the losses.
    is_summed: bool = False


def entry_losses(loss: ElementwiseLoss, x: Array, target: Array) -> Array:
    """The loss of each element, or their sum, in float32 or better. The shapes are equal."""
    losses = loss.function(widened(x), widened(target))
    return losses.sum() if loss.is_summed else losses
