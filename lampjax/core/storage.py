"""The base class of Variable and Constant, which lets ops wrap results without importing them."""

from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, Union

import jax
import numpy.typing as npt

from lampjax.core.types import PyTree

if TYPE_CHECKING:
    from lampjax.variable import Variable

#: The type of a tensor argument of any op or layer: a Variable, a JAX or NumPy array, a number, or
#: a nested list of those.
TensorLike: TypeAlias = Union["Variable", jax.Array, npt.ArrayLike]


class Storage:
    """Holds one array. JAX may unflatten any object into its place, so nothing validates it."""

    __slots__ = ("_role", "_value")
    _value: Any
    #: Whether the array is known to be "data" or a "prediction"; unset if unknown.
    #: `core/columns.py` uses the role to catch accidental broadcasts.
    _role: str
    needs_grad: ClassVar[bool] = True
    _classes: ClassVar[dict[bool, Any]] = {}

    def __init_subclass__(cls) -> None:
        Storage._classes.setdefault(cls.needs_grad, cls)

    @property
    def value(self) -> jax.Array:
        """The JAX array inside. No gradient flows through a Constant's."""
        return self._value if self.needs_grad else detach(self._value)


_set_value = Storage.__dict__["_value"].__set__


def detach(x: Any) -> Any:
    """`stop_gradient`, which is skipped for an array that is not traced."""
    return jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x


def wrap(array: Any, needs_grad: bool = True) -> "Variable":
    """Wraps `array`, unconverted, in a Variable, or in a Constant if not `needs_grad`."""
    wrapped: Variable = object.__new__(Storage._classes[needs_grad])
    _set_value(wrapped, array)
    return wrapped


def is_variable(x: object) -> bool:
    return isinstance(x, Storage)


def unwrap(tree: PyTree) -> PyTree:
    """`tree` with each Variable replaced by its array."""
    return jax.tree.map(lambda x: x.value if is_variable(x) else x, tree, is_leaf=is_variable)
