"""Losses over classes, with integer labels."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import check_index, poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, op
from lampjax.kernels import cross_entropies
from lampjax.kernels.reference.cross_entropy import picked
from lampjax.ops.checks import check_reduction
from lampjax.ops.means import mean_loss


@op(widen=True)
def nll_loss(
    x: Floats,
    labels: Index,
    weights: Floats | None = None,
    reduction: str = "mean",
    ignore: int = -100,
) -> Array:
    """-weights[y] * x[y] for each label y, where x (..., classes) holds log-probabilities.

    A label equal to `ignore` costs 0. `reduction` is "sum", "none" or "mean", which divides by the
    total weight of the labels kept, and is 0 if there are none. `weights` gets no gradient.

    >>> float(lj.nll_loss([[-1.0, -2.0], [-3.0, -4.0], [-5.0, -6.0]], [0, 1, -100]))
    2.5
    """

    def losses(labels: Array, kept: Array, weights: Array | None) -> Array:
        return _weighted(jnp.where(kept, -picked(x, labels), 0), labels, weights)

    return _classification_loss("nll_loss", losses, x, labels, weights, ignore, reduction)


@op(widen=True)
def softmax_cross_entropy(
    logits: Floats,
    labels: Index,
    *,
    weights: Floats | None = None,
    ignore: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """-log_softmax(logits)[y] for each label y, with logits (..., classes) and labels (...).

    `weights`, `ignore` and `reduction` are as in `nll_loss`. `label_smoothing` moves that share of
    the target from the label to all classes evenly.

    >>> round(float(lj.softmax_cross_entropy([[0.0, 0.0], [9.0, 1.0]], [1, -100])), 4)
    0.6931
    """
    traced = isinstance(label_smoothing, Array)
    if not traced and not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but got {label_smoothing}.")

    def losses(labels: Array, kept: Array, weights: Array | None) -> Array:
        sharp = cross_entropies(None, logits, labels, kept)
        if not traced and label_smoothing == 0:
            return _weighted(sharp, labels, weights)
        read = jnp.where(kept[..., None], logits, 0)
        # A class's own cross-entropy is the label's, plus the gap between their logits.
        every = sharp[..., None] + (picked(read, labels)[..., None] - read)
        spread = (every if weights is None else every * weights).mean(-1)
        return (1 - label_smoothing) * _weighted(sharp, labels, weights) + label_smoothing * spread

    name = "softmax_cross_entropy"
    return _classification_loss(name, losses, logits, labels, weights, ignore, reduction)


def _weighted(losses: Array, labels: Array, weights: Array | None) -> Array:
    return losses if weights is None else losses * weights[labels]


def _classification_loss(
    name: str,
    losses: Callable[[Array, Array, Array | None], Array],
    x: Array,
    labels: Array,
    weights: Array | None,
    ignore: int,
    reduction: str,
) -> Array:
    """Checks the arguments, and reduces `losses(labels in range, which are kept, weights)`."""
    check_reduction(reduction)
    if x.ndim == 0 or labels.shape != x.shape[:-1]:
        raise ShapeError(
            f"labels must have shape {x.shape[:-1]}: one class number for each row of scores, "
            "whose classes are on the last axis."
        )
    if weights is not None:
        if weights.shape != x.shape[-1:]:
            raise ShapeError(f"weights must be ({x.shape[-1]},), one entry for each class.")
        weights = lax.stop_gradient(weights)
    limits = jnp.iinfo(labels.dtype)
    if isinstance(ignore, Array) or limits.min <= ignore <= limits.max:
        kept = labels != ignore
    else:  # The comparison would wrap `ignore` round to a real class.
        kept = jnp.ones(labels.shape, bool)
    labels, valid = check_index(jnp.where(kept, labels, 0), x.shape[-1], name, "label")
    each = poison(losses(labels, kept, weights), valid)
    if reduction == "none":
        return each
    if reduction == "sum":
        return each.sum()
    return mean_loss(each, _weighted(kept.astype(each.dtype), labels, weights).sum())
