"""Running a traced program one equation at a time, with every check on."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.bounds import with_faults
from lampjax.core.sharding import meshes_of
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While, is_backward
from lampjax.core.tracing.on_host import in_numpy
from lampjax.core.tracing.visitor import Path, Visitor, replay
from lampjax.debug.blame import FRESH, Origin, Value, by_kind, labels_in, spoiled, spread
from lampjax.debug.sites import Recorder
from lampjax.display import markup
from lampjax.display.stats import stats_of, unreadable

#: An equation in a loop gets an Origin for each of this many steps, and one for all later ones.
_MOST_STEPS = 16
#: Primitives that hand a value on, and so say nothing of who uses it.
_CARRIERS = ("stop_gradient", "convert_element_type", "broadcast_in_dim", "copy")


class Inquest(Visitor[Any]):
    """Runs programs on Values. A bad index raises; NaN and infinities are put down to Origins."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.origins: dict[int, Origin] = {}
        self._made: dict[Any, list[int]] = collections.defaultdict(list)
        self._compiled: dict[int, Any] = {}

    def ranked(self, values: Sequence[Value]) -> list[int]:
        """The Origins in `values`: the earliest first, and masks last."""
        return sorted(labels_in(values), key=lambda label: (self.origins[label].is_mask, label))

    def _add(self, origin: Origin) -> int:
        self.origins[len(self.origins) + 1] = origin
        return len(self.origins)

    def entering(self, array: Any, name: str | None = None, key: Any = None) -> Value:
        """A Value for an argument or, without a `name`, for a constant of the program."""
        if isinstance(array, Value):
            return array
        if (bad := spoiled(array)) is None:
            return Value(array)
        if name is None:
            name = f"an input or constant of shape {bad.shape}" if bad.ndim else "a constant"
        blame = np.zeros(bad.shape, np.int32)
        for kind, entries in by_kind(array, bad).items():
            if not (made := self._made[key or object(), kind]):
                first = ", ".join(map(str, np.unravel_index(entries.argmax(), bad.shape)))
                facts = f"{name} at [{first}]" if bad.ndim else name
                is_mask = kind == "-inf" or (kind == "inf" and name == "a constant")
                made.append(self._add(Origin(kind, None, facts, is_mask=is_mask)))
            blame[entries] = made[0]
        return Value(array, blame)

    def run(self, program: Program, args: Sequence[Value]) -> list[Value]:
        results = super().run(program, args)
        return [self.entering(x, key=(id(program), i)) for i, x in enumerate(results)]

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Value]:
        here = (*(id(outer) for outer, _ in self.path), id(eqn))
        values = [self.entering(x, key=(here, i)) for i, x in enumerate(operands)]
        results = super().visit(eqn, values)
        return [*map(self._gone_backward, results)] if is_backward(eqn) else results

    def _gone_backward(self, value: Value) -> Value:
        """`value`, put down to twins of its Origins that say so. `f` may take gradients itself."""
        if value.blame is None:
            return value
        blame = value.blame.copy()
        for label in self.ranked([value]):
            if not (origin := self.origins[label]).backward:
                if not (made := self._made[label]):
                    made.append(self._add(dataclasses.replace(origin, backward=True)))
                blame[value.blame == label] = made[0]
        return Value(value.array, blame)

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: Value, args: list[Value]
    ) -> list[Value]:
        return self.run_inside(eqn, branches[int(index.array)], args)

    def primitive(self, eqn: Equation, operands: list[Value]) -> list[Value]:
        path: Path = (*self.path, (eqn, None))
        run = functools.partial(_run, eqn)
        try:
            results = run([value.array for value in operands])
        except IndexError as error:
            raise located(error, self._recorder.place(path).described()) from None
        if all(spoiled(result) is None for result in results):
            return [Value(result) for result in results]
        causes = self.ranked(operands)
        for origin in map(self.origins.__getitem__, causes):
            if origin.place is None and eqn.primitive.name not in _CARRIERS:
                origin.place = self._recorder.place(path)
        values = spread(run, operands, results, causes)
        for array, blame in values:
            if blame is None:
                continue
            for kind, entries in by_kind(array, blame == FRESH).items():
                blame[entries] = self._begun(kind, entries, operands, path)
            for mask in (cause for cause in causes if self.origins[cause].is_mask):
                if (entries := (blame == mask) & np.isnan(np.asarray(array))).any():
                    blame[entries] = self._begun("NaN", entries, operands, path, mask)
        return values

    def _begun(
        self, kind: str, entries: Any, operands: list[Value], path: Path, mask: int | None = None
    ) -> int:
        """The Origin of `entries`, which the last equation of `path` has just spoiled."""
        made = self._made[tuple(id(eqn) for eqn, _ in path), kind, mask]
        if len(made) <= _MOST_STEPS:
            place, primitive = self._recorder.place(path), path[-1][0].primitive.name
            name = place.op if place.op and primitive.startswith("lampjax_") else primitive
            if len(made) == _MOST_STEPS:
                place = place._replace(steps=tuple(f"{step} or another" for step in place.steps))
            facts = (
                f"{name}({', '.join(_range(value.array) for value in operands[:3])}) is {kind}"
                + (f" in {entries.sum():,} of {entries.size:,} entries." if entries.ndim else ".")
            )
            cause = None if mask is None else self.origins[mask]
            made.append(self._add(Origin(kind, place, facts, primitive, mask=cause)))
        return made[-1]

    def _at_once(
        self, owner: Any, f: Callable[[list[Any]], Sequence[Any]], operands: list[Value]
    ) -> list[Value] | None:
        """A loop or its body, compiled whole. None if a fault begins or is first read there."""
        if id(owner) not in self._compiled:
            compiled = jax.jit(lambda arrays: with_faults(lambda: f(arrays)))
            self._compiled[id(owner)] = (compiled, owner)  # Kept alive, so that the id stays its.
        compiled = self._compiled[id(owner)][0]
        results, faults = compiled([value.array for value in operands])
        if faults.checks and faults.any():
            return None
        causes = [label for label in self.ranked(operands) if not self.origins[label].is_mask]
        values = spread(lambda arrays: compiled(arrays)[0], operands, results, causes)
        fresh = any(blame is not None and (blame == FRESH).any() for _, blame in values)
        unread = not fresh and any(self.origins[i].place is None for i in labels_in(values))
        return None if fresh or unread else values

    def _step(self, eqn: Equation, body: Program, args: list[Value], i: int) -> list[Value]:
        whole = functools.partial(replay, body)
        return self._at_once(body, whole, args) or self.run_inside(eqn, body, args, i)

    def scan(self, eqn: Equation, loop: Scan) -> list[Value]:
        if not loop.options["length"]:
            return self.primitive(eqn, loop.operands)
        if results := self._at_once(eqn, functools.partial(jaxprs.bind, eqn), loop.operands):
            return results
        xs = [Value(_on_host(array), blame) for array, blame in loop.xs]
        order = slice(None, None, -1 if loop.options["reverse"] else 1)
        carry, ys = loop.carry, []
        for i in range(loop.options["length"])[order]:
            x = [_trimmed(array[i], None if blame is None else blame[i]) for array, blame in xs]
            results = self._step(eqn, loop.body, [*loop.consts, *carry, *x], i)
            carry = results[: len(carry)]
            ys.append(results[len(carry) :])
        return [*carry, *map(_stacked, zip(*ys[order], strict=True))]

    def while_loop(self, eqn: Equation, loop: While) -> list[Value]:
        if results := self._at_once(eqn, functools.partial(jaxprs.bind, eqn), loop.operands):
            return results
        carry = loop.carry
        for i in itertools.count():
            (test,) = self.run_inside(eqn, loop.test, [*loop.test_consts, *carry], i)
            if not (live := np.asarray(test.array)).any():
                break
            new = self._step(eqn, loop.body, [*loop.body_consts, *carry], i)
            carry = new if live.all() else [_lanes(live, *p) for p in zip(new, carry, strict=True)]
        return carry


def _run(eqn: Equation, arrays: list[Any]) -> Sequence[Any]:
    """NumPy moves elements and works on integers, since JAX would compile that for each shape."""
    if (compute := in_numpy(eqn)) and all(mesh.empty for mesh in meshes_of(arrays)):
        types: list[Any] = [atom.aval for atom in eqn.invars]
        given = (np.asarray(x, kind.dtype) for x, kind in zip(arrays, types, strict=True))
        return [np.asarray(compute(*given))]
    return jaxprs.bind(eqn, arrays)


def located(error: IndexError, where: list[str]) -> IndexError:
    return type(error)("\n".join([str(error), "It happened in the forward pass", *where]))


def _range(array: Any) -> str:
    array = _on_host(array)
    if unreadable(array):
        return "..."
    stats = stats_of(array)
    if stats.low is None or stats.high is None:
        return markup.number(array.ravel()[0].item())
    return " to ".join(dict.fromkeys(map(markup.number, (stats.low, stats.high))))


def _on_host(array: Any) -> Any:
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.extended)
    return array if is_key else np.asarray(array)


def _labels(value: Value) -> Any:
    return np.zeros(np.shape(value.array), np.int32) if value.blame is None else value.blame


def _trimmed(array: Any, blame: Any) -> Value:
    return Value(array, np.asarray(blame) if blame is not None and blame.any() else None)


def _stacked(values: Sequence[Value]) -> Value:
    arrays = [_on_host(value.array) for value in values]
    array = np.stack(arrays) if isinstance(arrays[0], np.ndarray) else jnp.stack(arrays)
    clean = all(value.blame is None for value in values)
    return Value(array, None if clean else np.stack([_labels(value) for value in values]))


def _lanes(live: Any, new: Value, old: Value) -> Value:
    """Under vmap a while loop goes on until its last lane ends; the others keep their values."""
    live = live.reshape(live.shape + (1,) * (np.ndim(new.array) - live.ndim))
    blame = np.where(live, _labels(new), _labels(old))
    return _trimmed(jnp.where(live, new.array, old.array), blame)
