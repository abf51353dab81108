"""The Metric class: sums that add up over batches, and a function of their totals."""

import copy
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.convert import to_array, widened
from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike, unwrap
from lampjax.core.types import NumpyArray, PyTree

Mode: TypeAlias = Literal["min", "max"]
Value: TypeAlias = float | NumpyArray


class Metric:
    """One batch's contribution to a metric of the whole data set.

    A loss returns it in its dict of metrics, in the place of a scalar. The Trainer adds up the
    sums of all batches and calls `finish` once, so the result does not depend on the batch size or
    the mesh. In a loop of your own, add Metrics with `+` outside `jit`, and read the total with
    `value()` or `float`.

    Args:
        sums: A pytree of arrays or numbers, which are added up over the batches.
        finish: A function from the totals to a number or an array. It gets them in the structure of
            `sums`, as 64-bit NumPy arrays.
        mode: Whether the `"min"` or the `"max"` is best, for the `monitor` of `fit`. The default
            leaves that open.

    Examples:
        >>> def rmse(errors):
        ...     sums = (errors @ errors, len(errors))
        ...     return lj.metrics.Metric(sums, lambda s: (s[0] / s[1]) ** 0.5, "min")
        >>> (rmse(np.array([1.0])) + rmse(np.array([7.0]))).value()
        5.0
    """

    #: Whether the arrays of `sums` are joined along their first axis instead of added.
    gathers = False

    def __init__(
        self, sums: PyTree, finish: Callable[[PyTree], Any], mode: Mode | None = None
    ) -> None:
        if not callable(finish):
            raise TypeError(f"a Metric's finish is a function of its sums, but got {finish!r}.")
        if mode not in ("min", "max", None):
            raise ValueError(f"a Metric's mode is 'min', 'max' or None, but got {mode!r}.")
        self.sums = jax.tree.map(lambda x: widened(to_array(x)), unwrap(sums))
        self.finish, self.mode = finish, mode

    def with_sums(self, sums: PyTree) -> "Metric":
        """Copies the metric with other sums. The Trainer calls this as it adds up batches.

        Args:
            sums: A pytree with the structure of this metric's sums.

        Returns:
            A Metric with the same `finish` and `mode`.
        """
        new = copy.copy(self)
        new.sums = sums
        return new

    def __add__(self, other: "Metric") -> "Metric":
        """Combines the metrics of two batches. It runs in NumPy, so call it outside `jit`."""
        if not isinstance(other, Metric):
            return NotImplemented
        join = (lambda a, b: np.concatenate([a, b])) if self.gathers else np.add
        return self.with_sums(jax.tree.map(join, self._on_host(), other._on_host()))

    def _on_host(self) -> PyTree:
        return jax.tree.map(np.asarray if self.gathers else in_64_bits, self.sums)

    def value(self) -> Value:
        """Computes the result from the sums so far. Call it outside `jit`.

        Returns:
            What `finish` gives, as a float or a NumPy array. A mean over no examples is NaN.

        Raises:
            TypeError: If `finish` gives anything but real numbers.
        """
        with np.errstate(divide="ignore", invalid="ignore"):  # A mean of nothing is NaN.
            return as_value(self.finish(self._on_host()), "a metric's result")

    def __float__(self) -> float:
        return float(self.value())

    def __repr__(self) -> str:
        return f"Metric({self.sums})"


def in_64_bits(x: Any) -> NumpyArray:
    x = np.asarray(x)
    return x.astype(np.result_type(x.dtype, np.int64))


def as_value(x: Any, what: str) -> Value:
    """Converts `x` to a float or a 64-bit array, as a History stores it. Errors say `what`."""
    array = np.asarray(x) if not isinstance(x, Metric) else np.asarray(x.value())
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{what} must be a real number, or an array of them, but is {x!r}.")
    return float(array) if array.ndim == 0 else array.astype(np.result_type(array, np.int64))


def _unflatten(rest: tuple[Any, ...], children: Any) -> Metric:
    metric = object.__new__(Metric)
    (metric.sums,), (metric.finish, metric.mode, metric.gathers) = children, rest
    return metric


jax.tree_util.register_pytree_node(
    Metric, lambda m: ((m.sums,), (m.finish, m.mode, m.gathers)), _unflatten
)


def ratio(sums: tuple[Any, Any]) -> Any:
    return sums[0] / sums[1]


def mean(values: TensorLike, mask: TensorLike | None = None) -> Metric:
    """Measures the mean of all the elements of `values`, over all batches.

    Args:
        values: An array of any shape. Booleans count as 0 and 1.
        mask: Booleans in the shape of `values` or of its leading axes, true for the elements that
            count. The others are not read. By default all count.

    Returns:
        A Metric with no `mode`.

    Raises:
        TypeError: If `mask` is not boolean.
        ShapeError: If `mask` does not match the leading axes of `values`.

    Examples:
        >>> float(lj.metrics.mean([1.0, 2.0, np.nan], mask=[True, True, False]))
        1.5
    """
    x = widened(to_array(values))
    x = x if x.dtype.kind in "fc" else x.astype(float)
    if mask is None:
        return Metric((x.sum(), x.size), ratio)
    kept = to_array(mask)
    if kept.dtype != bool:
        raise TypeError(f"mean: mask must be boolean but has dtype {kept.dtype}. Pass mask != 0.")
    if kept.ndim > x.ndim or any(
        n not in (1, m) for n, m in zip(kept.shape, x.shape, strict=False)
    ):
        raise ShapeError(
            f"mean: a mask of shape {kept.shape} does not match the leading axes of the values, of "
            f"shape {x.shape}."
        )
    kept = jnp.broadcast_to(jnp.expand_dims(kept, range(kept.ndim, x.ndim)), x.shape)
    return Metric((jnp.where(kept, x, 0).sum(), kept.sum()), ratio)


def gathered(fn: Callable[..., Any], *arrays: TensorLike, mode: Mode | None = None) -> Metric:
    """Measures any function of all the examples, such as scikit-learn's `roc_auc_score`.

    The rows of every batch are kept in host memory until the metric is read.

    Args:
        fn: A function that returns a number or an array. It is called as `fn(*arrays)`, with NumPy
            arrays that hold the rows of all batches.
        *arrays: This batch's arrays, each with one row for each example.
        mode: Whether the `"min"` or the `"max"` is best, for the `monitor` of `fit`. The default
            leaves that open.

    Returns:
        A Metric whose value is the result of `fn`.

    Raises:
        ShapeError: If one of the arrays is a scalar.

    Examples:
        >>> first = lj.metrics.gathered(np.median, [1.0, 2.0])
        >>> (first + lj.metrics.gathered(np.median, [9.0])).value()
        2.0
    """
    if not callable(fn) or not arrays:
        raise TypeError("gathered takes a function and then its arrays: gathered(fn, y, scores).")
    metric = Metric(tuple(map(to_array, arrays)), lambda rows: fn(*rows), mode)
    if any(x.ndim == 0 for x in metric.sums):
        raise ShapeError("gathered joins rows, but got a scalar. Pass one value for each example.")
    metric.gathers = True
    return metric
