"""The one way to walk a traced program, with values of any kind in place of its arrays."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

import jax
from jax import lax
from jax.extend import core

from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While

V = TypeVar("V")
#: Equations from the outside in, each with the step of its loop if that is known.
Path: TypeAlias = tuple[tuple[Equation, int | None], ...]


class Visitor(Generic[V]):
    """Runs a program as it stands, with its plain calls opened. Subclasses replace parts of that.

    Each method gets an equation's operands and returns its results.
    """

    #: The equations round the one that is being visited.
    path: Path = ()

    def run(self, program: Program, args: Sequence[V]) -> list[V]:
        jaxpr, consts = jaxprs.opened(program)
        given = [*map(self.constant, consts), *args]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> V:
            return self.constant(atom.val) if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            results = self.visit(eqn, [read(atom) for atom in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def run_inside(
        self, eqn: Equation, program: Program, args: Sequence[V], step: int | None = None
    ) -> list[V]:
        """`run` for a program that `eqn` holds."""
        outer, self.path = self.path, (*self.path, (eqn, step))
        try:
            return self.run(program, args)
        finally:
            self.path = outer

    def constant(self, value: Any) -> V:
        return value

    def visit(self, eqn: Equation, operands: list[V]) -> Sequence[V]:
        match eqn.primitive.name:
            case "scan":
                return self.scan(eqn, Scan.of(eqn, operands))
            case "while":
                return self.while_loop(eqn, While.of(eqn, operands))
            case "cond":
                return self.cond(eqn, eqn.params["branches"], operands[0], operands[1:])
        program = jaxprs.called(eqn)
        if program is None:
            return self.primitive(eqn, operands)
        return self.call(eqn, program, operands)

    def call(self, eqn: Equation, program: Program, operands: list[V]) -> Sequence[V]:
        return self.run_inside(eqn, program, operands)

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[V]:
        return self.primitive(eqn, loop.operands)

    def while_loop(self, eqn: Equation, loop: While) -> Sequence[V]:
        return self.primitive(eqn, loop.operands)

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: V, args: list[V]
    ) -> Sequence[V]:
        return self.primitive(eqn, [index, *args])

    def primitive(self, eqn: Equation, operands: list[V]) -> Sequence[V]:
        return jaxprs.bind(eqn, operands)


class Analysis(Visitor[V]):
    """Reads a program that is called many times, such as a model's block, once for equal operands.

    That holds for calls whose operands and results all are `is_reusable`.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, Sequence[V]] = {}

    def is_reusable(self, value: V) -> bool:
        """Whether it can be hashed, and says nothing about the call that it was made in."""
        return value is None

    def call(self, eqn: Equation, program: Program, operands: list[V]) -> Sequence[V]:
        if not all(map(self.is_reusable, operands)):
            return super().call(eqn, program, operands)
        if (key := (program, *operands)) in self._results:
            return self._results[key]
        results = super().call(eqn, program, operands)
        if all(map(self.is_reusable, results)):
            self._results[key] = results
        return results


class Replay(Visitor[Any]):
    """Keeps calls closed, and with them their derivative rules and their remat."""

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        return jaxprs.bind(eqn, operands)


class Rewrite(Visitor[Any]):
    """Builds anew the loops, branches and calls that it `enters`, and keeps the rest closed."""

    def enters(self, eqn: Equation) -> bool:
        return True

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        return super().visit(eqn, operands) if self.enters(eqn) else jaxprs.bind(eqn, operands)

    def call(self, eqn: Equation, program: Program, operands: list[Any]) -> Sequence[Any]:
        results = self.run(program, operands)
        # Any call but a jit stays, for its derivative rule or its remat. XLA keeps of the second
        # copy only what is used.
        return results if eqn.primitive.name == "jit" else jaxprs.bind(eqn, operands)

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[Any]:
        def body(carry: Any, x: Any) -> tuple[Any, Any]:
            results = self.run(loop.body, [*loop.consts, *carry, *x])
            return results[: len(carry)], results[len(carry) :]

        carry, ys = lax.scan(body, loop.carry, loop.xs, **loop.options)
        return [*carry, *ys]

    def while_loop(self, eqn: Equation, loop: While) -> Sequence[Any]:
        if getattr(jaxprs.opened(loop.test)[0].outvars[0].aval, "shape", ()):  # Under vmap.
            return jaxprs.bind(eqn, loop.operands)
        return lax.while_loop(
            lambda carry: self.run(loop.test, [*loop.test_consts, *carry])[0],
            lambda carry: self.run(loop.body, [*loop.body_consts, *carry]),
            loop.carry,
        )

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: Any, args: list[Any]
    ) -> Sequence[Any]:
        return lax.switch(index, [partial(self.run, branch, args) for branch in branches])


def replay(program: Program, args: Sequence[Any]) -> list[Any]:
    """The results of `program` on `args`."""
    return Replay().run(program, args)


class Replayed:
    """`f`, which runs once for each form of its arguments, and is then replayed from its trace.

    An inlined `jax.jit` would do, but for losing the lines that made the equations.
    """

    def __init__(self, f: Callable[..., Any]) -> None:
        #: From the arguments or their shapes, gives the program and the shapes of its results.
        self.trace = jax.make_jaxpr(lambda *args: f(*args), return_shape=True)

    def __call__(self, *args: Any) -> Any:
        program, results = self.trace(*args)
        return jax.tree.unflatten(
            jax.tree.structure(results), replay(program, jax.tree.leaves(args))
        )
