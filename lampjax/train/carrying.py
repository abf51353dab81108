"""Carrying an optimizer's state across a change of frozen flags."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.params import Registry
from lampjax.train.optimizers import nodes


def carried(fresh: Any, old: Any) -> Any:
    """`fresh`, with each leaf that `old` has in the same place and shape taken from there."""
    kept = dict(jax.tree.leaves_with_path(old))

    def choose(path: Any, x: Array) -> Array:
        same = path in kept and (kept[path].shape, kept[path].dtype) == (x.shape, x.dtype)
        return kept[path] if same else x

    return jax.tree.map_with_path(choose, fresh)


def check_same_optimizer(fresh: Any, old: Any) -> None:
    def kinds(state: Any) -> set[str]:
        return {type(node).__name__ for _, node in nodes(state) if hasattr(node, "_fields")}

    if lost := sorted(kinds(old) - kinds(fresh) - {"EmptyState", "MaskedNode"}):
        raise ValueError(
            f"carry comes from another optimizer: this one has no {', '.join(lost)}. "
            "To start the optimizer afresh, leave carry out."
        )


def _is_adam(node: Any) -> bool:
    return {"count", "mu", "nu"} <= set(getattr(node, "_fields", ()))


def _adams(state: Any) -> list[Any]:
    return [node for node in jax.tree.leaves(state, is_leaf=_is_adam) if _is_adam(node)]


def late_entries(optimizer: Any, weights: Registry, fresh: Any, state: Any) -> dict[str, Array]:
    """For each entry that joins Adam late: (beta1, beta2, updates missed, updates made).

    Adam corrects its moments by one count for all entries. For moments that start at zero when the
    count is high, that makes the first updates up to six times too large.
    """
    missed = {
        (i, name): after.count
        for i, (before, after) in enumerate(zip(_adams(fresh), _adams(state), strict=True))
        for name, x in after.nu.arrays().items()
        if hasattr(x, "shape") and x is before.nu.arrays()[name] and after.count > 0
    }
    if not missed:
        return {}
    decays = _adams(jax.jit(lambda: _decayed(optimizer, weights))())
    return {
        name: jnp.stack([decays[i].mu.arrays()[name], decays[i].nu.arrays()[name], count, 0])
        for (i, name), count in missed.items()
    }


def _decayed(optimizer: Any, weights: Registry) -> Any:
    """What one update with no gradient leaves of moments of 1, which is Adam's betas."""
    zeros = jax.tree.map(lambda x: jnp.zeros((1,) * x.ndim, x.dtype), weights)

    def with_ones(node: Any) -> Any:
        if not _is_adam(node):
            return node
        ones = jax.tree.map(lambda x: jnp.ones(x.shape, jnp.float32), node.nu)
        return node._replace(mu=ones, nu=ones)

    state = jax.tree.map(with_ones, optimizer.init(zeros), is_leaf=_is_adam)
    _, state = optimizer.update(zeros, state, zeros, value=jnp.zeros(()), grad=zeros)
    return jax.tree.map(lambda x: x.ravel()[0] if x.size == 1 else x, state)


def corrected(updates: Registry, late: dict[str, Array]) -> tuple[Registry, dict[str, Array]]:
    """`updates` as large as a count of their own would make them, and `late` one update on."""
    late = {name: facts.at[3].add(1) for name, facts in late.items()}
    arrays = updates.arrays()
    for name, facts in late.items():
        betas, missed, made = facts[:2], facts[2], facts[3]
        first, second = jnp.where(betas < 1, (1 - betas**made) / (1 - betas ** (missed + made)), 1)
        arrays[name] *= jnp.minimum(jnp.sqrt(second) / first, 1).astype(arrays[name].dtype)
    return updates.with_arrays(arrays), late
