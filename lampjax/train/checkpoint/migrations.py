"""Checkpoints of formats 1 and 2, brought to the present format as they are read."""

import json
from typing import Any

import jax.numpy as jnp
import numpy as np

from lampjax.train.checkpoint import format
from lampjax.train.checkpoint.store import FORMAT, Facts, Saved
from lampjax.train.optim import states
from lampjax.train.state import TrainState


def migrated(saved: Saved, like: TrainState) -> Saved:
    """It changes the facts in place. They keep their `format`, which tells how little they know."""
    facts = saved.facts
    if facts["format"] == FORMAT:
        return saved
    settings = facts["run"]["settings"]
    settings["monitor"] = (
        settings["early stopping"] and settings["early stopping"].partition(" ")[2]
    )
    for end in filter(None, (facts["state"], facts["best"])):
        end["built_with"] = {}
    if facts["format"] == 1:
        return _from_format_1(saved, like)
    facts["run"]["environment"]["checkpoint format"] = 2
    # The first two of its callbacks were lampjax's own.
    facts["call"]["due"] = [[i - 2, method] for i, method in facts["call"]["due"] if i >= 2]
    facts["data"] = [_data_from_format_2(facts)] if facts["run"]["processes"] == 1 else None
    return saved


def start_differs_in(facts: Facts, start: TrainState) -> set[str]:
    """The arrays that `init` gave otherwise under format 2: tables with a padding row."""
    arrays = format.arrays_of(start) if facts["format"] == 2 else {}
    return {name for name, x in arrays.items() if x.ndim == 2 and not x.any(1).all()}


def _data_from_format_2(facts: Facts) -> Facts:
    """Its sketches of arrays are still understood. Those of lists and loaders are not."""

    def contents(data: Facts | None) -> Facts:
        return {"contents": data["whole"] if data and "arrays" in (data["whole"] or ()) else None}

    def place(epoch: Facts) -> Facts:
        own, generators = epoch["place"] or (None, [])
        return {"epoch": epoch["epoch"], "position": 0, "own": own, "generators": generators}

    batches = facts["batches"]
    places = {"first": place(batches["first"]), "top": place(batches["current"])}
    return contents(batches) | places | {"validation": contents(facts["validation"])}


def _from_format_1(saved: Saved, like: TrainState) -> Saved:
    """It knows its run only by the starting state and the settings."""
    arrays, facts = dict(saved.arrays), saved.facts | {"data": None}
    for which in ("state", "best"):
        if (end := facts[which]) is None:
            continue
        if (weight := arrays.get(f"{which}/pending/weight")) is not None:
            arrays[f"{which}/{format.RATIO}"] = jnp.where(weight > 0, jnp.inf, 0 * weight)
        groups: dict[int, list[str]] = {}
        for name in (n.removeprefix("late/") for n in end["shapes"] if n.startswith("late/")):
            groups.setdefault(int(arrays[f"{which}/late/{name}"][2]), []).append(name)
        counts = states.counts(like.opt_state)
        late = {json.dumps(sorted(names)): dict.fromkeys(counts, n) for n, names in groups.items()}
        state = format.state_from(arrays, end | {"late": late}, like, f"{which}/")
        facts[which] = format.facts_of(state)
    facts["call"] = _history(arrays, int(arrays["state/step"]), facts)
    return Saved(facts, arrays)


def _history(arrays: dict[str, Any], step: int, facts: Facts) -> Facts:
    """Adds the open round's totals and each epoch's step to `arrays`, and returns the facts."""
    weights = arrays.get("history/open/weight", np.zeros(0))
    steps, rounds = (len(arrays.get(f"history/{g}/loss", ())) for g in ("steps", "epochs"))
    closed = step - len(weights)
    # The steps of the epochs were not stored. They are exact unless a call ended inside one.
    length = facts["run"]["settings"]["number of batches"] or steps // max(rounds, 1)
    epoch_began = step - facts["state"]["position"][0]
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
