"""A half-precision value that is used many times has its gradient summed in float32.

JAX would add in the value's own dtype, and in bfloat16 a sum of ones stops at 256.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from lampjax.core.convert import is_half, widened
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan
from lampjax.core.tracing.visitor import Rewrite

#: A sum of so many terms loses little, and is left as it is.
_FEW = 8


def with_wide_sums(program: Program) -> Program:
    if not _needs_them(program):
        return program
    inputs = [var.aval for var in jaxprs.opened(program)[0].invars]
    return jax.make_jaxpr(functools.partial(_run, program))(*inputs)


def summing_widely(loop: Callable[[], Any]) -> Any:
    """`loop()`, which calls one of JAX's loops."""
    program, structure = jaxprs.trace(loop)
    return jax.tree.unflatten(structure, _run(program))


def _run(program: Program, *args: Any) -> list[Any]:
    return _WideSums().run(program, args)


def _is_half(x: Any) -> bool:
    return hasattr(x, "dtype") and is_half(x.dtype)


def _much_used(program: Program) -> set[int]:
    atoms = (atom for eqn in program.eqns for atom in eqn.invars if _is_half(atom.aval))
    return {atom for atom, uses in collections.Counter(map(id, atoms)).items() if uses > _FEW}


def _needs_them(program: Program) -> bool:
    return bool(_much_used(program)) or any(map(_holds_sums, program.eqns))


def _holds_sums(eqn: Equation) -> bool:
    if eqn.primitive.name == "scan" and any(
        map(_is_half, Scan.of(eqn, [x.aval for x in eqn.invars]).consts)
    ):
        return True
    is_open = eqn.primitive.name in ("scan", "cond", "jit")
    return is_open and any(map(_needs_them, core.jaxprs_in_params(eqn.params)))


class _WideSums(Rewrite):
    def __init__(self) -> None:
        #: By the ids of the much used variables, their two forms once they are known.
        self._shared: dict[int, tuple[Array, Array] | None] = {}

    def enters(self, eqn: Equation) -> bool:
        return _holds_sums(eqn)

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        outer, self._shared = self._shared, dict.fromkeys(_much_used(program))
        results = super().run(program, args)
        self._shared = outer
        return results

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        for i, atom in enumerate(eqn.invars):
            if id(atom) in self._shared:
                forms = self._shared[id(atom)] = self._shared[id(atom)] or _forms(operands[i])
                operands[i] = _read(*forms)
        return super().visit(eqn, operands)

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[Any]:
        pairs = {
            i: _forms(x)
            for i, x in enumerate(loop.consts)
            if isinstance(x, jax.core.Tracer) and is_half(x.dtype)
        }

        def body(carry: Any, x: Any) -> tuple[Any, Any]:
            read = [_read(*pairs[i]) if i in pairs else c for i, c in enumerate(loop.consts)]
            results = self.run(loop.body, [*read, *carry, *x])
            return results[: len(carry)], results[len(carry) :]

        carry, ys = lax.scan(body, loop.carry, loop.xs, **loop.options)
        return [*carry, *ys]


def _forms(x: Array) -> tuple[Array, Array]:
    return lax.stop_gradient(x), widened(x)


@jax.custom_jvp
def _read(half: Array, wide: Array) -> Array:
    """The value is `half`, so that nothing computes `wide`, and the gradient goes to `wide`."""
    return half


@_read.defjvp
def _read_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _read(*primals), tangents[1].astype(primals[0].dtype)
