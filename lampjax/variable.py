"""Variable and Constant: operators and methods. Each method is the op of the same name."""

import operator
from collections.abc import Iterator
from types import EllipsisType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from lampjax import ops
from lampjax.core import shapes
from lampjax.core.convert import to_array
from lampjax.core.storage import Storage, TensorLike, detach, wrap
from lampjax.ops.arithmetic import operator_op
from lampjax.ops.subscript import getitem

_equal = operator_op(jnp.equal, "equal")
_not_equal = operator_op(jnp.not_equal, "not_equal")
_less = operator_op(jnp.less, "less")
_less_equal = operator_op(jnp.less_equal, "less_equal")
_greater = operator_op(jnp.greater, "greater")
_greater_equal = operator_op(jnp.greater_equal, "greater_equal")
_and = operator_op(jnp.bitwise_and, "and")
_or = operator_op(jnp.bitwise_or, "or")
_xor = operator_op(jnp.bitwise_xor, "xor")


class Variable(Storage):
    """An immutable tensor: a pytree around one `jax.Array`.

    `data` is an array, a nested list, a number or a Variable.

    >>> x = lj.Variable([1.0, 2.0])
    >>> (2 * x + 1).numpy()
    array([3., 5.], dtype=float32)
    """

    __slots__ = ()
    # These make NumPy and pandas hand an operator over to the Variable on their right. JAX does so
    # because there is no __jax_array__, with which `array @ variable` would skip every check.
    __array_ufunc__: ClassVar[None] = None
    __pandas_priority__: ClassVar[int] = 5000

    def __init__(self, data: TensorLike, dtype: Any = None) -> None:
        array = to_array(data, dtype)
        object.__setattr__(self, "_value", array if self.needs_grad else detach(array))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; compute a new one.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(),)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def ndim(self) -> int:
        return self._value.ndim

    @property
    def size(self) -> int:
        return self._value.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype

    @property
    def device(self) -> Any:
        """The device (or, if spread over several, the sharding); None while tracing."""
        return None if isinstance(self._value, jax.core.Tracer) else self._value.device

    def detached(self) -> "Constant":
        """The same numbers, through which no gradient flows."""
        return Constant(self)

    def with_grad(self) -> "Variable":
        """The same numbers as a Variable. What a Constant was computed from stays cut off."""
        return wrap(self.value)

    def check_shape(self, *pattern: int | EllipsisType | None) -> "Variable":
        """Returns this Variable, or raises ShapeError. None is any length, `...` any axes."""
        shapes.check_shape(self.shape, pattern)
        return self

    def numpy(self) -> npt.NDArray[Any]:
        return np.asarray(self._value)

    def item(self) -> Any:
        return self._value.item()

    def tolist(self) -> Any:
        return self._value.tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.array(self._value, dtype=dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self._value)

    def __format__(self, spec: str) -> str:
        if not spec or isinstance(self._value, jax.core.Tracer):
            return str(self)
        return format(self.item(), spec)

    def __repr__(self) -> str:
        name, x = type(self).__name__, self._value
        if isinstance(x, jax.core.Tracer):
            return f"{name}(traced, shape={x.shape}, dtype={x.dtype})"
        if not isinstance(x, jax.Array):
            return f"{name}({x!r})"
        text = np.array2string(np.asarray(x), separator=", ", prefix=f"{name}(", threshold=200)
        shape = f", shape={x.shape}" if x.size > 200 or not x.size else ""
        return f"{name}({text}{shape}, dtype={x.dtype})"

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator["Variable"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "Variable":
        return getitem(self, index)

    __add__ = ops.add
    __sub__ = ops.subtract
    __mul__ = ops.multiply
    __truediv__ = ops.divide
    __neg__ = ops.negative
    __eq__ = _equal  # type: ignore[assignment]
    __ne__ = _not_equal  # type: ignore[assignment]
    __lt__ = _less
    __le__ = _less_equal
    __gt__ = _greater
    __ge__ = _greater_equal
    __and__ = __rand__ = _and
    __or__ = __ror__ = _or
    __xor__ = __rxor__ = _xor

    def __radd__(self, other: TensorLike) -> "Variable":
        return ops.add(other, self)

    def __rsub__(self, other: TensorLike) -> "Variable":
        return ops.subtract(other, self)

    def __rmul__(self, other: TensorLike) -> "Variable":
        return ops.multiply(other, self)

    def __rtruediv__(self, other: TensorLike) -> "Variable":
        return ops.divide(other, self)


class Constant(Variable):
    """A Variable through which no gradient flows. It stops it when built and when read.

    >>> lj.grad(lambda x: x * lj.Constant(x))(3.0).item()
    3.0
    """

    __slots__ = ()
    needs_grad: ClassVar[bool] = False


def _register(cls: type[Variable]) -> None:
    key = jax.tree_util.GetAttrKey("value")
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda x: ([(key, x._value)], None),
        lambda _, leaves: wrap(next(iter(leaves)), cls.needs_grad),
        lambda x: ((x._value,), None),
    )


_register(Variable)
_register(Constant)
