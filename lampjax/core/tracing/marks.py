"""Marks: identities that label a value in a traced program, so that it can be collected later.

A mark compiles to nothing. It lies on the path of the data, so it survives every JAX transform for
as long as the value matters. `collect` gets marked values out of loops, branches and inner `jit`s.
Index checks, sparse lookups and captured activations are all marks.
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
    """What a mark says about its value. Subclasses are frozen dataclasses."""

    #: Stands for the values of a branch that was not taken.
    absent: ClassVar[int] = 0
    #: Why this cannot be collected from a while loop. None if the maximum over the steps will do.
    while_error: ClassVar[str | None] = None
    #: Whether the mark is part of a program's Outline, by which a checkpoint knows its run.
    is_outlined: ClassVar[bool] = True

    def on_value(self, x: Any) -> None:
        """Called where the marked value is concrete."""

    def on_gradient(self) -> "Tag | None":
        """The tag, if any, that the value's gradient gets."""
        return None

    def on_lowering_for_cpu(self, x: Any) -> None:
        """Called with the marked value in MLIR."""

    def collected(self, x: jax.Array, live: jax.Array | None) -> jax.Array:
        """What `collect` keeps of `x`. In a mapped while loop, `live` has the lanes still going."""
        return x


T = TypeVar("T", bound=Tag)

mark_p = core.Primitive("lampjax_mark")


def mark(x: Any, tag: Tag) -> jax.Array:
    return mark_p.bind(x, tag=tag)


def compiling() -> bool:
    """Whether ops are being traced into a program rather than run, as they are under eager grad."""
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
    """`f()`, and its marks of one kind with their values. A scan or vmap adds a leading axis."""
    return collect_traced(*jaxprs.trace(f), kind)


def collect_traced(
    program: Program, structure: Any, kind: type[T]
) -> tuple[Any, list[tuple[T, jax.Array]]]:
    """`collect` for what `jaxprs.trace` gave."""
    results, values = _collect_in(program, [], kind, None, {})
    pairs = zip(tags_in(program, kind), values, strict=True)
    found = [(tag, value) for tag, value in pairs if value is not None]
    return jax.tree.unflatten(structure, results), found


#: A program's results, and a value for each of its marks (None where it is out of reach).
_Outcome = tuple[list[Any], list[Any]]
#: What was made of each jit's program, by the ids of that program and of the live lanes.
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
    """Those of the program's marks, at any depth, in the order of `jaxprs.equations`."""
    return [tag for tag in _all_tags(jaxprs.opened(program)[0]) if isinstance(tag, kind)]


def marks_inside(eqn: Equation, kind: type[Tag]) -> int:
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
    def __init__(self, kind: type[Tag], live: jax.Array | None, calls: _Calls) -> None:
        self.kind, self.live, self._calls = kind, live, calls
        self.found: list[Any] = []

    def _inner(self, program: Program, args: Sequence[Any]) -> _Outcome:
        return _collect_in(program, args, self.kind, self.live, self._calls)

    def _blank(self, program: Program, args: Sequence[Any]) -> list[Any]:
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
        # It stays a call, so that a block which is called many times is rewritten once.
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
        blanks = [self._blank(program, args) for program in branches]

        def taken(i: int) -> _Outcome:
            results, values = self._inner(branches[i], args)
            parts = [*blanks[:i], values, *blanks[i + 1 :]]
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
            lanes = live if live.ndim else self.live
            args = [*loop.body_consts, *carry]
            new, in_body = _collect_in(loop.body, args, self.kind, lanes, self._calls)
            if live.ndim:  # Under vmap the body also runs for the lanes that have finished.
                new = [_where_lanes(live, a, b) for a, b in zip(new, carry, strict=True)]
            (live,), in_cond = test(new)
            values = {"cond_jaxpr": in_cond, "body_jaxpr": in_body}
            return live, new, jax.tree.map(jnp.maximum, seen, values)

        (live,), in_cond = test(loop.carry)
        in_body = self._blank(loop.body, [*loop.body_consts, *loop.carry])
        start = (jnp.asarray(live), loop.carry, {"cond_jaxpr": in_cond, "body_jaxpr": in_body})
        _, carry, seen = lax.while_loop(lambda state: state[0].any(), body, start)
        self.found += [value for name in eqn.params if name in seen for value in seen[name]]
        return carry


def _where_lanes(live: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(live, new.shape, range(live.ndim)), new, old)
