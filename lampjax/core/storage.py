"""The storage beneath Variable and Constant, so that ops wrap results without importing them."""

from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, Union

import jax
import numpy.typing as npt

if TYPE_CHECKING:
    from lampjax.variable import Variable

#: What every op and layer takes: a Variable, a JAX or NumPy array, a number or a nested list.
TensorLike: TypeAlias = Union["Variable", jax.Array, npt.ArrayLike]


class Storage:
    """One array. Unflattening may put anything in its place, so nothing here validates."""

    __slots__ = ("_role", "_value")
    _value: Any
    #: "data" or "prediction" where that is known, and otherwise not set. See `core/columns.py`.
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
    """`stop_gradient`, free for an array that no transform is following."""
    return jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x


def wrap(array: Any, needs_grad: bool = True) -> "Variable":
    """A Variable, or a Constant, around `array` as it is."""
    wrapped: Variable = object.__new__(Storage._classes[needs_grad])
    _set_value(wrapped, array)
    return wrapped


def is_variable(x: object) -> bool:
    return isinstance(x, Storage)


def unwrap(tree: Any) -> Any:
    """`tree` with each Variable replaced by its array."""
    return jax.tree.map(lambda x: x.value if is_variable(x) else x, tree, is_leaf=is_variable)
