"""Reading and running traced programs, in the terms that all supported JAX versions share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

#: Evaluates one equation on its operands and returns its results.
Rule = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]


def trace(f: Callable[[], Any]) -> tuple[core.ClosedJaxpr, Any]:
    """The program that `f()` runs, and the tree structure of its result."""
    program, shapes = jax.make_jaxpr(f, return_shape=True)()
    return program, jax.tree.structure(shapes)


def _open(program: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    if isinstance(program, core.ClosedJaxpr):
        return program.jaxpr, program.consts
    return program, ()


def equations(program: Any) -> Iterator[core.JaxprEqn]:
    """The equations of `program`, and of the programs inside it."""
    for eqn in program.eqns:
        yield eqn
        yield from inner_equations(eqn)


def inner_equations(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    for inner in core.jaxprs_in_params(eqn.params):
        yield from equations(inner)


def bind(eqn: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """The rule that runs an equation as it stands."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def run(program: Any, args: Sequence[Any], rule: Rule = bind) -> list[Any]:
    """The results of `program` on `args`, with each equation evaluated by `rule`."""
    jaxpr, consts = _open(program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        results = rule(eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def called(eqn: core.JaxprEqn) -> Any:
    """The program that a plain call (jit, remat, a custom derivative) runs; None for the rest."""
    if eqn.primitive.name in ("scan", "shard_map"):
        return None
    return eqn.params.get("call_jaxpr", eqn.params.get("jaxpr"))


def split_scan(eqn: core.JaxprEqn, operands: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's operands as constants, carry and scanned inputs.

    JAX versions record this split differently. Ranks tell it in all of them: what is scanned has
    one axis more outside the body than inside.
    """

    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    body, _ = _open(eqn.params["jaxpr"])
    stop = unscanned(eqn.invars, body.invars)
    start = stop - unscanned(eqn.outvars, body.outvars)
    return operands[:start], operands[start:stop], operands[stop:]


def scan_options(eqn: core.JaxprEqn) -> dict[str, Any]:
    """What `lax.scan` needs to loop as this equation does."""
    return {name: eqn.params[name] for name in ("length", "reverse", "unroll")}


def split_while(eqn: core.JaxprEqn, operands: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A while loop's operands as the condition's constants, the body's constants and the carry."""
    start = eqn.params["cond_nconsts"]
    stop = start + eqn.params["body_nconsts"]
    return operands[:start], operands[start:stop], operands[stop:]
