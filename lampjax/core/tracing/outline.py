"""Outlines: digests of what a traced program computes, by which programs are compared.

The Trainer uses them to reuse compiled code, and to tell whether a checkpoint is of the same run.
Two functions that are written differently have the same outline if they trace to the same
equations. The constants are listed apart from the structure, so that a message can say which number
has changed:

>>> def scaled_by(rate):
...     return outline_of(jax.make_jaxpr(lambda x: x * rate)(1.0))
>>> a, b = scaled_by(0.5), scaled_by(0.25)
>>> a.structure == b.structure, a.exact == b.exact, a.numbers, b.numbers
(True, False, [0.5], [0.25])

Checkpoints store these digests. A change in how they are computed, or in the name of a Tag's class,
makes an existing checkpoint look like another run's.
"""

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

#: The primitives that only pass their operands on or print them, and so change no result.
_PASS_THROUGH = {"debug_callback", "debug_print", "device_put", "sharding_constraint"}
_PLAIN_OPTIONS = (int, str, enum.Enum, np.dtype, np.integer)
_LARGE_BYTES = 2**22
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclasses.dataclass
class Outline:
    """What a program computes. All but `local_details` is the same in every process."""

    #: A digest of the operations and shapes, and of where each number and array is used.
    structure: str = ""
    #: The distinct scalar constants and array constants, each in the order of first use.
    numbers: list[float] = dataclasses.field(default_factory=list)
    arrays: list[Any] = dataclasses.field(default_factory=list)
    #: A digest of the structure together with the values of the constants.
    exact: str = ""
    #: Other things that the compiled code depends on: prints, shardings and host callbacks. These
    #: details can be compared only within one process.
    local_details: tuple[Hashable, ...] = ()

    @property
    def key(self) -> Hashable:
        """A key for a cache: programs with equal keys can share compiled code."""
        return self.exact, self.local_details


def outline_of(*programs: Program) -> Outline:
    """The outline of one program, or of several together."""
    writer = _OutlineWriter()
    for program in programs:
        writer.write(program)
    structure = hashlib.sha256(" ".join(writer.words).encode()).hexdigest()
    exact = hashlib.sha256(repr((structure, [*writer.constant_names])).encode()).hexdigest()
    return Outline(structure, writer.numbers, writer.arrays, exact, tuple(writer.local_details))


def as_written(x: Any) -> float:
    """A NumPy scalar as the shortest float that rounds to it: 0.1, not 0.10000000149."""
    return float(str(x) if x.dtype == np.float32 else x)


class _OutlineWriter(Visitor[str]):
    """Writes a program out as text to be hashed, with a name in place of each array.

    A value is named by the position of the equation that made it, so the text does not depend on
    JAX's names for variables.
    """

    def __init__(self) -> None:
        self.words: list[str] = []
        self.numbers: list[float] = []
        self.arrays: list[Any] = []
        self.local_details: list[Hashable] = []
        #: The name of each distinct constant, by its dtype, shape and content.
        self.constant_names: dict[str, str] = {}
        self._written: dict[int, str] = {}

    def write(self, program: Program) -> str:
        """Writes a program, unless it has been written already, and returns its name."""
        if id(program) not in self._written:
            inputs = jaxprs.opened(program)[0].invars
            results = self.run(program, [self._named(str(_type_of(var))) for var in inputs])
            self._written[id(program)] = self._named(f"return {results}")
        return self._written[id(program)]

    def _named(self, words: str) -> str:
        """Appends `words` to the text, and returns a name for what they describe."""
        self.words.append(words)
        return f"v{len(self.words)}"

    def constant(self, value: Any) -> str:
        # A traced constant belongs to an enclosing transform, so its value is not known.
        if isinstance(value, jax.core.Tracer):
            self.local_details.append(_ByIdentity(value))
            return "outer"
        with jax.core.eval_context():
            x = jax.random.key_data(value) if is_key(value) else value
            # A large array may be spread over processes, and would take long to fetch and hash.
            x = x if isinstance(x, jax.Array) and x.nbytes >= _LARGE_BYTES else np.asarray(x)
            is_number = x.shape == () and x.dtype.kind != "c"
            content = x.item() if is_number else _digest(x)
        if (key := f"{x.dtype}{x.shape}{content}") not in self.constant_names:
            self.constant_names[key] = f"{x.dtype}{x.shape}#{len(self.constant_names)}"
            if is_number:
                self.numbers.append(as_written(x))
            else:
                self.arrays.append(x)
        return self.constant_names[key]

    def visit(self, eqn: Equation, operands: list[str]) -> Sequence[str]:
        name = eqn.primitive.name
        if "callback" in eqn.params:
            self._note_callback(eqn.params["callback"], depth=6)
        if eqn.primitive is mark_p and not eqn.params["tag"].is_outlined:
            return operands
        if name in _PASS_THROUGH:
            self.local_details.append((name, *operands, _ADDRESS.sub("", repr(eqn.params))))
            return operands[: len(eqn.outvars)]
        options = {key: self._option(x) for key, x in sorted(eqn.params.items()) if key != "name"}
        made = self._named(f"{name}{options}{operands}")
        return [f"{made}.{i}" for i in range(len(eqn.outvars))]

    def _option(self, x: object) -> object:
        """An equation's parameter, in a form whose `repr` is the same in every process."""
        if x is None or isinstance(x, _PLAIN_OPTIONS):
            return x
        if isinstance(x, tuple | list):
            return [*map(self._option, x)]
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            return self.write(x)
        if isinstance(x, numbers.Real | np.ndarray):
            return self.constant(x)
        if isinstance(x, jax.sharding.Sharding | jax.sharding.Mesh | jax.sharding.AbstractMesh):
            self.local_details.append(x)
            return None
        if not callable(x):
            self.local_details.append(_ADDRESS.sub("", repr(x)))
        return type(x).__name__

    def _note_callback(self, x: Any, depth: int) -> None:
        """Adds a host callback's code, and the values that it holds, to `local_details`.

        JAX wraps the user's function anew in each trace, so the wrappers never compare equal. This
        method therefore unwraps up to `depth` levels and records what is inside.
        """
        inner: Sequence[Any] = ()
        if isinstance(x, types.FunctionType):
            self.local_details.append(x.__code__)
            inner = [*(x.__defaults__ or ()), *(c.cell_contents for c in x.__closure__ or ())]
        elif isinstance(x, functools.partial):
            inner = [x.func, *x.args, *x.keywords.values()]
        elif isinstance(x, types.MethodType | types.BuiltinMethodType):
            self.local_details.append((x.__name__, _ByIdentity(x.__self__)))
        elif isinstance(x, tuple):
            inner = x
        elif hasattr(x, "callback_func"):
            inner = [x.callback_func]
        else:
            by_value = isinstance(x, numbers.Number | str | jax.tree_util.PyTreeDef)
            self.local_details.append(x if by_value else _ByIdentity(x))
        for each in inner if depth else ():
            self._note_callback(each, depth - 1)


def _digest(x: Any) -> object:
    if isinstance(x, jax.Array):
        return int(checksum_of(x))
    return hashlib.sha256(x.ravel().view("u1").data).hexdigest()


def _type_of(var: Any) -> tuple[Any, ...]:
    return getattr(var.aval, "dtype", None), getattr(var.aval, "shape", None)


class _ByIdentity:
    """Compares an object by identity, and keeps it alive so that its `id` is not reused."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.held is self.held

    def __hash__(self) -> int:
        return id(self.held)
