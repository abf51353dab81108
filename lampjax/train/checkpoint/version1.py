"""Checkpoints of format 1: their migration, and the first step by which they know their run."""

import functools
import json
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.train.checkpoint import format
from lampjax.train.checkpoint.checksums import checksum
from lampjax.train.checkpoint.data import Differs, Facts
from lampjax.train.checkpoint.folder import Saved
from lampjax.train.loop.chunks import Chunk
from lampjax.train.loop.record import Record
from lampjax.train.loop.training import Training
from lampjax.train.optim import states
from lampjax.train.state import Moving, TrainState

# Other dropout masks move the first loss, and Adam makes a whole update of a gradient that is only
# rounding, as that of a bias before a BatchNorm is.
_MOST_FACTOR = 1.5
# Where only the first loss can show that the starting weights are the same.
_SAME_WEIGHTS = 1e-5


def migrated(saved: Saved, like: TrainState) -> Saved:
    arrays, record = dict(saved.arrays), dict(saved.record)
    for which in ("state", "best"):
        if (facts := record[which]) is None:
            continue
        if (weight := arrays.get(f"{which}/pending/weight")) is not None:
            arrays[f"{which}/{format.RATIO}"] = jnp.where(weight > 0, jnp.inf, 0 * weight)
        groups: dict[int, list[str]] = {}
        for name in (n.removeprefix("late/") for n in facts["shapes"] if n.startswith("late/")):
            groups.setdefault(int(arrays[f"{which}/late/{name}"][2]), []).append(name)
        counts = states.counts(like.opt_state)
        late = {json.dumps(sorted(names)): dict.fromkeys(counts, n) for n, names in groups.items()}
        state = format.state_from(arrays, facts | {"late": late}, like, f"{which}/")
        record[which] = format.facts_of(state)
    record["call"] = _history(arrays, int(arrays["state/step"]), record)
    return Saved(record, arrays)


def _history(arrays: dict[str, Any], step: int, record: Facts) -> Facts:
    """Adds the open round's totals and each epoch's step to `arrays`, and returns the facts."""
    weights = arrays.get("history/open/weight", np.zeros(0))
    steps, rounds = (len(arrays.get(f"history/{g}/loss", ())) for g in ("steps", "epochs"))
    closed = step - len(weights)
    # The steps of the epochs were not stored. They are exact unless a call ended inside one.
    length = record["run"]["settings"]["number of batches"] or steps // max(rounds, 1)
    last = (
        step
        - record["state"]["position"][0]
        + length * (closed > step - record["state"]["position"][0])
    )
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


def has_first_batch(run: Facts, chunk: Chunk) -> bool:
    return run["first"]["batch"] == [checksum(x[chunk.start, ...]) for x in chunk.buffers]


def check_first_step(
    run: Facts, training: Training, chunk: Chunk, found: Record, same_origin: bool
) -> None:
    """Repeats the first step, and brings `found`'s open round to the weights of this release."""
    step, placement, before = training.step, training.placement, training.with_room(chunk.signature)
    batch = jax.tree.map(placement.batch, chunk.first_batch())
    measures, moved = placement.share(
        jax.jit(functools.partial(_first_step, step))(before, training.fixed, batch)
    )
    now, earlier = (
        np.array([measures.scalars["loss"].value, moved]),
        np.array(run["first"]["numbers"][:2]),
    )
    if not same_origin and not np.isclose(now[0], earlier[0], rtol=_SAME_WEIGHTS, atol=0):
        raise Differs("it neither starts nor ends with this state")
    sizes = np.abs([now, earlier])
    if (sizes.max(0) > _MOST_FACTOR * sizes.min(0) + 1e-6).any() or now[0] * earlier[0] < -1e-12:
        raise Differs("its first step came out differently, so its loss or optimizer differs")
    for name, totals in found.totals.scalars.items():
        if name in measures.scalars and measures.scalars[name].weight * measures.examples > 0:
            totals[:2] *= float(measures.scalars[name].weight / measures.examples)


def _first_step(step: Any, before: Moving, fixed: Any, batch: Any) -> Any:
    after, measures, _ = step(before, fixed, batch)
    moves = jax.tree.map(lambda a, b: jnp.sum((b - a) ** 2), before.weights, after.weights)
    return measures, jnp.sqrt(sum(jax.tree.leaves(moves)))


def warn() -> None:
    warnings.warn(
        "the checkpoint is of format 1, which keeps only the settings and the first step of its "
        "run. The rest of its loss, optimizer and data could not be compared with these.",
        stacklevel=2,
    )
