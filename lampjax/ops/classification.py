"""Losses over classes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import is_float, to_operand, widened
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, op
from lampjax.core.storage import TensorLike
from lampjax.kernels import cross_entropies, linear_cross_entropies
from lampjax.kernels.reference.cross_entropy import OutputLayer, picked
from lampjax.kernels.reference.products import promoted
from lampjax.kernels.reference.rowwise import log_probabilities
from lampjax.ops.checks import (
    as_log_probabilities,
    as_logits,
    check_range,
    check_reduction,
    check_soft_cap,
    require,
)
from lampjax.ops.means import mean_loss
from lampjax.ops.regression import weighted

if TYPE_CHECKING:
    from lampjax.variable import Variable


@op(widen=True, rounds=False)
def nll_loss(
    x: Floats,
    labels: Index,
    weights: Floats | None = None,
    reduction: str = "mean",
    ignore: int = -100,
) -> Array:
    """Computes the negative log-likelihood, `-weights[y] * x[y]` for each label `y`.

    For logits, use [`lj.softmax_cross_entropy`][lj.softmax_cross_entropy].

    Args:
        x: Log-probabilities, of shape `(..., classes)`.
        labels: Class numbers, of shape `(...)`.
        weights: A weight for each class, of shape `(classes,)`, which gets no gradient. None weighs
            every class by 1.
        reduction: `"mean"`, `"sum"`, or `"none"` for the loss of each label. The mean divides by
            the total weight of the labels that are not ignored, and is 0 if all are ignored.
        ignore: A label that costs nothing, such as the one for padding.

    Returns:
        A scalar, or with `"none"` a tensor with the shape of `labels`.

    Raises:
        ShapeError: If `labels` does not have the shape of `x` without its last axis.
        IndexError: If a label is out of range. Plain `jax.jit` cannot raise, and gives NaN instead.
        ValueError: If `x` has a value above 0, which cannot be a log-probability.

    Examples:
        >>> float(lj.nll_loss([[-1.0, -2.0], [-3.0, -4.0], [-5.0, -6.0]], [0, 1, -100]))
        2.5
    """

    def losses(labels: Array, kept: Array, weights: Array | None) -> Array:
        each = picked(as_log_probabilities(x, "nll_loss", kept), labels)
        return _weighted(jnp.where(kept, -each, 0), labels, weights)

    return _classification_loss("nll_loss", losses, x, labels, weights, ignore, reduction)


def softmax_cross_entropy(
    logits: TensorLike,
    labels: TensorLike,
    *,
    weights: TensorLike | None = None,
    ignore: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> "Variable":
    """Computes the cross-entropy of logits, `-log_softmax(logits)[y]` for each label `y`.

    Args:
        logits: Unnormalised scores, of shape `(..., classes)`.
        labels: Class numbers, of shape `(...)`. Floats with the shape of `logits` are soft labels:
            each row sums to 1, or to 0 if it is to be ignored.
        weights: A weight for each class, of shape `(classes,)`, which gets no gradient. None weighs
            every class by 1.
        ignore: A class number that costs nothing, such as the one for padding.
        label_smoothing: The share of each target, from 0 to 1, that is spread evenly over all
            classes.
        reduction: `"mean"`, `"sum"`, or `"none"` for the loss of each example. The mean divides by
            the total weight of the labels that are not ignored, and is 0 if all are ignored.

    Returns:
        A scalar, or with `"none"` a tensor of shape `(...)`.

    Raises:
        ShapeError: If `labels` does not have one class number or one row for each row of `logits`.
        IndexError: If a label is out of range. Plain `jax.jit` cannot raise, and gives NaN instead.
        ValueError: If a row of soft labels is not a probability distribution.

    Examples:
        >>> round(float(lj.softmax_cross_entropy([[0.0, 0.0], [9.0, 1.0]], [1, -100])), 4)
        0.6931
    """
    if _are_soft(logits, labels):
        return _with_soft_labels(logits, labels, weights, label_smoothing, reduction)
    return _with_class_labels(logits, labels, weights, ignore, label_smoothing, reduction)


def _are_soft(logits: TensorLike, labels: TensorLike) -> bool:
    """Whether `labels` are soft labels, which are floats with the shape of `logits`."""
    try:
        given = to_operand(labels)
        return is_float(jnp.result_type(given)) and jnp.shape(given) == jnp.shape(
            to_operand(logits)
        )
    except (TypeError, ValueError):  # The op will raise the same error, with its name added.
        return False


@op(name="softmax_cross_entropy")
def _with_class_labels(
    logits: Floats,
    labels: Index,
    weights: Floats | None,
    ignore: int,
    label_smoothing: float,
    reduction: str,
) -> Array:
    name, traced = "softmax_cross_entropy", isinstance(label_smoothing, Array)
    if not traced:
        check_range("label_smoothing", label_smoothing, 0, 1)
    logits = as_logits(logits, name)  # The kernel widens them as it reads them.
    weights = None if weights is None else widened(weights)

    def losses(labels: Array, kept: Array, weights: Array | None) -> Array:
        unsmoothed = cross_entropies(None, logits, labels, kept)
        if not traced and label_smoothing == 0:
            return _weighted(unsmoothed, labels, weights)
        read = jnp.where(kept[..., None], widened(logits), 0)
        # The cross-entropy of any class is that of the label, plus the gap between their logits.
        by_class = unsmoothed[..., None] + (picked(read, labels)[..., None] - read)
        spread = (by_class if weights is None else by_class * weights).mean(-1)
        return (1 - label_smoothing) * _weighted(
            unsmoothed, labels, weights
        ) + label_smoothing * spread

    return _classification_loss(name, losses, logits, labels, weights, ignore, reduction)


@op(widen=True, rounds=False, checks=True, name="softmax_cross_entropy")
def _with_soft_labels(
    logits: Floats, labels: Floats, weights: Floats | None, label_smoothing: float, reduction: str
) -> Array:
    name, weights = "softmax_cross_entropy", _class_weights(logits, weights)
    if logits.shape[-1:] <= (1,):
        raise ShapeError("one logit has no softmax. Use binary_cross_entropy_with_logits_loss.")
    total = labels.sum(-1)
    kept = total != 0
    is_bad = (labels < -1e-3).any(-1) | _is_unnormalized(total)
    valid = require(~is_bad, name, "soft labels must be probabilities that sum to 1 in each row.")
    share = check_range("label_smoothing", label_smoothing, 0, 1)
    target = (1 - share) * labels + share * total[..., None] / logits.shape[-1]
    scores = log_probabilities(jnp.where(kept[..., None], as_logits(logits, name), 0), (-1,))
    each = -weighted(target if weights is None else target * weights, scores).sum(-1)
    count = kept if weights is None else lax.stop_gradient(labels) @ weights
    return _reduced(poison(each, valid), count, reduction)


@op
def linear_cross_entropy(
    x: Floats,
    weight: Floats,
    labels: Index,
    bias: Floats | None = None,
    *,
    transposed: bool = False,
    soft_cap: float | None = None,
    ignore: int = -100,
    reduction: str = "mean",
) -> Array:
    """Computes `softmax_cross_entropy(linear(x, weight, bias), labels)` in little memory.

    The logits are never all held at once, which matters with a large vocabulary. The exception is a
    GPU, which holds them in the dtype of `x` if they take up to 2 GB.

    Args:
        x: Features, of shape `(..., in)`.
        weight: The output layer's matrix, of shape `(in, classes)`.
        labels: Class numbers, of shape `(...)`.
        bias: The output layer's bias, of shape `(classes,)`, or None for no bias.
        transposed: Whether `weight` has shape `(classes, in)` instead, as an embedding table does.
        soft_cap: With a number `c`, each logit `z` becomes `c * tanh(z / c)`.
        ignore: A label that costs nothing, such as the one for padding.
        reduction: `"mean"` or `"sum"` over the labels that are not ignored, or `"none"` for the
            loss of each label. The mean is 0 if all are ignored.

    Returns:
        A scalar, or with `"none"` a tensor with the shape of `labels`. It is float32 or wider.

    Raises:
        ShapeError: If the shapes do not fit together.
        IndexError: If a label is out of range. Plain `jax.jit` cannot raise, and gives NaN instead.

    Examples:
        >>> round(float(lj.linear_cross_entropy([[1.0, 2.0]], np.ones((2, 4)), [3])), 4)
        1.3863
    """
    if weight.ndim != 2 or x.shape[-1:] != (weight.shape[transposed],):
        shape = "(classes, in)" if transposed else "(in, classes)"
        raise ShapeError(f"x must be (..., in) and weight {shape}.")
    classes = weight.shape[not transposed]
    if bias is not None and bias.shape != (classes,):
        raise ShapeError(f"bias must be ({classes},), one entry for each class.")
    layer = OutputLayer(transposed, check_soft_cap(soft_cap))

    def losses(labels: Array, kept: Array, _: Array | None) -> Array:
        rows = jnp.where(kept[..., None], x, 0).reshape(labels.size, x.shape[-1])
        each = linear_cross_entropies(layer, *promoted(rows, weight), bias, labels.ravel())
        return jnp.where(kept, each.reshape(labels.shape), 0)

    logits = ShapeDtypeStruct((*x.shape[:-1], classes), x.dtype)
    name = "linear_cross_entropy"
    return _classification_loss(name, losses, logits, labels, None, ignore, reduction)


def _is_unnormalized(total: Array) -> Array:
    """Whether each row's sum of probabilities is neither close to 1 nor 0, which means padding."""
    return (total != 0) & (jnp.abs(total - 1) > 0.02)


def _class_weights(x: Array | ShapeDtypeStruct, weights: Array | None) -> Array | None:
    if weights is not None and weights.shape != x.shape[-1:]:
        raise ShapeError(f"weights must be {x.shape[-1:]}, one entry for each class.")
    return lax.stop_gradient(weights)


def _reduced(losses: Array, counts: Array, reduction: str) -> Array:
    check_reduction(reduction)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else mean_loss(losses, counts.sum(dtype=losses.dtype))


def _weighted(losses: Array, labels: Array, weights: Array | None) -> Array:
    return losses if weights is None else losses * weights[labels]


def _classification_loss(
    name: str,
    losses: Callable[[Array, Array, Array | None], Array],
    x: Array | ShapeDtypeStruct,
    labels: Array,
    weights: Array | None,
    ignore: int,
    reduction: str,
) -> Array:
    """Checks the labels and the class weights, and then computes and reduces the losses.

    `losses` is called with the labels, all made valid; a mask of the labels that are not ignored;
    and the class weights.
    """
    if x.ndim == 0 or labels.shape != x.shape[:-1]:
        raise ShapeError(
            f"labels must have shape {x.shape[:-1]}: one class number for each row of scores, "
            "whose classes are on the last axis."
        )
    weights = _class_weights(x, weights)
    limits = jnp.iinfo(labels.dtype)
    if isinstance(ignore, Array) or limits.min <= ignore <= limits.max:
        kept = labels != ignore
    else:  # `ignore` does not fit the labels' dtype, and would wrap round to a real class.
        kept = jnp.ones(labels.shape, bool)
    labels, valid = check_index(jnp.where(kept, labels, 0), x.shape[-1], name, "label")
    each = poison(losses(labels, kept, weights), valid)
    return _reduced(each, _weighted(kept, labels, weights), reduction)


@op(widen=True, rounds=False, checks=True)
def kl_divergence(
    x: Floats, target: Floats, reduction: str = "mean", *, log_target: bool = False
) -> Array:
    """Computes the Kullback-Leibler divergence, `sum(target * (log(target) - x))`, of each row.

    Args:
        x: Predicted log-probabilities, of shape `(..., classes)`.
        target: Probabilities with the shape of `x`. Each row sums to 1, or to 0 if it is padding.
        reduction: `"mean"` or `"sum"` over all the rows, or `"none"` for the divergence of each.
        log_target: Whether `target` holds log-probabilities instead.

    Returns:
        A scalar, or with `"none"` a tensor of shape `(...)`.

    Raises:
        ShapeError: If the shapes of `x` and `target` differ.
        ValueError: If `x` has a value above 0, or a row of `target` is not a probability
            distribution. Plain `jax.jit` cannot raise, and gives NaN instead.

    Examples:
        >>> round(lj.kl_divergence(np.log([[0.5, 0.5]]), [[1.0, 0.0]]).item(), 4)
        0.6931
    """
    name = "kl_divergence"
    if x.shape != target.shape or not x.ndim:
        raise ShapeError("x and target must both be (..., classes).")
    probabilities = jnp.exp(target) if log_target else target
    is_zero = probabilities == 0
    is_bad = _is_unnormalized(probabilities.sum(-1))
    is_bad = is_bad if log_target else is_bad | (probabilities.min(-1, initial=0) < 0)
    valid = require(~is_bad, name, "target must sum to 1 in each row. For logs, pass log_target.")
    logs = jnp.where(is_zero, 0, target if log_target else jnp.log(target + is_zero))
    each = weighted(probabilities, logs - as_log_probabilities(x, name)).sum(-1)
    return _reduced(poison(each, valid), jnp.asarray(each.size, each.dtype), reduction)
