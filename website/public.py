"""The public interface, as the installed package has it: every name that the reference covers."""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import lampjax


def is_ours(x: Any) -> bool:
    return getattr(x, "__module__", "").partition(".")[0] == "lampjax"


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
    # Importing a subpackage makes it an attribute, but only these are meant for users.
    wanted = ["augment", "callbacks", "data", "init", "interop", "io", "metrics", "models", "nn", "random"]
    return [name for name, x in names.items() if name in wanted or not isinstance(x, ModuleType)]


def public_members(cls: type) -> Iterator[tuple[str, Any, type]]:
    """The name of each method and property of a class, that member, and the class that has it."""
    seen = set()
    for owner in filter(is_ours, cls.__mro__):
        for name, x in vars(owner).items():
            is_member = inspect.isroutine(x) or isinstance(x, property)
            if name not in seen and is_member and (name == "__call__" or name[0] != "_"):
                yield name, getattr(cls, name), owner
            seen.add(name)
