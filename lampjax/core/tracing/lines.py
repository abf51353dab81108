"""Finds the user's own line in a call stack, so that an error message can point to it.

The stack of an equation may run from the user's loss through optax and lampjax into JAX. Only the
first of those is a line that the user can change.
"""

import contextlib
import linecache
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_EXAMPLES = _PACKAGE + "examples" + os.sep
_JAX = ("jax", "jaxlib")
#: An error message names the line that called these libraries, not a line inside them.
_BUILT_ON_JAX = ("optax", "flax")


class Line(NamedTuple):
    """A line of a source file."""

    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        """`file:line`, or `In[3]:line` for a notebook's cell, whose file is a temporary name."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell and shell.compile.format_code_name(self.file)
        return f"{cell[1] if cell else self.file}:{self.number}"


def _frameworks(*names: str) -> tuple[str, ...]:
    """The path prefixes of the named packages that are imported, and the file of contextlib."""
    loaded = map(sys.modules.get, names)
    return (contextlib.__file__, *(module.__path__[0] + os.sep for module in loaded if module))


def is_ours(file: str) -> bool:
    """Whether `file` is part of lampjax. The examples count as a user's code."""
    return file.startswith(_PACKAGE) and not file.startswith(_EXAMPLES)


def callers(lines: Iterable[Line]) -> list[Line]:
    """The lines of the user and of lampjax, without those of JAX, optax and Flax."""
    frameworks = _frameworks(*_JAX, *_BUILT_ON_JAX)
    return [line for line in lines if not line.file.startswith(frameworks)]


def users_line(lines: Iterable[Line]) -> Line | None:
    """The user's innermost line, of a stack given from the inside out."""
    return next((line for line in callers(lines) if not is_ours(line.file)), None)


def call_into_jax(eqn: Any) -> tuple[Line, list[str]] | None:
    """The line that called JAX to make an equation, and the JAX functions that the call entered.

    The functions' names are listed from the outside in. The result is None if the caller is
    lampjax, whose ops check their own arguments.
    """
    jax, entered = _frameworks(*_JAX), list[str]()
    for frame in eqn.source_info.traceback.frames if eqn.source_info.traceback else ():
        if not frame.file_name.startswith(jax):
            line = Line(frame.file_name, frame.line_num)
            return None if is_ours(line.file) else (line, entered[::-1])
        entered.append(frame.function_name.rpartition(".")[2])
    return None


def lines_of(eqn: Any) -> list[Line]:
    """The stack that made an equation, from the inside out."""
    traceback = eqn.source_info.traceback
    return [Line(f.file_name, f.line_num) for f in traceback.frames] if traceback else []
