"""Makes JAX sum in float32 the gradients of a half-precision value that is used many times.

A value's gradient is the sum of the gradients from its uses. JAX adds those in the value's own
dtype, and in bfloat16 a sum of ones stops growing at 256. So the program is rewritten to make a
float32 copy of the value. Each use still reads the half-precision value, but sends its gradient to
the copy. This is done for a value with many uses, and for every value that a scan closes over.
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

#: A value with at most this many uses is left alone, since a short sum loses little.
_MAX_USES = 8


def with_wide_sums(program: Program) -> Program:
    """Rewrites `program` to sum the gradients of reused half-precision values in float32.

    A program with no such values is returned unchanged.
    """
    if not _needs_wide_sums(program):
        return program
    inputs = [var.aval for var in jaxprs.opened(program)[0].invars]
    return jax.make_jaxpr(functools.partial(_run, program))(*inputs)


def summing_widely(loop: Callable[[], Any]) -> Any:
    """Calls `loop()`, which runs one of JAX's loops, with the rewrite of `with_wide_sums`."""
    program, structure = jaxprs.trace(loop)
    return jax.tree.unflatten(structure, _run(program))


def _run(program: Program, *args: Any) -> list[Any]:
    return _WideSums().run(program, args)


def _is_half(x: Any) -> bool:
    return hasattr(x, "dtype") and is_half(x.dtype)


def _much_used(program: Program) -> set[int]:
    """The `id`s of the program's half-precision variables that have many uses."""
    atoms = (atom for eqn in program.eqns for atom in eqn.invars if _is_half(atom.aval))
    return {atom for atom, uses in collections.Counter(map(id, atoms)).items() if uses > _MAX_USES}


def _needs_wide_sums(program: Program) -> bool:
    return bool(_much_used(program)) or any(map(_holds_sums, program.eqns))


def _holds_sums(eqn: Equation) -> bool:
    """Whether `eqn` is a loop, a branch or a jit that needs the rewrite."""
    if eqn.primitive.name == "scan" and any(
        map(_is_half, Scan.of(eqn, [x.aval for x in eqn.invars]).consts)
    ):
        return True
    is_open = eqn.primitive.name in ("scan", "cond", "jit")
    return is_open and any(map(_needs_wide_sums, core.jaxprs_in_params(eqn.params)))


class _WideSums(Rewrite):
    def __init__(self) -> None:
        #: The result of `_half_and_wide` for each variable with many uses, by the variable's `id`.
        #: It is None until the first use.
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
                forms = self._shared[id(atom)] = self._shared[id(atom)] or _half_and_wide(
                    operands[i]
                )
                operands[i] = _read(*forms)
        return super().visit(eqn, operands)

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[Any]:
        pairs = {
            i: _half_and_wide(x)
            for i, x in enumerate(loop.consts)
            if isinstance(x, jax.core.Tracer) and is_half(x.dtype)
        }

        def body(carry: Any, x: Any) -> tuple[Any, Any]:
            read = [_read(*pairs[i]) if i in pairs else c for i, c in enumerate(loop.consts)]
            results = self.run(loop.body, [*read, *carry, *x])
            return results[: len(carry)], results[len(carry) :]

        carry, ys = lax.scan(body, loop.carry, loop.xs, **loop.options)
        return [*carry, *ys]


def _half_and_wide(x: Array) -> tuple[Array, Array]:
    """The two arguments of `_read`: `x` without a gradient, and its float32 copy."""
    return lax.stop_gradient(x), widened(x)


@jax.custom_jvp
def _read(half: Array, wide: Array) -> Array:
    """Gives `half`, but sends the gradient to `wide`, whose value is then never computed."""
    return half


@_read.defjvp
def _read_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _read(*primals), tangents[1].astype(primals[0].dtype)
