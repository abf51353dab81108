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
from lampjax.variable.jax_interop import is_library_operator

if TYPE_CHECKING:
    from lampjax.variable import Variable

_TENSORS = (Storage, float, int, jax.Array, np.ndarray, numbers.Number, list, tuple, range)


class Operator(Protocol):
    def __call__(self, other: TensorLike, /) -> "Variable": ...


class Method(Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> "Variable": ...


class Reduction(Protocol):
    """Each has those of the keywords that NumPy's has."""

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
    return op


def as_reduction(op: Callable[..., Any]) -> Reduction:
    return op


def _is_tensor(x: object) -> bool:
    return isinstance(x, _TENSORS) or hasattr(x, "__array__") or is_symbolic(x)


def operator_of(op: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    """It leaves a foreign type to that type's own operator."""

    def method(x: Storage, y: Any) -> Any:
        if not _is_tensor(y):
            return NotImplemented
        result = op(y, x) if reflected else op(x, y)
        return unwrap(result) if is_library_operator(sys._getframe(1)) else result

    return method


def both_ways(op: Callable[[Any, Any], Any]) -> tuple[Operator, Operator]:
    return operator_of(op), operator_of(op, reflected=True)


def of_array(name: str) -> Any:
    """An attribute of the array inside, which may be a method."""
    return property(lambda x: getattr(x._value, name), doc=f"The same as `jax.Array.{name}`.")
