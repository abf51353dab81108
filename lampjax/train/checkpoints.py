"""Checkpoints of `fit`: when to save, and whether a folder belongs to this run."""

import os
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.convert import is_float, widened
from lampjax.core.version import __version__
from lampjax.train import snapshots
from lampjax.train.checksums import checksum
from lampjax.train.feed import Chunk
from lampjax.train.folder import Folder, Saved
from lampjax.train.placement import Placement
from lampjax.train.record import Record
from lampjax.train.state import Moving, TrainState

# By default saving takes at most a twentieth of the time, and a long epoch is saved on the way.
_WORK_PER_SAVE = 20
_LONGEST_UNSAVED = 600.0
# How far other hardware or versions may move the first step's loss, its change of the weights and
# that of the optimizer's state. Adam makes a whole update of a gradient that is only rounding, as
# that of a bias before a BatchNorm is.
_OTHER_ROUNDING = np.array([0.01, 0.2, 0.01])
# And how far other draws of attention's dropout may.
_OTHER_DRAWS = 0.5


def restore(folder: Folder, like: TrainState) -> TrainState:
    """The state that `fit` returned or would have: the newest, or the best under `patience`."""
    saved = folder.newest(lambda record: snapshots.check_like(record["state"], like))
    if saved is None:
        raise FileNotFoundError(f"{folder.path} holds no checkpoint.")
    which = "best" if saved.record["finished"] and saved.record["best"] else "state"
    return snapshots.state_from(saved.arrays, saved.record[which], like, f"{which}/")


class Checkpoints:
    """The checkpoints of the call of `fit` that starts from `start`, with those `settings`."""

    def __init__(
        self,
        folder: Folder,
        every: int | None,
        start: TrainState,
        settings: dict[str, Any],
        placement: Placement,
    ) -> None:
        self.folder, self.every = folder, every
        self._start, self._placement = start, placement
        self._run: dict[str, Any] = {
            "origin": snapshots.facts_of(start)["fingerprint"],
            "settings": settings,
        }
        saved = folder.newest(self._check_belongs)
        #: What an earlier try of this same call left.
        self._earlier: Saved | None = saved if saved and self._is_same_call(saved.record) else None
        self._saved_at, self._save_took = time.monotonic(), 0.0
        self._last_saved: Any = None

    def _is_same_call(self, record: dict[str, Any]) -> bool:
        return record["run"]["origin"] == self._run["origin"]

    def _another_run(self, evidence: str) -> ValueError:
        return ValueError(
            f"the checkpoint folder {self.folder.path} belongs to another run: {evidence}. Give "
            "this run a new folder, or go on from that one with "
            "state = trainer.restore(folder, like=state)."
        )

    def _check_belongs(self, record: dict[str, Any]) -> None:
        ends = [facts["fingerprint"] for facts in (record["state"], record["best"]) if facts]
        if self._is_same_call(record):
            for name, value in self._run["settings"].items():
                if (before := record["run"]["settings"][name]) != value:
                    raise self._another_run(f"its {name} was {before}, and this one's is {value}")
        elif self._run["origin"] not in ends:
            raise self._another_run("it neither starts nor ends with this state")

    @property
    def predates_tiled_dropout(self) -> bool:
        """Whether the run began before 0.3, when attention drew other masks from the same keys."""
        if self._earlier is None:
            return False
        release = self._earlier.record["run"]["first"]["machine"][4:]  # 0.1.0 recorded none.
        return release in ([], ["0.2.0"])

    def after_first_step(
        self, chunk: Chunk, loss: float, before: Moving, after: Moving, redrawn: bool
    ) -> tuple[TrainState, Record] | None:
        """Notes how the first step came out. Returns the point to go on from, if there is one."""
        mesh = self._placement.mesh
        hardware = [jax.devices()[0].device_kind, mesh.size if mesh else 1, os.cpu_count()]
        first: dict[str, Any] = {
            "numbers": [loss, *np.asarray(_changes(before, after)).tolist()],
            "batch": [checksum(buffer[0, ...]) for buffer in chunk.buffers],
            "machine": [jax.__version__, *hardware, __version__],
            "processes": self._placement.processes,
        }
        self._run["first"] = first
        if self._earlier is None:
            return None
        saved, self._earlier = self._earlier, None
        earlier = saved.record["run"]["first"]
        tolerance: Any = 2e-5 if earlier["machine"] == first["machine"] else _OTHER_ROUNDING
        tolerance = _OTHER_DRAWS if redrawn else tolerance
        differs = not np.allclose(first["numbers"], earlier["numbers"], rtol=tolerance, atol=1e-12)
        if self._placement.leads and earlier["processes"] == first["processes"]:
            differs |= earlier["batch"] != first["batch"]
        if self._placement.anywhere(differs):
            raise self._another_run(
                "its first step came out differently, so its data, loss or optimizer differs"
            )
        self._run["first"] = earlier
        state, best = (
            facts and snapshots.state_from(saved.arrays, facts, self._start, f"{which}/")
            for which, facts in (("state", saved.record["state"]), ("best", saved.record["best"]))
        )
        record = Record.from_arrays(saved.arrays, state, best)
        self._last_saved = (record.steps, record.history.epochs, saved.record["finished"])
        return state, record

    def due(self, steps: int, at_epoch_end: bool) -> bool:
        if self.every is not None:
            return steps % self.every == 0
        unsaved = time.monotonic() - self._saved_at
        wait = max(_WORK_PER_SAVE * self._save_took, 0 if at_epoch_end else _LONGEST_UNSAVED)
        return self._placement.anywhere(unsaved >= wait)

    def save(self, state: TrainState, record: Record, finished: bool = False) -> None:
        point = (record.steps, record.history.epochs, finished and record.best is not None)
        if point == self._last_saved:
            return
        began = time.monotonic()
        arrays = snapshots.arrays_of(state, "state/") | record.arrays()
        if record.best is not None:
            arrays |= snapshots.arrays_of(record.best, "best/")
        facts = {
            "state": snapshots.facts_of(state),
            "best": None if record.best is None else snapshots.facts_of(record.best),
        }
        self.folder.save(arrays, {"run": self._run, "finished": point[2], **facts})
        self._saved_at, self._last_saved = time.monotonic(), point
        self._save_took = self._saved_at - began


@jax.jit
def _changes(before: Moving, after: Moving) -> jax.Array:
    """How far one step moved the weights, and the optimizer's state."""

    def distance(old: Any, new: Any) -> Any:
        pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        moves = (widened(b) - widened(a) for a, b in pairs if is_float(a.dtype))
        return jnp.sqrt(
            sum(jnp.sum(jnp.nan_to_num(move, posinf=0, neginf=0) ** 2) for move in moves)
        )

    parts = [(before.weights, after.weights), (before.opt_state, after.opt_state)]
    return jnp.stack([distance(*part) for part in parts])
