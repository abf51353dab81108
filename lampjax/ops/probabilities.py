"""Ops that turn scores into probabilities. `axis` is one axis, several, or None for all."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import check_index, poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Numbers, op
from lampjax.core.shapes import Axes, along, as_axes, broadcast_to
from lampjax.kernels import scale_rows
from lampjax.kernels.reference.rowwise import (
    RowScaling,
    divisor,
    log_probabilities,
    peak,
    probabilities,
)
from lampjax.ops.checks import as_logits, require


def class_set(classes: Array, x: Array, axes: tuple[int, ...], name: str) -> tuple[Array, Array]:
    """Turns a vector or a mask of classes into a mask with the shape of `x`.

    The second result, to pass to `poison`, is false if the set is empty or has a class that is
    repeated or out of range.
    """
    if classes.dtype == bool:
        mask = broadcast_to(classes, x.shape, "the mask of classes")
        return mask, require(mask.any(axes, keepdims=True), name, "an example has no class.")
    if classes.ndim > 1 or classes.size == 0 or len(axes) != 1:
        raise ShapeError("classes are a non-empty vector for one axis, or else a boolean mask.")
    if not jnp.issubdtype(classes.dtype, jnp.integer):
        raise TypeError(f"classes are integers or a boolean mask, not {classes.dtype}.")
    size = x.shape[axes[0]]
    safe, valid = check_index(classes, size, name, "class")
    counts = jnp.zeros(size, int).at[safe].add(valid.astype(int))
    distinct = require(counts.max() <= 1, name, "a class is listed twice. A mask must be boolean.")
    return jnp.broadcast_to(along(counts > 0, axes[0], x.ndim), x.shape), valid.all() & distinct


@op(widen=True)
def logsumexp(x: Floats, axis: Axes = None, keepdims: bool = False) -> Array:
    """Computes `log(sum(exp(x)))` over the given axes, without overflow.

    If every reduced entry is `-inf`, the result is `-inf` and the gradient is 0.

    Args:
        x: Real numbers of any shape. Integers are converted to floats.
        axis: The axis or axes to reduce. None, the default, reduces all of them.
        keepdims: Whether to keep each reduced axis with length 1.

    Returns:
        A tensor with the shape of `x`, without the reduced axes unless `keepdims` is true.

    Examples:
        >>> lj.logsumexp([1000.0, -np.inf]).item()
        1000.0
    """
    axes = as_axes(axis, x.ndim)
    shift = peak(x, axes)
    total = jnp.exp(x - shift).sum(axes, keepdims=True)
    result = jnp.where(total == 0, -jnp.inf, jnp.log(divisor(total)) + shift)
    return result if keepdims else result.squeeze(axes)


@op
def softmax(x: Floats, axis: Axes = -1) -> Array:
    """Turns logits into probabilities, as `exp(x) / sum(exp(x))`.

    Args:
        x: Logits of any shape. An entry of `-inf` gets a probability of 0.
        axis: The axis or axes over which the probabilities sum to 1. None means all of them.

    Returns:
        Probabilities with the shape of `x`.

    Examples:
        >>> lj.softmax([1000.0, 1000.0, -np.inf]).tolist()
        [0.5, 0.5, 0.0]
    """
    return scale_rows(RowScaling(probabilities, as_axes(axis, x.ndim)), x)


@op(checks=True)
def log_softmax(x: Floats, axis: Axes = -1, *, restrict: Numbers | None = None) -> Array:
    """Turns logits into log-probabilities, as `x - logsumexp(x)`.

    Args:
        x: Logits of any shape.
        axis: The axis or axes of the classes. None means all of them.
        restrict: The classes to normalise over: a vector of distinct class numbers, or a boolean
            mask that broadcasts to `x`. The others give `-inf` and pass no gradient. None means all
            classes.

    Returns:
        Log-probabilities with the shape of `x`.

    Raises:
        IndexError: If a class in `restrict` is out of range. Plain `jax.jit` cannot raise, and
            gives NaN instead.
        ValueError: If `restrict` lists a class twice, or leaves an example with no class.

    Examples:
        >>> lj.log_softmax([1.0, 2.0, 3.0], restrict=[1]).tolist()
        [-inf, 0.0, -inf]
    """
    axes = as_axes(axis, x.ndim)
    x = as_logits(x, "log_softmax")
    if restrict is None:
        return scale_rows(RowScaling(log_probabilities, axes), x)
    mask, valid = class_set(jnp.asarray(restrict), x, axes, "log_softmax")
    result = scale_rows(RowScaling(log_probabilities, axes), jnp.where(mask, x, -jnp.inf))
    return poison(jnp.where(mask, result, -jnp.inf), valid)


def onto_simplex(x: Array) -> Array:
    """Projects `x` onto the nearest probability vector, along the last axis."""
    x = x - peak(x, (-1,))
    descending = -jnp.sort(-lax.stop_gradient(x))
    ranks = jnp.arange(1, x.shape[-1] + 1, dtype=x.dtype)
    threshold = ((descending.cumsum(-1) - 1) / ranks).max(-1, keepdims=True, initial=-jnp.inf)
    # Recompute the threshold from the support, so that the gradient does not go through the sort.
    # A NaN is counted in the support, so that it reaches the result.
    support = ~(x <= threshold) | jnp.isposinf(x)
    count = jnp.maximum(support.sum(-1, keepdims=True), 1).astype(x.dtype)
    threshold = (jnp.where(support, x, 0).sum(-1, keepdims=True) - 1) / count
    return jnp.where(support, x - threshold, 0)


@op(widen=True)
def sparsemax(x: Floats, axis: Axes = -1) -> Array:
    """Turns scores into probabilities of which many are exactly 0.

    The result is `max(x - t, 0)`, with the threshold `t` that makes it sum to 1.

    Args:
        x: Scores of any shape.
        axis: The axis or axes over which the probabilities sum to 1. None means all of them.

    Returns:
        Probabilities with the shape of `x`.

    Examples:
        >>> lj.sparsemax([1.0, 1.5, -2.0]).tolist()
        [0.25, 0.75, 0.0]
    """
    axes = as_axes(axis, x.ndim)
    kept = x.ndim - len(axes)
    last = tuple(range(kept, x.ndim))
    moved = jnp.moveaxis(x, axes, last)
    return jnp.moveaxis(onto_simplex(lax.collapse(moved, kept)).reshape(moved.shape), last, axes)
