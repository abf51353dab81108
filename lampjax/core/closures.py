"""`jax.jit` for a function that closes over large arrays, such as a teacher's weights.

JAX would embed those arrays in the compiled program, which then holds a second copy of them and
takes long to compile. Here they are passed as hidden arguments instead.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program
from lampjax.core.tracing.visitor import Rewrite
from lampjax.core.tuning import TunedJit

_MIN_BYTES = 2**16


def is_worth_passing(constant: Any) -> bool:
    """Whether a closed-over value is a concrete array that is too large to embed in a program."""
    is_known = not isinstance(constant, jax.core.Tracer)
    return is_known and getattr(constant, "nbytes", 0) >= _MIN_BYTES


class ClosureJit:
    """Like `TunedJit(f, **options)`, with the large arrays that `f` closes over as arguments.

    `place(x)` puts such an array on the devices. It is called once for each, on the first call.
    """

    def __init__(self, f: Callable[..., Any], place: Callable[[Any], Any], **options: Any) -> None:
        trace, constants = jax.jit(f).trace, list[Any]()

        def with_constants(*args: Any) -> Any:
            traced = trace(*args[:-1])
            passed = dict(zip(map(id, constants), args[-1], strict=True))
            results = _Substitute(passed).run(traced.jaxpr, jax.tree.leaves(args[:-1]))
            return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

        self._trace, self._constants, self._place = trace, constants, place
        self._compiled = TunedJit(with_constants, **options)
        self._placed: list[Any] | None = None

    def __call__(self, *args: Any) -> Any:
        return self._compiled(*args, self._arguments(args))

    def lower(self, *args: Any) -> jax.stages.Lowered:
        return self._compiled.lower(*args, self._arguments(args))

    def _arguments(self, args: Any) -> list[Any]:
        if self._placed is None:
            found = {id(x): x for x in _large_constants(self._trace(*args).jaxpr)}
            self._constants[:] = found.values()
            # Two kinds of constant need a copy: a NumPy array, because the user may modify it, and
            # an array that is also an argument, because this call may donate it.
            given = {id(x) for x in jax.tree.leaves(args)}
            with jax.core.eval_context():
                self._placed = [
                    self._place(x if isinstance(x, jax.Array) and id(x) not in given else x.copy())
                    for x in self._constants
                ]
        return self._placed


def _large_constants(program: Program) -> Iterator[Any]:
    yield from filter(is_worth_passing, jaxprs.opened(program)[1])
    for eqn in program.eqns:
        yield from _large_constants_inside(eqn)


def _large_constants_inside(eqn: Equation) -> Iterator[Any]:
    """The large constants in the programs that `eqn` holds.

    JAX lifts constants out of loops and branches, but an inner jit keeps its own.
    """
    if eqn.primitive.name in ("jit", "scan", "while", "cond"):
        for inner in (*eqn.params.values(), *eqn.params.get("branches", ())):
            if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                yield from _large_constants(inner)


class _Substitute(Rewrite):
    """Runs a program with some of its constants, given by their `id`s, replaced by other values."""

    def __init__(self, by_id: dict[int, Any]) -> None:
        self._by_id = by_id

    def constant(self, value: Any) -> Any:
        return self._by_id.get(id(value), value)

    def enters(self, eqn: Equation) -> bool:
        return any(id(x) in self._by_id for x in _large_constants_inside(eqn))
