"""Keeps an optimizer's state when weights are frozen or unfrozen.

Adam and similar optimizers use one step count for the bias correction of all their moments. If a
weight's moments start at zero when that count is high, its first updates are up to six times too
large. So these *late* entries take their updates from a second run of the optimizer, in which the
counts are reduced by the updates that they missed.
"""

import json
from collections.abc import Callable
from typing import TypeAlias

import jax

from lampjax.core.types import PyTree
from lampjax.params import Registry
from lampjax.train.optim import states
from lampjax.train.optim.sparse import map_entries
from lampjax.train.optim.states import OptState

#: `late[group][path]` is the number of updates that a group of entries missed while frozen. `group`
#: is a JSON list of the entries' names, and `path` locates a step count in the optimizer's state.
Late: TypeAlias = dict[str, dict[str, jax.Array]]
Update: TypeAlias = Callable[[OptState], tuple[Registry, OptState]]


def carried(fresh: PyTree, old: PyTree) -> PyTree:
    """`fresh`, with each leaf replaced by the leaf of `old` with the same path, shape and dtype."""
    kept = {jax.tree_util.keystr(keys): x for keys, x in jax.tree.leaves_with_path(old)}

    def choose(path: str, x: jax.Array) -> jax.Array:
        same = path in kept and (kept[path].shape, kept[path].dtype) == (x.shape, x.dtype)
        return kept[path] if same else x

    return states.map_with_path(choose, fresh)


def carried_state(
    fresh: OptState,
    weights: Registry,
    old: OptState,
    old_weights: Registry,
    late: Late,
) -> tuple[OptState, Late]:
    """Adapts the optimizer state `old` to a new set of trainable `weights`.

    `fresh` is the initial state for `weights`. It returns the new state and its late entries.
    """
    if lost := sorted(states.kinds(old) - states.kinds(fresh)):
        raise ValueError(
            f"carry comes from another optimizer: this one has no {', '.join(lost)}. "
            "To start the optimizer afresh, leave carry out."
        )
    named, old = states.by_name(fresh, weights), states.by_name(old, old_weights)
    state = carried(named, old)
    joining = _joining(state, old)
    if list(weights) != list(old_weights) and _shapes(state) - _shapes(old) and _shapes(old):
        raise _refusal("optax.flatten over a part of the weights", "any entry")
    counts = states.counts(state)
    groups = {}
    for group, missed in late.items():
        if names := [n for n in json.loads(group) if n in weights and n not in joining]:
            groups[json.dumps(names)] = {at: n for at, n in missed.items() if at in counts}
    if joining and any(count > 0 for count in counts.values()):
        groups[json.dumps(sorted(joining))] = counts
    return states.in_form_of(fresh, state), groups


def _shapes(state: OptState) -> set[tuple[int, ...]]:
    return {x.shape for x in states.other_arrays(state)}


def _joining(state: OptState, old: OptState) -> set[str]:
    """The entries that newly get moments in a part of the optimizer state that `old` also has."""
    before = {path: held for path, _, held in states.per_weight(old)}
    joining = set()
    for path, owner, held in states.per_weight(state):
        for name, x in held.items() if path in before else ():
            shapes = jax.tree.map(lambda x: x.shape, (x, before[path].get(name)))
            if shapes[0] != shapes[1]:
                if not states.is_separable(owner):
                    raise _refusal(f"a {states.kind(owner)}", name)
                joining.add(name)
    return joining


def _refusal(what: str, name: str) -> ValueError:
    return ValueError(
        f"carry cannot add {name} to an optimizer with {what}, which is not known to treat each "
        "entry by itself. To start the optimizer afresh, leave carry out."
    )


def with_late(
    update: Update, state: OptState, weights: Registry, late: Late
) -> tuple[Registry, OptState]:
    """`update(state)`, where each late entry moves as if the optimizer had started with it."""
    updates, new = update(state)
    for group, missed in late.items():
        own_updates, own = update(_with_counts_reduced(state, missed))
        updates, merged = map_entries(
            lambda _, theirs, __: theirs,
            json.loads(group),
            (own_updates, states.by_name(own, weights)),
            (updates, states.by_name(new, weights)),
        )
        new = states.in_form_of(new, merged)
    return updates, new


def _with_counts_reduced(state: OptState, missed: dict[str, jax.Array]) -> OptState:
    return states.map_with_path(lambda at, x: x - missed[at] if at in missed else x, state)
