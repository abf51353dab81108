"""Metrics of classifiers, as scikit-learn defines them."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import is_float, to_array, widened
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import at_least
from lampjax.core.storage import TensorLike
from lampjax.core.types import NumpyArray
from lampjax.metrics.metric import Metric, ratio
from lampjax.ops.checks import as_logits
from lampjax.ops.classification import softmax_cross_entropy

Average: TypeAlias = Literal["binary", "macro", "micro", "weighted"] | None
_IGNORED = -100


class _Examples(NamedTuple):
    #: The shape is (examples, classes).
    logits: Array
    labels: Array
    #: For each example, 1 if the metric includes it, and otherwise 0.
    kept: Array
    #: A scalar: 1, or NaN if a label is out of range or a logit is NaN. Integer counts cannot hold
    #: a NaN, so this float is summed alongside them to make the final metric NaN.
    validity: Array

    @property
    def classes(self) -> int:
        return self.logits.shape[1]


def _examples(name: str, logits: TensorLike, labels: TensorLike) -> _Examples:
    """Checks the arguments of the metric `name`, and flattens them to one row for each example."""
    x, y = widened(to_array(logits)), to_array(labels)
    if not is_float(x.dtype):
        raise TypeError(f"{name} takes the logits themselves, but got {x.dtype}. Leave argmax out.")
    if x.shape in (y.shape, (*y.shape, 1)) and (x.ndim < 2 or x.shape[-1] == 1):
        x = jnp.stack([jnp.zeros(x.size, x.dtype), as_logits(x, name).ravel()], -1)
    elif x.ndim == 0 or y.shape != x.shape[:-1]:
        raise ShapeError(
            f"{name}: logits of shape {x.shape} take labels of shape {x.shape[:-1]}, but got "
            f"{y.shape}. For one-hot labels pass their argmax; for binary ones, ravel both."
        )
    x, y = x.reshape(-1, x.shape[-1]), y.ravel()
    # Binary labels are often floats. A fraction becomes -1, so that the range check refuses it.
    if is_float(y.dtype):
        y = jnp.where(y == jnp.round(y), y, -1)
    y = y if y.dtype.kind == "u" else y.astype(int)
    kept = (y != _IGNORED) if y.dtype.kind == "i" else jnp.ones(y.shape, bool)
    y, valid = check_index(jnp.where(kept, y, 0), x.shape[1], name, "label")
    valid &= ~(kept & jnp.isnan(x).any(1))
    return _Examples(x, y, kept.astype(int), poison(jnp.ones(()), valid.all()))


def accuracy(logits: TensorLike, labels: TensorLike, top_k: int = 1) -> Metric:
    """Measures the share of examples whose label is among the `top_k` likeliest classes.

    Args:
        logits: Float scores of shape `(..., classes)`. A binary classifier may instead give one
            logit for each label, as a vector or in the shape `(..., 1)`. It predicts class 1 where
            that logit is above 0.
        labels: The true classes, of shape `(...)`. The label -100 is skipped.
        top_k: How many of the highest logits count as a correct prediction.

    Returns:
        A Metric whose value is from 0 to 1, and whose `mode` is `"max"`.

    Raises:
        ShapeError: If the shapes of `logits` and `labels` do not match.
        TypeError: If `logits` are not floats, as after an `argmax`.
        IndexError: If a label is out of range. Under plain `jax.jit` the metric is NaN instead.

    Examples:
        >>> float(lj.metrics.accuracy([[2.0, 1.0], [2.0, 1.0], [0.0, 1.0]], [0, 1, -100]))
        0.5
    """
    e = _examples("accuracy", logits, labels)
    if at_least("top_k", top_k, 1) == 1:
        right = e.logits.argmax(1) == e.labels
    else:
        own = jnp.take_along_axis(e.logits, e.labels[:, None], 1)
        later = jnp.arange(e.classes)[None] > e.labels[:, None]
        right = ((e.logits > own) | ((e.logits == own) & later)).sum(1) < top_k
    return Metric(((right * e.kept).sum(), e.kept.sum(), e.validity), _share, "max")


def _share(sums: tuple[Any, ...]) -> Any:
    return ratio(sums[:2]) + 0 * sums[2]


def confusion_matrix(logits: TensorLike, labels: TensorLike) -> Metric:
    """Counts how often each label was predicted as each class.

    Args:
        logits: Float scores of shape `(..., classes)`. A binary classifier may instead give one
            logit for each label, as a vector or in the shape `(..., 1)`. It predicts class 1 where
            that logit is above 0.
        labels: The true classes, of shape `(...)`. The label -100 is skipped.

    Returns:
        A Metric whose value is an array of shape `(classes, classes)`, with a row for each label
        and a column for each prediction.

    Raises:
        ShapeError: If the shapes of `logits` and `labels` do not match.
        TypeError: If `logits` are not floats, as after an `argmax`.
        IndexError: If a label is out of range. Under plain `jax.jit` the metric is NaN instead.

    Examples:
        >>> lj.metrics.confusion_matrix([[2.0, 1.0], [2.0, 1.0]], [0, 1]).value().tolist()
        [[1, 0], [1, 0]]
    """
    e = _examples("confusion_matrix", logits, labels)
    counts = jnp.zeros((e.classes, e.classes), int).at[e.labels, e.logits.argmax(1)].add(e.kept)
    return Metric((counts, e.validity), _counts)


def _counts(sums: tuple[Any, Any]) -> Any:
    return sums[0] * np.nan if np.isnan(sums[1]) else sums[0]


def precision(logits: TensorLike, labels: TensorLike, average: Average = "binary") -> Metric:
    """Measures the share of the examples predicted as a class that truly belong to it.

    A class that is never predicted has a precision of 0.

    Args:
        logits: Float scores of shape `(..., classes)`. A binary classifier may instead give one
            logit for each label, as a vector or in the shape `(..., 1)`. It predicts class 1 where
            that logit is above 0.
        labels: The true classes, of shape `(...)`. The label -100 is skipped.
        average: How to combine the classes, as in scikit-learn. `"binary"` gives the score of class
            1 out of two. `"macro"` is the mean over the classes that occur as a label or a
            prediction, `"weighted"` weighs each class by its number of labels, and `"micro"` pools
            all examples. None gives an array with the score of each class.

    Returns:
        A Metric whose value is from 0 to 1, and whose `mode` is `"max"`.

    Raises:
        ShapeError: If the shapes of `logits` and `labels` do not match.
        TypeError: If `logits` are not floats, as after an `argmax`.
        IndexError: If a label is out of range. Under plain `jax.jit` the metric is NaN instead.
        ValueError: If `average` is unknown, or is `"binary"` for other than two classes.

    Examples:
        >>> float(lj.metrics.precision([3.0, 1.0, -2.0, -1.0], [1, 0, 0, 0]))
        0.5
    """
    return _by_class("precision", logits, labels, average)


def recall(logits: TensorLike, labels: TensorLike, average: Average = "binary") -> Metric:
    """Measures the share of the examples of a class that are predicted as that class.

    A class that has no examples has a recall of 0.

    Args:
        logits: Float scores of shape `(..., classes)`. A binary classifier may instead give one
            logit for each label, as a vector or in the shape `(..., 1)`. It predicts class 1 where
            that logit is above 0.
        labels: The true classes, of shape `(...)`. The label -100 is skipped.
        average: How to combine the classes, as in scikit-learn. `"binary"` gives the score of class
            1 out of two. `"macro"` is the mean over the classes that occur as a label or a
            prediction, `"weighted"` weighs each class by its number of labels, and `"micro"` pools
            all examples. None gives an array with the score of each class.

    Returns:
        A Metric whose value is from 0 to 1, and whose `mode` is `"max"`.

    Raises:
        ShapeError: If the shapes of `logits` and `labels` do not match.
        TypeError: If `logits` are not floats, as after an `argmax`.
        IndexError: If a label is out of range. Under plain `jax.jit` the metric is NaN instead.
        ValueError: If `average` is unknown, or is `"binary"` for other than two classes.

    Examples:
        >>> float(lj.metrics.recall([3.0, 1.0, -2.0, -1.0], [1, 0, 0, 0]))
        1.0
    """
    return _by_class("recall", logits, labels, average)


def f1(logits: TensorLike, labels: TensorLike, average: Average = "binary") -> Metric:
    """Measures the F1 score, which is the harmonic mean of precision and recall.

    A class for which that mean is undefined has a score of 0.

    Args:
        logits: Float scores of shape `(..., classes)`. A binary classifier may instead give one
            logit for each label, as a vector or in the shape `(..., 1)`. It predicts class 1 where
            that logit is above 0.
        labels: The true classes, of shape `(...)`. The label -100 is skipped.
        average: How to combine the classes, as in scikit-learn. `"binary"` gives the score of class
            1 out of two. `"macro"` is the mean over the classes that occur as a label or a
            prediction, `"weighted"` weighs each class by its number of labels, and `"micro"` pools
            all examples. None gives an array with the score of each class.

    Returns:
        A Metric whose value is from 0 to 1, and whose `mode` is `"max"`.

    Raises:
        ShapeError: If the shapes of `logits` and `labels` do not match.
        TypeError: If `logits` are not floats, as after an `argmax`.
        IndexError: If a label is out of range. Under plain `jax.jit` the metric is NaN instead.
        ValueError: If `average` is unknown, or is `"binary"` for other than two classes.

    Examples:
        >>> float(lj.metrics.f1([3.0, 1.0, -2.0, -1.0], [1, 0, 1, 0]))
        0.5
    """
    return _by_class("f1", logits, labels, average)


def _by_class(name: str, logits: TensorLike, labels: TensorLike, average: Average) -> Metric:
    e = _examples(name, logits, labels)
    choices = ("macro", "micro", "weighted", None) + ("binary",) * (e.classes == 2)
    if average not in choices:
        raise ValueError(
            f"{name}: for {e.classes} classes, pass average= one of {choices}, not {average!r}."
        )
    predicted, zeros = e.logits.argmax(1), jnp.zeros(e.classes, int)
    right = zeros.at[e.labels].add(e.kept * (predicted == e.labels))
    sums = right, zeros.at[predicted].add(e.kept), zeros.at[e.labels].add(e.kept), e.validity
    return Metric(sums, _finisher(name, average), "max")


@functools.cache  # Batches must share one function, as it is in a Metric's pytree structure.
def _finisher(name: str, average: Average) -> Callable[..., Any]:
    def finish(sums: tuple[NumpyArray, ...]) -> Any:
        right, predicted, labelled, validity = sums
        whole = {"precision": predicted, "recall": labelled, "f1": (predicted + labelled) / 2}[name]
        scores = np.where(whole > 0, right / whole, 0) + 0 * validity
        if average in (None, "binary"):
            return scores[1] if average else scores
        weights = {"macro": predicted + labelled > 0, "micro": whole, "weighted": labelled}[average]
        return (scores * weights).sum() / weights.sum()

    return finish


def perplexity(logits: TensorLike, labels: TensorLike) -> Metric:
    """Measures the perplexity, which is e to the power of the mean cross-entropy of all the labels.

    Args:
        logits: Float scores of shape `(..., classes)`. A binary classifier may instead give one
            logit for each label, as a vector or in the shape `(..., 1)`. It predicts class 1 where
            that logit is above 0.
        labels: The true classes, of shape `(...)`. The label -100 is skipped.

    Returns:
        A Metric whose value is at least 1, and whose `mode` is `"min"`.

    Raises:
        ShapeError: If the shapes of `logits` and `labels` do not match.
        TypeError: If `logits` are not floats, as after an `argmax`.
        IndexError: If a label is out of range. Under plain `jax.jit` the metric is NaN instead.

    Examples:
        >>> round(float(lj.metrics.perplexity(np.zeros((3, 8)), [5, 2, -100])), 4)
        8.0
    """
    e = _examples("perplexity", logits, labels)
    labels = jnp.where(e.kept == 1, e.labels, _IGNORED)
    total = softmax_cross_entropy(e.logits, labels, reduction="sum") * e.validity
    return Metric((total, e.kept.sum()), _exponential, "min")


def _exponential(sums: tuple[Any, Any]) -> Any:
    with np.errstate(over="ignore"):
        return np.exp(ratio(sums))
