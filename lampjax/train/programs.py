"""Compiled code, kept by what it computes.

Each `fit`, `evaluate` and `predict` traces the user's function afresh for each shape of batch, so
it sees the code and the globals as they are now, and compiles only if the result is new.
"""

import collections
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from lampjax.core.closures import ClosureJit, is_worth_passing
from lampjax.core.tracing.jaxprs import collector_paused
from lampjax.core.tracing.outline import Outline
from lampjax.core.tuning import TunedJit, is_outside_transforms
from lampjax.train import generators
from lampjax.train.chunks import Signature
from lampjax.train.placement import Placement
from lampjax.train.purity import is_plainly_pure

# Each program takes memory maps, of which a process has some 65,000.
_MOST_PROGRAMS, _MOST_SHARED = 100, 32
# Buckets has up to 11 shapes.
_MANY_SHAPES = 16
# A random draw may only decide a branch, and then two traces often agree by chance.
_TRACES_AFTER_A_DRAW = 24


class Trace(Protocol):
    @property
    def outlines(self) -> Sequence[Outline]: ...

    @property
    def functions(self) -> Sequence[object]:
        """The user's functions that were traced."""

    @property
    def exact(self) -> Hashable:
        """A digest of all that it computes."""

    @property
    def key(self) -> Hashable:
        """Traces with one key may share compiled code."""


Traced = TypeVar("Traced", bound=Trace)
Built = TypeVar("Built")


def jit_for(
    trace: Trace, placement: Placement, f: Callable[..., Any], **options: Any
) -> TunedJit | ClosureJit:
    """`jax.jit(f, **options)`, for a function that runs the code which was traced."""
    if _hold_large_arrays(trace.outlines):
        return ClosureJit(f, placement.constant, **options)
    return TunedJit(f, **options)


def _hold_large_arrays(outlines: Sequence[Outline]) -> bool:
    return any(is_worth_passing(x) for outline in outlines for x in outline.arrays)


class ProgramCache:
    """The compiled programs that were used last."""

    def __init__(self, most: int | None = None) -> None:
        self._most = most or _MOST_PROGRAMS
        self._kept: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        #: For training and for evaluation, how long each of the last steps took.
        self.seconds_a_step: dict[type, float] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept or key in shared._kept

    def get(self, key: Hashable, build: Callable[[], Built], outlines: Sequence[Outline]) -> Built:
        """The program with this key. If it is new, `build` makes it from code of those outlines."""
        if key not in self._kept and is_outside_transforms() and not _hold_large_arrays(outlines):
            build = functools.partial(shared._get, key, build)
        return self._get(key, build)

    def _get(self, key: Hashable, build: Callable[[], Built]) -> Built:
        found = self._kept[key] = self._kept.pop(key) if key in self._kept else build()
        if len(self._kept) > self._most:
            self._kept.popitem(last=False)
        return found

    def clear(self) -> None:
        self._kept.clear()


#: The newest programs of all Trainers, for the next one, which may have another learning rate.
shared = ProgramCache(_MOST_SHARED)


class ProgramsByShape(Generic[Traced, Built]):
    """One call's programs. `setting` is all that they depend on besides what `trace` shows."""

    def __init__(
        self,
        cache: ProgramCache,
        setting: Hashable,
        trace: Callable[[Signature], Traced],
        build: Callable[[Traced], Built],
    ) -> None:
        self._cache, self._setting, self._trace, self._build = cache, setting, trace, build
        self._keys: dict[Signature, Hashable] = {}
        self._new_shapes = 0
        self.traces: dict[Signature, Traced] = {}

    def traced(self, signature: Signature) -> Traced:
        if signature not in self.traces:
            before = generators.global_state()
            with collector_paused():
                traced = self._trace(signature)
                key = (self._setting, signature, traced.key)
            if key not in self._cache:
                if generators.global_state() != before or not is_plainly_pure(traced.functions):
                    self._check_repeats(signature, traced)
                self._count_new_shape(signature)
            self._keys[signature], self.traces[signature] = key, traced
        return self.traces[signature]

    def program(self, signature: Signature) -> Built:
        traced = self.traced(signature)
        return self._cache.get(self._keys[signature], lambda: self._build(traced), traced.outlines)

    def trace_again(self) -> None:
        signature = next(iter(self.traces))
        self.traces.clear()
        self.traced(signature)

    def has_changed(self) -> bool:
        """Whether the user's code or globals now give another program than the one that runs."""
        signature, before = next(iter(self.traces.items()))
        return self._trace(signature).exact != before.exact

    def _check_repeats(self, signature: Signature, first: Traced) -> None:
        for _ in range(_TRACES_AFTER_A_DRAW):
            before = generators.global_state()
            if self._trace(signature).exact != first.exact:
                raise ValueError(
                    "the function computes something else each time that it is traced, as it does "
                    "with a draw from np.random or random, a counter or the time. Compiled, it "
                    "would keep one such value for every batch. Draw with jax.random from "
                    "params.next_key(), count with params.step, or put the values in the batch."
                )
            if generators.global_state() == before:
                return

    def _count_new_shape(self, signature: Signature) -> None:
        self._new_shapes += 1
        if self._new_shapes == _MANY_SHAPES:
            warnings.warn(
                f"lampjax is compiling for a {_MANY_SHAPES}th shape of batch, {signature}, and "
                "will for each new one, which is slow. Pad the batches to a few shapes, as "
                "lj.data.Buckets does.",
                stacklevel=2,
            )
