"""Decides whether one trace of a user's function is enough to know what it computes.

A function that draws from NumPy, reads a counter or reads the time gives a different program on
each trace, and only a second trace reveals that. Tracing is slow, so this module inspects a
function's bytecode and closure to rule out such sources, which it can do for most functions.
"""

import collections
import dis
import enum
import functools
import gc
import inspect
import numbers
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from lampjax.core.storage import Storage
from lampjax.params import Module, Parameter, Registry
from lampjax.params.functions import held_by, is_of_a_library, parts_of
from lampjax.params.module import fields_of

#: Code that uses one of these names may give a different result on each call, even if it calls only
#: library functions.
_VARYING_NAMES = {"default_rng", "RandomState", "Generator", "pop", "popleft", "next", "open"}
_VALUES = (
    numbers.Number,
    str,
    enum.Enum,
    types.NoneType,
    np.generic,
    np.dtype,
    jax.Array,
    Storage,
)
_HOLDERS = (functools.partial, types.MethodType, tuple, list, dict)


class _MayVary(Exception):
    """The search has reached an object that might differ between calls."""


def is_plainly_pure(f: object) -> bool:
    """Whether `f` reaches only library code, plain values, and functions that are pure likewise.

    The code may mention a mutable or reassigned variable only once. A single mention can write to
    the variable (to append to a log, say) or read it, but not both, so no state carries over
    between traces. Draws from NumPy's global generator are not detected here, because the caller
    detects them by comparing the generator's state.
    """
    uses = collections.Counter[object]()

    def parts(x: Any) -> list[Any]:
        if isinstance(x, (*_VALUES, np.ndarray, Registry, Parameter)):
            return []
        if isinstance(x, Module):
            own = (kind for kind in type(x).__mro__[:-1] if not is_of_a_library(kind))
            members = (m for kind in own for name, m in vars(kind).items() if name != "__init__")
            return [*fields_of(x).values(), *filter(_is_code, members)]
        if isinstance(x, functools.partial) and any(type(y) in (list, dict) for y in parts_of(x)):
            raise _MayVary
        # A library's function may hold user code. For example, an optimizer holds its schedule.
        if isinstance(x, _HOLDERS) or is_of_a_library(x):
            return parts_of(x)
        if not isinstance(x, types.FunctionType):
            if not hasattr(x, "__wrapped__"):
                raise _MayVary
            return [x.__wrapped__]
        named = _named_by(x)
        for name, value, is_assigned in named:
            is_mutable = type(value) in (list, dict, np.ndarray)
            uses[id(value) if is_mutable else name] += is_mutable or is_assigned
        return [value for _, value, _ in named]

    try:
        list(held_by([f], parts))
    except _MayVary:
        return False
    return max(uses.values(), default=0) <= 1


def _is_code(member: object) -> bool:
    return inspect.isfunction(member) or isinstance(member, property | staticmethod | classmethod)


def _named_by(f: types.FunctionType) -> list[tuple[str, Any, bool]]:
    """The name and value for each read of a global or a closure variable, and each default.

    The third item says whether `f` also assigns to that variable.
    """
    steps = [*_instructions(f.__code__)]
    names = {s.argval for s in steps if s.opcode in dis.hasname}
    if names & _VARYING_NAMES or any(s.opname in ("IMPORT_NAME", "STORE_ATTR") for s in steps):
        raise _MayVary
    cells = zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
    outer = f.__globals__ | {name: x for name, cell in cells for x in gc.get_referents(cell)}
    assigned = {s.argval for s in steps if s.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    read = [s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_DEREF")]
    defaults = [*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
    if any(type(x) in (list, dict) for x in defaults):
        raise _MayVary
    named = [(name, outer[name], name in assigned) for name in read if name in outer]
    return named + [("", x, False) for x in defaults]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)
