"""Helpers that read jaxprs in the same way in every supported version of JAX.

>>> program, _ = trace(lambda: jax.jit(lambda x: jax.lax.sin(x))(1.0))
>>> [eqn.primitive.name for eqn in equations(program)]
['jit', 'sin']
"""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

Program: TypeAlias = core.Jaxpr | core.ClosedJaxpr
Equation: TypeAlias = core.JaxprEqn

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg not
    or pow real reduce_precision rem round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan
    tanh xor
"""
#: The primitives for which each entry of the result depends on that entry of the operands alone.
ELEMENTWISE = frozenset(_ELEMENTWISE.split())


def shape_of(atom: Any) -> tuple[int, ...]:
    """The shape of an equation's operand or result."""
    return getattr(atom.aval, "shape", ())


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses Python's garbage collector.

    Tracing makes many objects and keeps nearly all of them, so collecting then only wastes time.
    """
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def trace(f: Callable[[], Any]) -> tuple[core.ClosedJaxpr, Any]:
    """The program that `f()` runs, and the tree structure of its result."""
    with collector_paused():
        program, shapes = jax.make_jaxpr(f, return_shape=True)()
    return program, jax.tree.structure(shapes)


def opened(program: Program) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The program's plain Jaxpr, and the values of its constants."""
    if isinstance(program, core.ClosedJaxpr):
        return program.jaxpr, program.consts
    return program, ()


def pruned(program: Program, used: Sequence[bool]) -> core.ClosedJaxpr:
    """`program` with only the results that are `used`, and only what those depend on."""
    jaxpr, consts = opened(program)
    jaxpr, used_consts, _ = partial_eval.dce_jaxpr_consts(jaxpr, used, instantiate=True)
    return core.ClosedJaxpr(jaxpr, [*itertools.compress(consts, used_consts)])


def equations(program: Program) -> Iterator[Equation]:
    """The equations of `program`, and of the programs inside it."""
    for eqn in program.eqns:
        yield eqn
        yield from inner_equations(eqn)


def distinct_equations(program: Program) -> Iterator[Equation]:
    """Like `equations`, but in no order, and a program that is called many times is read once."""
    waiting, seen = [program], set()
    for each in waiting:
        yield from each.eqns
        for inner in (x for eqn in each.eqns for x in core.jaxprs_in_params(eqn.params)):
            if id(inner) not in seen:
                seen.add(id(inner))
                waiting.append(inner)


def inner_equations(eqn: Equation) -> Iterator[Equation]:
    """The equations of the programs that `eqn` holds, at any depth."""
    for inner in core.jaxprs_in_params(eqn.params):
        yield from equations(inner)


def bind(eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    """Runs an equation on new operands, keeping its source line and its name scope."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def is_backward(eqn: Equation) -> bool:
    """Whether the equation is part of a gradient's backward pass."""
    return "transpose(" in str(eqn.source_info.name_stack)


def called(eqn: Equation) -> Program | None:
    """The body of a plain call, such as a jit, a remat or a custom derivative, or else None."""
    if eqn.primitive.name.startswith(("scan", "shard_map", "reduce")):
        return None
    program = eqn.params.get("call_jaxpr", eqn.params.get("jaxpr"))
    fits = program is not None and len(opened(program)[0].invars) == len(eqn.invars)
    return program if fits else None


class Scan(NamedTuple):
    """The equation of a scan, split into its body and its three kinds of operands."""

    body: Program
    consts: list[Any]
    carry: list[Any]
    xs: list[Any]
    #: The keyword arguments with which `lax.scan` repeats this loop: length, reverse and unroll.
    options: dict[str, Any]

    @staticmethod
    def of(eqn: Equation, operands: list[Any]) -> "Scan":
        # JAX versions record the numbers of consts and carries in different ways, so infer both
        # numbers from shapes: only a scanned array has one more axis outside the body than inside.
        def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

        body, _ = opened(eqn.params["jaxpr"])
        stop = unscanned(eqn.invars, body.invars)
        start = stop - unscanned(eqn.outvars, body.outvars)
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        parts = operands[:start], operands[start:stop], operands[stop:]
        return Scan(eqn.params["jaxpr"], *parts, options)

    @property
    def operands(self) -> list[Any]:
        return [*self.consts, *self.carry, *self.xs]


class While(NamedTuple):
    """The equation of a while loop, split into its two programs and their operands."""

    test: Program
    body: Program
    test_consts: list[Any]
    body_consts: list[Any]
    carry: list[Any]

    @staticmethod
    def of(eqn: Equation, operands: list[Any]) -> "While":
        start = eqn.params["cond_nconsts"]
        stop = start + eqn.params["body_nconsts"]
        parts = operands[:start], operands[start:stop], operands[stop:]
        return While(eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"], *parts)

    @property
    def operands(self) -> list[Any]:
        return [*self.test_consts, *self.body_consts, *self.carry]
