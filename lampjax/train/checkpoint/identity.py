"""Identifies a call of `fit` by its starting state, its settings, its loss and its optimizer.

The comparisons allow for rounding, so a run can resume on other hardware and library versions. In
this file, `saved` is the description of a checkpoint's call, and `run` that of the current call.
"""

import hashlib
import json
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax

from lampjax.core.sharding import shapes_of
from lampjax.core.tracing.outline import Outline
from lampjax.core.version import __version__
from lampjax.train.checkpoint import format
from lampjax.train.checkpoint.sketch import are_same, sketch
from lampjax.train.checkpoint.store import FORMAT, Metadata
from lampjax.train.placement import Placement
from lampjax.train.state import TrainState, split
from lampjax.train.step.measures import Batch
from lampjax.train.step.step import TrainingStep
from lampjax.train.step.traced_step import outline_without_metrics

#: The tolerance for comparing sketches is multiplied by this factor if the platform or a library's
#: version has changed.
_TOLERANCE_ACROSS_ENVIRONMENTS = 100
#: Constants that occur inside JAX's own functions, and so say nothing about the user's optimizer.
_COMMON_CONSTANTS = {0, 0.5, 1, 2, 2**31 - 1, math.inf}


class RunMismatch(Exception):
    """A checkpoint belongs to another run. The message says what differs."""


def environment() -> Metadata:
    """What a traced program depends on, besides the code that is traced."""
    versions = {"jax": jax.__version__, "optax": optax.__version__, "lampjax": __version__}
    return versions | {"platform": jax.default_backend(), "checkpoint format": FORMAT}


def tolerance_scale_for(run: Metadata) -> float:
    return 1 if run.get("environment") == environment() else _TOLERANCE_ACROSS_ENVIRONMENTS


def start_of(state: TrainState, placement: Placement) -> Metadata:
    """Describes the state that a call starts from, by an exact fingerprint and by sketches."""
    arrays = {name: sketch(x, placement.to_host) for name, x in format.arrays_of(state).items()}
    return {
        "origin": format.metadata_of(state)["fingerprint"],
        "first_step": int(state.step),
        "start": {"arrays": arrays, "place": [int(n) for n in (state.epoch, *state.position)]},
    }


def starts_alike(saved: Metadata, run: Metadata, ignored: set[str]) -> bool:
    """Whether two calls start from the same state, apart from rounding and the `ignored` arrays.

    Rounding is allowed because `model.init` gives different last bits on different hardware.
    """
    if saved.get("first_step") != run["first_step"]:
        return False
    a, b = saved["start"]["arrays"], run["start"]["arrays"]
    names = b.keys() - ignored
    return (
        saved["start"]["place"] == run["start"]["place"]
        and a.keys() == b.keys()
        and are_same(
            [a[name] for name in names], [b[name] for name in names], tolerance_scale_for(saved)
        )
    )


def settings_of(step: TrainingStep) -> Metadata:
    return {
        "accumulate": step.accumulate,
        "precision": step.compute_dtype,
        "ema": step.ema and float(step.ema),
        "ema_warmup": step.ema_warmup or None,
        "phases": [f"{p.name} every {p.every}" for p in step.phases] if step.by_phase else None,
    }


def check_settings(saved: Metadata, settings: Metadata) -> None:
    for name, value in settings.items():
        if (before := saved["settings"].get(name, value)) != value:
            raise RunMismatch(f"its {name} was {before}, and this one's is {value}")


def batch_like(saved: Metadata, batch: Batch) -> Batch:
    """`batch` with the shapes that the saved run was traced with, since a loader's may vary."""
    leaves, structure = jax.tree.flatten(batch)
    if "batch" not in saved:  # Format 1 did not store the shapes.
        return batch
    if len(leaves) != len(saved["batch"]):
        raise RunMismatch("its batches had other fields")
    shapes = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in saved["batch"]]
    return jax.tree.unflatten(structure, shapes)


def programs_of(
    step: TrainingStep, state: TrainState, batch: Batch, placement: Placement
) -> Metadata:
    """Describes the traced programs of the loss, without its metrics, and of the optimizer."""

    def stored(*outlines: Outline) -> Metadata:
        return {
            "structure": " ".join(outline.structure for outline in outlines),
            "numbers": [x for outline in outlines for x in outline.numbers],
            "arrays": [sketch(x, placement.to_host) for each in outlines for x in each.arrays],
        }

    trainable, frozen = shapes_of(split(state))
    return {
        "environment": environment(),
        "batch": [[x.shape, x.dtype.name] for x in jax.tree.leaves(batch)],
        "loss": stored(outline_without_metrics(step, trainable, frozen, batch)),
        "optimizer": stored(*(x.outline for x in step.with_fresh_traces().updates(trainable))),
    }


def check_programs(saved: Metadata, run: Metadata) -> None:
    if "environment" not in saved:
        warnings.warn(
            "the checkpoint is of format 1, which keeps only the settings of its run. Its starting "
            "weights, loss, optimizer and data could not be compared with these.",
            stacklevel=2,
        )
    elif saved["environment"] != run["environment"]:
        _check_across_environments(saved, run)
    else:
        _check_program(
            "optimizer (the learning rate, schedule or weight decay, say)",
            saved["optimizer"],
            run["optimizer"],
        )
        _check_program("loss (the model or its dropout, say)", saved["loss"], run["loss"])


def _check_program(what: str, saved: Metadata, now: Metadata) -> None:
    same = saved["structure"] == now["structure"] and are_same(saved["arrays"], now["arrays"])
    if same and all(map(_close, saved["numbers"], now["numbers"])):
        return
    gone, new = _other_numbers(saved, now)
    if gone or new:
        raise RunMismatch(f"its {what} had {_listed(gone)} where this one has {_listed(new)}")
    raise RunMismatch(f"its {what} was other code, or read other arrays")


def _check_across_environments(saved: Metadata, run: Metadata) -> None:
    """Compares only the optimizer's hyperparameters, and warns that the rest was not compared.

    Another version or platform traces the same code to a different program.
    """
    others = _other_numbers(saved["optimizer"], run["optimizer"])
    gone, new = ({x for x in side if abs(x) not in _COMMON_CONSTANTS} for side in others)
    if gone and new:
        raise RunMismatch(f"its optimizer had {_listed(gone)} where this one has {_listed(new)}")
    before = saved["environment"]
    changed = [
        f"{k} {before[k]} (now {x})" for k, x in run["environment"].items() if before[k] != x
    ]
    warnings.warn(
        f"the checkpoint was written with {', '.join(changed)}, so its loss could not be compared "
        "with this one, and the rest of its run only in part.",
        stacklevel=2,
    )


def _close(a: float, b: float) -> bool:
    """Whether two constants are equal up to rounding, as they may be computed from the data."""
    whole = a.is_integer() and b.is_integer()
    return a == b or (a != a and b != b) or (not whole and math.isclose(a, b, rel_tol=2e-6))


def _other_numbers(a: Metadata, b: Metadata) -> tuple[set[float], set[float]]:
    """The numbers that only the first program has, and those that only the second has."""

    def only(these: list[float], those: list[float]) -> set[float]:
        return {x for x in set(these) - set(those) if not any(_close(x, y) for y in those)}

    return only(a["numbers"], b["numbers"]), only(b["numbers"], a["numbers"])


def _listed(numbers: set[float]) -> str:
    # optax stores a learning rate negated, so show magnitudes.
    shown = [f"{x:.7g}" for x in sorted({abs(x) for x in numbers})]
    return ", ".join(shown[:4]) + " and more" * (len(shown) > 4) or "no number"


def name_of(run: Metadata) -> str:
    """Computes `Run.name`.

    The name is deterministic, so a call that crashed before its first save gets the same name when
    it is run again.
    """
    parts: list[Any] = [run[name] for name in ("origin", "settings", "loss", "optimizer")]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
