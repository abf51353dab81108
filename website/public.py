"""The public interface, as the installed package has it: every name that the reference covers."""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import lampjax

#: Importing a subpackage makes it an attribute of lampjax, but only these are meant for users.
_MODULES = (
    *("augment", "callbacks", "data", "init", "interop"),
    *("io", "metrics", "models", "nn", "random"),
)


def is_ours(x: Any) -> bool:
    return (getattr(x, "__module__", None) or "").partition(".")[0] == "lampjax"


def public_names(module: ModuleType = lampjax, path: str = "lj") -> dict[str, Any]:
    """Each public function, class and value, by the name that users write, such as "lj.nn.GRU"."""
    found = {}
    for name in _exported(module):
        if isinstance(x := getattr(module, name), ModuleType):
            found |= public_names(x, f"{path}.{name}")
        else:
            found[f"{path}.{name}"] = x
    return found


def _exported(module: ModuleType) -> list[str]:
    if hasattr(module, "__all__"):
        return list(module.__all__)
    names = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    if module is not lampjax:
        return [
            name for name, x in names.items() if getattr(x, "__module__", "") == module.__name__
        ]
    return [name for name, x in names.items() if name in _MODULES or not isinstance(x, ModuleType)]


def constructor_signature(cls: type) -> inspect.Signature:
    if hasattr(cls, "_fields"):  # A NamedTuple.
        return inspect.signature(cls)
    if not is_ours(cls.__init__):
        return inspect.Signature()
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    # A class with private fields is built by lampjax, and not by users.
    return inspect.Signature([] if any(p.name[0] == "_" for p in parameters) else parameters)


def public_members(cls: type) -> Iterator[tuple[str, Any, type]]:
    """The name of each method and property of a class, that member, and the class that has it."""
    seen = set()
    for owner in filter(is_ours, cls.__mro__):
        for name, x in vars(owner).items():
            is_member = inspect.isroutine(x) or isinstance(x, property)
            if name not in seen and is_member and (name == "__call__" or name[0] != "_"):
                yield name, getattr(cls, name), owner
            seen.add(name)
