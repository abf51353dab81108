"""Compiled code, kept by what it computes.

Each `fit`, `evaluate` and `predict` traces the user's function afresh for each shape of batch, so
it sees the code and the globals as they are now, and compiles only if the result is new.
"""

import collections
import pickle
import random
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from lampjax.core.shapes import Shape
from lampjax.core.tracing.outline import Outline
from lampjax.train.placement import Placement

# Each program takes memory maps, of which a process has some 65,000.
_MOST_PROGRAMS = 100
# Buckets has up to 11.
_MANY_SHAPES = 16
# A draw may decide a branch, and then two traces often agree.
_TRACES_AFTER_A_DRAW = 24


class Signature(NamedTuple):
    """The tree structure of a batch, and the shapes and dtypes of this process's arrays."""

    structure: Any
    arrays: tuple[tuple[Shape, np.dtype[Any]], ...]

    @staticmethod
    def of(batch: Any) -> "Signature":
        leaves, structure = jax.tree.flatten(batch)
        return Signature(structure, tuple((x.shape, x.dtype) for x in leaves))

    def whole_batch(self, placement: Placement) -> tuple[Any, ...]:
        return self.structure.unflatten(
            jax.ShapeDtypeStruct(placement.whole_shape(shape), dtype)
            for shape, dtype in self.arrays
        )

    def __str__(self) -> str:
        return ", ".join(f"{dtype}{shape}" for shape, dtype in self.arrays)


class HasOutline(Protocol):
    @property
    def outline(self) -> Outline: ...


Traced = TypeVar("Traced", bound=HasOutline)
Built = TypeVar("Built")


class Programs:
    """The programs that were used last."""

    def __init__(self) -> None:
        self._kept: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        #: By the kind of work, how long its last steps took.
        self.seconds_a_step: dict[str, float] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept

    def get(self, key: Hashable, build: Callable[[], Built]) -> Built:
        found = self._kept[key] = self._kept.pop(key) if key in self._kept else build()
        if len(self._kept) > _MOST_PROGRAMS:
            self._kept.popitem(last=False)
        return found


class ByShape(Generic[Traced, Built]):
    """One call's programs. `setting` is all that they depend on besides what `trace` shows."""

    def __init__(
        self,
        programs: Programs,
        setting: Hashable,
        trace: Callable[[Signature], Traced],
        build: Callable[[Signature, Traced], Built],
    ) -> None:
        self._programs, self._setting, self._trace, self._build = programs, setting, trace, build
        self._keys: dict[Signature, Hashable] = {}
        self._new = 0
        self.traces: dict[Signature, Traced] = {}

    def traced(self, signature: Signature) -> Traced:
        if signature not in self.traces:
            traced = self._trace(signature)
            key = (self._setting, signature, traced.outline.key)
            if key not in self._programs:
                self._check_repeats(signature, traced.outline)
                self._count(signature)
            self._keys[signature], self.traces[signature] = key, traced
        return self.traces[signature]

    def program(self, signature: Signature) -> Built:
        traced = self.traced(signature)
        return self._programs.get(self._keys[signature], lambda: self._build(signature, traced))

    def _check_repeats(self, signature: Signature, first: Outline) -> None:
        for _ in range(_TRACES_AFTER_A_DRAW):
            before = _generators()
            if self._trace(signature).outline.exact != first.exact:
                raise ValueError(
                    "the function computes something else each time that it is traced, as it does "
                    "with a draw from np.random or random, a counter or the time. Compiled, it "
                    "would keep one such value for every batch. Draw with jax.random from "
                    "params.next_key(), count with params.step, or put the values in the batch."
                )
            if _generators() == before:
                return

    def _count(self, signature: Signature) -> None:
        self._new += 1
        if self._new == _MANY_SHAPES:
            warnings.warn(
                f"lampjax is compiling for a {self._new}th shape of batch, {signature}, and will "
                "for each new one, which is slow. Pad the batches to a few shapes, as "
                "lj.data.Buckets does.",
                stacklevel=2,
            )


def _generators() -> bytes:
    """The state of the global random generators."""
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))
