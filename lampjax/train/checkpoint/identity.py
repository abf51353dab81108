"""What identifies a call of `fit`: the state that it starts from, its settings and its programs.

None of it rests on how a step rounds, so a run resumes on other cores, hardware and releases.
"""

import hashlib
import json
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from lampjax.core import context
from lampjax.core.sharding import shapes_of
from lampjax.core.tracing.outline import Outline
from lampjax.core.version import __version__
from lampjax.train.checkpoint import format
from lampjax.train.checkpoint.data import Differs, Facts
from lampjax.train.checkpoint.sketches import ArraySketch, same_array, same_arrays
from lampjax.train.loop.training import Training, preview_step
from lampjax.train.placement import Placement
from lampjax.train.programs import Signature
from lampjax.train.state import TrainState

#: How many times further other versions or another platform may round.
_OTHER_ROUNDING = 100
#: Numbers that JAX's own functions are written with.
_COMMON = {0, 0.5, 1, 2, 2**31 - 1, math.inf}


def environment() -> Facts:
    """What a traced program depends on, besides the code that is traced."""
    versions = {"jax": jax.__version__, "optax": optax.__version__, "lampjax": __version__}
    return versions | {"platform": jax.default_backend()}


def slack_for(run: Facts) -> float:
    return 1 if run.get("environment") == environment() else _OTHER_ROUNDING


class Origin:
    """The state that a call starts from."""

    def __init__(self, start: TrainState, placement: Placement) -> None:
        self._start, self._placement = start, placement
        self.fingerprint: str = format.facts_of(start)["fingerprint"]
        self._sketches: Facts | None = None

    def sketches(self) -> Facts:
        if self._sketches is None:
            arrays = format.arrays_of(self._start)
            found = {n: ArraySketch.of(self._placement.to_host(x)) for n, x in arrays.items()}
            self._sketches = {
                "arrays": found,
                "place": [int(n) for n in (self._start.epoch, *self._start.position)],
            }
        return self._sketches

    def is_that_of(self, run: Facts) -> bool:
        """`model.init` gives other last bits on other hardware, so it may differ by rounding."""
        if run["origin"] == self.fingerprint:
            return True
        if run.get("first_step") != int(self._start.step):
            return False
        ours, theirs = self.sketches(), run["start"]
        return (
            ours["place"] == theirs["place"]
            and ours["arrays"].keys() == theirs["arrays"].keys()
            and all(
                same_array(x, theirs["arrays"][n], slack_for(run))
                for n, x in ours["arrays"].items()
            )
        )


def check_settings(saved: Facts, settings: Facts) -> None:
    for name, value in settings.items():
        if (before := saved.get(name)) != value:
            raise Differs(f"its {name} was {before}, and this one's is {value}")


def programs_of(training: Training, signature: Signature) -> Facts:
    """The loss on such a batch, in the plain forms that are the same on every device, and more."""
    placement = training.placement
    state, fixed = shapes_of((training.state, training.fixed))
    with context.changed(portable=True):
        loss = preview_step(training.step, state, fixed, signature, placement).outline
    shapes = [[placement.whole_shape(shape), dtype.name] for shape, dtype in signature.arrays]
    outlines = {"loss": _stored(loss), "optimizer": _stored(*training.optimizers)}
    return {"environment": environment(), "batch": shapes, **outlines}


def _stored(*outlines: Outline) -> Facts:
    return {
        "structure": " ".join(outline.structure for outline in outlines),
        "numbers": [x for outline in outlines for x in outline.numbers],
        "arrays": [ArraySketch.of(x) for outline in outlines for x in outline.arrays],
    }


def check_programs(saved: Facts, programs_for: Callable[[list[Any]], Facts]) -> None:
    """`programs_for` takes the shapes and dtypes of a whole batch."""
    now = programs_for(saved["batch"])
    if changed := [
        f"{name} {saved['environment'][name]} (now {value})"
        for name, value in environment().items()
        if saved["environment"][name] != value
    ]:
        gone, new = (
            {x for x in side if abs(x) not in _COMMON}
            for side in _other_numbers(saved["optimizer"], now["optimizer"])
        )
        if gone and new:
            raise Differs(f"its optimizer had {_listed(gone)} where this one has {_listed(new)}")
        warnings.warn(
            f"the checkpoint was written with {', '.join(changed)}, so its loss and optimizer "
            "could not be compared with these. Its starting state, settings and data match.",
            stacklevel=2,
        )
        return
    for part, holds in (
        ("optimizer", "learning rate, schedule or weight decay"),
        ("loss", "model, dropout or metrics"),
    ):
        a, b = saved[part], now[part]
        same = a["structure"] == b["structure"] and same_arrays(a["arrays"], b["arrays"])
        if same and all(map(_close, a["numbers"], b["numbers"])):
            continue
        gone, new = _other_numbers(a, b)
        how = "was other code, or read other arrays"
        if gone or new:
            how = f"had {_listed(gone)} where this one has {_listed(new)}"
        raise Differs(f"its {part} (the {holds}, say) {how}")


def _close(a: float, b: float) -> bool:
    """A number may have been computed from the data, with other rounding."""
    whole = a.is_integer() and b.is_integer()
    return a == b or (a != a and b != b) or (not whole and math.isclose(a, b, rel_tol=2e-6))


def _other_numbers(a: Facts, b: Facts) -> tuple[set[float], set[float]]:
    def only(these: list[float], those: list[float]) -> set[float]:
        return {x for x in set(these) - set(those) if not any(_close(x, y) for y in those)}

    return only(a["numbers"], b["numbers"]), only(b["numbers"], a["numbers"])


def _listed(numbers: set[float]) -> str:
    # optax holds a learning rate with its sign turned.
    shown = [f"{x:.7g}" for x in sorted(set(np.abs([*numbers])))]
    return ", ".join(shown[:4]) + " and more" * (len(shown) > 4) or "no number"


def name_of(run: Facts) -> str:
    """A name for the call that is the same if it is run again before anything was saved."""
    parts = [run[name] for name in ("origin", "settings", "loss", "optimizer")]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
