"""What a traced program computes, in a form that can be compared with another's."""

import dataclasses
import enum
import functools
import hashlib
import numbers
import re
import types
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from lampjax.core.checksum import checksum_of
from lampjax.core.keys import is_key
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program
from lampjax.core.tracing.marks import mark_p
from lampjax.core.tracing.visitor import Visitor

#: Equations that hand their operands on, or print them, and so change no result.
_ASIDES = {"debug_callback", "debug_print", "device_put", "sharding_constraint"}
_PLAIN_OPTIONS = (int, str, enum.Enum, np.dtype, np.integer)
_LARGE_BYTES = 2**22
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclasses.dataclass
class Outline:
    """All but `asides` is the same in every process that traces the same code."""

    #: A digest of the operations and shapes, and of where each number and array is used.
    structure: str = ""
    #: The distinct constants, in the order of their first use.
    numbers: list[float] = dataclasses.field(default_factory=list)
    arrays: list[Any] = dataclasses.field(default_factory=list)
    #: A digest of the three together.
    exact: str = ""
    #: What else compiled code depends on: prints, shardings, and the functions that it calls back.
    asides: tuple[Hashable, ...] = ()

    @property
    def key(self) -> Hashable:
        """Programs with one key may share compiled code."""
        return self.exact, self.asides


def outline_of(*programs: Program) -> Outline:
    writer = _Writer()
    for program in programs:
        writer.write(program)
    structure = hashlib.sha256(" ".join(writer.words).encode()).hexdigest()
    exact = hashlib.sha256(repr((structure, [*writer.places])).encode()).hexdigest()
    return Outline(structure, writer.numbers, writer.arrays, exact, tuple(writer.asides))


def as_written(x: Any) -> float:
    """A NumPy number, as short as it was written: 0.1, not 0.10000000149."""
    return float(str(x) if x.dtype == np.float32 else x)


class _Writer(Visitor[str]):
    """Names each value by where it was made."""

    def __init__(self) -> None:
        self.words: list[str] = []
        self.numbers: list[float] = []
        self.arrays: list[Any] = []
        self.asides: list[Hashable] = []
        self.places: dict[str, str] = {}
        self._written: dict[int, str] = {}

    def write(self, program: Program) -> str:
        if id(program) not in self._written:
            inputs = jaxprs.opened(program)[0].invars
            results = self.run(program, [self._named(str(_type_of(var))) for var in inputs])
            self._written[id(program)] = self._named(f"return {results}")
        return self._written[id(program)]

    def _named(self, words: str) -> str:
        self.words.append(words)
        return f"v{len(self.words)}"

    def constant(self, value: Any) -> str:
        if isinstance(value, jax.core.Tracer):  # An enclosing transform supplies it.
            self.asides.append(_Same(value))
            return "outer"
        with jax.core.eval_context():
            x = jax.random.key_data(value) if is_key(value) else value
            # A large array may be spread over processes, and would take long to fetch and hash.
            x = x if isinstance(x, jax.Array) and x.nbytes >= _LARGE_BYTES else np.asarray(x)
            is_number = x.shape == () and x.dtype.kind != "c"
            content = x.item() if is_number else _digest(x)
        if (key := f"{x.dtype}{x.shape}{content}") not in self.places:
            self.places[key] = f"{x.dtype}{x.shape}#{len(self.places)}"
            if is_number:
                self.numbers.append(as_written(x))
            else:
                self.arrays.append(x)
        return self.places[key]

    def visit(self, eqn: Equation, operands: list[str]) -> Sequence[str]:
        name = eqn.primitive.name
        if "callback" in eqn.params:
            self._note_callback(eqn.params["callback"], depth=6)
        if eqn.primitive is mark_p and not eqn.params["tag"].is_outlined:
            return operands
        if name in _ASIDES:
            self.asides.append((name, *operands, _ADDRESS.sub("", repr(eqn.params))))
            return operands[: len(eqn.outvars)]
        options = {key: self._option(x) for key, x in sorted(eqn.params.items()) if key != "name"}
        made = self._named(f"{name}{options}{operands}")
        return [f"{made}.{i}" for i in range(len(eqn.outvars))]

    def _option(self, x: object) -> object:
        if x is None or isinstance(x, _PLAIN_OPTIONS):
            return x
        if isinstance(x, tuple | list):
            return [*map(self._option, x)]
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            return self.write(x)
        if isinstance(x, numbers.Real | np.ndarray):
            return self.constant(x)
        if isinstance(x, jax.sharding.Sharding | jax.sharding.Mesh | jax.sharding.AbstractMesh):
            self.asides.append(x)
            return None
        if not callable(x):
            self.asides.append(_ADDRESS.sub("", repr(x)))
        return type(x).__name__

    def _note_callback(self, x: Any, depth: int) -> None:
        """Each trace wraps the function anew, so this looks inside for its code and values."""
        inner: Sequence[Any] = ()
        if isinstance(x, types.FunctionType):
            self.asides.append(x.__code__)
            inner = [*(x.__defaults__ or ()), *(c.cell_contents for c in x.__closure__ or ())]
        elif isinstance(x, functools.partial):
            inner = [x.func, *x.args, *x.keywords.values()]
        elif isinstance(x, types.MethodType | types.BuiltinMethodType):
            self.asides.append((x.__name__, _Same(x.__self__)))
        elif isinstance(x, tuple):
            inner = x
        elif hasattr(x, "callback_func"):
            inner = [x.callback_func]
        else:
            by_value = isinstance(x, numbers.Number | str | jax.tree_util.PyTreeDef)
            self.asides.append(x if by_value else _Same(x))
        for each in inner if depth else ():
            self._note_callback(each, depth - 1)


def _digest(x: Any) -> object:
    if isinstance(x, jax.Array):
        return int(checksum_of(x))
    return hashlib.sha256(x.ravel().view("u1").data).hexdigest()


def _type_of(var: Any) -> tuple[Any, ...]:
    return getattr(var.aval, "dtype", None), getattr(var.aval, "shape", None)


class _Same:
    """Equal only to one that holds the very same object, which it keeps alive."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.held is self.held

    def __hash__(self) -> int:
        return id(self.held)
