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
#: A pickle names these where it can, because JAX's private modules move between releases.
_PUBLIC_MODULES = ("jax.nn", "jax.numpy", "jax.lax")
_LIBRARIES = ("lampjax", "jax", "jaxlib", "optax", "einops", "numpy", "math", "functools")
_INITIALIZERS = re.compile(r"jax\..*nn\.initializers")


def comparable(fn: Any) -> Any:
    """What equal functions share: for an initializer its name and arguments, else `fn` itself."""
    if isinstance(fn, Initializer):
        name, arguments = fn.name, fn.args
    elif recipe := _initializer_recipe(fn):
        name, arguments = f"jax.{recipe[0]}", tuple(recipe[1].values())
    else:
        return fn
    return name, tuple(x if isinstance(x, Hashable) else ("id", id(x)) for x in arguments)


def portable(x: Any) -> Any:
    """`x`, or if it is one of JAX's functions, a stand-in that copies and unpickles as `x`."""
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
    """Whether a function, a class, an object or a Python module is of one that is known as pure."""
    if inspect.isfunction(x):  # Its `__module__` may be that of what it wraps.
        name = x.__globals__.get("__name__")
    else:
        name = x.__name__ if inspect.ismodule(x) else getattr(x, "__module__", None)
    return str(name).partition(".")[0] in _LIBRARIES and not str(name).startswith("numpy.random.")


def parts_of(x: Any) -> list[Any]:
    """What a function holds in its closure, has bound or wraps, or what a container holds."""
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
    """The roots and their `parts`, at any depth, each once."""
    waiting, seen = [*roots], set()
    for x in waiting:
        if id(x) not in seen:
            seen.add(id(x))
            yield x
            waiting += parts(x)


class _StandIn:
    """Unpickles, and is deep-copied, as `rebuild(*arguments)`."""

    def __init__(self, rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._reduced = rebuild, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _initializer_recipe(fn: Any) -> tuple[str, dict[str, Any]] | None:
    """If a function of `jax.nn.initializers` made `fn`, that function's name and arguments."""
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
