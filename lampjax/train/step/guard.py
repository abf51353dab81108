"""Keeping an update out of the state unless it is finite, at the least cost."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core import context
from lampjax.params import Registry
from lampjax.train.memory import outgrows_cache
from lampjax.train.optim import sparse, states
from lampjax.train.optim.states import OptState
from lampjax.train.state import TrainableState

Tree = TypeVar("Tree")
_MOMENTS = "its moments of "
#: A product with a vector is a CPU's quickest sum, but XLA compiles each one anew.
_MOST_PRODUCTS = 16
_GROUP = 12


class Learned(NamedTuple):
    """What one optimizer's update changes."""

    weights: Registry
    opt_state: OptState
    ema: Registry | None


def update_if_finite(
    propose: Callable[[Learned, Registry], Learned],
    old: Learned,
    grads: Registry,
    ids: sparse.Ids,
    applies: Array | bool,
    is_cheap: Callable[[], bool],
) -> tuple[Learned, Array]:
    """`propose(old, grads)` if it `applies` and is finite, or else `old`; and whether it is finite.

    `is_cheap()` tells whether to compute the update twice takes less time than to store it.
    """
    if not (outgrows_cache(old) and is_cheap()):
        new = propose(old, grads)
        finite = all_finite(checked_arrays(new))
        # A sparse table's rows need no select, since rows that are not kept are never written.
        dense = select(applies & finite, new, old)
        return sparse.map_entries(lambda _, rows, __: rows, ids, new, dense), finite
    # Storing the new state, reading it back and selecting would take three passes and a second
    # copy. This only reads to check, and then updates the state in place.
    if context.current().optimistic:
        finite = _stays_finite_at_the_extremes(propose, old, grads)
    else:
        finite = _finite_as_computed(checked_arrays(propose(old, grads)))
    if context.current().gpu is None:
        new = lax.cond(applies & finite, lambda old: propose(old, grads), lambda old: old, old)
        return new, finite
    # The barrier keeps XLA from storing what the check computed, to use it again.
    old, finite = lax.optimization_barrier((old, finite))
    return select(applies & finite, propose(old, grads), old), finite


def _stays_finite_at_the_extremes(
    propose: Callable[[Learned, Registry], Learned], old: Learned, grads: Registry
) -> Array:
    """Tries the update on a state of zeros, with gradients that all are 0, or the true ones' norm.

    XLA reduces that to arithmetic on scalars, so only the gradients are read. It finds a moment
    that overflows, a rate that is not finite, and a division by zero. It would miss only a weight
    or a moment that is close to overflow already.
    """
    # Scalars, such as counts and rates, stay as they are.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x) if x.ndim else x, old)

    def first_elements(gradient: Array | float) -> Any:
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


def all_finite(tree: Any) -> Array:
    """Whether every element is finite, from sums that are scaled too far down to overflow.

    Those take a CPU a fraction of the time of `isfinite(x).all()`.
    """
    inexact = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    arrays = sorted(inexact, key=lambda x: -x.size)
    parts = [_row_sums(x) if x.size > 4096 else x for x in arrays[:_MOST_PRODUCTS]]
    # The many arrays of a deep model share kernels, or they would double its compile time.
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


def _norm_of(tree: Any) -> Array:
    """The Euclidean norm of all the arrays together, in few kernels: small ones share a sum."""
    squares = [jnp.square(jnp.abs(x).astype(jnp.float32)) for x in jax.tree.leaves(tree)]
    parts = [x.sum(-1) if x.size > 4096 else x for x in squares]
    # Without the barrier, XLA sums each part in a kernel of its own.
    return jnp.sqrt(lax.optimization_barrier(jnp.concatenate([x.ravel() for x in parts])).sum())


def _finite_as_computed(values: Mapping[str, Any]) -> Array:
    """`all_finite(values)` as reductions that XLA fuses with the arithmetic, storing nothing.

    A weight and its moments share one, since they are computed from the same arrays.
    """
    flags: dict[tuple[str, tuple[int, ...]], Array] = {}
    for name, held in values.items():
        for x in jax.tree.leaves(held):
            key = name.removeprefix(_MOMENTS), x.shape
            flags[key] = flags.get(key, True) & jnp.isfinite(x)
    return jnp.stack([each.all() for each in flags.values()]).all()


def checked_arrays(state: Learned | TrainableState) -> dict[str, Any]:
    """The weights and the optimizer's moments, by what an error calls them.

    An infinite moment would stop its weight for good, while the loss stays finite. The optimizer's
    single numbers are left out: a best value so far, for one, starts at infinity.
    """
    weights, opt_state = state.weights, state.opt_state
    held = [arrays for _, _, arrays in states.per_weight(opt_state)]
    moments = {_MOMENTS + name: [each.get(name) for each in held] for name in weights}
    return weights.arrays() | moments | {"its moments": states.other_arrays(opt_state)}


def spoiled_buffers(old: Mapping[str, Array], written: Mapping[str, Array]) -> list[Array]:
    """For each written Buffer, which of its finite values were replaced by others."""
    return [(jnp.isfinite(old[name]) & ~jnp.isfinite(x)).ravel() for name, x in written.items()]


def any_of(flags: list[Array]) -> Array:
    """Whether any of the vectors has a true element, from one reduction for them all."""
    if not flags:
        return jnp.asarray(False)
    return lax.optimization_barrier(jnp.concatenate(flags)).any()
