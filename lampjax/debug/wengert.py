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
from lampjax.debug.sites import Place, Recorder, site_numbers
from lampjax.debug.steps import Step, WengertList
from lampjax.debug.tracing import inputs_of, program_of
from lampjax.params.module import path_of
from lampjax.params.spec import Entry


def wengert(f: Callable[..., Any], /, *args: Any) -> WengertList:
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
    recorder = _Marker()
    program, _ = recorder.watch(program_of, call, [x.array for x in inputs])
    recorder.remember(program)
    lister = _Lister(recorder)
    flows = []
    for x, aval in zip(inputs, program.in_avals, strict=True):
        op = "parameter" if isinstance(x.holder, Entry) else "input"
        flows.append(_Flow(pending=Step(0, op, (), aval.shape, aval.dtype, name=x.name)))
        if op == "input":  # A parameter is listed where it is first read.
            lister.listed(flows[-1])
    for flow in lister.run(program, flows):
        lister.listed(flow)
    uses = collections.Counter(parent for step in lister.steps for parent in step.parents)
    return WengertList(dataclasses.replace(step, uses=uses[step.id]) for step in lister.steps)


@dataclasses.dataclass(frozen=True)
class _Result(Tag):
    """Marks what an op gave."""


@dataclasses.dataclass(frozen=True)
class _Operand(Tag):
    """Marks what an op was given. An op's body need not read its operands in their order."""


class _Marker(Recorder):
    def as_step(self, run: Callable[[], Any], operands: Any) -> Any:
        for x in jax.tree.leaves(operands):
            if isinstance(x, jax.Array | np.ndarray):
                mark(x, _Operand())
        return jax.tree.map(lambda x: mark(x, _Result()) if isinstance(x, jax.Array) else x, run())


@dataclasses.dataclass(eq=False)
class _Flow:
    """What a value of the program stands for: the steps that it was computed from."""

    #: Steps, or parameters and constants yet to be listed, and how often each was read.
    parents: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    #: The step that it is, once something reads it.
    pending: Step | None = None
    id: int | None = None
    #: The op whose backward pass it is part of. Only what leaves that pass is a step.
    backward_of: int | None = None


class _Lister(Visitor[_Flow]):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.steps: list[Step] = []
        self._given: dict[int | None, list[_Flow]] = collections.defaultdict(list)
        self._constants: dict[int, _Flow] = {}

    def listed(self, flow: _Flow) -> int | None:
        """The id of the step that `flow` is, which is added to the list if it is not there yet."""
        if flow.pending is not None and flow.id is None:
            ids = [self.listed(parent) for parent in flow.parents.elements()]
            flow.id = len(self.steps)
            parents = tuple(i for i in ids if i is not None)
            self.steps.append(dataclasses.replace(flow.pending, id=flow.id, parents=parents))
        return flow.id

    def constant(self, x: Any) -> _Flow:
        if not np.ndim(x):
            return _Flow()
        constant = _Flow(pending=Step(0, "constant", (), x.shape, x.dtype))
        return self._constants.setdefault(id(x), constant)

    def visit(self, eqn: Equation, operands: list[_Flow]) -> Sequence[_Flow]:
        path: Path = (*self.path, (eqn, None))
        place = self._recorder.place(path)
        if _is_result(eqn):
            parents = _in_order(_merged(operands), _merged(self._given.pop(place.site, [])))
            return self._steps(eqn, parents, place, path)
        if eqn.primitive is mark_p and isinstance(eqn.params["tag"], _Operand):
            self._given[place.site] += operands
        worth_opening = _is_the_users if place.site is None else _is_result
        if any(map(worth_opening, jaxprs.inner_equations(eqn))):
            return super().visit(eqn, operands)
        return self.primitive(eqn, operands)

    def primitive(self, eqn: Equation, operands: list[_Flow]) -> Sequence[_Flow]:
        path: Path = (*self.path, (eqn, None))
        place = self._recorder.place(path)
        if place.site is not None and any(is_backward(outer) for outer, _ in path):
            parents = _merged(operands, place.site)
            for parent in parents:
                self.listed(parent)
            place = place._replace(op=f"{place.op} backward")
            return [_Flow(parents, _step(v, place, path), None, place.site) for v in eqn.outvars]
        if place.site is None and _is_written_by_the_user(eqn):
            return self._steps(eqn, _merged(operands), place, path)
        return [_Flow(_merged(operands))] * len(eqn.outvars)

    def _steps(self, eqn: Any, parents: Any, place: Place, path: Path) -> list[_Flow]:
        flows = [_Flow(parents, _step(var, place, path)) for var in eqn.outvars]
        for flow in flows:
            self.listed(flow)
        return flows

    def scan(self, eqn: Equation, loop: Scan) -> list[_Flow]:
        return self.run_inside(eqn, loop.body, loop.operands)

    def while_loop(self, eqn: Equation, loop: While) -> list[_Flow]:
        return self.run_inside(eqn, loop.body, [*loop.body_consts, *loop.carry])

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: _Flow, args: list[_Flow]
    ) -> list[_Flow]:
        path: Path = (*self.path, (eqn, None))
        taken = [self.run_inside(eqn, branch, args) for branch in branches]
        place = self._recorder.place(path)._replace(op="cond")
        return [
            _Flow(_merged([index, *each]), _step(var, place, path))
            for var, each in zip(eqn.outvars, zip(*taken, strict=True), strict=True)
        ]


def _merged(operands: Sequence[_Flow], backward_of: int | None = None) -> Any:
    """The steps behind `operands`. A step counts twice only where one equation reads it twice."""
    direct = collections.Counter(operands)

    def behind(flow: _Flow) -> collections.Counter[Any]:
        inside = backward_of is not None and flow.backward_of == backward_of
        is_step = flow.pending is not None and not inside
        return collections.Counter({flow: direct[flow]}) if is_step else flow.parents

    return functools.reduce(operator.or_, map(behind, operands), collections.Counter())


def _in_order(read: Any, given: Any) -> Any:
    """An op's operands, then what its closures read. Its own constants are left out."""
    rest = {flow: 1 for flow in read if flow not in given and flow.pending.op != "constant"}
    return given + collections.Counter(rest)


def _step(var: Any, place: Place, path: Path) -> Step:
    scans = (eqn for eqn, _ in path[:-1] if eqn.primitive.name == "scan")
    return Step(
        id=0,
        op=place.op or path[-1][0].primitive.name,
        parents=(),
        shape=var.aval.shape,
        dtype=var.aval.dtype,
        layer="" if place.layer is None else path_of(place.layer),
        source=str(place.line or ""),
        repeats=math.prod(eqn.params["length"] for eqn in scans),
    )


def _is_result(eqn: Any) -> bool:
    return eqn.primitive is mark_p and isinstance(eqn.params["tag"], _Result)


def _is_written_by_the_user(eqn: Any) -> bool:
    return any(not is_ours(line.file) for line in callers(lines_of(eqn))[:1])


def _is_the_users(eqn: Any) -> bool:
    """Whether a call with this inside is worth opening, as that of a jax.numpy function is not."""
    return bool(site_numbers(eqn)) or _is_written_by_the_user(eqn)
