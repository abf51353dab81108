"""Raises where a program uses a number that JAX got wrong, such as one read at a clamped index.

The result of an equation that may go wrong (`sources.py`) is *suspect*. A mask says which of its
entries are wrong, and follows them from equation to equation (`masks.py`). A `where`, or a product
with 0, takes entries out of it. Those that reach a result, or an equation that no mask can follow,
are faults. A gradient is not followed: it is wrong only where the forward pass is.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from lampjax.autodiff.audit.masks import Wrong, carried
from lampjax.autodiff.audit.sources import source_of
from lampjax.core.bounds import Bounds, SubscriptBounds
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program
from lampjax.core.tracing.marks import Tag, collect, is_mark, mark
from lampjax.core.tracing.visitor import Rewrite, Visitor


@dataclasses.dataclass(frozen=True)
class _Fault(Tag):
    """Marks a number that fails `check` if a wrong entry was used, and is otherwise 0."""

    check: Bounds


@dataclasses.dataclass(eq=False)
class _Origin:
    """One run of an equation that may go wrong."""

    check: Bounds
    #: A number that fails `check` if it did, and is otherwise 0.
    offender: Array
    #: Whether anything has had the chance to discard a wrong entry.
    is_masked: bool = False
    #: Whether all its wrong entries are faults already, so that they need no more following.
    is_settled: bool = False

    def report(self, wrong: Wrong | None = None) -> None:
        """Makes faults of those wrong entries, or of all."""
        if wrong is None or wrong.is_whole:
            self.is_settled = True
            mark(self.offender, _Fault(self.check))
        else:
            mark(self.offender * wrong.mask.any(), _Fault(self.check))


@dataclasses.dataclass(eq=False)
class _Suspect:
    value: Any
    wrong: dict[_Origin, Wrong]
    is_read: bool = False


def with_value_checks(program: Program) -> Program:
    scopes = _Scopes(program)
    if not scopes.sources:
        return program

    def checked(*args: Any) -> list[Any]:
        # A gradient may drop a mark that no result needs from a loop, so they come out first.
        results, faults = collect(lambda: scopes.run(program, args), _Fault)
        for fault, offenders in faults:
            mark(offenders.max(initial=0).view(jax.dtypes.canonicalize_dtype(int)), fault.check)
        return results

    return jax.make_jaxpr(checked)(*(var.aval for var in jaxprs.opened(program)[0].invars))


class _Scopes(Rewrite):
    """Rebuilds loops, branches and remats. A wrong entry that enters or leaves one is used."""

    def __init__(self, program: Program) -> None:
        equations = jaxprs.distinct_equations(program)
        self.sources = {id(eqn): source for eqn in equations if (source := source_of(eqn))}
        #: By the ids of programs, whether there is a source in them.
        self._holding: dict[int, bool] = {}
        #: What more than a backward pass needs: ids of equations, and (id of a program, result).
        self.forward: set[Any] = set()
        if self.sources:
            self._find_forward(program, [True] * len(jaxprs.opened(program)[0].outvars))

    def _find_forward(self, program: Program, wanted: Sequence[bool]) -> None:
        jaxpr, _ = jaxprs.opened(program)
        read = {*_variables(jaxpr.outvars)}
        needed = {*_variables([x for x, w in zip(jaxpr.outvars, wanted, strict=True) if w])}
        self.forward |= {(id(jaxpr), i) for i, is_wanted in enumerate(wanted) if is_wanted}
        for eqn in reversed(jaxpr.eqns):
            # What nothing reads may be a loss, of which only the gradient is returned.
            results = [x in needed or x not in read for x in eqn.outvars]
            read.update(_variables(eqn.invars))
            if any(results) and not jaxprs.is_backward(eqn):
                self.forward.add(id(eqn))
                needed.update(_variables(eqn.invars))
                for inner in core.jaxprs_in_params(eqn.params):
                    count = len(jaxprs.opened(inner)[0].outvars)
                    self._find_forward(inner, results if count == len(results) else [True] * count)

    def enters(self, eqn: Equation) -> bool:
        return any(map(self._holds_sources, core.jaxprs_in_params(eqn.params)))

    def _holds_sources(self, program: Program) -> bool:
        if id(program) not in self._holding:
            holds = any(id(eqn) in self.sources or self.enters(eqn) for eqn in program.eqns)
            self._holding[id(program)] = holds
        return self._holding[id(program)]

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        follower, jaxpr = _Follower(self), jaxprs.opened(program)[0]
        results = follower.run(program, args)
        for i, x in enumerate(results):
            if (id(jaxpr), i) in self.forward:
                _used(x)
        follower.finish()
        return [*map(_value, results)]

    def call(self, eqn: Equation, program: Program, operands: list[Any]) -> Sequence[Any]:
        if "prevent_cse" in eqn.params:  # A remat keeps its settings, with the new body.
            inner, consts = jaxprs.opened(jax.make_jaxpr(partial(self.run, program))(operands))
            if not consts:
                return jaxprs.bind(eqn.replace(params=eqn.params | {"jaxpr": inner}), operands)
        return super().call(eqn, program, operands)


class _Follower(Visitor[Any]):
    """Runs one scope, on arrays and Suspects."""

    def __init__(self, scopes: _Scopes) -> None:
        self._scopes = scopes
        self._origins: list[_Origin] = []
        self._suspects: list[_Suspect] = []

    def finish(self) -> None:
        """Reports what only a gradient has used, and so has reached no result."""
        for origin in self._origins:
            if not origin.is_masked and not origin.is_settled:
                origin.report()
        for x in self._suspects:
            for origin, wrong in _wrong(x).items():
                if not x.is_read and not wrong.is_whole:
                    origin.report(wrong)

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        values, is_forward = [*map(_value, operands)], id(eqn) in self._scopes.forward
        operands = operands if is_forward else values
        is_suspect, source = any(map(_wrong, operands)), self._scopes.sources.get(id(eqn))
        is_plain_call = eqn.primitive.name in ("jit", "closed_call")
        if is_plain_call and (is_suspect or self._scopes.enters(eqn)):
            return super().visit(eqn, operands)
        for x in operands:
            if isinstance(x, _Suspect):
                x.is_read = True
        if is_suspect and (plain := _plain_form(eqn)):
            # The equation stays, for its kernel or its derivative. XLA keeps the copy's masks.
            count = len(jaxprs.opened(plain)[0].invars)
            copies = _Follower(self._scopes).run(plain, operands[len(operands) - count :])
            return [*map(self._suspect, self._scopes.visit(eqn, values), map(_wrong, copies))]
        wrong = _carried(eqn, operands) if is_suspect else {}
        if source and is_forward:
            mask, offender = source.find(eqn, values)
            self._origins.append(_Origin(source.check, offender))
            wrong[self._origins[-1]] = Wrong(mask)
        if is_mark(eqn, SubscriptBounds):  # It now passes its own check, and so makes no NaN.
            return [self._suspect(jnp.zeros_like(values[0]), wrong)]
        return [self._suspect(x, wrong) for x in self._scopes.visit(eqn, values)]

    def _suspect(self, value: Any, wrong: dict[_Origin, Wrong]) -> Any:
        if not wrong:
            return value
        self._suspects.append(_Suspect(value, wrong))
        return self._suspects[-1]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _plain_form(eqn: Equation) -> Program | None:
    """What a call with a derivative rule computes, or the default of a choice among platforms."""
    if eqn.effects:
        return None
    if eqn.params.get("branches_platforms"):
        return eqn.params["branches"][-1]
    return jaxprs.called(eqn)


def _value(x: Any) -> Any:
    return x.value if isinstance(x, _Suspect) else x


def _wrong(x: Any) -> dict[_Origin, Wrong]:
    found = x.wrong if isinstance(x, _Suspect) else {}
    return {origin: wrong for origin, wrong in found.items() if not origin.is_settled}


def _used(x: Any) -> None:
    for origin, wrong in _wrong(x).items():
        origin.report(wrong)
    if isinstance(x, _Suspect):
        x.wrong = {}


def _carried(eqn: Equation, operands: list[Any]) -> dict[_Origin, Wrong]:
    """The wrong entries of the equation's result. If they cannot be told, its operands are used."""
    result: dict[_Origin, Wrong] = {}
    for i, x in enumerate(operands):
        for origin, before in _wrong(x).items():
            sound = [None if origin in _wrong(y) else _value(y) for y in operands]
            after = carried(eqn, i, before, sound)
            if after is None:
                for y in operands:
                    _used(y)
                return {}
            origin.is_masked |= not after.is_whole
            if other := result.get(origin):
                after = Wrong(after.mask | other.mask, after.is_whole or other.is_whole)
            result[origin] = after
    return result
