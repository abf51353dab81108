"""Losses with one value per example. Σ runs over the last axis, which is dropped."""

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

_FLOOR = 2.0**-126


def _target(x: Array, target: Array) -> Array:
    """`target`, paired with x entry for entry. Only leading axes, or a lone number, broadcast."""
    as_axis(-1, x.ndim)
    if target.ndim and target.shape[-1] != x.shape[-1]:
        return paired(x, target)
    shape = check_broadcast(x[..., None], target[..., None])
    return paired(x, target) if pairs_up(x, target) and math.prod(shape) != x.size else target


def _chosen(x: Array, index: Array, name: str) -> tuple[Array, Array]:
    """A mask of each example's class along the last axis, and where that class is in range."""
    size = x.shape[as_axis(-1, x.ndim)]
    safe, valid = check_index(broadcast_to(index, x.shape[:-1], "index"), size, name)
    return safe[..., None] == jnp.arange(size), valid


@op(widen=True, checks=True)
def cross_entropy(x: Floats, target: Reals) -> Array:
    """-Σ x * target, for log-probabilities x and probabilities `target`, both (..., classes).

    An x of -inf is harmless where the target is 0, and one above 0 raises. For logits, use
    `softmax_cross_entropy`.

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
        # It may be a one-hot row that the examples share, which only its values can tell.
        is_one_hot = (abs(target).sum(-1) == 1).all()
        x = poison(x, require(is_one_hot, "cross_entropy", complaint))
    check_features(x, target)
    return -weighted(_target(x, target), as_log_probabilities(x, "cross_entropy")).sum(-1)


@op(widen=True)
def pick_neg_log_softmax(x: Floats, index: Index) -> Array:
    """-log_softmax(x)[index]: logits (..., classes) and `index` (...) give (...).

    >>> round(lj.pick_neg_log_softmax([0.0, 0.0], 1).item(), 3)
    0.693
    """
    x = as_logits(x, "pick_neg_log_softmax")
    chosen, valid = _chosen(x, index, "pick_neg_log_softmax")
    return poison(-jnp.where(chosen, log_probabilities(x, (-1,)), 0).sum(-1), valid)


def _hinge(x: Array, index: Array, margin: float, name: str) -> Array:
    chosen, valid = _chosen(x, index, name)
    x = poison(x, valid[..., None])
    score = jnp.where(chosen, x, 0).sum(-1, keepdims=True)
    gaps = positive_part(check_range("margin", margin) + (x - score))
    return jnp.where(chosen & ~jnp.isnan(x), 0, gaps).sum(-1)


@op(widen=True)
def hinge(x: Floats, index: Index, margin: float = 1.0) -> Array:
    """Σ max(0, margin - x[index] + x[j]) over j ≠ index: (..., classes) and (...) give (...).

    >>> lj.hinge([2.0, 1.5, 0.0], 0).item()
    0.5
    """
    return _hinge(x, index, margin, "hinge")


@op(widen=True)
def hinge_dim(x: Floats, index: Index, axis: int = -2, margin: float = 1.0) -> Array:
    """`hinge` with the classes along `axis`, which is dropped.

    >>> lj.hinge_dim([[2.0, 0.0], [1.5, 3.0]], [0, 1]).tolist()
    [0.5, 0.0]
    """
    return _hinge(jnp.moveaxis(x, as_axis(axis, x.ndim), -1), index, margin, "hinge_dim")


@op(widen=True, checks=True)
def sparsemax_loss(x: Floats, support: Numbers) -> Array:
    """½Σ(q - x)² - ½Σ(p - x)², with p = sparsemax(x) and q uniform on `support`.

    x is (..., classes). `support` is a vector of distinct classes, or a mask that broadcasts to x.
    The gradient is p - q.

    >>> lj.sparsemax_loss([0.0, 0.0], [0]).item()
    0.25
    """
    axes = (as_axis(-1, x.ndim),)
    mask, valid = class_set(jnp.asarray(support), x, axes, "sparsemax_loss")
    x = poison(x - peak(x, axes), valid)
    p, q = onto_simplex(x), mask / mask.sum(-1, keepdims=True, dtype=x.dtype)
    # With the squares multiplied out, x² cancels and cannot swamp the rest.
    return ((q * q - p * p) / 2 + weighted(p - q, x)).sum(-1)


@op(widen=True, checks=True)
def binary_log_loss(p: Floats, target: Floats) -> Array:
    """-Σ(target * ln p + (1 - target) * ln(1 - p)), for probabilities p: (..., n) gives (...).

    What goes into a log is floored at 2⁻¹²⁶, and passes no gradient there. A p or a target such as
    -1 or 2 raises.

    >>> round(lj.binary_log_loss([0.5, 1.0], [0, 1]).item(), 3)
    0.693
    """
    target = _target(p, target)
    target = poison(target, require(is_probability(target), "binary_log_loss", NOT_BINARY))
    complaint = "p is not from 0 to 1. For logits, use lj.binary_cross_entropy_with_logits_loss."
    p = mark(p, Scores("binary_log_loss", False))
    p = poison(p, require(is_probability(p), "binary_log_loss", complaint))
    low, high = p < _FLOOR, 1 - p < _FLOOR
    log_yes = jnp.where(low, math.log(_FLOOR), jnp.log(jnp.where(low, 1, p)))
    log_no = jnp.where(high, math.log(_FLOOR), jnp.log1p(-jnp.where(high, 0, p)))
    return -(target * log_yes + (1 - target) * log_no).sum(-1)


@op(widen=True)
def poisson_loss(x: Floats, counts: Numbers) -> Array:
    """Σ(eˣ - counts * x + ln counts!), for log rates x: (..., n) gives (...).

    >>> round(lj.poisson_loss([0.0], [2]).item(), 3)
    1.693
    """
    counts = _target(x, to_array(counts, x.dtype))
    return (jnp.exp(x) - weighted(counts, x) + lax.lgamma(counts + 1)).sum(-1)


@op(widen=True)
def pairwise_rank_loss(x: Floats, y: Floats, margin: float = 1.0) -> Array:
    """Σ max(0, margin - x + y), for scores x that should exceed y: (..., n) gives (...).

    >>> lj.pairwise_rank_loss([[3.0], [1.0]], [[1.0], [1.5]]).tolist()
    [0.0, 1.5]
    """
    axis = as_axis(-1, len(check_features(x, y)))
    return positive_part(check_range("margin", margin) + (y - x)).sum(axis)
