"""Losses that compare each entry with its own target, and then take a mean or a sum.

A target has x's shape, apart from axes of length 1. It is reshaped and never broadcast.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import poison
from lampjax.core.convert import widened
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Inexact, op
from lampjax.core.shapes import check_shape
from lampjax.kernels import entry_losses
from lampjax.kernels.reference.losses import ElementwiseLoss
from lampjax.kernels.reference.products import promoted
from lampjax.ops.checks import as_logits, check_range, check_reduction, is_probability, require
from lampjax.ops.elementwise import magnitude, squared_magnitude
from lampjax.ops.means import mean_loss

NOT_BINARY = (
    "a target is not from 0 to 1. For labels of -1 and 1, pass target > 0. To leave some out, "
    "replace them with lj.where and mask their losses."
)


def paired(x: Array, target: Array) -> Array:
    """Reshapes `target` to the shape of `x`, and raises unless they pair up entry for entry."""
    if not pairs_up(x, target):
        raise ShapeError(
            f"a target of shape {target.shape} does not pair up with shape {x.shape}. "
            "They may differ only in axes of length 1."
        )
    return target.reshape(x.shape)


def pairs_up(x: Array, target: Array) -> bool:
    """Whether the two shapes are equal apart from axes of length 1."""
    return [n for n in x.shape if n != 1] == [n for n in target.shape if n != 1]


def weighted(weight: Array, value: Array) -> Array:
    """`weight * value`, except that a weight of 0 times an infinite value gives 0 and not NaN."""
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


def huber(difference: Array, corner: float) -> Array:
    """`d**2 / 2` where `d = abs(difference)` is below `corner`, continued linearly beyond it."""
    distance = magnitude(difference)
    near = distance < corner
    parabola = jnp.square(jnp.where(near, difference, 0)) / 2
    return jnp.where(near, parabola, corner * (distance - corner / 2))


def _binary_cross_entropy(x: Array, target: Array, positive: Array | None = None) -> Array:
    """The loss of each logit. If given, `positive` replaces `target` as the weight of class 1."""
    if_true = weighted(target if positive is None else positive, jax.nn.softplus(-x))
    return if_true + weighted(1 - target, jax.nn.softplus(x))


SQUARED = ElementwiseLoss("squared", lambda x, target: squared_magnitude(x - target))
ABSOLUTE = ElementwiseLoss("absolute", lambda x, target: magnitude(x - target))
SMOOTH = ElementwiseLoss("smooth", lambda x, target: huber(x - target, 1.0))
BINARY = ElementwiseLoss("binary", _binary_cross_entropy)


def reduced(losses: Array, reduction: str) -> Array:
    check_reduction(reduction)
    if reduction == "none":
        return losses
    return mean_loss(losses) if reduction == "mean" else losses.sum()


def _compared(loss: ElementwiseLoss, x: Array, target: Array, reduction: str) -> Array:
    # A kernel makes the sum only for a mean. Any other sum must stay visible to the Trainer, which
    # weights each batch by what the user divides that sum by.
    if reduction == "mean":
        return mean_loss(entry_losses(loss._replace(is_summed=True), x, target), x.size)
    return reduced(entry_losses(loss, x, target), reduction)


@op(widen="later", rounds=False)
def mse_loss(x: Inexact, target: Inexact, reduction: str = "mean") -> Array:
    """Computes the squared error, `abs(x - target) ** 2`, and by default its mean.

    Args:
        x: Real or complex predictions, of any shape.
        target: One target for each entry of `x`. The shapes may differ only in axes of length 1,
            and are never broadcast.
        reduction: `"mean"` or `"sum"` over all entries, or `"none"` for the loss of each entry.

    Returns:
        A scalar, or with `"none"` a tensor with the shape of `x`.

    Raises:
        ShapeError: If `target` does not pair up with `x` entry for entry.

    Examples:
        >>> lj.mse_loss([[1.0], [4.0]], [1.0, 2.0]).item()
        2.0
    """
    return _compared(SQUARED, x, paired(x, target), reduction)


@op(widen="later", rounds=False)
def l1_loss(x: Inexact, target: Inexact, reduction: str = "mean") -> Array:
    """Computes the absolute error, `abs(x - target)`, and by default its mean.

    Args:
        x: Real or complex predictions, of any shape.
        target: One target for each entry of `x`. The shapes may differ only in axes of length 1,
            and are never broadcast.
        reduction: `"mean"` or `"sum"` over all entries, or `"none"` for the loss of each entry.

    Returns:
        A scalar, or with `"none"` a tensor with the shape of `x`.

    Raises:
        ShapeError: If `target` does not pair up with `x` entry for entry.

    Examples:
        >>> lj.l1_loss([1.0, 4.0], [1.0, 2.0]).item()
        1.0
    """
    return _compared(ABSOLUTE, x, paired(x, target), reduction)


@op(widen="later", rounds=False)
def smooth_l1_loss(x: Floats, target: Floats, reduction: str = "mean", beta: float = 1.0) -> Array:
    """Computes an error that is quadratic near 0 and linear beyond, and by default its mean.

    With `d = abs(x - target)`, an entry costs `d**2 / (2 * beta)` if `d < beta`, and `d - beta / 2`
    otherwise.

    Args:
        x: Predictions, of any shape.
        target: One target for each entry of `x`. The shapes may differ only in axes of length 1,
            and are never broadcast.
        reduction: `"mean"` or `"sum"` over all entries, or `"none"` for the loss of each entry.
        beta: The error at which the cost turns from quadratic to linear. 0 gives
            [`lj.l1_loss`][lj.l1_loss].

    Returns:
        A scalar, or with `"none"` a tensor with the shape of `x`.

    Raises:
        ShapeError: If `target` does not pair up with `x` entry for entry.

    Examples:
        >>> lj.smooth_l1_loss([0.5, 3.0], [0.0, 0.0], "none").tolist()
        [0.125, 2.5]
    """
    target, beta = paired(x, target), check_range("beta", beta, 0)
    if not isinstance(beta, Array) and beta == 1:
        return _compared(SMOOTH, x, target, reduction)
    difference = widened(x) - widened(target)
    corner = beta + (beta == 0)
    smooth = huber(difference, corner) / corner
    return reduced(jnp.where(beta == 0, magnitude(difference), smooth), reduction)


@op(widen="later", rounds=False, checks=True)
def binary_cross_entropy_with_logits_loss(
    x: Floats, target: Floats, pos_weights: Floats | None = None, reduction: str = "mean"
) -> Array:
    """Computes the binary cross-entropy of logits, and by default its mean.

    An entry costs `pos_weights * target * softplus(-x) + (1 - target) * softplus(x)`.

    Args:
        x: Logits, of any shape. With several classes, they are the last axis.
        target: One target from 0 to 1 for each entry of `x`. The shapes may differ only in axes of
            length 1, and are never broadcast.
        pos_weights: The weight of positive targets: a number, or one for each class, of shape
            `(classes,)`. It gets no gradient. None means 1.
        reduction: `"mean"` or `"sum"` over all entries, or `"none"` for the loss of each entry.

    Returns:
        A scalar, or with `"none"` a tensor with the shape of `x`.

    Raises:
        ShapeError: If `target` does not pair up with `x` entry for entry.
        ValueError: If a target is clearly outside 0 to 1, such as -1 or 2. Plain `jax.jit` cannot
            raise, and gives NaN instead. With `"none"` the targets are not checked, so that the
            caller can mask their losses.

    Examples:
        >>> round(lj.binary_cross_entropy_with_logits_loss([0.0, 0.0], [1, 0]).item(), 3)
        0.693
    """
    name = "binary_cross_entropy_with_logits_loss"
    x, target = as_logits(x, name), paired(x, target)
    if pos_weights is None:
        x, target = promoted(x, target)
        loss = _compared(BINARY, x, target, reduction)
    else:
        if pos_weights.ndim:
            check_shape(pos_weights.shape, x.shape[-1:], "pos_weights")
        x, target = widened(x), widened(target)
        positive = target * lax.stop_gradient(pos_weights)
        loss = reduced(_binary_cross_entropy(x, target, positive), reduction)
    if reduction == "none":
        return loss
    return poison(loss, require(is_probability(target).all(), name, NOT_BINARY))
