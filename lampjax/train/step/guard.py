"""The guard: applies an update only if its result is finite, as cheaply as each device allows."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core import context
from lampjax.core.types import PyTree
from lampjax.params import Registry
from lampjax.train.memory import outgrows_cache
from lampjax.train.optim import sparse, states
from lampjax.train.optim.states import OptState
from lampjax.train.state import TrainableState

Tree = TypeVar("Tree")
_MOMENTS = "its moments of "
#: On a CPU, the fastest way to sum an array is to multiply it by a vector. But XLA compiles a
#: kernel for each such product, so only this many of the largest arrays are summed that way.
_MOST_PRODUCTS = 16
_GROUP = 12


class PhaseState(NamedTuple):
    """The part of the state that one phase's update changes."""

    weights: Registry
    opt_state: OptState
    ema: Registry | None


def update_if_finite(
    propose: Callable[[PhaseState, Registry], PhaseState],
    old: PhaseState,
    grads: Registry,
    ids: sparse.Ids,
    applies: Array | bool,
    is_cheap: Callable[[], bool],
) -> tuple[PhaseState, Array]:
    """Returns the new state, and whether the proposed update was finite.

    The new state is `propose(old, grads)` if the update `applies` and is finite, and `old`
    otherwise. `is_cheap()` says whether computing the update twice is faster than storing it.
    """
    if not (outgrows_cache(old) and is_cheap()):
        new = propose(old, grads)
        finite = all_finite(checked_arrays(new))
        # A sparse table's rows need no select, since rows that are not kept are never written.
        dense = select(applies & finite, new, old)
        return sparse.map_entries(lambda _, rows, __: rows, ids, new, dense), finite
    # For a large state, storing the proposed state, checking it and selecting would take three
    # passes over memory and a second copy of the state. Instead, compute the update twice: first
    # for the check, without storing the result, and then to change the state in place.
    if context.current().optimistic:
        finite = _stays_finite_at_the_extremes(propose, old, grads)
    else:
        finite = _finite_as_computed(checked_arrays(propose(old, grads)))
    if context.current().gpu is None:
        new = lax.cond(applies & finite, lambda old: propose(old, grads), lambda old: old, old)
        return new, finite
    # Without the barrier, XLA would store the proposal from the check in order to reuse it.
    old, finite = lax.optimization_barrier((old, finite))
    return select(applies & finite, propose(old, grads), old), finite


def _stays_finite_at_the_extremes(
    propose: Callable[[PhaseState, Registry], PhaseState], old: PhaseState, grads: Registry
) -> Array:
    """A cheap stand-in for checking the whole update, which reads only the gradients.

    It tries the update twice on a state of zeros: with every gradient element 0, and with every
    element equal to the true gradients' norm. XLA reduces both to arithmetic on scalars. This finds
    a moment that overflows, a learning rate that is not finite, and a division by zero. It misses
    only a weight or a moment that is already close to overflow.
    """
    # Scalars, such as counts and rates, stay as they are.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x) if x.ndim else x, old)

    def first_elements(gradient: Array | float) -> dict[str, PyTree]:
        new = propose(zeros, jax.tree.map(lambda g: jnp.full_like(g, gradient), grads))
        return jax.tree.map(lambda x: x[(slice(1),) * x.ndim], checked_arrays(new))

    norm = _norm_of(grads)
    return all_finite((norm, first_elements(0.0), first_elements(norm)))


def select(condition: Array | bool, new: Tree, old: Tree) -> Tree:
    """The tree `new` in the dtypes of `old` if `condition` holds, otherwise `old`."""
    if condition is not True:
        new = jax.tree.map(functools.partial(jnp.where, condition), new, old)
    return in_dtypes_of(old, new)


def in_dtypes_of(old: Tree, new: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.astype(a, b.dtype), new, old)


def all_finite(tree: PyTree) -> Array:
    """Whether every element of `tree` is finite.

    It tests the sum of the elements, after scaling them down so that a sum of finite values cannot
    overflow. On a CPU that takes a fraction of the time of `isfinite(x).all()`.
    """
    inexact = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    arrays = sorted(inexact, key=lambda x: -x.size)
    parts = [_row_sums(x) if x.size > 4096 else x for x in arrays[:_MOST_PRODUCTS]]
    # The other arrays share kernels. A kernel for each would double a deep model's compile time.
    parts += map(_scaled_sum, _in_groups(arrays[_MOST_PRODUCTS:]))
    return jnp.isfinite(_row_sums(jnp.concatenate([x.ravel() for x in parts])))


@jax.jit
def _scaled_sum(alike: list[Array]) -> Array:
    total = functools.reduce(jnp.add, (x * _tiny(x) for x in alike))
    return total.sum(-1) if total.size > 4096 else total


def _row_sums(x: Array) -> Array:
    return x @ jnp.full(x.shape[-1], _tiny(x))


def _tiny(x: Array) -> Any:
    return jnp.promote_types(x.dtype, jnp.float32).type(2.0**-64)


def _in_groups(arrays: Iterable[Array]) -> Iterator[list[Array]]:
    """The arrays in groups of one shape, each small enough for one kernel to read together."""
    by_shape = collections.defaultdict(list)
    for x in arrays:
        by_shape[x.shape].append(x)
    for alike in by_shape.values():
        yield from (alike[i : i + _GROUP] for i in range(0, len(alike), _GROUP))


def _norm_of(tree: PyTree) -> Array:
    """The Euclidean norm of all the arrays together. Small arrays share one reduction kernel."""
    squares = [jnp.square(jnp.abs(x).astype(jnp.float32)) for x in jax.tree.leaves(tree)]
    parts = [x.sum(-1) if x.size > 4096 else x for x in squares]
    # Without the barrier, XLA sums each part in a kernel of its own.
    return jnp.sqrt(lax.optimization_barrier(jnp.concatenate([x.ravel() for x in parts])).sum())


def _finite_as_computed(values: Mapping[str, PyTree]) -> Array:
    """Like `all_finite`, but XLA fuses it with the code that computes `values`, storing nothing.

    A weight and its moments share one reduction, since they are computed from the same arrays.
    """
    flags: dict[tuple[str, tuple[int, ...]], Array] = {}
    for name, held in values.items():
        for x in jax.tree.leaves(held):
            key = name.removeprefix(_MOMENTS), x.shape
            flags[key] = flags.get(key, True) & jnp.isfinite(x)
    return jnp.stack([each.all() for each in flags.values()]).all()


def checked_arrays(state: PhaseState | TrainableState) -> dict[str, PyTree]:
    """The arrays that must stay finite, by the names that an error message uses for them.

    They include the optimizer's moments, because an infinite moment would stop its weight forever
    while the loss stays finite. The optimizer's scalars are left out, since some start at infinity,
    such as the best loss so far.
    """
    weights, opt_state = state.weights, state.opt_state
    held = [arrays for _, _, arrays in states.per_weight(opt_state)]
    moments = {_MOMENTS + name: [each.get(name) for each in held] for name in weights}
    return weights.arrays() | moments | {"its moments": states.other_arrays(opt_state)}


def newly_non_finite(old: Mapping[str, Array], written: Mapping[str, Array]) -> list[Array]:
    """For each written Buffer, a flat mask of the elements that were finite and no longer are."""
    return [(jnp.isfinite(old[name]) & ~jnp.isfinite(x)).ravel() for name, x in written.items()]


def any_of(flags: list[Array]) -> Array:
    """Whether any vector has a true element. The vectors are joined to need only one reduction."""
    if not flags:
        return jnp.asarray(False)
    return lax.optimization_barrier(jnp.concatenate(flags)).any()
