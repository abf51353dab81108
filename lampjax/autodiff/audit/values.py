"""Where JAX gives a user's bare arrays a wrong number: it clamps an index, and wraps a byte.

Each such place is watched. If it does go wrong, the rest of the program is run again with the wrong
numbers changed, and only if that changes a result does it raise. So a `where` or a mask may discard
them, and a program with nothing out of range pays for no more than the comparisons.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from lampjax.core import context
from lampjax.core.checksum import checksum_of
from lampjax.core.convert import is_half, is_inexact
from lampjax.core.keys import is_key
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program
from lampjax.core.tracing.lines import users_call
from lampjax.core.tracing.marks import Tag, collect, is_mark, mark
from lampjax.core.tracing.visitor import Rewrite, Visitor
from lampjax.ops.checks import require

_ARITHMETIC = {"add", "sub", "mul", "neg", "square", "integer_pow"}
_PRINTS = ("debug_callback", "debug_print")


@dataclasses.dataclass(frozen=True)
class _Place(Tag):
    """A line of the user's, and what may go wrong in it. It marks whether that has."""

    line: str
    complaint: str


class _Watch(NamedTuple):
    place: _Place
    #: From an equation and its operands, where its result is wrong.
    wrong: Callable[[Equation, Sequence[Any]], Array]


def _watch(eqn: Equation) -> _Watch | None:
    name = eqn.primitive.name
    if name not in (*_ARITHMETIC, "gather", "dynamic_slice", "convert_element_type"):
        return None
    given: Any = eqn.invars[0].aval
    result: Any = eqn.outvars[0].aval
    if name in ("gather", "dynamic_slice"):
        wrong, entry = _outside, "getitem"  # Only plain indexing, which has no mode.
        complaint = (
            f"an index is out of range for shape {given.shape}, and JAX would read the nearest "
            'entry. If that is meant, say so: x.at[index].get(mode="clip").'
        )
    elif not jnp.issubdtype(given.dtype, jnp.integer):
        return None
    elif name in _ARITHMETIC and given.dtype.itemsize < 4:
        wrong, entry = _wrapped, ""
        complaint = f'the result wraps round in {given.dtype}. Convert first: x.astype("float32").'
    elif is_half(result.dtype) and given.dtype.itemsize > 1 and not given.weak_type:
        wrong, entry = _rounded, "_operator_"
        complaint = f'an integer is rounded to {result.dtype}. Convert it: x.astype("float32").'
    else:
        return None
    line, entered = users_call(eqn) or (None, [])
    is_direct = not any(function.startswith("trace_to_jaxpr") for function in entered)
    if line and is_direct and any(entry in function for function in entered[:2]):
        return _Watch(_Place(f"{line}, `{line.text}`", complaint), wrong)
    return None


def _outside(eqn: Equation, operands: Sequence[Any]) -> Array:
    shape, sizes = jnp.shape(operands[0]), eqn.params["slice_sizes"]
    if eqn.primitive.name == "dynamic_slice":
        spans = zip(operands[1:], shape, sizes, strict=True)
        return jnp.stack([(i < 0) | (jnp.int32(i) > n - size) for i, n, size in spans]).any()
    numbers, starts = eqn.params["dimension_numbers"], jnp.asarray(operands[1])
    starts = starts.astype(int) if starts.dtype.itemsize < 4 else starts
    outside = jnp.zeros(starts.shape[:-1], bool)
    for i, axis in enumerate(numbers.start_index_map):
        outside |= (starts[..., i] < 0) | (starts[..., i] > shape[axis] - sizes[axis])
    return jnp.expand_dims(outside, numbers.offset_dims)


def _wrapped(eqn: Equation, operands: Sequence[Any]) -> Array:
    limits = jnp.iinfo(jnp.result_type(operands[0]))
    exact = eqn.primitive.bind(*(jnp.float32(x) for x in operands), **eqn.params)
    return (exact < limits.min) | (exact > limits.max)


def _rounded(eqn: Equation, operands: Sequence[Any]) -> Array:
    x, half = jnp.float32(operands[0]), jnp.finfo(eqn.params["new_dtype"])
    return lax.reduce_precision(x, half.nexp, half.nmant) != x


def with_value_checks(program: Program) -> Program:
    equations = [*jaxprs.equations(program)]
    watches = {id(eqn): watch for eqn in equations if (watch := _watch(eqn))}
    if not watches or not all(map(_can_repeat, equations)):
        return program
    inputs = [var.aval for var in jaxprs.opened(program)[0].invars]
    return jax.make_jaxpr(functools.partial(_run, program, watches))(*inputs)


def _can_repeat(eqn: Equation) -> bool:
    holds_programs = any(True for _ in core.jaxprs_in_params(eqn.params))
    return not eqn.effects or holds_programs or eqn.primitive.name in _PRINTS


def _run(program: Program, watches: dict[int, _Watch], *args: Any) -> list[Any]:
    first = _First(watches)
    results = first.run(program, args)
    places = [*first.went_wrong]
    if not places:
        return results

    def outcome(number: Array) -> Array:
        changes = {place: number == i for i, place in enumerate(places)}
        again = _Again(_Changing(watches, changes), iter(first.steps)).run(program, args)
        return jnp.stack([*map(_summary, again)] or [jnp.uint32(0)])

    def matters() -> Array:
        outcomes = lax.map(outcome, jnp.arange(len(places) + 1))
        return (outcomes[:-1] != outcomes[-1]).any(1)

    went_wrong = jnp.stack([*first.went_wrong.values()])
    if context.current().optimistic:
        mattered = went_wrong
    else:
        mattered = lax.cond(went_wrong.any(), matters, lambda: went_wrong)
    for i, place in enumerate(places):
        require(~mattered[i], place.line, place.complaint)
    return results


def _summary(x: Any) -> Array:
    x = jax.random.key_data(x) if is_key(x) else lax.stop_gradient(jnp.asarray(x))
    return checksum_of(jnp.where(x == 0, jnp.zeros_like(x), x))  # A mask may leave -0.


def _holds(eqn: Equation, test: Callable[[Equation], Any]) -> bool:
    return any(map(test, (eqn, *jaxprs.inner_equations(eqn))))


class _Watching(Rewrite):
    def __init__(self, watches: dict[int, _Watch]) -> None:
        self.watches = watches

    def enters(self, eqn: Equation) -> bool:
        return _holds(eqn, lambda inner: id(inner) in self.watches)

    def primitive(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if watch := self.watches.get(id(eqn)):
            mark(watch.wrong(eqn, operands).any().astype(int), watch.place)
        return super().primitive(eqn, operands)


class _First(Visitor[Any]):
    """Runs the program, and notes each step's results, and what went wrong."""

    def __init__(self, watches: dict[int, _Watch]) -> None:
        self._watching = _Watching(watches)
        self.steps: list[Sequence[Any]] = []
        self.went_wrong: dict[_Place, Array] = {}

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if not self._watching.enters(eqn):
            results = jaxprs.bind(eqn, operands)
        elif eqn.primitive.name == "jit":
            return super().visit(eqn, operands)
        else:
            results, found = collect(lambda: self._watching.visit(eqn, operands), _Place)
            for place, flags in found:
                self.went_wrong[place] = self.went_wrong.get(place, False) | flags.any()
        self.steps.append(results)
        return results


class _Changing(_Watching):
    """Changes the wrong numbers of those places. It leaves out marks, prints and derivatives."""

    def __init__(self, watches: dict[int, _Watch], changes: dict[_Place, Array]) -> None:
        self.watches, self._changes = watches, changes

    def enters(self, eqn: Equation) -> bool:
        return _holds(eqn, lambda x: id(x) in self.watches or x.effects or is_mark(x, Tag))

    def call(self, eqn: Equation, program: Program, operands: list[Any]) -> Sequence[Any]:
        return self.run(program, operands)

    def primitive(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if is_mark(eqn, Tag) or eqn.primitive.name in _PRINTS:
            return operands[: len(eqn.outvars)]
        results, watch = jaxprs.bind(eqn, operands), self.watches.get(id(eqn))
        if watch is None or watch.place not in self._changes or is_key(x := results[0]):
            return results
        # Not by one amount for all, which a softmax or a norm would cancel.
        amounts = (jnp.arange(x.size) % 3 + 1).reshape(x.shape).astype(x.dtype)
        other = x * 1.5 + amounts if is_inexact(x.dtype) else x ^ amounts
        return [jnp.where(self._changes[watch.place] & watch.wrong(eqn, operands), other, x)]


class _Again(Visitor[Any]):
    """Runs again just what follows from a watched place."""

    def __init__(self, changing: _Changing, steps: Iterator[Sequence[Any]]) -> None:
        self._changing, self._steps = changing, steps
        self._is_watched = _Watching(changing.watches).enters
        self._changed: dict[int, Any] = {}

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name == "jit" and self._is_watched(eqn):
            return super().visit(eqn, operands)
        results = next(self._steps)
        if self._is_watched(eqn) or any(id(x) in self._changed for x in operands):
            results = self._changing.visit(eqn, [*map(lax.stop_gradient, operands)])
            self._changed |= {id(x): x for x in results}
        return results
