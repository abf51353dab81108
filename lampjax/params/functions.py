"""Copying, pickling and comparing the functions that a model holds: activations and init methods.

`pickle` fails on many of JAX's. Its activations are wrappers such as `jit` and `custom_jvp`, which
pickle by value, and its initializers are local functions.
"""

import functools
import gc
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from lampjax.params.init import Initializer

_WRAPPERS = (type(jax.jit(abs)), jax.custom_jvp, jax.custom_vjp, jnp.ufunc)
#: Where possible, a function is pickled by its name in one of these public modules, because JAX's
#: private modules move between releases.
_PUBLIC_MODULES = ("jax.nn", "jax.numpy", "jax.lax")
_LIBRARIES = ("lampjax", "jax", "jaxlib", "optax", "einops", "numpy", "math", "functools")
_INITIALIZERS = re.compile(r"jax\..*nn\.initializers")


def comparable(fn: Any) -> Any:
    """A key by which functions are compared: an initializer's name and arguments, or else `fn`."""
    if isinstance(fn, Initializer):
        name, arguments = fn.name, fn.args
    elif recipe := _initializer_recipe(fn):
        name, arguments = f"jax.{recipe[0]}", tuple(recipe[1].values())
    else:
        return fn
    return name, tuple(x if isinstance(x, Hashable) else ("id", id(x)) for x in arguments)


def portable(x: Any) -> Any:
    """`x`, or if it is one of JAX's functions, a stand-in that becomes `x` when it is unpickled.

    Deep-copying the stand-in gives `x` too.
    """
    if type(x) is functools.partial:
        keywords = {name: portable(value) for name, value in x.keywords.items()}
        return _StandIn(_partial, (portable(x.func), tuple(map(portable, x.args)), keywords))
    if recipe := _initializer_recipe(x):
        return _StandIn(_initializer, recipe)
    if isinstance(x, _WRAPPERS):
        name = getattr(x, "__name__", "")
        for module in (*_PUBLIC_MODULES, getattr(x, "__module__", "")):
            if getattr(sys.modules.get(module), name, None) is x:
                return _StandIn(_imported, (module, name))
    return x


def is_of_a_library(x: Any) -> bool:
    """Whether a function, class, object or Python module comes from a library known to be pure."""
    # `functools.wraps` copies `__module__` from the wrapped function. A function's globals show
    # where it was really defined.
    if inspect.isfunction(x):
        name = x.__globals__.get("__name__")
    else:
        name = x.__name__ if inspect.ismodule(x) else getattr(x, "__module__", None)
    return str(name).partition(".")[0] in _LIBRARIES and not str(name).startswith("numpy.random.")


def parts_of(x: Any) -> list[Any]:
    """The objects that a function closes over, binds or wraps, or the members of a container."""
    if isinstance(x, functools.partial):
        return [x.func, *x.args, *x.keywords.values()]
    if inspect.ismethod(x):
        return [x.__self__, x.__func__]
    if inspect.isfunction(x):
        defaults = () if is_of_a_library(x) else x.__defaults__ or ()
        return [*gc.get_referents(*x.__closure__ or ()), *defaults, vars(x).get("__wrapped__")]
    if isinstance(x, tuple | list | dict):
        return [*(x.values() if isinstance(x, dict) else x)]
    return [getattr(x, "__wrapped__", None)] if isinstance(x, _WRAPPERS) else []


def held_by(roots: Iterable[Any], parts: Callable[[Any], list[Any]] = parts_of) -> Iterator[Any]:
    """Yields the roots, their `parts`, the parts of those and so on, each object once."""
    waiting, seen = [*roots], set()
    for x in waiting:
        if id(x) not in seen:
            seen.add(id(x))
            yield x
            waiting += parts(x)


class _StandIn:
    """An object that becomes `rebuild(*arguments)` when it is unpickled or deep-copied."""

    def __init__(self, rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._reduced = rebuild, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _initializer_recipe(fn: Any) -> tuple[str, dict[str, Any]] | None:
    """The name and arguments of the function in `jax.nn.initializers` that made `fn`, if any."""
    if not inspect.isfunction(fn) or not _INITIALIZERS.fullmatch(fn.__module__ or ""):
        return None
    name, is_local, _ = fn.__qualname__.partition(".<locals>.")
    if not is_local or not hasattr(jax.nn.initializers, name):
        return None
    dtype = inspect.signature(fn).parameters["dtype"].default
    return name, {**inspect.getclosurevars(fn).nonlocals, "dtype": dtype}


def _initializer(name: str, arguments: dict[str, Any]) -> Any:
    return getattr(jax.nn.initializers, name)(**arguments)


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _partial(fn: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(fn, *args, **keywords)
