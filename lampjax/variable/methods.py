"""Making Variable's operators from ops, and the types of its methods."""

import numbers
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np
from jax.typing import DTypeLike

from lampjax.core.shapes import Axes, is_symbolic
from lampjax.core.storage import Storage, TensorLike, unwrap
from lampjax.core.types import PyTree
from lampjax.variable.jax_interop import is_library_operator

if TYPE_CHECKING:
    from lampjax.variable import Variable

_TENSORS = (Storage, float, int, jax.Array, np.ndarray, numbers.Number, list, tuple, range)


class Operator(Protocol):
    def __call__(self, other: TensorLike, /) -> "Variable": ...


class Method(Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> "Variable": ...


class Reduction(Protocol):
    """The type of reductions such as `x.sum`. Each takes only the keywords of its NumPy version."""

    def __call__(
        self,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        dtype: DTypeLike | None = None,
        out: None = None,
        where: TensorLike | None = None,
        initial: TensorLike | None = None,
        ddof: int = 0,
        correction: float | None = None,
        promote_integers: bool = True,
    ) -> "Variable": ...


def as_method(op: Callable[..., Any]) -> Method:
    """Returns `op` unchanged, typed as a method that also takes `jax.Array`'s arguments."""
    return op


def as_reduction(op: Callable[..., Any]) -> Reduction:
    """Returns `op` unchanged, typed as a reduction that also takes `jax.Array`'s keywords."""
    return op


def _is_tensor(x: object) -> bool:
    return isinstance(x, _TENSORS) or hasattr(x, "__array__") or is_symbolic(x)


def operator_of(op: Callable[[TensorLike, TensorLike], PyTree], reflected: bool = False) -> Any:
    """Makes an operator method from `op`. It defers to the other operand if that is no tensor."""

    def method(x: "Variable", y: Any) -> Any:
        if not _is_tensor(y):
            return NotImplemented
        result = op(y, x) if reflected else op(x, y)
        return unwrap(result) if is_library_operator(sys._getframe(1)) else result

    return method


def operator_pair(op: Callable[[TensorLike, TensorLike], PyTree]) -> tuple[Operator, Operator]:
    """Makes an operator method and its reflection, such as `__add__` and `__radd__`."""
    return operator_of(op), operator_of(op, reflected=True)


def array_attribute(name: str) -> Any:
    """A property that forwards the attribute or method `name` of the wrapped array."""
    return property(lambda x: getattr(x._value, name), doc=f"The same as `jax.Array.{name}`.")
