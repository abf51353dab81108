"""The fields of a Module: walking containers, taking immutable copies, and comparing by value."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, MappingView
from typing import Any, NoReturn

import jax
import numpy as np

from lampjax.core.keys import is_key
from lampjax.core.storage import Storage
from lampjax.params.functions import comparable
from lampjax.params.parameter import Parameter, fingerprint


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("a Module is frozen once built. Build a new one, or use model.replace.")


class FrozenList(list[Any]):
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


class FrozenDict(dict[Any, Any]):
    clear = pop = popitem = setdefault = update = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


# JAX, and so every op, must still see a frozen list or dict as a container.
jax.tree_util.register_pytree_node(FrozenList, lambda xs: (xs, None), lambda _, xs: FrozenList(xs))
jax.tree_util.register_pytree_node(
    FrozenDict,
    lambda d: (list(d.values()), tuple(d.keys())),
    lambda keys, xs: FrozenDict(zip(keys, xs, strict=True)),
)


def join(path: str, part: object) -> str:
    return f"{path}.{part}" if path else str(part)


def _members(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and members of a container, or None for anything else."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    is_module = callable(value) or hasattr(value, "_lj_fields")
    if dataclasses.is_dataclass(value) and not is_module:
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def rebuilt(value: Any, path: str, leaf: Callable[[Any, str], Any]) -> Any:
    """An immutable copy of `value`, with each leaf `x` replaced by `leaf(x, path_of_x)`."""
    members = _members(value)
    if members is None:
        return leaf(value, path)
    new = {key: rebuilt(member, join(path, key), leaf) for key, member in members}
    if isinstance(value, dict):
        return FrozenDict(new)
    if isinstance(value, list):
        return FrozenList(new.values())
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(new.values())
    value = copy.copy(value)
    for name, member in new.items():
        object.__setattr__(value, name, member)
    return value


def _holds_layers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(map(_holds_layers, value.flat))
    members = value if isinstance(value, set | frozenset) else dict(_members(value) or ()).values()
    is_layer = isinstance(value, Parameter) or hasattr(value, "_lj_fields")
    return is_layer or any(map(_holds_layers, members))


def immutable_leaf(value: Any, path: str) -> Any:
    """A field's leaf in a form that cannot change, such as a read-only copy of an array.

    Raises if there is no such form, or if the leaf hides layers that a Module could not name.
    """
    if isinstance(value, Iterator | MappingView):
        raise TypeError(
            f"the field {path} holds a {type(value).__name__}, in which layers would not be found. "
            "Make it a list: list(...)."
        )
    if isinstance(value, np.ndarray | set | frozenset) and _holds_layers(value):
        kind = "an array" if isinstance(value, np.ndarray) else "a set"
        raise TypeError(f"{path} is {kind}, whose members have no names. Use a list or a dict.")
    if isinstance(value, np.ndarray):
        if value.flags.writeable or value.base is not None:
            value = value.copy()
            value.flags.writeable = False
        return value
    if isinstance(value, set):
        value = frozenset(value)
    if not isinstance(value, Hashable | Storage | jax.Array):
        raise TypeError(
            f"the field {path} holds a {type(value).__name__}, which could change after the model "
            "is compiled. Use a dataclass, a dict, a tuple or an array."
        )
    return value


def identity(value: Any) -> Any:
    """A hashable key by which fields are compared: their type and value.

    Functions compare by identity, except that initializers compare by their name and arguments.
    """
    members = _members(value)
    if members is not None:
        return type(value), tuple((key, identity(member)) for key, member in members)
    if isinstance(value, functools.partial):
        return functools.partial, identity((value.func, value.args, value.keywords))
    if isinstance(value, Storage):
        return type(value), identity(value.value)
    if isinstance(value, jax.core.Tracer):
        return id(value)
    if is_key(value):
        value = jax.random.key_data(value)
    if isinstance(value, np.ndarray | jax.Array):
        return isinstance(value, jax.Array), fingerprint(np.asarray(value))
    return type(value), comparable(value)
