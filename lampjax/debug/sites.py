"""Finds the op, layer and line that an equation of a traced program comes from.

Each op and layer is traced inside a `jax.named_scope` whose name has the number of its CallSite.
JAX keeps these scopes through every transform, and in the backward pass too.
"""

import copy
import inspect
import re
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import jax

from lampjax.core import context
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program
from lampjax.core.tracing.lines import Line, lines_of, users_line
from lampjax.core.tracing.visitor import Path
from lampjax.core.types import PyTree
from lampjax.debug.tracing import TraceObserver
from lampjax.nn import Repeat
from lampjax.params import Module
from lampjax.params.module import describe

_SCOPE = re.compile(r"lampjax_site_(\d+)")


class CallSite(NamedTuple):
    """One call of an op or, where `op` is None, of a layer."""

    op: str | None
    layer: Module | None
    line: Line | None


class Location(NamedTuple):
    """Where an equation comes from, in the terms that an error message uses."""

    #: The lampjax op; for plain JAX code, the function or the primitive.
    op: str | None = None
    layer: Module | None = None
    line: Line | None = None
    #: The iteration of each enclosing loop, such as "repeat 2", from the outermost loop inwards.
    steps: tuple[str, ...] = ()
    #: The number of the op's CallSite. None outside a lampjax op.
    site: int | None = None

    def described(self) -> list[str]:
        """The lines of an error message that say where this is."""
        within = [f"the layer {describe(self.layer)}"] if self.layer is not None else []
        within += self.steps
        lines = [f"  in {', '.join(within)}"] if within else []
        if self.line:
            lines.append(f"  at {self.line}: {self.line.text}".removesuffix(": "))
        return lines


class SiteRecorder(TraceObserver):
    """Records the CallSites while a function is traced, and later maps equations back to them."""

    def __init__(self) -> None:
        self.sites: list[CallSite] = []
        #: The CallSites that are running, outermost first. An exception leaves them on the stack,
        #: so that the error can be located.
        self.stack: list[CallSite] = []
        self._forward: dict[object, list[str]] = {}

    def run_op(self, name: str, run: Callable[[], PyTree], operands: PyTree) -> PyTree:
        site = CallSite(name, *_caller())
        if self.stack and self.stack[-1].op and self.stack[-1].line == site.line:
            # An op that another op calls gets no CallSite of its own.
            return run()
        return self.within(site, lambda: self.as_step(run, operands))

    def as_step(self, run: Callable[[], PyTree], operands: PyTree) -> PyTree:
        """Runs an op that the user's code called, inside its scope. A subclass can add to this."""
        return run()

    def layer(self, module: Module, run: Callable[[], PyTree]) -> PyTree:
        # The observer is part of JAX's trace cache key. Giving each layer call a new copy forces a
        # jitted function that two layers share to be traced for each, with that layer's scopes.
        with context.changed(observer=copy.copy(self)):
            return self.within(CallSite(None, module, _caller()[1]), run)

    def within(self, site: CallSite, run: Callable[[], PyTree]) -> PyTree:
        depth = len(self.stack)
        self.sites.append(site)
        self.stack.append(site)
        with jax.named_scope(f"lampjax_site_{len(self.sites) - 1}"):
            result = run()
        del self.stack[depth:]
        return result

    def record_primitives(self, program: Program) -> None:
        """Records the forward primitives by traceback, to name their derivatives after them."""
        for eqn in jaxprs.equations(program):
            if eqn.source_info.traceback and not _is_call(eqn):
                self._forward.setdefault(eqn.source_info.traceback, []).append(eqn.primitive.name)

    def location(self, path: Path) -> Location:
        """The Location of the last equation of `path`."""
        location = Location()
        for eqn, step in path:
            for number in site_numbers(eqn):
                op, layer, line = self.sites[number]
                layer = location.layer if layer is None else layer
                location = Location(
                    op, layer, line or location.line, location.steps, number if op else None
                )
            if location.site is not None:
                continue
            if line := users_line(lines_of(eqn)):
                location = location._replace(op=None, line=line)
            location = location._replace(op=location.op or self._name(eqn))
            if step is not None:
                repeat = isinstance(location.layer, Repeat)
                words = f"repeat {step}" if repeat else f"step {step} of a loop"
                location = location._replace(steps=(*location.steps, words))
        return location

    def _name(self, eqn: Equation) -> str | None:
        if _is_call(eqn):
            return str(eqn.params.get("name", "")).lstrip("_") or None
        forward = self._forward.get(eqn.source_info.traceback, [eqn.primitive.name])
        return eqn.primitive.name if eqn.primitive.name in forward else forward[-1]


def site_numbers(eqn: Equation) -> list[int]:
    """The numbers of the CallSites around an equation within its own program, outermost first."""
    return [int(number) for number in _SCOPE.findall(str(eqn.source_info.name_stack))]


def _is_call(eqn: Equation) -> bool:
    return eqn.primitive.name in ("scan", "while", "cond") or jaxprs.called(eqn) is not None


def _caller() -> tuple[Module | None, Line | None]:
    """The innermost Module that has a method running, and the user's innermost line."""
    layer, lines = None, []
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        lines.append(Line(frame.f_code.co_filename, frame.f_lineno))
        if layer is None and frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            layer = owner if isinstance(owner, Module) and "_lj_path" in vars(owner) else None
        frame = frame.f_back
    return layer, users_line(lines)
