"""Reads optax's optimizer states. No other module names their classes or fields.

A *path* here is the position of a node in a state, as `jax.tree_util.keystr` writes it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lampjax.core.types import PyTree
from lampjax.params import Registry

#: An optax state: a pytree of NamedTuples. Per-weight values, such as moments, are in Registries.
OptState: TypeAlias = Any

#: The optax states whose moments are updated elementwise. Each class name maps to the fields that
#: count the state's updates.
_ELEMENTWISE: dict[str, tuple[str, ...]] = {
    "ScaleByAdaDeltaState": (),
    "ScaleByAdamState": ("count",),
    "ScaleByAmsgradState": ("count",),
    "ScaleByBeliefState": ("count",),
    "ScaleByLionState": ("count",),
    "ScaleByRStdDevState": (),
    "ScaleByRStdDevWithCountState": ("count",),
    "ScaleByRmsState": (),
    "ScaleByRmsWithCountState": ("count",),
    "ScaleByRssState": (),
    "TraceState": (),
}
#: The states in which a weight's moments are independent of all other weights, and depend only on
#: the listed counts. Weights can be added to these states when they are unfrozen.
_SEPARABLE = _ELEMENTWISE | {
    "EmaState": ("count",),
    "FactoredState": ("count",),
    "MultiStepsState": (),
    "MuonState": ("count",),
    "ScaleByAdanState": ("t",),
    "ScaleByAdemamixState": ("count", "count_m2"),
    "ScaleByNovogradState": ("count",),
    "ScaleByRpropState": (),
    "ScaleBySM3State": (),
    "ZeroNansState": (),
}
#: The fields that hold hyperparameters, as opposed to values that training accumulates.
_SETTINGS = {
    "InjectHyperparamsState": "hyperparams",
    "InjectStatefulHyperparamsState": "hyperparams",
    "MuonState": "ns_coeffs",
}
_REFUSED = {
    "LookaheadState": "optax.lookahead, which needs two sets of weights",
    "SAMState": "optax.contrib.sam, which needs gradients at other weights",
    "HutchinsonState": "optax.contrib.sophia, which needs second derivatives of the loss",
    "DifferentiallyPrivateAggregateState": (
        "optax.contrib.dpsgd or differentially_private_aggregate, which give no privacy unless "
        "they get a gradient for each example"
    ),
}


def _is_registry(node: object) -> bool:
    return isinstance(node, Registry)


def kind(node: object) -> str:
    """The name of the node's class, qualified by its module unless it is from optax."""
    module, name = type(node).__module__, type(node).__name__
    return name if module.startswith("optax") else f"{module}.{name}"


def _nodes(node: PyTree, owner: object = None, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields `(path, owner, node)` for `node` and each node below it.

    The owner is the nearest enclosing NamedTuple. A Registry counts as a leaf.
    """
    yield path, owner, node
    if not _is_registry(node):
        owner = node if hasattr(node, "_fields") else owner
        for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            if child is not node:
                yield from _nodes(child, owner, path + jax.tree_util.keystr(keys))


def kinds(state: OptState) -> set[str]:
    """The kinds of the states inside `state`, apart from the empty ones."""
    found = {kind(node) for _, _, node in _nodes(state) if hasattr(node, "_fields")}
    return found - {"EmptyState", "MaskedNode"}


def refusal(state: OptState) -> str | None:
    """If the Trainer cannot run this state's optimizer, its name and the reason. Otherwise None."""
    return next((_REFUSED[name] for name in sorted(kinds(state) & _REFUSED.keys())), None)


def is_masked(state: OptState) -> bool:
    return "MaskedState" in kinds(state)


def per_weight(state: OptState) -> Iterator[tuple[str, object, dict[str, PyTree]]]:
    """For each Registry in `state`: its path, the state that owns it, and its arrays by name."""
    for path, owner, node in _nodes(state):
        if _is_registry(node):
            # Skip the entries outside a masked optimizer's mask, for which its state has only an
            # empty node.
            yield path, owner, {n: x for n, x in node.arrays().items() if jax.tree.leaves(x)}


def other_arrays(state: OptState) -> list[jax.Array]:
    """The non-scalar arrays of `state` that are in no Registry, as under `optax.flatten`."""
    leaves = jax.tree.leaves(state, is_leaf=_is_registry)
    return [x for x in leaves if not _is_registry(x) and x.ndim]


def is_elementwise(owner: object) -> bool:
    return kind(owner) in _ELEMENTWISE


def is_separable(owner: object) -> bool:
    return kind(owner) in _SEPARABLE


def _fields(state: OptState, of: Callable[[str], Iterable[str]]) -> set[str]:
    return {f"{path}.{field}" for path, _, node in _nodes(state) for field in of(kind(node))}


def counts(state: OptState) -> dict[str, jax.Array]:
    """The counters for the moments' bias correction, by path. A schedule's count is left out."""
    paths = _fields(state, lambda name: _SEPARABLE.get(name, ()))
    return {path: x for path, _, x in _nodes(state) if path in paths}


def constant_settings(state: OptState) -> dict[str, jax.Array]:
    """The hyperparameters that `state` holds and that no schedule computes, by path.

    An example is a constant learning rate under `optax.inject_hyperparams`.
    """
    scheduled = tuple(
        f"{path}.hyperparams[{name!r}]"
        for path, _, node in _nodes(state)
        for name in getattr(node, "hyperparams_states", ())
    )
    paths = tuple(_fields(state, lambda name: [_SETTINGS[name]] if name in _SETTINGS else []))
    leaves = ((jax.tree_util.keystr(keys), x) for keys, x in jax.tree.leaves_with_path(state))
    return {at: x for at, x in leaves if at.startswith(paths) and not at.startswith(scheduled)}


def map_with_path(fn: Callable[[str, jax.Array], jax.Array], state: OptState) -> OptState:
    """`state` with `fn(path, leaf)` for each leaf."""
    return jax.tree.map_with_path(lambda keys, x: fn(jax.tree_util.keystr(keys), x), state)


def by_name(state: OptState, weights: Registry) -> OptState:
    """`state`, with each flat vector from `optax.flatten` split into a Registry."""
    shapes = {name: x.shape for name, x in weights.arrays().items()}
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])

    def named(x: PyTree) -> PyTree:
        if _is_registry(x) or x.shape != (ends[-1],):
            return x
        parts = zip(shapes.items(), jnp.split(x, ends[:-1]), strict=True)
        return weights.with_arrays({name: part.reshape(shape) for (name, shape), part in parts})

    return jax.tree.map(named, state, is_leaf=_is_registry)


def in_form_of(like: OptState, state: OptState) -> OptState:
    """The inverse of `by_name`: flattens each Registry where `like` has a vector."""

    def formed(old: PyTree, new: PyTree) -> PyTree:
        is_flat = _is_registry(new) and not _is_registry(old)
        return jnp.concatenate([x.ravel() for x in new.arrays().values()]) if is_flat else new

    return jax.tree.map(formed, like, state, is_leaf=_is_registry)


def evaluation_point(state: OptState, params: Registry) -> Registry:
    """The weights to evaluate: `params`, or a schedule-free optimizer's averaged weights."""
    if "ScheduleFreeState" not in kinds(state):
        return params
    arrays: dict[str, jax.Array] = {}
    for _, _, node in _nodes(by_name(state, params.trainable)):
        if kind(node) == "ScheduleFreeState":
            if not _is_registry(node.z):
                raise ValueError("a schedule-free optimizer cannot be flattened for some entries.")
            ((_, _, z),) = per_weight(node.z)
            trained = {name: params.arrays()[name] for name in z}
            arrays |= optax.contrib.schedule_free_eval_params(node._replace(z=z), trained)
    return params.with_arrays(arrays)
