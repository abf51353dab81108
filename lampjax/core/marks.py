"""Marks: identities that label a value in a traced program, so that it can be collected later.

A mark compiles to nothing. It lies on the path of the data, so it survives every JAX transform for
as long as the value matters. `collect` gets marked values out of loops, branches and inner `jit`s.
Index checks, sparse lookups and captured activations are all marks.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from lampjax.core import jaxprs


class Tag:
    """What a mark says about its value. Subclasses are frozen dataclasses."""

    #: Stands for the values of a branch that was not taken.
    absent: ClassVar[int] = 0
    #: Why this cannot be collected from a while loop. None if the maximum over the steps will do.
    while_error: ClassVar[str | None] = None

    def on_value(self, x: Any) -> None:
        """Called where the marked value is concrete."""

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


mark_p.def_impl(_mark_value)
mark_p.def_abstract_eval(lambda x, *, tag: x)
mlir.register_lowering(mark_p, lambda ctx, x, *, tag: [x], cacheable=False)
ad.defjvp(mark_p, lambda tangent, x, *, tag: tangent)
batching.primitive_batchers[mark_p] = _mark_batch


def collect(f: Callable[[], Any], kind: type[T]) -> tuple[Any, list[tuple[T, jax.Array]]]:
    """`f()`, and its marks of one kind with their values. A scan or vmap adds a leading axis."""
    program, structure = jaxprs.trace(f)
    results, values = _Collector(kind).run(program, [])
    tags = [eqn.params["tag"] for eqn in jaxprs.equations(program) if _is_mark(eqn, kind)]
    found = [(tag, value) for tag, value in zip(tags, values, strict=True) if value is not None]
    return jax.tree.unflatten(structure, results), found


def _is_mark(eqn: core.JaxprEqn, kind: type[Tag]) -> bool:
    return eqn.primitive is mark_p and isinstance(eqn.params["tag"], kind)


#: A program's results, and a value for each of its marks (None where it is out of reach).
_Outcome = tuple[Sequence[Any], list[Any]]


@dataclasses.dataclass(frozen=True)
class _Collector:
    kind: type[Tag]
    live: jax.Array | None = None

    def run(self, program: Any, args: Sequence[Any]) -> _Outcome:
        found: list[Any] = []

        def rule(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            results, values = self._equation(eqn, operands)
            found.extend(values)
            return results

        return jaxprs.run(program, args, rule), found

    def _equation(self, eqn: core.JaxprEqn, operands: list[Any]) -> _Outcome:
        if _is_mark(eqn, self.kind):
            value = eqn.params["tag"].collected(jnp.asarray(operands[0]), self.live)
            return jaxprs.bind(eqn, operands), [value]
        inside = sum(_is_mark(inner, self.kind) for inner in jaxprs.inner_equations(eqn))
        if inside:
            match eqn.primitive.name:
                case "scan":
                    return self._scan(eqn, operands)
                case "cond":
                    return self._cond(eqn, operands)
                case "while":
                    return self._while(eqn, operands)
                case "jit":
                    return self.run(jaxprs.called(eqn), operands)
            if (program := jaxprs.called(eqn)) is not None:
                # The call stays, for its derivative rule or its remat. XLA keeps of the second
                # copy only what the marks need.
                return jaxprs.bind(eqn, operands), self.run(program, operands)[1]
        return jaxprs.bind(eqn, operands), [None] * inside

    def _scan(self, eqn: core.JaxprEqn, operands: list[Any]) -> _Outcome:
        consts, init, xs = jaxprs.split_scan(eqn, operands)

        def body(carry: Any, x: Any) -> tuple[Any, Any]:
            results, values = self.run(eqn.params["jaxpr"], [*consts, *carry, *x])
            return results[: len(init)], (results[len(init) :], values)

        carry, (ys, values) = lax.scan(body, init, xs, **jaxprs.scan_options(eqn))
        return [*carry, *ys], values

    def _blank(self, program: Any, args: Sequence[Any]) -> list[Any]:
        shapes = jax.eval_shape(lambda: self.run(program, args)[1])
        return jax.tree.map(lambda s: jnp.full(s.shape, self.kind.absent, s.dtype), shapes)

    def _cond(self, eqn: core.JaxprEqn, operands: list[Any]) -> _Outcome:
        index, *args = operands
        programs = eqn.params["branches"]
        blanks = [self._blank(program, args) for program in programs]

        def branch(i: int) -> Callable[[], _Outcome]:
            def taken() -> _Outcome:
                results, values = self.run(programs[i], args)
                parts = [*blanks[:i], values, *blanks[i + 1 :]]
                return results, [value for part in parts for value in part]

            return taken

        return lax.switch(index, [branch(i) for i in range(len(programs))])

    def _while(self, eqn: core.JaxprEqn, operands: list[Any]) -> _Outcome:
        if self.kind.while_error:
            raise ValueError(self.kind.while_error)
        cond_consts, body_consts, init = jaxprs.split_while(eqn, operands)

        def test(carry: Sequence[Any]) -> _Outcome:
            return self.run(eqn.params["cond_jaxpr"], [*cond_consts, *carry])

        def body(state: Any) -> Any:
            live, carry, seen = state
            inner = dataclasses.replace(self, live=live) if live.ndim else self
            new, in_body = inner.run(eqn.params["body_jaxpr"], [*body_consts, *carry])
            if live.ndim:  # Under vmap the body also runs for the lanes that have finished.
                new = [_where_lanes(live, a, b) for a, b in zip(new, carry, strict=True)]
            (live,), in_cond = test(new)
            values = {"cond_jaxpr": in_cond, "body_jaxpr": in_body}
            return live, new, jax.tree.map(jnp.maximum, seen, values)

        (live,), in_cond = test(init)
        in_body = self._blank(eqn.params["body_jaxpr"], [*body_consts, *init])
        start = (jnp.asarray(live), init, {"cond_jaxpr": in_cond, "body_jaxpr": in_body})
        _, carry, seen = lax.while_loop(lambda state: state[0].any(), body, start)
        return carry, [value for name in eqn.params if name in seen for value in seen[name]]


def _where_lanes(live: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(live, new.shape, range(live.ndim)), new, old)
