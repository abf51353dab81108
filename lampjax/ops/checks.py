"""Checks of options and values that several families of ops share."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.bounds import Bounds, poison
from lampjax.core.convert import is_float
from lampjax.core.shapes import is_symbolic
from lampjax.core.tracing.marks import Tag, mark


class DomainError(IndexError, ValueError):
    """A tensor holds a value that the op has no answer for. It travels as an index fault does."""


@dataclasses.dataclass(frozen=True)
class Requirement(Bounds):
    """Marks flags that must all be 0. `noun` is the whole complaint."""

    def on_value(self, x: Any) -> None:
        if np.asarray(x).any():
            raise DomainError(f"{self.op}: {self.noun}")


def require(ok: Array, op: str, complaint: str) -> Array:
    """`ok`, to pass to `poison`. Where it is false, this raises wherever a bad index would."""
    return mark((~ok).astype(int), Requirement(op, complaint, 0, 1)) == 0


def check_range(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """`value`, if it is from `low` to `high`. A number that is not raises; a tensor gets NaN."""
    if isinstance(value, jax.Array):
        value = value if is_float(value.dtype) else value.astype(jnp.float32)
        return poison(value, (value >= low) & (value <= high))
    if not isinstance(value, int | float):
        raise TypeError(f"{name} is a number, but got {value!r}.")
    if not low <= value <= high:
        raise ValueError(f"{name} must be {_span(low, high)}, but got {value}.")
    return value


def check_count(name: str, value: Any, low: int = 0, high: float = math.inf) -> int:
    """`value`, which must be an int from `low` to `high`."""
    if is_symbolic(value):
        return value
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is an int that is known while tracing, but got {value!r}.")
    return check_range(name, value, low, high)


def check_soft_cap(value: Any) -> float | None:
    """`value`, which must be None or a positive number."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"soft_cap is a number that is known while tracing, but got {value!r}.")
    if not 0 < value < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, or None, but got {value}.")
    return float(value)


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is "mean", "sum" or "none", but got {reduction!r}.')


def is_probability(x: Array) -> Array:
    """False where x lies clearly outside 0 to 1. Finite differences step just beyond."""
    return ~((x < -0.1) | (x > 1.1))


def as_log_probabilities(x: Array, op: str, read: Array | bool = True) -> Array:
    """x, which raises if it is above 0 anywhere in a row that is `read`."""
    complaint = (
        "x holds a number above 0, which is no log-probability. For logits, use "
        "lj.softmax_cross_entropy, which takes soft labels too; for probabilities, pass x.log()."
    )
    return poison(x, require(~((x > 1e-3).any(-1) & read), op, complaint)[..., None])


@dataclasses.dataclass(frozen=True)
class Scores(Tag):
    """Marks what `op` takes for logits, or else for the probabilities of a binary classifier."""

    op: str
    are_logits: bool = True


def as_logits(x: Array, op: str) -> Array:
    """x. A compiled program in which it comes straight from a softmax or a sigmoid is refused."""
    return mark(x, Scores(op))


def _span(low: float, high: float) -> str:
    if high < math.inf:
        return f"from {low} to {high}"
    return f"at least {low}" if low > -math.inf else "a number"


def as_fill(value: Any, dtype: Any) -> Array:
    """The number `value` in `dtype`. Raises where integers cannot hold it."""
    if np.ndim(value):
        raise TypeError("the value to fill with is one number. For a tensor, use lj.where.")
    if not jnp.issubdtype(dtype, jnp.inexact) and not isinstance(value, jax.Array):
        low, high = (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        if not (low <= value <= high and value == int(value)):
            raise ValueError(f"{value} does not fit in {dtype}. Cast the tensor first.")
    with np.errstate(over="ignore"):
        return jnp.asarray(value, dtype)
