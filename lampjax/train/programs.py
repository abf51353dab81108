"""A cache of compiled programs, keyed by what they compute.

Each `fit`, `evaluate` and `predict` traces the user's function again for each shape of batch. So it
sees the current code and globals, and compiles only if the traced program is new.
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
from lampjax.train import global_rng
from lampjax.train.chunks import BatchSignature
from lampjax.train.placement import Placement
from lampjax.train.purity import is_plainly_pure

# The caches are bounded because each program uses memory mappings, and Linux allows a process only
# about 65,000.
_MOST_PROGRAMS, _MOST_SHARED_PROGRAMS = 100, 32
# Warn after compiling for this many different batch shapes. `Buckets` makes at most 11.
_MANY_SHAPES = 16
# How many times to retrace a function that draws from a global random generator. If the random
# number only selects a branch, two traces often agree by chance, so one retrace is not enough.
_TRACES_AFTER_A_DRAW = 24


class Trace(Protocol):
    """What the cache needs to know about a traced function."""

    @property
    def outlines(self) -> Sequence[Outline]: ...

    @property
    def functions(self) -> Sequence[object]:
        """The user's functions that were traced."""

    @property
    def exact(self) -> Hashable:
        """A digest of all that the traced code computes, including its hyperparameters."""

    @property
    def key(self) -> Hashable:
        """Traces with equal keys may share compiled code."""


Traced = TypeVar("Traced", bound=Trace)
Built = TypeVar("Built")


def jit_for(
    trace: Trace, placement: Placement, f: Callable[..., Any], **options: Any
) -> TunedJit | ClosureJit:
    """`jax.jit(f, **options)`, where `f` runs the code of `trace`.

    Large arrays that the code closes over are passed as arguments, and not compiled in.
    """
    if _hold_large_arrays(trace.outlines):
        return ClosureJit(f, placement.put_constant, **options)
    return TunedJit(f, **options)


def _hold_large_arrays(outlines: Sequence[Outline]) -> bool:
    return any(is_worth_passing(x) for outline in outlines for x in outline.arrays)


class ProgramCache:
    """A least-recently-used cache of compiled programs."""

    def __init__(self, most: int | None = None) -> None:
        self._most = most or _MOST_PROGRAMS
        self._kept: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        #: The latest measured time of one step, by the step's class: training or evaluation.
        self.seconds_per_step: dict[type, float] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept or key in shared_cache._kept

    def get(self, key: Hashable, build: Callable[[], Built], outlines: Sequence[Outline]) -> Built:
        """The program with this key, from `build()` if it is not cached.

        The program is shared with other Trainers, unless it could hold tracers of an enclosing JAX
        transform, or `outlines` show that it closes over large arrays.
        """
        if key not in self._kept and is_outside_transforms() and not _hold_large_arrays(outlines):
            build = functools.partial(shared_cache._get, key, build)
        return self._get(key, build)

    def _get(self, key: Hashable, build: Callable[[], Built]) -> Built:
        found = self._kept[key] = self._kept.pop(key) if key in self._kept else build()
        if len(self._kept) > self._most:
            self._kept.popitem(last=False)
        return found

    def clear(self) -> None:
        self._kept.clear()


#: The newest programs of all Trainers, so that a new Trainer that differs only in its learning
#: rate, for example, need not compile.
shared_cache = ProgramCache(_MOST_SHARED_PROGRAMS)


class ProgramsByShape(Generic[Traced, Built]):
    """The traces and the compiled programs of one call, for each signature of batch.

    `setting` must hold everything that the programs depend on, apart from what `trace` returns.
    """

    def __init__(
        self,
        cache: ProgramCache,
        setting: Hashable,
        trace: Callable[[BatchSignature], Traced],
        build: Callable[[Traced], Built],
    ) -> None:
        self._cache, self._setting, self._trace, self._build = cache, setting, trace, build
        self._keys: dict[BatchSignature, Hashable] = {}
        self._new_shapes = 0
        self.traces: dict[BatchSignature, Traced] = {}

    def traced(self, signature: BatchSignature) -> Traced:
        if signature not in self.traces:
            before = global_rng.get_state()
            with collector_paused():
                traced = self._trace(signature)
                key = (self._setting, signature, traced.key)
            if key not in self._cache:
                if global_rng.get_state() != before or not is_plainly_pure(traced.functions):
                    self._check_trace_is_repeatable(signature, traced)
                self._count_new_shape(signature)
            self._keys[signature], self.traces[signature] = key, traced
        return self.traces[signature]

    def program(self, signature: BatchSignature) -> Built:
        traced = self.traced(signature)
        return self._cache.get(self._keys[signature], lambda: self._build(traced), traced.outlines)

    def trace_again(self) -> None:
        signature = next(iter(self.traces))
        self.traces.clear()
        self.traced(signature)

    def has_changed(self) -> bool:
        """Whether tracing again gives a different program, because code or globals have changed."""
        signature, before = next(iter(self.traces.items()))
        return self._trace(signature).exact != before.exact

    def _check_trace_is_repeatable(self, signature: BatchSignature, first: Traced) -> None:
        """Raises if tracing the function again gives a different program."""
        for _ in range(_TRACES_AFTER_A_DRAW):
            before = global_rng.get_state()
            if self._trace(signature).exact != first.exact:
                raise ValueError(
                    "the function computes something else each time that it is traced, as it does "
                    "with a draw from np.random or random, a counter or the time. Compiled, it "
                    "would keep one such value for every batch. Draw with jax.random from "
                    "params.next_key(), count with params.step, or put the values in the batch."
                )
            if global_rng.get_state() == before:
                return

    def _count_new_shape(self, signature: BatchSignature) -> None:
        self._new_shapes += 1
        if self._new_shapes == _MANY_SHAPES:
            warnings.warn(
                f"lampjax is compiling for a {_MANY_SHAPES}th shape of batch, {signature}, and "
                "will for each new one, which is slow. Pad the batches to a few shapes, as "
                "lj.data.Buckets does.",
                stacklevel=2,
            )
