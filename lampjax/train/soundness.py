"""Whether the values that a step computed are fit to keep."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.params import Registry
from lampjax.train.optimizers import registries


def all_finite(tree: Any) -> Array:
    inexact = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return jnp.isfinite(sum(_small_sum(jnp.atleast_1d(x)) for x in inexact))


def _small_sum(x: Array) -> Array:
    """A sum that is scaled so far down that only a non-finite element can make it non-finite.

    As a product with a vector, it takes a CPU a fifth of the time of isfinite(x).all(), or less.
    """
    return (x @ jnp.full(x.shape[-1], 2.0**-64, jnp.promote_types(x.dtype, jnp.float32))).sum()


def learned(weights: Registry, opt_state: Any) -> dict[str, Any]:
    """The weights and the optimizer's moments, by what an error calls them.

    An infinite moment would stop its weight for good, while the loss stays finite. The optimizer's
    other state is left out: a best value so far, for one, starts at infinity.
    """
    held = [moments.arrays() for _, moments in registries(opt_state)]
    moments = {f"its moments of {name}": [each.get(name) for each in held] for name in weights}
    return weights.arrays() | moments


def spoiled_buffers(old: Mapping[str, Array], written: Mapping[str, Array]) -> Array:
    """For each written Buffer, whether finite values in it were replaced by others."""
    lost = [(jnp.isfinite(old[name]) & ~jnp.isfinite(x)).any() for name, x in written.items()]
    return jnp.array(lost, bool)
