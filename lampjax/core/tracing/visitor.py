"""The base classes for interpreting a traced program, with any values in place of its arrays.

A plain `Visitor` runs the program. A subclass overrides some methods to compute something else.
This one finds the longest chain of operations that leads to each result:

>>> class Depth(Visitor[int]):
...     def constant(self, value):
...         return 0
...     def primitive(self, eqn, operands):
...         return [1 + max(operands)] * len(eqn.outvars)
>>> Depth().run(jax.make_jaxpr(lambda x: lax.sin(x) + x)(1.0), [0])
[2]

`Analysis` adds a cache for programs that are called many times. `Rewrite` is the base for visitors
that trace a changed copy of a program, and `replay` traces an unchanged copy.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

import jax
from jax import lax
from jax.extend import core

from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While

V = TypeVar("V")
#: Nested equations, outermost first. Each is paired with its loop's iteration number, or with None
#: if it is not a loop or the iteration is unknown.
Path: TypeAlias = tuple[tuple[Equation, int | None], ...]


class Visitor(Generic[V]):
    """Runs a program one equation at a time, with values of type `V` in place of arrays.

    `visit` hands each equation to `scan`, `while_loop`, `cond`, `call` or `primitive`. Each of
    those gets the equation's operands and returns its results. By default a call is entered, and a
    loop or a branch is treated as one primitive.
    """

    #: The loops, branches and calls that enclose the equation being visited.
    path: Path = ()

    def run(self, program: Program, args: Sequence[V]) -> list[V]:
        """The results of `program` on `args`."""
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
        """Like `run`, for a program that `eqn` holds. Meanwhile, `path` ends with `eqn`."""
        outer, self.path = self.path, (*self.path, (eqn, step))
        try:
            return self.run(program, args)
        finally:
            self.path = outer

    def constant(self, value: Any) -> V:
        """The value that stands for a literal or a closed-over array."""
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
    """A Visitor that caches the results of calls, so that a model's repeated block is read once.

    A call is cached only if `is_reusable` holds for all its operands and all its results.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, Sequence[V]] = {}

    def is_reusable(self, value: V) -> bool:
        """Whether `value` is hashable, and holds nothing specific to the call that made it."""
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
    """Runs a program without entering its calls, which so keep their derivative rules and remat."""

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        return jaxprs.bind(eqn, operands)


class Rewrite(Visitor[Any]):
    """Rebuilds the loops, branches and calls that `enters` selects, and runs the rest unchanged."""

    def enters(self, eqn: Equation) -> bool:
        """Whether anything in the programs that `eqn` holds needs rewriting."""
        return True

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        return super().visit(eqn, operands) if self.enters(eqn) else jaxprs.bind(eqn, operands)

    def call(self, eqn: Equation, program: Program, operands: list[Any]) -> Sequence[Any]:
        results = self.run(program, operands)
        # A jit is inlined. Any other call must be kept for its custom derivative or its remat, so
        # the original call runs as well as the rewritten body. XLA removes the unused parts of the
        # rewritten body.
        return results if eqn.primitive.name == "jit" else jaxprs.bind(eqn, operands)

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[Any]:
        def body(carry: Any, x: Any) -> tuple[Any, Any]:
            results = self.run(loop.body, [*loop.consts, *carry, *x])
            return results[: len(carry)], results[len(carry) :]

        carry, ys = lax.scan(body, loop.carry, loop.xs, **loop.options)
        return [*carry, *ys]

    def while_loop(self, eqn: Equation, loop: While) -> Sequence[Any]:
        # Under vmap the test gives one boolean for each example, which `lax.while_loop` refuses.
        if getattr(jaxprs.opened(loop.test)[0].outvars[0].aval, "shape", ()):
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
    """Wraps `f` so that it is traced once for each set of shapes, and replayed on later calls.

    An inlined `jax.jit` would do the same, but would lose the source lines of the equations.
    """

    def __init__(self, f: Callable[..., Any]) -> None:
        #: Takes the arguments or their shapes, and returns the program and its results' shapes.
        self.trace = jax.make_jaxpr(lambda *args: f(*args), return_shape=True)

    def __call__(self, *args: Any) -> Any:
        program, results = self.trace(*args)
        return jax.tree.unflatten(
            jax.tree.structure(results), replay(program, jax.tree.leaves(args))
        )
