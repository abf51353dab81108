"""Converts checkpoints of formats 1 and 2 to the current format as they are read."""

import json
from typing import Any

import jax.numpy as jnp
import numpy as np

from lampjax.train.checkpoint import format
from lampjax.train.checkpoint.store import FORMAT, LoadedCheckpoint, Metadata
from lampjax.train.optim import states
from lampjax.train.state import TrainState


def migrated(saved: LoadedCheckpoint, like: TrainState) -> LoadedCheckpoint:
    """The checkpoint in the current format. Its metadata is changed in place.

    The "format" key keeps the old version, so that callers know which comparisons are possible.
    """
    metadata = saved.metadata
    if metadata["format"] == FORMAT:
        return saved
    settings = metadata["run"]["settings"]
    settings["monitor"] = (
        settings["early stopping"] and settings["early stopping"].partition(" ")[2]
    )
    for state_metadata in filter(None, (metadata["state"], metadata["best"])):
        state_metadata["built_with"] = {}
    if metadata["format"] == 1:
        return _from_format_1(saved, like)
    metadata["run"]["environment"]["checkpoint format"] = 2
    # In format 2, the first two callbacks were lampjax's own.
    metadata["call"]["due"] = [[i - 2, method] for i, method in metadata["call"]["due"] if i >= 2]
    metadata["data"] = (
        [_data_from_format_2(metadata)] if metadata["run"]["processes"] == 1 else None
    )
    return saved


def arrays_with_changed_init(metadata: Metadata, start: TrainState) -> set[str]:
    """The arrays that `init` filled differently under format 2: tables with a padding row."""
    arrays = format.arrays_of(start) if metadata["format"] == 2 else {}
    return {name for name, x in arrays.items() if x.ndim == 2 and not x.any(1).all()}


def _data_from_format_2(metadata: Metadata) -> Metadata:
    """Keeps format 2's sketches of arrays. Its sketches of lists and loaders are not comparable."""

    def contents(data: Metadata | None) -> Metadata:
        return {"contents": data["whole"] if data and "arrays" in (data["whole"] or ()) else None}

    def snapshot(epoch: Metadata) -> Metadata:
        own, generators = epoch["place"] or (None, [])
        return {"epoch": epoch["epoch"], "position": 0, "own": own, "generators": generators}

    batches = metadata["batches"]
    snapshots = {"first": snapshot(batches["first"]), "top": snapshot(batches["current"])}
    return contents(batches) | snapshots | {"validation": contents(metadata["validation"])}


def _from_format_1(saved: LoadedCheckpoint, like: TrainState) -> LoadedCheckpoint:
    """Converts format 1, which identifies its run only by the starting state and the settings."""
    arrays, metadata = dict(saved.arrays), saved.metadata | {"data": None}
    for which in ("state", "best"):
        if (state_metadata := metadata[which]) is None:
            continue
        if (weight := arrays.get(f"{which}/pending/weight")) is not None:
            arrays[f"{which}/{format.RATIO}"] = jnp.where(weight > 0, jnp.inf, 0 * weight)
        groups: dict[int, list[str]] = {}
        for name in (
            n.removeprefix("late/") for n in state_metadata["shapes"] if n.startswith("late/")
        ):
            groups.setdefault(int(arrays[f"{which}/late/{name}"][2]), []).append(name)
        counts = states.counts(like.opt_state)
        late = {json.dumps(sorted(names)): dict.fromkeys(counts, n) for n, names in groups.items()}
        state = format.state_from(arrays, state_metadata | {"late": late}, like, f"{which}/")
        metadata[which] = format.metadata_of(state)
    metadata["call"] = _history(arrays, int(arrays["state/step"]), metadata)
    return LoadedCheckpoint(metadata, arrays)


def _history(arrays: dict[str, Any], step: int, metadata: Metadata) -> Metadata:
    """Converts format 1's History, and returns the metadata of the FitRecord.

    It adds to `arrays` the totals of the unfinished round, and the step at which each epoch ended.
    """
    weights = arrays.get("history/open/weight", np.zeros(0))
    steps, rounds = (len(arrays.get(f"history/{g}/loss", ())) for g in ("steps", "epochs"))
    closed = step - len(weights)
    # Format 1 did not store the step at which each epoch ended. This estimate is exact unless a
    # call ended inside an epoch.
    length = metadata["run"]["settings"]["number of batches"] or steps // max(rounds, 1)
    epoch_began = step - metadata["state"]["position"][0]
    last = epoch_began + length * (closed > epoch_began)
    at = np.minimum(last - length * np.arange(rounds)[::-1], closed)
    at = np.maximum(at, step - steps + 1 + np.arange(rounds))
    for name, x in [*arrays.items()]:
        group, _, measure = name.removeprefix("history/").partition("/")
        if name.startswith("history/") and group == "epochs":
            arrays[f"history/at/{measure}"] = at
        if name.startswith("history/") and group == "steps" and len(weights):
            values = np.where(weights > 0, x[-len(weights) :], 0)
            arrays[f"history/totals/{measure}"] = np.array(
                [values @ weights, weights.sum(), len(weights)]
            )
    return {
        "first_step": step - steps,
        "rounds": rounds,
        "open_steps": len(weights),
        "due": [],
        "reported": steps - len(weights),
        "earlier_values": [],
        "met_bad_batch": False,
    }
