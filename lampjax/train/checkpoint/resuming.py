"""Finding the checkpoint that a call of `fit` goes on from, and making sure that it is its own."""

import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from lampjax.train.checkpoint import format, identity, version1
from lampjax.train.checkpoint.data import Differs, Facts, TrainingData, ValidationData
from lampjax.train.checkpoint.folder import Folder, Saved
from lampjax.train.checkpoint.sketches import first_batch
from lampjax.train.loop.chunks import Chunk
from lampjax.train.loop.evaluate import Evaluation
from lampjax.train.loop.goal import Goal
from lampjax.train.loop.record import Record
from lampjax.train.loop.training import Training
from lampjax.train.placement import Placement
from lampjax.train.processes import shared
from lampjax.train.programs import Signature
from lampjax.train.state import TrainState, split

#: A call is remembered by so much of its starting state's fingerprint.
_SHORT = 16


def restore(folder: Folder, like: TrainState, placement: Placement) -> TrainState:
    """The state that `fit` returned or would have: the newest, or the best under `monitor`."""
    records = folder.records()
    if not records:
        raise FileNotFoundError(f"{folder.path} holds no checkpoint.")
    format.check_like(next(iter(records.values()))["state"], like)
    shardings = {} if placement.mesh is None else _shardings(like, placement)
    saved = _loaded(folder, [*records], like, shardings)
    which = "best" if saved.record["finished"] and saved.record["best"] else "state"
    return _state(saved, which, like, placement)


def _shardings(like: TrainState, placement: Placement) -> dict[str, Any]:
    """By name, the layouts that `like` is to have, or without a mesh those that it has."""
    if placement.mesh is None:
        found = {name: getattr(x, "sharding", None) for name, x in format.arrays_of(like).items()}
        return {name: x for name, x in found.items() if isinstance(x, NamedSharding)}
    return format.by_name(placement.shardings(format.tree_of(like)))


def _loaded(
    folder: Folder, paths: list[Path], like: TrainState, shardings: dict[str, Any]
) -> Saved:
    shapes = {name: x.shape for name, x in format.arrays_of(like).items()}

    def layout(name: str, shape: tuple[int, ...]) -> NamedSharding | None:
        name = name.partition("/")[2]
        if name in shardings and shapes[name] == shape:
            return shardings[name]
        return next((NamedSharding(x.mesh, jax.P()) for x in shardings.values()), None)

    saved = folder.newest(paths, layout)
    format.check_like(saved.record["state"], like)
    return version1.migrated(saved, like) if saved.record["format"] == 1 else saved


def _state(saved: Saved, which: str, like: TrainState, placement: Placement) -> Any:
    facts = saved.record[which]
    if facts is None:
        return None
    state = format.state_from(saved.arrays, facts, like, f"{which}/")
    return state.replace(
        **placement.put({"key": state.key, "late": state.late, "pending": state.pending})
    )


class Lineage:
    """How the call that starts from `start` stands to a folder. It raises if it does not belong.

    `goes_on` says that `start` is what a failed call on this folder left, saved or not.
    """

    def __init__(
        self,
        folder: Folder,
        start: TrainState,
        goes_on: bool,
        record: Record,
        training: Training,
        validation: Evaluation | None,
    ) -> None:
        self._folder, self._start, self._record, self._training = folder, start, record, training
        self._origin = identity.Origin(start, training.placement)
        self._records = folder.records()
        newest = next(iter(self._records.values()), {})
        self._calls: list[str] = newest.get("calls", [])
        #: Whether the call's checkpoints have been pruned, so that it must train without saving.
        self.is_pruned = False
        self._saved = self._find(goes_on)
        processes = training.placement.processes
        facts = self._saved.record.get("batches") if self._saved else None
        self.batches = TrainingData(training.feed, processes, record, facts)
        self.validation = validation and ValidationData(validation.feed, processes, record)
        #: What identifies the call.
        self.run: Facts = {}
        self.was_finished = bool(self._saved and self._saved.record["finished"])
        training.listeners.append(self.batches.note)
        if validation and self.validation:
            validation.listeners.append(self.validation.note)

    def _find(self, goes_on: bool) -> Saved | None:
        start, records, fingerprint = self._start, self._records, self._origin.fingerprint
        shardings = _shardings(start, self._training.placement)
        ends = {x["fingerprint"] for r in records.values() for x in (r["state"], r["best"]) if x}
        own = [path for path, r in records.items() if r["run"]["origin"] == fingerprint]
        if not own and (not records or goes_on or fingerprint in ends):
            self.is_pruned = fingerprint[:_SHORT] in self._calls
            return None
        if own := own or [path for path, r in records.items() if self._origin.is_that_of(r["run"])]:
            return _loaded(self._folder, own, start, shardings)
        if fingerprint[:_SHORT] in self._calls:
            self.is_pruned = True
            return None
        newest = next(iter(records.values()))
        # Format 1 has no sketch of its start, and its fingerprints of late entries are others.
        if newest["format"] == 1 and not format.differences(newest["state"], start):
            saved = _loaded(self._folder, [*records], start, shardings)
            if any(
                x and x["fingerprint"] == fingerprint
                for x in map(saved.record.get, ("state", "best"))
            ):
                return None
            same_key = (saved.arrays["state/key"] == format.arrays_of(start)["key"]).all()
            if same_key and saved.record["call"]["first_step"] == start.step:
                return saved
        raise self._another_run("it neither starts nor ends with this state")

    def _another_run(self, evidence: str) -> Exception:
        return shared(
            ValueError(
                f"the checkpoint folder {self._folder.path} belongs to another run: {evidence}. "
                "Give this run a new folder. Or, to go on from that one deliberately, pass fit "
                "state = trainer.restore(folder, like=state)."
            )
        )

    @property
    def calls(self) -> list[str]:
        return [*dict.fromkeys([*self._calls, self.run["origin"][:_SHORT]])]

    def take_up(self, goal: Goal, settings: Facts, first: Chunk) -> None:
        """Brings the Record, the state and the feed to the last checkpoint, if there is one."""
        training, saved, self._saved = self._training, self._saved, None
        self.run = {
            "origin": self._origin.fingerprint,
            "first_step": self._record.first_step,
            "start": self._origin.sketches(),
            "settings": settings,
            "processes": training.placement.processes.count,
            **identity.programs_of(training, first.signature),
        }
        self.run["name"] = identity.name_of(self.run)
        if self.is_pruned:
            warnings.warn(
                f"{self._folder.path} no longer has a checkpoint of this call, since later calls "
                "have taken its place. It trains again, without saving.",
                stacklevel=2,
            )
        if saved is None:
            return
        state, best = (_state(saved, x, self._start, training.placement) for x in ("state", "best"))
        found = format.record_from(saved.arrays, saved.record["call"], state, best)
        try:
            identity.check_settings(saved.record["run"]["settings"], settings)
            if goal.steps_left(found) < 0:
                raise shared(
                    ValueError(
                        f"the run in {self._folder.path} has gone further than this call asks: "
                        f"{found.steps} steps. Ask for at least as much, or use a new folder."
                    )
                )
            if saved.record["format"] == 1:
                self._check_version1(saved.record["run"], found, first)
            else:
                self._check(saved.record, found, first, goes_on=goal.steps_left(found) > 0)
        except Differs as evidence:
            raise self._another_run(str(evidence)) from None
        self.run |= {
            name: saved.record["run"].get(name, self.run[name]) for name in ("origin", "name")
        }
        training.state = training.placement.copy(split(state)[0])
        vars(self._record).update(vars(found))

    def _check(self, saved: Facts, found: Record, first: Chunk, goes_on: bool) -> None:
        run, count = saved["run"], self.run["processes"]
        if run["processes"] == count:
            slack = identity.slack_for(run)
            self.batches.resume(saved["batches"], found, saved["finished"], goes_on, slack)
            if self.validation and found.history.epochs:
                self.validation.check(saved["validation"], slack)
        else:
            warnings.warn(
                f"the checkpoint was written by {run['processes']} processes, and there are now "
                f"{count}, so its data could not be compared with this.",
                stacklevel=2,
            )
            self.batches.skip_to(found)

        def programs_for(batch: list[Any]) -> Facts:
            """A loader may begin with a batch of another shape each time."""
            if len(batch) != len(first.signature.arrays):
                raise Differs("its batches had other fields")
            arrays = tuple(
                ((*(n // count for n in shape[:1]), *shape[1:]), jnp.dtype(t)) for shape, t in batch
            )
            signature = Signature(first.signature.structure, arrays)
            return (
                self.run
                if signature == first.signature
                else identity.programs_of(self._training, signature)
            )

        identity.check_programs(run, programs_for)

    def _check_version1(self, run: Facts, found: Record, first: Chunk) -> None:
        feed, processes = self._training.feed, self._training.placement.processes
        same_origin = run["origin"] == self._origin.fingerprint
        compares = processes.leads and run["first"]["processes"] == processes.count
        is_other = processes.anywhere(compares and not version1.has_first_batch(run, first))
        is_random = False
        if not (feed.source.in_memory or feed.source.one_shot):
            feed.seek(self._record.epoch, self._record.position)
            again = feed.peek()
            is_random = processes.anywhere(
                not (again and first_batch(again).same_order(first_batch(first)))
            )
        if is_other and not (is_random and same_origin):
            raise Differs("its first batch held other data")
        if not is_other:
            version1.check_first_step(run, self._training, first, found, same_origin)
        version1.warn()
        self.batches.skip_to(found)
        if is_random and found.position:
            self.batches.start_afresh(found)
