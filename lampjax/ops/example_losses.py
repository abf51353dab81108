"""Losses with one value for each example. Each sums over the last axis."""

import math

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import to_array
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, Numbers, Reals, op
from lampjax.core.shapes import as_axis, broadcast_to, check_broadcast, check_features
from lampjax.core.tracing.marks import mark
from lampjax.kernels.reference.rowwise import log_probabilities, peak
from lampjax.ops.activations import positive_part
from lampjax.ops.checks import (
    Scores,
    as_log_probabilities,
    as_logits,
    check_range,
    is_probability,
    require,
)
from lampjax.ops.probabilities import class_set, onto_simplex
from lampjax.ops.regression import NOT_BINARY, paired, pairs_up, weighted

#: The smallest normal float32. `binary_log_loss` clips probabilities to it before the logarithm.
_MIN_PROBABILITY = 2.0**-126


def _aligned_target(x: Array, target: Array) -> Array:
    """Pairs `target` with `x` entry for entry. Only leading axes or a single number broadcast."""
    as_axis(-1, x.ndim)
    if target.ndim and target.shape[-1] != x.shape[-1]:
        return paired(x, target)
    shape = check_broadcast(x[..., None], target[..., None])
    return paired(x, target) if pairs_up(x, target) and math.prod(shape) != x.size else target


def _class_mask(x: Array, index: Array, name: str) -> tuple[Array, Array]:
    """Returns each example's class as a one-hot mask, and whether its class index is in range."""
    size = x.shape[as_axis(-1, x.ndim)]
    safe, valid = check_index(broadcast_to(index, x.shape[:-1], "index"), size, name)
    return safe[..., None] == jnp.arange(size), valid


@op(widen=True, rounds=False, checks=True)
def cross_entropy(x: Floats, target: Reals) -> Array:
    """Computes `-sum(x * target)` over the last axis, for log-probabilities `x`.

    For logits, use [`lj.softmax_cross_entropy`][lj.softmax_cross_entropy], and for class numbers
    [`lj.nll_loss`][lj.nll_loss].

    Args:
        x: Log-probabilities, of shape `(..., classes)`. A `-inf` is harmless where the target is 0.
        target: Probabilities, of shape `(..., classes)`. Leading axes broadcast.

    Returns:
        One loss for each example, of shape `(...)`.

    Raises:
        ShapeError: If `target` does not fit `x`, for instance because it holds class numbers.
        ValueError: If `x` has a value above 0, which cannot be a log-probability. Plain `jax.jit`
            cannot raise, and gives NaN instead.

    Examples:
        >>> lj.cross_entropy([[-0.5, -np.inf]], [[1.0, 0.0]]).tolist()
        [0.5]
    """
    if jnp.issubdtype(target.dtype, jnp.integer) and target.ndim == x.ndim - 1:
        complaint = (
            "target looks like one label for each example, but must be a probability for each "
            "class. Use lj.nll_loss, or for logits lj.softmax_cross_entropy."
        )
        if target.shape[-1:] != x.shape[-1:]:
            raise ShapeError(complaint)
        # A target of this shape could be class indices (a mistake) or a one-hot row that all
        # examples share. Only the target's values can tell the two apart.
        is_one_hot = (abs(target).sum(-1) == 1).all()
        x = poison(x, require(is_one_hot, "cross_entropy", complaint))
    check_features(x, target)
    return -weighted(_aligned_target(x, target), as_log_probabilities(x, "cross_entropy")).sum(-1)


@op(widen=True, rounds=False)
def pick_neg_log_softmax(x: Floats, index: Index) -> Array:
    """Computes `-log_softmax(x)[index]`, the cross-entropy of each example.

    Args:
        x: Logits, of shape `(..., classes)`.
        index: The correct class of each example, as integers that broadcast to `(...)`.

    Returns:
        One loss for each example, of shape `(...)`.

    Raises:
        IndexError: If a class is out of range. Plain `jax.jit` cannot raise, and gives NaN instead.

    Examples:
        >>> round(lj.pick_neg_log_softmax([0.0, 0.0], 1).item(), 3)
        0.693
    """
    x = as_logits(x, "pick_neg_log_softmax")
    chosen, valid = _class_mask(x, index, "pick_neg_log_softmax")
    return poison(-jnp.where(chosen, log_probabilities(x, (-1,)), 0).sum(-1), valid)


def _hinge(x: Array, index: Array, margin: float, name: str) -> Array:
    chosen, valid = _class_mask(x, index, name)
    x = poison(x, valid[..., None])
    score = jnp.where(chosen, x, 0).sum(-1, keepdims=True)
    gaps = positive_part(check_range("margin", margin) + (x - score))
    return jnp.where(chosen & ~jnp.isnan(x), 0, gaps).sum(-1)


@op(widen=True, rounds=False)
def hinge(x: Floats, index: Index, margin: float = 1.0) -> Array:
    """Computes the multi-class hinge loss of each example.

    It is the sum of `max(0, margin - x[index] + x[j])` over the classes `j` other than `index`.

    Args:
        x: Scores, of shape `(..., classes)`.
        index: The correct class of each example, as integers that broadcast to `(...)`.
        margin: How far the correct class's score should exceed each other score.

    Returns:
        One loss for each example, of shape `(...)`.

    Raises:
        IndexError: If a class is out of range. Plain `jax.jit` cannot raise, and gives NaN instead.

    Examples:
        >>> lj.hinge([2.0, 1.5, 0.0], 0).item()
        0.5
    """
    return _hinge(x, index, margin, "hinge")


@op(widen=True, rounds=False)
def hinge_dim(x: Floats, index: Index, axis: int = -2, margin: float = 1.0) -> Array:
    """Computes the loss of [`lj.hinge`][lj.hinge] with the classes along any axis.

    Args:
        x: Scores, with the classes along `axis`.
        index: The correct classes, as integers that broadcast to the shape of `x` without `axis`.
        axis: The axis of the classes. By default each column of a matrix is one example.
        margin: How far the correct class's score should exceed each other score.

    Returns:
        One loss for each example, with the shape of `x` without `axis`.

    Raises:
        IndexError: If a class is out of range. Plain `jax.jit` cannot raise, and gives NaN instead.

    Examples:
        >>> lj.hinge_dim([[2.0, 0.0], [1.5, 3.0]], [0, 1]).tolist()
        [0.5, 0.0]
    """
    return _hinge(jnp.moveaxis(x, as_axis(axis, x.ndim), -1), index, margin, "hinge_dim")


@op(widen=True, rounds=False, checks=True)
def sparsemax_loss(x: Floats, support: Numbers) -> Array:
    """Computes the loss that goes with [`lj.sparsemax`][lj.sparsemax], for each example.

    It is `(sum((q - x) ** 2) - sum((p - x) ** 2)) / 2` over the last axis, where `p = sparsemax(x)`
    and `q` is uniform on the correct classes. Its gradient is `p - q`.

    Args:
        x: Scores, of shape `(..., classes)`.
        support: The correct classes: a vector of distinct class numbers that all examples share, or
            a boolean mask that broadcasts to `x`.

    Returns:
        One loss for each example, of shape `(...)`.

    Raises:
        IndexError: If a class is out of range. Plain `jax.jit` cannot raise, and gives NaN instead.
        ValueError: If a class is listed twice, or the mask leaves an example with no class.

    Examples:
        >>> lj.sparsemax_loss([0.0, 0.0], [0]).item()
        0.25
    """
    axes = (as_axis(-1, x.ndim),)
    mask, valid = class_set(jnp.asarray(support), x, axes, "sparsemax_loss")
    x = poison(x - peak(x, axes), valid)
    p, q = onto_simplex(x), mask / mask.sum(-1, keepdims=True, dtype=x.dtype)
    # Expanding the squares cancels x ** 2, whose rounding error would swamp the other terms.
    return ((q * q - p * p) / 2 + weighted(p - q, x)).sum(-1)


@op(widen=True, rounds=False, checks=True)
def binary_log_loss(p: Floats, target: Floats) -> Array:
    """Computes `-sum(target * log(p) + (1 - target) * log(1 - p))` over the last axis.

    The argument of each logarithm is raised to at least `2**-126`, and passes no gradient where it
    was. For logits, use
    [`lj.binary_cross_entropy_with_logits_loss`][lj.binary_cross_entropy_with_logits_loss].

    Args:
        p: Probabilities, of shape `(..., n)`. One probability for each example has shape
            `(..., 1)`.
        target: Targets from 0 to 1, one for each entry of `p`. Leading axes broadcast.

    Returns:
        One loss for each example, of shape `(...)`.

    Raises:
        ValueError: If `p` or `target` is clearly outside 0 to 1, such as -1 or 2. Plain `jax.jit`
            cannot raise, and gives NaN instead.

    Examples:
        >>> round(lj.binary_log_loss([0.5, 1.0], [0, 1]).item(), 3)
        0.693
    """
    target = _aligned_target(p, target)
    target = poison(target, require(is_probability(target), "binary_log_loss", NOT_BINARY))
    complaint = "p is not from 0 to 1. For logits, use lj.binary_cross_entropy_with_logits_loss."
    p = mark(p, Scores("binary_log_loss", False))
    p = poison(p, require(is_probability(p), "binary_log_loss", complaint))
    low, high = p < _MIN_PROBABILITY, 1 - p < _MIN_PROBABILITY
    log_yes = jnp.where(low, math.log(_MIN_PROBABILITY), jnp.log(jnp.where(low, 1, p)))
    log_no = jnp.where(high, math.log(_MIN_PROBABILITY), jnp.log1p(-jnp.where(high, 0, p)))
    return -(target * log_yes + (1 - target) * log_no).sum(-1)


@op(widen=True, rounds=False)
def poisson_loss(x: Floats, counts: Numbers) -> Array:
    """Computes the negative log-likelihood of counts under a Poisson distribution.

    It is `sum(exp(x) - counts * x + log(factorial(counts)))` over the last axis.

    Args:
        x: Logarithms of the rates, of shape `(..., n)`. One rate for each example has shape
            `(..., 1)`.
        counts: The observed counts, one for each entry of `x`. Leading axes broadcast.

    Returns:
        One loss for each example, of shape `(...)`.

    Examples:
        >>> round(lj.poisson_loss([0.0], [2]).item(), 3)
        1.693
    """
    counts = _aligned_target(x, to_array(counts, x.dtype))
    return (jnp.exp(x) - weighted(counts, x) + lax.lgamma(counts + 1)).sum(-1)


@op(widen=True, rounds=False)
def pairwise_rank_loss(x: Floats, y: Floats, margin: float = 1.0) -> Array:
    """Computes the ranking loss `sum(max(0, margin - x + y))` over the last axis.

    Args:
        x: The scores that should be higher, of shape `(..., n)`. One score for each example has
            shape `(..., 1)`.
        y: The scores that should be lower, which broadcast with `x`.
        margin: How far `x` should exceed `y`.

    Returns:
        One loss for each example, of shape `(...)`.

    Raises:
        ShapeError: If the shapes do not broadcast, or if one is a column `(N, 1)` and the other a
            vector. Squeeze the column, or write `y[None]` to get all pairs.

    Examples:
        >>> lj.pairwise_rank_loss([[3.0], [1.0]], [[1.0], [1.5]]).tolist()
        [0.0, 1.5]
    """
    axis = as_axis(-1, len(check_features(x, y)))
    return positive_part(check_range("margin", margin) + (y - x)).sum(axis)
