"""Runs a traced program one equation at a time, to find where a NaN or a bad index begins."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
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
from lampjax.core.types import NumpyArray
from lampjax.debug.origins import (
    NEW,
    Labelled,
    Labels,
    Origin,
    by_kind,
    labels_in,
    non_finite,
    propagate_labels,
)
from lampjax.debug.sites import SiteRecorder
from lampjax.display import markup
from lampjax.display.stats import stats_of, unreadable

#: An equation in a loop gets a separate Origin for each of the first `_MOST_STEPS` iterations in
#: which it creates a non-finite value. All later iterations share one Origin.
_MOST_STEPS = 16
#: Primitives that only pass a value on. A report never names one as the first op to read a
#: non-finite input.
_PASS_THROUGH = ("stop_gradient", "convert_element_type", "broadcast_in_dim", "copy")


class NanSearch(Visitor[Any]):
    """Runs programs on Labelled arrays, and gives each new NaN or infinity an Origin.

    An index that is out of range raises at once.
    """

    def __init__(self, recorder: SiteRecorder) -> None:
        self._recorder = recorder
        self.origins: dict[int, Origin] = {}
        self._labels_by_source: dict[Hashable, list[int]] = collections.defaultdict(list)
        self._compiled: dict[int, Any] = {}

    def ranked(self, values: Sequence[Labelled]) -> list[int]:
        """The labels that occur in `values`, earliest first, but with those of masks last."""
        return sorted(labels_in(values), key=lambda label: (self.origins[label].is_mask, label))

    def _add(self, origin: Origin) -> int:
        self.origins[len(self.origins) + 1] = origin
        return len(self.origins)

    def label_input(self, array: Any, name: str | None = None, key: Hashable = None) -> Labelled:
        """Labels an argument of the function or, if there is no `name`, a constant of the program.

        Calls with the same `key` share their Origins, as for a constant inside a loop.
        """
        if isinstance(array, Labelled):
            return array
        if (bad := non_finite(array)) is None:
            return Labelled(array)
        if name is None:
            name = f"an input or constant of shape {bad.shape}" if bad.ndim else "a constant"
        labels = np.zeros(bad.shape, np.int32)
        for kind, entries in by_kind(array, bad).items():
            if not (made := self._labels_by_source[key or object(), kind]):
                first = ", ".join(map(str, np.unravel_index(entries.argmax(), bad.shape)))
                description = f"{name} at [{first}]" if bad.ndim else name
                is_mask = kind == "-inf" or (kind == "inf" and name == "a constant")
                made.append(self._add(Origin(kind, None, description, is_mask=is_mask)))
            labels[entries] = made[0]
        return Labelled(array, labels)

    def run(self, program: Program, args: Sequence[Labelled]) -> list[Labelled]:
        results = super().run(program, args)
        return [self.label_input(x, key=(id(program), i)) for i, x in enumerate(results)]

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Labelled]:
        here = (*(id(outer) for outer, _ in self.path), id(eqn))
        values = [self.label_input(x, key=(here, i)) for i, x in enumerate(operands)]
        results = super().visit(eqn, values)
        return [*map(self._marked_backward, results)] if is_backward(eqn) else results

    def _marked_backward(self, value: Labelled) -> Labelled:
        """Relabels `value` with copies of its Origins that have `backward` set.

        The user's function may take gradients itself, so any program can contain a backward pass.
        """
        if value.labels is None:
            return value
        labels = value.labels.copy()
        for label in self.ranked([value]):
            if not (origin := self.origins[label]).backward:
                if not (made := self._labels_by_source[label]):
                    made.append(self._add(dataclasses.replace(origin, backward=True)))
                labels[value.labels == label] = made[0]
        return Labelled(value.array, labels)

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: Labelled, args: list[Labelled]
    ) -> list[Labelled]:
        return self.run_inside(eqn, branches[int(index.array)], args)

    def primitive(self, eqn: Equation, operands: list[Labelled]) -> list[Labelled]:
        path: Path = (*self.path, (eqn, None))
        run = functools.partial(_run, eqn)
        try:
            results = run([value.array for value in operands])
        except IndexError as error:
            raise with_location(error, self._recorder.location(path).described()) from None
        if all(non_finite(result) is None for result in results):
            return [Labelled(result) for result in results]
        causes = self.ranked(operands)
        for origin in map(self.origins.__getitem__, causes):
            if origin.location is None and eqn.primitive.name not in _PASS_THROUGH:
                origin.location = self._recorder.location(path)
        values = propagate_labels(run, operands, results, causes)
        for array, labels in values:
            if labels is None:
                continue
            for kind, entries in by_kind(array, labels == NEW).items():
                labels[entries] = self._new_origin(kind, entries, operands, path)
            for mask in (cause for cause in causes if self.origins[cause].is_mask):
                if (entries := (labels == mask) & np.isnan(np.asarray(array))).any():
                    labels[entries] = self._new_origin("NaN", entries, operands, path, mask)
        return values

    def _new_origin(
        self,
        kind: str,
        entries: NumpyArray,
        operands: list[Labelled],
        path: Path,
        mask: int | None = None,
    ) -> int:
        """Adds an Origin for the elements `entries`, and returns its label.

        The last equation of `path` has just made those elements non-finite.
        """
        made = self._labels_by_source[tuple(id(eqn) for eqn, _ in path), kind, mask]
        if len(made) <= _MOST_STEPS:
            location, primitive = self._recorder.location(path), path[-1][0].primitive.name
            name = location.op if location.op and primitive.startswith("lampjax_") else primitive
            if len(made) == _MOST_STEPS:
                location = location._replace(
                    steps=tuple(f"{step} or another" for step in location.steps)
                )
            description = (
                f"{name}({', '.join(_range(value.array) for value in operands[:3])}) is {kind}"
                + (f" in {entries.sum():,} of {entries.size:,} entries." if entries.ndim else ".")
            )
            cause = None if mask is None else self.origins[mask]
            made.append(self._add(Origin(kind, location, description, primitive, mask=cause)))
        return made[-1]

    def _run_compiled(
        self, owner: object, f: Callable[[list[Any]], Sequence[Any]], operands: list[Labelled]
    ) -> list[Labelled] | None:
        """Runs a loop, or its body, as one compiled call, which is much faster than op by op.

        It returns None if the code must be run op by op after all, because a bad index or a
        non-finite value begins in it, or a non-finite input is first read there.
        """
        if id(owner) not in self._compiled:
            compiled = jax.jit(lambda arrays: with_faults(lambda: f(arrays)))
            # Keep `owner` alive, so that its id is not reused.
            self._compiled[id(owner)] = (compiled, owner)
        compiled = self._compiled[id(owner)][0]
        results, faults = compiled([value.array for value in operands])
        if faults.checks and faults.any():
            return None
        causes = [label for label in self.ranked(operands) if not self.origins[label].is_mask]
        values = propagate_labels(lambda arrays: compiled(arrays)[0], operands, results, causes)
        new = any(labels is not None and (labels == NEW).any() for _, labels in values)
        unread = not new and any(self.origins[i].location is None for i in labels_in(values))
        return None if new or unread else values

    def _step(self, eqn: Equation, body: Program, args: list[Labelled], i: int) -> list[Labelled]:
        whole = functools.partial(replay, body)
        return self._run_compiled(body, whole, args) or self.run_inside(eqn, body, args, i)

    def scan(self, eqn: Equation, loop: Scan) -> list[Labelled]:
        if not loop.options["length"]:
            return self.primitive(eqn, loop.operands)
        if results := self._run_compiled(eqn, functools.partial(jaxprs.bind, eqn), loop.operands):
            return results
        xs = [Labelled(_on_host(array), labels) for array, labels in loop.xs]
        order = slice(None, None, -1 if loop.options["reverse"] else 1)
        carry, ys = loop.carry, []
        for i in range(loop.options["length"])[order]:
            x = [_trimmed(array[i], None if labels is None else labels[i]) for array, labels in xs]
            results = self._step(eqn, loop.body, [*loop.consts, *carry, *x], i)
            carry = results[: len(carry)]
            ys.append(results[len(carry) :])
        return [*carry, *map(_stacked, zip(*ys[order], strict=True))]

    def while_loop(self, eqn: Equation, loop: While) -> list[Labelled]:
        if results := self._run_compiled(eqn, functools.partial(jaxprs.bind, eqn), loop.operands):
            return results
        carry = loop.carry
        for i in itertools.count():
            (test,) = self.run_inside(eqn, loop.test, [*loop.test_consts, *carry], i)
            if not (live := np.asarray(test.array)).any():
                break
            new = self._step(eqn, loop.body, [*loop.body_consts, *carry], i)
            carry = (
                new
                if live.all()
                else [_select_active(live, *p) for p in zip(new, carry, strict=True)]
            )
        return carry


def _run(eqn: Equation, arrays: list[Any]) -> Sequence[Any]:
    """Runs one equation, in NumPy where possible, since JAX would compile it for each shape."""
    if (compute := in_numpy(eqn)) and all(mesh.empty for mesh in meshes_of(arrays)):
        types: list[Any] = [atom.aval for atom in eqn.invars]
        given = (np.asarray(x, kind.dtype) for x, kind in zip(arrays, types, strict=True))
        return [np.asarray(compute(*given))]
    return jaxprs.bind(eqn, arrays)


def with_location(error: IndexError, where: list[str]) -> IndexError:
    """A copy of the error, with the lines `where` added to its message."""
    return type(error)("\n".join([str(error), "It happened in the forward pass", *where]))


def _range(array: Any) -> str:
    """The range of an array's values, as text for a report."""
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


def _labels(value: Labelled) -> Labels:
    return np.zeros(np.shape(value.array), np.int32) if value.labels is None else value.labels


def _trimmed(array: Any, labels: Labels | None) -> Labelled:
    return Labelled(array, np.asarray(labels) if labels is not None and labels.any() else None)


def _stacked(values: Sequence[Labelled]) -> Labelled:
    arrays = [_on_host(value.array) for value in values]
    array = np.stack(arrays) if isinstance(arrays[0], np.ndarray) else jnp.stack(arrays)
    clean = all(value.labels is None for value in values)
    return Labelled(array, None if clean else np.stack([_labels(value) for value in values]))


def _select_active(live: NumpyArray, new: Labelled, old: Labelled) -> Labelled:
    """One iteration's result in a while loop under `vmap`: `new` where `live`, otherwise `old`.

    Such a loop runs until its last lane finishes, and finished lanes keep their values.
    """
    live = live.reshape(live.shape + (1,) * (np.ndim(new.array) - live.ndim))
    labels = np.where(live, _labels(new), _labels(old))
    return _trimmed(jnp.where(live, new.array, old.array), labels)
