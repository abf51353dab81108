"""Metrics of classifiers, as scikit-learn defines them. All skip the label -100.

`logits` are (..., classes) for labels (...). One logit for each label, or (..., 1), is a binary
classifier's, which says 1 where it is above zero.
"""

import functools
from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import is_float, to_array, widened
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import at_least
from lampjax.core.storage import TensorLike
from lampjax.metrics.metric import Metric, ratio
from lampjax.ops.checks import as_logits
from lampjax.ops.classification import softmax_cross_entropy

Average: TypeAlias = Literal["binary", "macro", "micro", "weighted"] | None
_IGNORED = -100


class _Examples(NamedTuple):
    #: (examples, classes).
    logits: Array
    labels: Array
    #: 1 for an example that counts, and otherwise 0.
    kept: Array
    #: 1, or NaN if a label is out of range or a logit is NaN.
    sound: Array

    @property
    def classes(self) -> int:
        return self.logits.shape[1]


def _examples(name: str, logits: TensorLike, labels: TensorLike) -> _Examples:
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
    if is_float(y.dtype):  # Binary targets often are. A fraction is no class.
        y = jnp.where(y == jnp.round(y), y, -1)
    y = y if y.dtype.kind == "u" else y.astype(int)
    kept = (y != _IGNORED) if y.dtype.kind == "i" else jnp.ones(y.shape, bool)
    y, valid = check_index(jnp.where(kept, y, 0), x.shape[1], name, "label")
    valid &= ~(kept & jnp.isnan(x).any(1))
    return _Examples(x, y, kept.astype(int), poison(jnp.ones(()), valid.all()))


def accuracy(logits: TensorLike, labels: TensorLike, top_k: int = 1) -> Metric:
    """The share of labels that are among the `top_k` likeliest classes.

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
    return Metric(((right * e.kept).sum(), e.kept.sum(), e.sound), _share, "max")


def _share(sums: tuple[Any, ...]) -> Any:
    return ratio(sums[:2]) + 0 * sums[2]


def confusion_matrix(logits: TensorLike, labels: TensorLike) -> Metric:
    """How often each label (a row) met each prediction (a column).

    >>> lj.metrics.confusion_matrix([[2.0, 1.0], [2.0, 1.0]], [0, 1]).value().tolist()
    [[1, 0], [1, 0]]
    """
    e = _examples("confusion_matrix", logits, labels)
    counts = jnp.zeros((e.classes, e.classes), int).at[e.labels, e.logits.argmax(1)].add(e.kept)
    return Metric((counts, e.sound), _counts)


def _counts(sums: tuple[Any, Any]) -> Any:
    return sums[0] * np.nan if np.isnan(sums[1]) else sums[0]


def precision(logits: TensorLike, labels: TensorLike, average: Average = "binary") -> Metric:
    """Of the examples predicted as a class, the share that belong to it. See `f1`."""
    return _by_class("precision", logits, labels, average)


def recall(logits: TensorLike, labels: TensorLike, average: Average = "binary") -> Metric:
    """Of the examples that belong to a class, the share predicted as it. See `f1`."""
    return _by_class("recall", logits, labels, average)


def f1(logits: TensorLike, labels: TensorLike, average: Average = "binary") -> Metric:
    """The harmonic mean of precision and recall, which is 0 where that is undefined.

    "binary" gives that of class 1 out of two. "macro" is the mean over the classes that occur as a
    label or a prediction, "weighted" weighs them by their labels, and "micro" pools all examples.
    None gives an array with every class's.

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
    sums = right, zeros.at[predicted].add(e.kept), zeros.at[e.labels].add(e.kept), e.sound
    return Metric(sums, _finisher(name, average), "max")


@functools.cache  # So that two batches' metrics have one tree structure.
def _finisher(name: str, average: Average) -> Any:
    def finish(sums: tuple[npt.NDArray[Any], ...]) -> Any:
        right, predicted, labelled, sound = sums
        whole = {"precision": predicted, "recall": labelled, "f1": (predicted + labelled) / 2}[name]
        scores = np.where(whole > 0, right / whole, 0) + 0 * sound
        if average in (None, "binary"):
            return scores[1] if average else scores
        weights = {"macro": predicted + labelled > 0, "micro": whole, "weighted": labelled}[average]
        return (scores * weights).sum() / weights.sum()

    return finish


def perplexity(logits: TensorLike, labels: TensorLike) -> Metric:
    """e to the power of the mean cross-entropy of all the labels.

    >>> round(float(lj.metrics.perplexity(np.zeros((3, 8)), [5, 2, -100])), 4)
    8.0
    """
    e = _examples("perplexity", logits, labels)
    labels = jnp.where(e.kept == 1, e.labels, _IGNORED)
    total = softmax_cross_entropy(e.logits, labels, reduction="sum") * e.sound
    return Metric((total, e.kept.sum()), _exponential, "min")


def _exponential(sums: tuple[Any, Any]) -> Any:
    with np.errstate(over="ignore"):
        return np.exp(ratio(sums))
