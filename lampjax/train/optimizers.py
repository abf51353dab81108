"""Looking inside an optax optimizer: the parts of its state, and the program of its update."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from lampjax.core import jaxprs
from lampjax.params import Registry


def nodes(node: Any, owner: Any = None) -> Iterator[tuple[Any, Any]]:
    """`node` and all that is below it in a pytree, each after the container that holds it."""
    yield owner, node
    for child in jax.tree.leaves(node, is_leaf=lambda x: x is not node):
        if child is not node:
            yield from nodes(child, node)


def registries(state: Any) -> list[tuple[Any, Registry]]:
    """What `state` keeps for each weight, with the containers that hold it."""
    return [(owner, node) for owner, node in nodes(state) if isinstance(node, Registry)]


class _NeedsLoss(Exception):
    pass


def traced_update(optimizer: Any, weights: Registry, state: Any) -> core.ClosedJaxpr | None:
    """The program (grads, state, weights) -> (updates, state). None if it evaluates the loss."""

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise _NeedsLoss

    def update(grads: Registry, state: Any, weights: Registry) -> Any:
        extras = {"value": jnp.zeros(()), "grad": grads, "value_fn": refuse}
        return optimizer.update(grads, state, weights, **extras)

    try:
        return jax.make_jaxpr(update)(weights, state, weights)
    except _NeedsLoss:
        return None


def is_cheap_to_repeat(optimizer: Any, weights: Registry, state: Any) -> bool:
    """Whether its update is arithmetic that XLA fuses, which takes less time than storing it."""
    program = traced_update(optimizer, weights, state)
    if program is None or program.effects:
        return False
    names = {eqn.primitive.name for eqn in jaxprs.equations(program)}
    return not names & {"dot_general", "cond", "scan", "while", "sort"}
