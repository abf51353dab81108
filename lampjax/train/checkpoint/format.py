"""Converts a TrainState and a FitRecord to named arrays and JSON metadata, and back.

The names and keys in this file are stored in checkpoints, so changing one needs a new format.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.keys import is_key, on_data
from lampjax.core.types import NumpyArray, PyTree
from lampjax.params.spec import other_scale
from lampjax.train.checkpoint.store import Metadata, checksum
from lampjax.train.history import History
from lampjax.train.record import FitRecord, Hook, Totals
from lampjax.train.state import Bookmark, FrozenState, TrainableState, TrainState, split

Arrays = Mapping[str, Any]

# Accumulated sparse gradients may be saved with any shape, because their number of rows depends on
# the batches and not on the model.
_ANY_SHAPE = re.compile(r"pending/(.*/)?rows/")
# This array is left out of fingerprints. Format 1 lacks it, and a state must have the same
# fingerprint in every format.
RATIO = "pending/ratio"


def tree_of(state: TrainState) -> dict[str, PyTree]:
    """The state's arrays, as a dict of pytrees.

    Checkpoints store the dict's keys, and the field names of `Pending` and `LossScale`.
    """
    trainable, frozen = split(state)
    return {
        "weights": trainable.weights,
        "buffers": trainable.buffers,
        "frozen": frozen.params,
        "opt_state": trainable.opt_state,
        "step": trainable.step,
        "key": frozen.key,
        "ema": trainable.ema,
        "pending": trainable.pending,
        "loss_scale": trainable.loss_scale,
    }


def _name(path: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: dict[str, PyTree]) -> dict[str, Any]:
    return {_name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def arrays_of(state: TrainState, prefix: str = "") -> dict[str, Any]:
    """The state's arrays, by the names that they are stored under."""
    # A random key is stored as its raw bits in a NumPy array, which is never sharded.
    return {
        prefix + name: np.asarray(jax.random.key_data(x)) if is_key(x) else x
        for name, x in by_name(tree_of(state)).items()
    }


def metadata_of(
    state: TrainState, checksums: Mapping[str, int] | None = None, prefix: str = ""
) -> Metadata:
    """Everything in a state apart from its arrays, and a fingerprint of the whole state."""
    arrays, late = arrays_of(state), jax.tree.map(int, state.late)
    metadata: Metadata = {"epoch": int(state.epoch), "position": [int(n) for n in state.position]}
    contents = {
        name: (x.shape, x.dtype.name, checksums[prefix + name] if checksums else checksum(x))
        for name, x in arrays.items()
        if name != RATIO
    }
    whole = contents | metadata | ({"late": late} if late else {})
    fingerprint = hashlib.sha256(ascii(sorted(whole.items())).encode()).hexdigest()
    shapes = {name: [list(x.shape), x.dtype.name] for name, x in arrays.items()}
    scales = {e.name: e.scale for e in state.params.entries if e.scale is not None}
    built_with = {place: [x.dtype.name, x.tolist()] for place, x in state.built_with.items()}
    metadata |= {"scales": scales, "late": late, "built_with": built_with}
    metadata["bookmark"] = [state.bookmark.step, state.bookmark.facts]
    return metadata | {"shapes": shapes, "fingerprint": fingerprint}


def differences(metadata: Metadata, like: TrainState) -> list[str]:
    """A line for each difference in structure between a saved state and `like`."""
    saved = {n: f"{dtype}{tuple(shape)}" for n, (shape, dtype) in metadata["shapes"].items()}
    wanted = {name: f"{x.dtype.name}{x.shape}" for name, x in arrays_of(like).items()}
    scales = metadata.get("scales", {})
    others = (other_scale(e.name, scales.get(e.name), e.scale) for e in like.params.entries)
    return [f"  {complaint}" for complaint in others if complaint] + [
        f"  {name}: saved {saved.get(name, 'nothing')}, expected {wanted.get(name, 'nothing')}"
        for name in sorted(saved | wanted)
        if saved.get(name) != wanted.get(name)
        and not (_ANY_SHAPE.match(name) and name in saved and name in wanted)
        and not name.startswith(("late/", RATIO))  # These differ in format 1.
    ]


def check_like(metadata: Metadata, like: TrainState) -> None:
    if found := differences(metadata, like):
        raise ValueError(
            "the checkpoint is of another model, frozen flags or optimizer:\n" + "\n".join(found)
        )


def state_from(arrays: Arrays, metadata: Metadata, like: TrainState, prefix: str) -> TrainState:
    """Rebuilds the state that was saved under `prefix`, in the structure of `like`."""
    tree = jax.tree.map_with_path(
        lambda path, x: on_data(lambda _: arrays[prefix + _name(path)], x), tree_of(like)
    )
    frozen = FrozenState(tree.pop("frozen"), tree.pop("key"))
    late = jax.tree.map(lambda n: jnp.asarray(np.int32(n)), metadata["late"])
    built_with = {at: np.array(x, dtype) for at, (dtype, x) in metadata["built_with"].items()}
    state = like.replace(epoch=metadata["epoch"], position=(*metadata["position"],))
    state = state.replace(built_with=built_with, bookmark=Bookmark(*metadata.get("bookmark", ())))
    return state.with_parts(TrainableState(**tree, late=late), frozen)


def record_parts(record: FitRecord) -> tuple[dict[str, Any], Metadata]:
    """Copies a FitRecord, apart from its best state, as arrays and metadata."""
    history, totals = record.history, record.totals
    groups: dict[str, Mapping[str, Any]] = {
        "steps": {name: _narrowed(x) for name, x in history.steps.items()},
        "epochs": history,
        "at": {name: history.at(name) for name in history},
        "totals": totals.scalars,
        "ratios": totals.ratios,
        "metrics": {
            f"{i}/{name}": np.concatenate(parts) if len(parts) > 1 else parts[0]
            for name, leaves in totals.metrics.items()
            for i, parts in enumerate(leaves)
        },
    }
    arrays = {
        f"history/{g}/{name}": np.asarray(x)
        for g, named in groups.items()
        for name, x in named.items()
    }
    return arrays, {
        "first_step": record.first_step,
        "rounds": history.epochs,
        "open_steps": totals.steps,
        "due": sorted(record.due_on_resume),
        "reported": record.steps_at_last_epoch,
        "earlier_values": [*record.earlier_values],
        "met_bad_batch": record.next_batch_failed,
    }


def _narrowed(x: NumpyArray) -> NumpyArray:
    """`x` in float32 if that is exact, since a long run has millions of per-step values."""
    with np.errstate(over="ignore"):
        narrow = x.astype(np.float32)
    return narrow if ((narrow == x) | np.isnan(narrow)).all() else x


def record_from(
    arrays: Arrays, metadata: Metadata, state: TrainState, best: TrainState | None
) -> FitRecord:
    """The inverse of `record_parts`."""

    def group(name: str) -> dict[str, NumpyArray]:
        prefix = f"history/{name}/"
        return {n.removeprefix(prefix): x for n, x in arrays.items() if n.startswith(prefix)}

    history = History.of(group("epochs"), group("at"), metadata["rounds"])
    history.steps.extend(group("steps"))
    totals = Totals(metadata["open_steps"], group("totals"), group("ratios"))
    for name, x in group("metrics").items():
        totals.metrics.setdefault(name.partition("/")[2], []).append([x])
    return FitRecord(
        metadata["first_step"],
        state.epoch,
        state.position[0],
        history,
        totals,
        due={Hook(*hook) for hook in metadata["due"]},
        steps_at_last_epoch=metadata["reported"],
        best=best,
        earlier_values=metadata["earlier_values"],
        next_batch_failed=metadata["met_bad_batch"],
    )
