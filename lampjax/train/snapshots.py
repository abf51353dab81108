"""A TrainState as named arrays and plain facts, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from lampjax.core.keys import is_key, on_data
from lampjax.train.checksums import checksum, digest
from lampjax.train.state import Fixed, Moving, TrainState, joined, split

# How many rows wait for a sparse update depends on the batches seen, not on the model.
_ANY_SHAPE = "pending/rows/"


def _tree(state: TrainState) -> dict[str, Any]:
    moving, fixed = split(state)
    return moving._asdict() | fixed._asdict()


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def arrays_of(state: TrainState, prefix: str = "") -> dict[str, Any]:
    # Keys are stored as their bits, and on the host, where they are never split.
    return {
        prefix + _name(path): np.asarray(jax.random.key_data(x)) if is_key(x) else x
        for path, x in jax.tree.leaves_with_path(_tree(state))
    }


def facts_of(state: TrainState) -> dict[str, Any]:
    """What a state holds beside its arrays, and a fingerprint of the whole."""
    arrays = arrays_of(state)
    facts = {"epoch": int(state.epoch), "position": [int(n) for n in state.position]}
    contents = {name: (x.shape, x.dtype.name, checksum(x)) for name, x in arrays.items()}
    shapes = {name: [list(x.shape), x.dtype.name] for name, x in arrays.items()}
    return {**facts, "shapes": shapes, "fingerprint": digest(contents | facts)}


def check_like(facts: Mapping[str, Any], like: TrainState) -> None:
    """Raises, with every difference, unless the saved state has the structure of `like`."""
    saved = {n: f"{dtype}{tuple(shape)}" for n, (shape, dtype) in facts["shapes"].items()}
    wanted = {name: f"{x.dtype.name}{x.shape}" for name, x in arrays_of(like).items()}
    differences = [
        f"  {name}: saved {saved.get(name, 'nothing')}, expected {wanted.get(name, 'nothing')}"
        for name in sorted(saved | wanted)
        if saved.get(name) != wanted.get(name)
        and not (name.startswith(_ANY_SHAPE) and name in saved and name in wanted)
        and not name.startswith("late/")
    ]
    if differences:
        raise ValueError(
            "the checkpoint is of another model, frozen flags or optimizer:\n"
            + "\n".join(differences)
        )


def state_from(
    arrays: Mapping[str, Any], facts: Mapping[str, Any], like: TrainState, prefix: str = ""
) -> TrainState:
    late = {name.removeprefix("late/"): 0 for name in facts["shapes"] if name.startswith("late/")}
    tree = jax.tree.map_with_path(
        lambda path, x: on_data(lambda _: arrays[prefix + _name(path)], x),
        _tree(like) | {"late": late},
    )
    fixed = Fixed(tree.pop("frozen"), tree.pop("key"))
    done, length = facts["position"]
    return joined(Moving(**tree), fixed, facts["epoch"], (done, length))
