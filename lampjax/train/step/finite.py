"""Whether the values that a step computed are fit to keep."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.params import Registry
from lampjax.train.optim import states
from lampjax.train.optim.states import OptState

Tree = TypeVar("Tree")
_MOMENTS = "its moments of "


def select(condition: Array | bool, new: Tree, old: Tree) -> Tree:
    """The tree `new` in the dtypes of `old` if `condition` holds, otherwise `old`."""
    if condition is not True:
        new = jax.tree.map(partial(jnp.where, condition), new, old)
    return jax.tree.map(lambda a, b: jnp.astype(a, b.dtype), new, old)


def all_finite(tree: Any) -> Array:
    inexact = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    # One reduction for all: one for each array would double a deep model's compile time.
    parts = [(_small_sums(x) if x.size > 4096 else x).ravel() for x in inexact]
    return jnp.isfinite(_small_sums(jnp.concatenate(parts)))


def _small_sums(x: Array) -> Array:
    """Sums over the last axis, scaled so far down that they are finite if their terms are.

    As a product with a vector, they take a CPU a fraction of the time of isfinite(x).all().
    """
    return x @ jnp.full(x.shape[-1], 2.0**-64, jnp.promote_types(x.dtype, jnp.float32))


def norm_of(tree: Any) -> Array:
    """The Euclidean norm of all the arrays together, in few kernels: small ones share a sum."""
    squares = [jnp.square(jnp.abs(x).astype(jnp.float32)) for x in jax.tree.leaves(tree)]
    parts = [x.sum(-1) if x.size > 4096 else x for x in squares]
    # Without the barrier, XLA sums each part in a kernel of its own.
    return jnp.sqrt(lax.optimization_barrier(jnp.concatenate([x.ravel() for x in parts])).sum())


def finite_as_computed(values: Mapping[str, Any]) -> Array:
    """`all_finite(values)` as reductions that XLA fuses with the arithmetic, storing nothing.

    A weight and its moments share one, since they are computed from the same arrays.
    """
    flags: dict[tuple[str, tuple[int, ...]], Array] = {}
    for name, held in values.items():
        for x in jax.tree.leaves(held):
            key = name.removeprefix(_MOMENTS), x.shape
            flags[key] = flags.get(key, True) & jnp.isfinite(x)
    return jnp.stack([each.all() for each in flags.values()]).all()


def learned(weights: Registry, opt_state: OptState) -> dict[str, Any]:
    """The weights and the optimizer's moments, by what an error calls them.

    An infinite moment would stop its weight for good, while the loss stays finite. The optimizer's
    single numbers are left out: a best value so far, for one, starts at infinity.
    """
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
