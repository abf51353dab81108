"""`wengert`: a computation as a list of lampjax ops, read off its traced program."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While, is_backward
from lampjax.core.tracing.lines import callers, is_ours, lines_of
from lampjax.core.tracing.marks import Tag, mark, mark_p
from lampjax.core.tracing.visitor import Path, Visitor
from lampjax.core.types import PyTree
from lampjax.debug.sites import Location, SiteRecorder, site_numbers
from lampjax.debug.steps import Step, WengertList
from lampjax.debug.tracing import inputs_of, program_of
from lampjax.params.module import path_of
from lampjax.params.spec import Entry


def wengert(f: Callable[..., Any], /, *args: PyTree) -> WengertList:
    """Lists the steps of a computation in order, as a Wengert list.

    The steps are lampjax ops, your own plain JAX calls, and the inputs, parameters and constants
    that they read. A loop's body is listed once. If `f` takes a gradient, the backward pass is
    listed too, in steps such as `linear backward`.

    Python numbers that are written in the code are not steps. Each step has these attributes:

    | attribute | meaning |
    |---|---|
    | `id` | its position in the list |
    | `op` | the name of the op or JAX call, or `"input"`, `"parameter"` or `"constant"` |
    | `parents` | the ids of the steps that it reads, in the order of its arguments |
    | `shape`, `dtype` | those of its result |
    | `uses` | how often later steps read it |
    | `layer` | the dotted name of the layer that it runs in |
    | `source` | your `file:line` |
    | `name` | the name of an input or a parameter |
    | `repeats` | how often the scans around it run it |

    Args:
        f: The function to list. It is traced, and is run only if it branches in Python on a boolean
            or an integer that a lampjax op gave.
        *args: The arguments of `f`, such as a Registry and a batch.

    Returns:
        A tuple of the steps, which prints as a table and draws as a graph in a notebook.

    Examples:
        >>> lj.wengert(lambda x: lj.softmax(x * x), lj.Variable([1.0, 2.0]))
        id  step            value        uses  layer
        0   input x         float32(2,)  2
        1   multiply(0, 0)  float32(2,)  1
        2   softmax(1)      float32(2,)  0
    """
    inputs, call = inputs_of(f, args)
    recorder = _OpMarker()
    program, _ = recorder.watch(program_of, call, [x.array for x in inputs])
    recorder.record_primitives(program)
    builder = _ListBuilder(recorder)
    values = []
    for x, aval in zip(inputs, program.in_avals, strict=True):
        op = "parameter" if isinstance(x.holder, Entry) else "input"
        values.append(_Provenance(pending=Step(0, op, (), aval.shape, aval.dtype, name=x.name)))
        if op == "input":  # A parameter is listed where it is first read.
            builder.listed(values[-1])
    for value in builder.run(program, values):
        builder.listed(value)
    uses = collections.Counter(parent for step in builder.steps for parent in step.parents)
    return WengertList(dataclasses.replace(step, uses=uses[step.id]) for step in builder.steps)


@dataclasses.dataclass(frozen=True)
class _Result(Tag):
    """Marks an op's result."""


@dataclasses.dataclass(frozen=True)
class _Operand(Tag):
    """Marks an op's operand, to record the argument order. The body may read in another order."""


class _OpMarker(SiteRecorder):
    """Marks the operands and the results of each op, so that ops can be found in the program."""

    def as_step(self, run: Callable[[], PyTree], operands: PyTree) -> PyTree:
        for x in jax.tree.leaves(operands):
            if isinstance(x, jax.Array | np.ndarray):
                mark(x, _Operand())
        return jax.tree.map(lambda x: mark(x, _Result()) if isinstance(x, jax.Array) else x, run())


@dataclasses.dataclass(eq=False)
class _Provenance:
    """Links one value of the program to its own step, or to the steps that it was computed from."""

    #: The steps that the value was computed from, and how often each was read. Some of these steps
    #: may not be in the list yet.
    parents: collections.Counter["_Provenance"] = dataclasses.field(
        default_factory=collections.Counter
    )
    #: The Step whose result is this value, if any. `_ListBuilder.listed` appends the Step to the
    #: list and assigns its `id`.
    pending: Step | None = None
    id: int | None = None
    #: The CallSite number of the op whose backward pass computes this value. Such a value becomes a
    #: step only if it is used outside that op's backward pass.
    backward_of: int | None = None


#: The steps that a value was computed from, and how often each was read.
_Parents = collections.Counter[_Provenance]


class _ListBuilder(Visitor[_Provenance]):
    """Walks a program, and lists one step for each op or JAX call of the user's."""

    def __init__(self, recorder: SiteRecorder) -> None:
        self._recorder = recorder
        self.steps: list[Step] = []
        self._given: dict[int | None, list[_Provenance]] = collections.defaultdict(list)
        self._constants: dict[int, _Provenance] = {}

    def listed(self, value: _Provenance) -> int | None:
        """Lists the step of `value` if it is new, and returns its id. None if it is not a step."""
        if value.pending is not None and value.id is None:
            ids = [self.listed(parent) for parent in value.parents.elements()]
            value.id = len(self.steps)
            parents = tuple(i for i in ids if i is not None)
            self.steps.append(dataclasses.replace(value.pending, id=value.id, parents=parents))
        return value.id

    def constant(self, x: Any) -> _Provenance:
        if not np.ndim(x):
            return _Provenance()
        constant = _Provenance(pending=Step(0, "constant", (), x.shape, x.dtype))
        return self._constants.setdefault(id(x), constant)

    def visit(self, eqn: Equation, operands: list[_Provenance]) -> Sequence[_Provenance]:
        path: Path = (*self.path, (eqn, None))
        location = self._recorder.location(path)
        if _is_result(eqn):
            parents = _in_order(_merged(operands), _merged(self._given.pop(location.site, [])))
            return self._steps(eqn, parents, location, path)
        if eqn.primitive is mark_p and isinstance(eqn.params["tag"], _Operand):
            self._given[location.site] += operands
        worth_opening = _is_the_users if location.site is None else _is_result
        if any(map(worth_opening, jaxprs.inner_equations(eqn))):
            return super().visit(eqn, operands)
        return self.primitive(eqn, operands)

    def primitive(self, eqn: Equation, operands: list[_Provenance]) -> Sequence[_Provenance]:
        path: Path = (*self.path, (eqn, None))
        location = self._recorder.location(path)
        if location.site is not None and any(is_backward(outer) for outer, _ in path):
            parents = _merged(operands, location.site)
            for parent in parents:
                self.listed(parent)
            location = location._replace(op=f"{location.op} backward")
            return [
                _Provenance(parents, _step(v, location, path), None, location.site)
                for v in eqn.outvars
            ]
        if location.site is None and _is_written_by_the_user(eqn):
            return self._steps(eqn, _merged(operands), location, path)
        return [_Provenance(_merged(operands))] * len(eqn.outvars)

    def _steps(
        self, eqn: Equation, parents: _Parents, location: Location, path: Path
    ) -> list[_Provenance]:
        values = [_Provenance(parents, _step(var, location, path)) for var in eqn.outvars]
        for value in values:
            self.listed(value)
        return values

    def scan(self, eqn: Equation, loop: Scan) -> list[_Provenance]:
        return self.run_inside(eqn, loop.body, loop.operands)

    def while_loop(self, eqn: Equation, loop: While) -> list[_Provenance]:
        return self.run_inside(eqn, loop.body, [*loop.body_consts, *loop.carry])

    def cond(
        self,
        eqn: Equation,
        branches: Sequence[Program],
        index: _Provenance,
        args: list[_Provenance],
    ) -> list[_Provenance]:
        path: Path = (*self.path, (eqn, None))
        taken = [self.run_inside(eqn, branch, args) for branch in branches]
        location = self._recorder.location(path)._replace(op="cond")
        return [
            _Provenance(_merged([index, *each]), _step(var, location, path))
            for var, each in zip(eqn.outvars, zip(*taken, strict=True), strict=True)
        ]


def _merged(operands: Sequence[_Provenance], backward_of: int | None = None) -> _Parents:
    """The steps that `operands` come from, with counts.

    A step counts twice only if one equation reads it twice, as in `x * x`.
    """
    direct = collections.Counter(operands)

    def behind(value: _Provenance) -> _Parents:
        inside = backward_of is not None and value.backward_of == backward_of
        is_step = value.pending is not None and not inside
        return collections.Counter({value: direct[value]}) if is_step else value.parents

    return functools.reduce(operator.or_, map(behind, operands), collections.Counter())


def _in_order(read: Any, given: _Parents) -> _Parents:
    """An op's parents: its `given` operands in order, and then other steps that its body `read`.

    Constants that belong to the op's body are left out.
    """
    rest = {value: 1 for value in read if value not in given and value.pending.op != "constant"}
    return given + collections.Counter(rest)


def _step(var: Any, location: Location, path: Path) -> Step:
    scans = (eqn for eqn, _ in path[:-1] if eqn.primitive.name == "scan")
    return Step(
        id=0,
        op=location.op or path[-1][0].primitive.name,
        parents=(),
        shape=var.aval.shape,
        dtype=var.aval.dtype,
        layer="" if location.layer is None else path_of(location.layer),
        source=str(location.line or ""),
        repeats=math.prod(eqn.params["length"] for eqn in scans),
    )


def _is_result(eqn: Equation) -> bool:
    return eqn.primitive is mark_p and isinstance(eqn.params["tag"], _Result)


def _is_written_by_the_user(eqn: Equation) -> bool:
    return any(not is_ours(line.file) for line in callers(lines_of(eqn))[:1])


def _is_the_users(eqn: Equation) -> bool:
    """Whether the equation comes from a lampjax op or layer, or from the user's own code.

    A call that contains such an equation is listed by its contents. Any other call, such as a
    `jax.numpy` function, is one step.
    """
    return bool(site_numbers(eqn)) or _is_written_by_the_user(eqn)
