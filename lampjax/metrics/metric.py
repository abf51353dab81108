"""A metric: sums that add up over batches, and a function that finishes them."""

import copy
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from lampjax.core.convert import to_array, widened
from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike, unwrap

Mode: TypeAlias = Literal["min", "max"]
Value: TypeAlias = float | npt.NDArray[Any]


class Metric:
    """What one batch adds to a metric. A loss returns it in its dict, in place of a scalar.

    `sums` is a pytree of arrays, which are added up over the batches. `finish` gets the totals, as
    NumPy arrays of 64 bits, and gives a number or an array. `mode` says whether "min" or "max" is
    best, for `monitor`.

    >>> rmse = lambda x: lj.metrics.Metric((x @ x, len(x)), lambda s: (s[0] / s[1]) ** 0.5, "min")
    >>> (rmse(np.array([1.0])) + rmse(np.array([7.0]))).value()
    5.0
    """

    #: Whether the arrays of `sums` are joined along their first axis instead of added.
    gathers = False

    def __init__(self, sums: Any, finish: Callable[[Any], Any], mode: Mode | None = None) -> None:
        if not callable(finish):
            raise TypeError(f"a Metric's finish is a function of its sums, but got {finish!r}.")
        if mode not in ("min", "max", None):
            raise ValueError(f"a Metric's mode is 'min', 'max' or None, but got {mode!r}.")
        self.sums = jax.tree.map(lambda x: widened(to_array(x)), unwrap(sums))
        self.finish, self.mode = finish, mode

    def with_sums(self, sums: Any) -> "Metric":
        new = copy.copy(self)
        new.sums = sums
        return new

    def __add__(self, other: "Metric") -> "Metric":
        """The metric of both batches, for a loop of your own. It works outside `jit`."""
        if not isinstance(other, Metric):
            return NotImplemented
        join = (lambda a, b: np.concatenate([a, b])) if self.gathers else np.add
        return self.with_sums(jax.tree.map(join, self._on_host(), other._on_host()))

    def _on_host(self) -> Any:
        return jax.tree.map(np.asarray if self.gathers else in_64_bits, self.sums)

    def value(self) -> Value:
        """The finished number, or array."""
        with np.errstate(divide="ignore", invalid="ignore"):  # A mean of nothing is NaN.
            return as_value(self.finish(self._on_host()), "a metric's result")

    def __float__(self) -> float:
        return float(self.value())

    def __repr__(self) -> str:
        return f"Metric({self.sums})"


def in_64_bits(x: Any) -> npt.NDArray[Any]:
    x = np.asarray(x)
    return x.astype(np.result_type(x.dtype, np.int64))


def as_value(x: Any, what: str) -> Value:
    """`x` as a History holds it."""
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
    """The mean of all the elements of `values`, or of those where the boolean `mask` is true.

    The mask has the shape of `values`, or of its leading axes.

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
        raise ShapeError(f"mean: a mask of shape {kept.shape} does not lead the shape {x.shape}.")
    kept = jnp.broadcast_to(jnp.expand_dims(kept, range(kept.ndim, x.ndim)), x.shape)
    return Metric((jnp.where(kept, x, 0).sum(), kept.sum()), ratio)


def gathered(fn: Callable[..., Any], *arrays: TensorLike, mode: Mode | None = None) -> Metric:
    """`fn(*arrays)` on the rows of all the batches, as NumPy arrays, which are kept until then.

    >>> (lj.metrics.gathered(np.median, [1.0, 2.0]) + lj.metrics.gathered(np.median, [9.0])).value()
    2.0
    """
    if not callable(fn) or not arrays:
        raise TypeError("gathered takes a function and then its arrays: gathered(fn, y, scores).")
    metric = Metric(tuple(map(to_array, arrays)), lambda rows: fn(*rows), mode)
    if any(x.ndim == 0 for x in metric.sums):
        raise ShapeError("gathered joins rows, but got a scalar. Pass one value for each example.")
    metric.gathers = True
    return metric
