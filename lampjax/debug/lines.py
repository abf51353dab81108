"""Finding the user's own line among the frames of a call stack."""

import contextlib
import linecache
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXAMPLES = _PACKAGE + "examples" + os.sep


class Line(NamedTuple):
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


def _frameworks() -> tuple[str, ...]:
    loaded = (sys.modules.get(name) for name in ("jax", "jaxlib", "optax", "flax"))
    return (contextlib.__file__, *(module.__path__[0] + os.sep for module in loaded if module))


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE) and not file.startswith(_EXAMPLES)


def callers(lines: Iterable[Line]) -> list[Line]:
    """The lines that are the user's or lampjax's, without those of JAX and its libraries."""
    frameworks = _frameworks()
    return [line for line in lines if not line.file.startswith(frameworks)]


def users_line(lines: Iterable[Line]) -> Line | None:
    """The user's innermost line, of a stack given from the inside out."""
    return next((line for line in callers(lines) if not is_ours(line.file)), None)


def lines_of(eqn: Any) -> list[Line]:
    """The stack that made an equation, from the inside out."""
    traceback = eqn.source_info.traceback
    return [Line(f.file_name, f.line_num) for f in traceback.frames] if traceback else []
