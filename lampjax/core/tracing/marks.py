"""Marks: identity operations that label a value in a traced program, to be collected later.

`mark(x, tag)` returns `x` and compiles to nothing. Because the data flows through it, the mark
survives every JAX transform for as long as the value is needed. `collect` rewrites a program so
that it also returns the marked values, even those inside loops, branches and inner `jit`s:

>>> double = lambda x, _: (2 * mark(x, Tag()), None)
>>> result, [(tag, values)] = collect(lambda: jax.lax.scan(double, 1, length=3)[0], Tag)
>>> result.item(), values.tolist()
(8, [1, 2, 4])

Index checks, sparse lookups and captured activations are all marks, each with its own kind of Tag.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While
from lampjax.core.tracing.visitor import Rewrite


class Tag:
    """The label on a mark. Subclasses are frozen dataclasses, which may override these hooks."""

    #: The number that `collect` gives for a mark in a branch that was not taken.
    absent: ClassVar[int] = 0
    #: The error message for collecting this mark from a while loop, which cannot stack the values
    #: of its iterations. If None, `collect` returns the maximum over the iterations instead.
    while_error: ClassVar[str | None] = None
    #: Whether the mark is included in a program's Outline, the digest that tells whether two runs
    #: compute the same thing.
    is_outlined: ClassVar[bool] = True

    def on_value(self, x: Any) -> None:
        """Called with the marked value when the mark runs eagerly. It may raise."""

    def on_gradient(self) -> "Tag | None":
        """The tag, if any, that the value's gradient gets."""
        return None

    def on_lowering_for_cpu(self, x: Any) -> None:
        """Called with the marked value in MLIR, when the program is lowered for a CPU."""

    def collected(self, x: jax.Array, live: jax.Array | None) -> jax.Array:
        """What `collect` keeps of the marked value `x`.

        In a while loop under `vmap`, `live` says which examples are still looping. Elsewhere it is
        None.
        """
        return x


T = TypeVar("T", bound=Tag)

mark_p = core.Primitive("lampjax_mark")


def mark(x: Any, tag: Tag) -> jax.Array:
    """Returns `x`, labelled with `tag` in any program that is being traced."""
    return mark_p.bind(x, tag=tag)


def compiling() -> bool:
    """Whether operations are being recorded in a program, as under `jit`, rather than run.

    It is False under an eager `grad` or `vmap`, although values are tracers there too.
    """
    return isinstance(mark(0, Tag()), jax.core.Tracer)


def _mark_value(x: Any, *, tag: Tag) -> Any:
    tag.on_value(x)
    return x


def _mark_batch(args: Sequence[Any], axes: Sequence[int], *, tag: Tag) -> tuple[jax.Array, int]:
    return mark(jnp.moveaxis(args[0], axes[0], 0), tag), 0


def _mark_tangent(tangent: jax.Array, x: jax.Array, *, tag: Tag) -> jax.Array:
    return tangent if (wanted := tag.on_gradient()) is None else mark(tangent, wanted)


def _lower(ctx: Any, x: Any, *, tag: Tag) -> list[Any]:
    if tuple(ctx.module_context.platforms) == ("cpu",):
        tag.on_lowering_for_cpu(x)
    return [x]


mark_p.def_impl(_mark_value)
mark_p.def_abstract_eval(lambda x, *, tag: x)
mlir.register_lowering(mark_p, _lower, cacheable=False)
ad.defjvp(mark_p, _mark_tangent)
ad.primitive_transposes[mark_p] = lambda g, x, *, tag: [g if type(g) is ad.Zero else mark(g, tag)]
batching.primitive_batchers[mark_p] = _mark_batch


def collect(f: Callable[[], Any], kind: type[T]) -> tuple[Any, list[tuple[T, jax.Array]]]:
    """Runs `f()`. Returns its result, and the tag and the value of each mark of the given kind.

    Each scan or vmap around a mark adds a leading axis to its value.
    """
    return collect_traced(*jaxprs.trace(f), kind)


def collect_traced(
    program: Program, structure: Any, kind: type[T]
) -> tuple[Any, list[tuple[T, jax.Array]]]:
    """Like `collect`, for the program and the tree structure that `jaxprs.trace` returned."""
    results, values = _collect_in(program, [], kind, None, {})
    pairs = zip(tags_in(program, kind), values, strict=True)
    found = [(tag, value) for tag, value in pairs if value is not None]
    return jax.tree.unflatten(structure, results), found


#: A program's results, and a value for each of its marks. The value is None for a mark inside a
#: primitive that cannot be entered, such as `shard_map`.
_Outcome = tuple[list[Any], list[Any]]
#: The rewritten form of each inner jit, by the `id`s of its program and of the `live` mask.
_Calls = dict[tuple[int, int], Callable[[list[Any]], _Outcome]]


def _collect_in(
    program: Program, args: Sequence[Any], kind: type[Tag], live: jax.Array | None, calls: _Calls
) -> _Outcome:
    """Runs `program`. The marks' values are in the order of `tags_in`."""
    collector = _Collector(kind, live, calls)
    return collector.run(program, args), collector.found


def is_mark(eqn: Equation, kind: type[Tag]) -> bool:
    return eqn.primitive is mark_p and isinstance(eqn.params["tag"], kind)


def tags_in(program: Program, kind: type[T]) -> list[T]:
    """The tags of one kind on the program's marks, at any depth, in the order of the equations."""
    return [tag for tag in _all_tags(jaxprs.opened(program)[0]) if isinstance(tag, kind)]


def marks_inside(eqn: Equation, kind: type[Tag]) -> int:
    """How many marks of one kind there are in the programs that `eqn` holds."""
    return sum(len(tags_in(inner, kind)) for inner in core.jaxprs_in_params(eqn.params))


_known_tags = weakref.WeakKeyDictionary[core.Jaxpr, list[Tag]]()


def _all_tags(jaxpr: core.Jaxpr) -> list[Tag]:
    if jaxpr not in _known_tags:
        tags = []
        for eqn in jaxpr.eqns:
            if eqn.primitive is mark_p:
                tags.append(eqn.params["tag"])
            for inner in core.jaxprs_in_params(eqn.params):
                tags += _all_tags(inner)
        _known_tags[jaxpr] = tags
    return _known_tags[jaxpr]


class _Collector(Rewrite):
    """Runs a program, and appends the value of each mark of one kind to `found`.

    Each loop, branch and call that holds such a mark is rebuilt with the values as extra results.
    """

    def __init__(self, kind: type[Tag], live: jax.Array | None, calls: _Calls) -> None:
        self.kind, self.live, self._calls = kind, live, calls
        self.found: list[Any] = []

    def _inner(self, program: Program, args: Sequence[Any]) -> _Outcome:
        return _collect_in(program, args, self.kind, self.live, self._calls)

    def _placeholders(self, program: Program, args: Sequence[Any]) -> list[Any]:
        """Placeholders for the marked values of a program that did not run."""
        shapes = jax.eval_shape(lambda: self._inner(program, args)[1])
        return jax.tree.map(lambda s: jnp.full(s.shape, self.kind.absent, s.dtype), shapes)

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if is_mark(eqn, self.kind):
            self.found.append(eqn.params["tag"].collected(jnp.asarray(operands[0]), self.live))
        return super().visit(eqn, operands)

    def enters(self, eqn: Equation) -> bool:
        return marks_inside(eqn, self.kind) > 0

    def primitive(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        self.found += [None] * marks_inside(eqn, self.kind)
        return jaxprs.bind(eqn, operands)

    def call(self, eqn: Equation, program: Program, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name != "jit":
            return super().call(eqn, program, operands)
        # Keep the call as a jit, so that a block that is called many times is rewritten only once.
        if (key := (id(program), id(self.live))) not in self._calls:
            self._calls[key] = jax.jit(partial(self._inner, program))
        results, values = self._calls[key](operands)
        self.found += values
        return results

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[Any]:
        def body(carry: Any, x: Any) -> tuple[Any, Any]:
            results, values = self._inner(loop.body, [*loop.consts, *carry, *x])
            return results[: len(carry)], (results[len(carry) :], values)

        carry, (ys, values) = lax.scan(body, loop.carry, loop.xs, **loop.options)
        self.found += values
        return [*carry, *ys]

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: Any, args: list[Any]
    ) -> Sequence[Any]:
        placeholders = [self._placeholders(program, args) for program in branches]

        def taken(i: int) -> _Outcome:
            results, values = self._inner(branches[i], args)
            parts = [*placeholders[:i], values, *placeholders[i + 1 :]]
            return results, [value for part in parts for value in part]

        results, values = lax.switch(index, [partial(taken, i) for i in range(len(branches))])
        self.found += values
        return results

    def while_loop(self, eqn: Equation, loop: While) -> Sequence[Any]:
        if self.kind.while_error:
            raise ValueError(self.kind.while_error)

        def test(carry: Sequence[Any]) -> _Outcome:
            return self._inner(loop.test, [*loop.test_consts, *carry])

        def body(state: Any) -> Any:
            live, carry, seen = state
            live_in_body = live if live.ndim else self.live
            args = [*loop.body_consts, *carry]
            new, in_body = _collect_in(loop.body, args, self.kind, live_in_body, self._calls)
            if live.ndim:  # Under vmap, the body also runs for examples that have finished.
                new = [_where_live(live, a, b) for a, b in zip(new, carry, strict=True)]
            (live,), in_cond = test(new)
            values = {"cond_jaxpr": in_cond, "body_jaxpr": in_body}
            return live, new, jax.tree.map(jnp.maximum, seen, values)

        (live,), in_cond = test(loop.carry)
        in_body = self._placeholders(loop.body, [*loop.body_consts, *loop.carry])
        start = (jnp.asarray(live), loop.carry, {"cond_jaxpr": in_cond, "body_jaxpr": in_body})
        _, carry, seen = lax.while_loop(lambda state: state[0].any(), body, start)
        self.found += [value for name in eqn.params if name in seen for value in seen[name]]
        return carry


def _where_live(live: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """`new` for the examples of a `vmap` that are still `live`, and `old` for the others."""
    return lax.select(lax.broadcast_in_dim(live, new.shape, range(live.ndim)), new, old)
