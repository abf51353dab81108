"""Adds run-time checks that raise if a program uses a number that JAX silently got wrong.

JAX clamps an index that is out of range, so `x[4]` of four entries reads `x[3]`. That is an error
only if the entry is then used. Correct programs often read too far and discard what they read:

>>> x, i = np.ones(4), np.array([3, 4])
>>> lj.jit(lambda x, i: jnp.where(i < 4, x[i], 0))(x, i).tolist()
[1.0, 0.0]
>>> lj.jit(lambda x, i: x[i])(x, i)
Traceback (most recent call last):
lampjax.ops.checks.DomainError: ... an index is out of range for shape (4,), ...

The check is taint tracking, entry by entry:

1. `sources.py` finds the equations that may give a wrong number. Their results are *tainted*, and
   each gets a boolean mask of the entries that are wrong.
2. `masks.py` propagates that mask through each later equation. A `where`, or a product with 0,
   takes entries out of the mask.
3. A wrong entry counts as used if it reaches a result, or an equation that no mask can be
   propagated through. The program then marks a number that fails its `Bounds` check, and
   `checked_jit` raises for that as it does for any bad index.

The masks are traced arrays, which the compiled program computes. They are not propagated through a
backward pass, since a gradient is wrong only if the forward pass was.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from lampjax.autodiff.audit.masks import WrongEntries, propagate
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
    """One run of an equation that may give wrong entries."""

    check: Bounds
    #: A number that fails `check` if any entry was wrong, and is otherwise 0.
    offender: Array
    #: Whether the wrong entries have met an equation that could discard some of them.
    may_be_discarded: bool = False
    #: Whether all the wrong entries have been reported, so that they need no more tracking.
    is_reported: bool = False

    def report(self, wrong: WrongEntries | None = None) -> None:
        """Makes the program raise if any entry of `wrong.mask` is True.

        Without `wrong`, the program raises if the original equation got any entry wrong.
        """
        if wrong is None or wrong.is_complete:
            self.is_reported = True
            mark(self.offender, _Fault(self.check))
        else:
            mark(self.offender * wrong.mask.any(), _Fault(self.check))


@dataclasses.dataclass(eq=False)
class _Tainted:
    """An array that may have wrong entries."""

    value: Any
    wrong: dict[_Origin, WrongEntries]
    #: Whether any equation has taken the array as an operand.
    is_read: bool = False


def with_value_checks(program: Program) -> Program:
    """`program` with the run-time checks added, or unchanged if nothing in it can go wrong."""
    inserter = _CheckInserter(program)
    if not inserter.sources:
        return program

    def checked(*args: Any) -> list[Any]:
        # Collect the marks now and repeat them at the top level. Inside a loop, a later gradient
        # could drop a mark that no result depends on.
        results, faults = collect(lambda: inserter.run(program, args), _Fault)
        for fault, offenders in faults:
            mark(offenders.max(initial=0).view(jax.dtypes.canonicalize_dtype(int)), fault.check)
        return results

    return jax.make_jaxpr(checked)(*(var.aval for var in jaxprs.opened(program)[0].invars))


class _CheckInserter(Rewrite):
    """Rebuilds each loop, branch and remat that holds an error source, with the checks inside.

    Masks are not passed into or out of the body of a loop, branch or remat. So a wrong entry that
    enters or leaves a body counts as used.
    """

    def __init__(self, program: Program) -> None:
        equations = jaxprs.distinct_equations(program)
        #: How to check each equation that may go wrong, by the equation's `id`.
        self.sources = {id(eqn): source for eqn in equations if (source := source_of(eqn))}
        #: Whether each program holds an error source, by the program's `id`.
        self._holding: dict[int, bool] = {}
        #: The equations and results of the forward pass, which excludes anything that only a
        #: backward pass needs. An equation is listed by its `id`, and a result as `(id(jaxpr),
        #: position)`.
        self.forward: set[Any] = set()
        if self.sources:
            self._find_forward(program, [True] * len(jaxprs.opened(program)[0].outvars))

    def _find_forward(self, program: Program, wanted: Sequence[bool]) -> None:
        """Fills in `self.forward`, from the last equation back. `wanted` has a flag per result."""
        jaxpr, _ = jaxprs.opened(program)
        read = {*_variables(jaxpr.outvars)}
        needed = {*_variables([x for x, w in zip(jaxpr.outvars, wanted, strict=True) if w])}
        self.forward |= {(id(jaxpr), i) for i, is_wanted in enumerate(wanted) if is_wanted}
        for eqn in reversed(jaxpr.eqns):
            # Count an unread value as needed: it may be the loss of a program that returns only the
            # gradient.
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
        tracker, jaxpr = _TaintTracker(self), jaxprs.opened(program)[0]
        results = tracker.run(program, args)
        for i, x in enumerate(results):
            if (id(jaxpr), i) in self.forward:
                _report_as_used(x)
        tracker.finish()
        return [*map(_value, results)]

    def call(self, eqn: Equation, program: Program, operands: list[Any]) -> Sequence[Any]:
        if "prevent_cse" in eqn.params:  # Give a remat the new body, and keep its settings.
            inner, consts = jaxprs.opened(jax.make_jaxpr(partial(self.run, program))(operands))
            if not consts:
                return jaxprs.bind(eqn.replace(params=eqn.params | {"jaxpr": inner}), operands)
        return super().call(eqn, program, operands)


class _TaintTracker(Visitor[Any]):
    """Runs one body, with a `_Tainted` in place of each array that may have wrong entries."""

    def __init__(self, inserter: _CheckInserter) -> None:
        self._inserter = inserter
        self._origins: list[_Origin] = []
        self._tainted: list[_Tainted] = []

    def finish(self) -> None:
        """Reports wrong entries that reached no result but were not discarded.

        This happens when the program returns only a gradient, and not the loss that was wrong.
        """
        for origin in self._origins:
            if not origin.may_be_discarded and not origin.is_reported:
                origin.report()
        for x in self._tainted:
            for origin, wrong in _wrong(x).items():
                if not x.is_read and not wrong.is_complete:
                    origin.report(wrong)

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        values, is_forward = [*map(_value, operands)], id(eqn) in self._inserter.forward
        operands = operands if is_forward else values
        is_tainted, source = any(map(_wrong, operands)), self._inserter.sources.get(id(eqn))
        is_plain_call = eqn.primitive.name in ("jit", "closed_call")
        if is_plain_call and (is_tainted or self._inserter.enters(eqn)):
            return super().visit(eqn, operands)
        for x in operands:
            if isinstance(x, _Tainted):
                x.is_read = True
        if is_tainted and (plain := _plain_form(eqn)):
            # Keep the equation, for its fast kernel or its custom derivative. Compute the masks by
            # also running its plain form. XLA removes the parts of that second run that the masks
            # do not need.
            count = len(jaxprs.opened(plain)[0].invars)
            copies = _TaintTracker(self._inserter).run(plain, operands[len(operands) - count :])
            return [*map(self._taint, self._inserter.visit(eqn, values), map(_wrong, copies))]
        wrong = _propagate_all(eqn, operands) if is_tainted else {}
        if source and is_forward:
            mask, offender = source.find(eqn, values)
            self._origins.append(_Origin(source.check, offender))
            wrong[self._origins[-1]] = WrongEntries(mask)
        # The mask now tracks the bad index, so the `SubscriptBounds` mark is dropped. Replace the
        # mark's result with zero, which is in range, so that the equations that read the result
        # produce no NaN.
        if is_mark(eqn, SubscriptBounds):
            return [self._taint(jnp.zeros_like(values[0]), wrong)]
        return [self._taint(x, wrong) for x in self._inserter.visit(eqn, values)]

    def _taint(self, value: Any, wrong: dict[_Origin, WrongEntries]) -> Any:
        """`value` as a `_Tainted`, or as it is if it has no wrong entries."""
        if not wrong:
            return value
        self._tainted.append(_Tainted(value, wrong))
        return self._tainted[-1]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _plain_form(eqn: Equation) -> Program | None:
    """A program of ordinary primitives that computes what `eqn` does, if `eqn` holds one.

    That is the body of a call with a custom derivative, or the default branch of
    `lax.platform_dependent`.
    """
    if eqn.effects:
        return None
    if eqn.params.get("branches_platforms"):
        return eqn.params["branches"][-1]
    return jaxprs.called(eqn)


def _value(x: Any) -> Any:
    return x.value if isinstance(x, _Tainted) else x


def _wrong(x: Any) -> dict[_Origin, WrongEntries]:
    """The wrong entries of `x` that have not been reported yet, by their origin."""
    found = x.wrong if isinstance(x, _Tainted) else {}
    return {origin: wrong for origin, wrong in found.items() if not origin.is_reported}


def _report_as_used(x: Any) -> None:
    """Reports the wrong entries of `x` as used, after which they need no more tracking."""
    for origin, wrong in _wrong(x).items():
        origin.report(wrong)
    if isinstance(x, _Tainted):
        x.wrong = {}


def _propagate_all(eqn: Equation, operands: list[Any]) -> dict[_Origin, WrongEntries]:
    """The wrong entries of the equation's result, by their origin.

    If no mask can be propagated through the equation, its operands are reported as used instead.
    """
    result: dict[_Origin, WrongEntries] = {}
    for i, x in enumerate(operands):
        for origin, before in _wrong(x).items():
            trusted = [None if origin in _wrong(y) else _value(y) for y in operands]
            after = propagate(eqn, i, before, trusted)
            if after is None:
                for y in operands:
                    _report_as_used(y)
                return {}
            origin.may_be_discarded |= not after.is_complete
            if other := result.get(origin):
                after = WrongEntries(
                    after.mask | other.mask, after.is_complete or other.is_complete
                )
            result[origin] = after
    return result
