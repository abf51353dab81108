"""Index checks, which raise both in eager code and under `checked_jit`.

`check_index` puts a `Bounds` mark on an index. In eager code the mark raises at once. `checked_jit`
collects the marks as an extra result, the `Faults`, and raises after the call. Plain `jax.jit`
cannot raise, so an op also uses `poison` to turn what it read at a bad index into NaN.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.convert import is_inexact
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.marks import Tag, collect_traced, compiling, mark
from lampjax.core.tracing.on_host import HostCheck, host_check
from lampjax.core.tuning import TunedJit


@dataclasses.dataclass(frozen=True)
class Bounds(Tag):
    """Marks integers that must lie in `[low, size)`. `op` and `noun` name them in the error."""

    op: str
    noun: str
    low: int
    size: int

    def _outside(self, x: Any) -> Any:
        return (x < self.low) | (x >= self.size)

    def on_value(self, x: Any) -> None:
        x = np.asarray(x)
        if (outside := self._outside(x)).any():
            raise IndexError(
                f"{self.op}: {self.noun} {x[outside][0]} is out of range for size {self.size}. "
                f"It must be from {self.low} to {self.size - 1}."
            )

    def collected(self, x: jax.Array, live: jax.Array | None) -> jax.Array:
        """An index that is out of range, or else 0.

        It is viewed as unsigned, so that taking a maximum keeps a negative index too.
        """
        outside = self._outside(x)
        if live is not None and x.shape[: live.ndim] == live.shape:
            outside &= jnp.expand_dims(live, range(live.ndim, x.ndim))
        return jnp.where(outside, x, 0).view(jax.dtypes.canonicalize_dtype("uint64")).max(initial=0)


@dataclasses.dataclass(frozen=True)
class SubscriptBounds(Bounds):
    """The bounds of `x[index]`. The audit waives them if the program discards what it read."""


def check_index(
    index: jax.Array,
    size: int,
    op: str,
    noun: str = "index",
    *,
    from_end: bool = False,
    kind: type[Bounds] = Bounds,
) -> tuple[jax.Array, jax.Array]:
    """Checks that `index` is in range for an axis of length `size`.

    Returns an index that is safe to gather or scatter with, and a mask of where the given one was
    valid. Pass the mask to `poison`. With `from_end`, a negative index counts from the end. `op`
    and `noun` name the index in the error.
    """
    if size == 0 and index.size:
        raise IndexError(f"{op}: any {noun} is out of range for size 0.")
    if index.dtype == jnp.uint32:  # The cast must not wrap a huge index round to a valid one.
        index = jnp.minimum(index, jnp.iinfo(jnp.int32).max)
    low = -size if from_end else 0
    index = mark(index.astype(int), kind(op, noun, low, size))
    valid = (index >= low) & (index < size)
    if from_end:
        index = jnp.where(index < 0, index + size, index)
    return jnp.where(valid, index, 0), valid


def poison(x: jax.Array, valid: jax.Array) -> jax.Array:
    """`x`, with NaN as its value and its gradient where `valid` is false.

    `valid` must broadcast to `x`. Integers have no NaN, so they get the value furthest from zero.
    """
    if is_inexact(x.dtype):
        return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)
    if jnp.issubdtype(x.dtype, jnp.integer):
        limits = jnp.iinfo(x.dtype)
        return jnp.where(valid, x, x.dtype.type(limits.min or limits.max))
    return x


# Not frozen, because a frozen dataclass is slower to construct, and every checked call creates a
# Faults.
@dataclasses.dataclass(slots=True)
class Faults:
    """The outcome of a computation's index checks: for each, an index out of range, or else 0."""

    checks: tuple[Bounds, ...]
    offenders: jax.Array | None
    #: Repeats the checks in NumPy, from the call's arguments. None if NumPy cannot compute the
    #: indices.
    on_host: HostCheck | None = None

    def any(self) -> jax.Array:
        return jnp.asarray(False) if self.offenders is None else self.offenders.any()

    def raise_first(self) -> None:
        """Raises for the first failed check. Under a transform, it marks them all again instead."""
        offenders: Any = self.offenders
        if not isinstance(offenders, jax.core.Tracer):
            offenders = np.asarray(offenders)
            if not offenders.any():
                return
        for i, check in enumerate(self.checks):
            mark(offenders[i], check)

    def raise_for_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Like `raise_first`, but skips the wait for the device if the host's check passes."""
        if self.on_host is None or not self.on_host.passes(args, kwargs):
            self.raise_first()


# Faults is registered by hand, which makes unflattening twice as fast as with `register_dataclass`.
jax.tree_util.register_pytree_node(
    Faults,
    lambda faults: ((faults.offenders,), (faults.checks, faults.on_host)),
    lambda static, leaves: Faults(static[0], leaves[0], static[1]),
)


def with_faults(f: Callable[[], Any]) -> tuple[Any, Faults]:
    """Calls `f()`. Returns its result, and the outcome of its index checks instead of raising."""
    return _with_faults(*jaxprs.trace(f))


def _with_faults(program: jaxprs.Program, structure: Any) -> tuple[Any, Faults]:
    result, found = collect_traced(program, structure, Bounds)
    if not found:
        return result, Faults((), None)
    offenders = jnp.stack([value.max(initial=0) for _, value in found])
    signed = offenders.view(jax.dtypes.canonicalize_dtype(int))
    return result, Faults(tuple(check for check, _ in found), signed)


def raising(f: Callable[[], Any]) -> Any:
    """Calls `f()`, and raises for a bad index even inside a loop or a branch.

    JAX compiles those even in eager code, so the marks inside would not raise by themselves.
    """
    if compiling():
        return f()
    result, faults = with_faults(f)
    faults.raise_first()
    return result


def checked_jit(f: Callable[..., Any], jit: Callable[..., Any] = TunedJit, **options: Any) -> Any:
    """Like `jit(f, **options)`, but raises IndexError wherever `f` would in eager code.

    A call waits for its result, unless the host can check the indices from the arguments. The
    attribute `deferred` is the underlying jit, which does not raise. It returns the result and the
    Faults, which are None if `f` has no checks.
    """

    @functools.wraps(f, updated=())
    def traced(*args: Any, **kwargs: Any) -> tuple[Any, Faults | None]:
        program, structure = jaxprs.trace(lambda: f(*args, **kwargs))
        result, faults = _with_faults(program, structure)
        if not faults.checks:
            return result, None
        on_host = host_check(program, Bounds, args, kwargs)
        return result, dataclasses.replace(faults, on_host=on_host)

    if "out_shardings" in options:
        options["out_shardings"] = (options["out_shardings"], None)
    compiled = jit(traced, **options)

    def call(*args: Any, **kwargs: Any) -> Any:
        result, faults = compiled(*args, **kwargs)
        if faults is not None:
            faults.raise_for_call(args, kwargs)
        return result

    vars(call).update(lower=compiled.lower, deferred=compiled)
    return call
