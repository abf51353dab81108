"""Finds the checkpoint that a call of `fit` resumes from, and checks that it is of the same run.

A call's "origin" is the fingerprint of the state that it started from.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding

from lampjax.train.checkpoint import format, identity, migrations
from lampjax.train.checkpoint.data import DataTracker, contents_of, validation_metadata
from lampjax.train.checkpoint.seeking import LoaderSeeker, begin_tracking
from lampjax.train.checkpoint.store import FORMAT, CheckpointFolder, LoadedCheckpoint, Metadata
from lampjax.train.chunks import BatchSignature
from lampjax.train.loader import Loader
from lampjax.train.memory import donatable
from lampjax.train.placement import Placement
from lampjax.train.processes import synchronized
from lampjax.train.record import FitRecord
from lampjax.train.state import TrainableState, TrainState, split
from lampjax.train.step.step import TrainingStep

#: A checkpoint lists every call of `fit` that has used its folder, by this many leading characters
#: of the call's origin (the fingerprint of its starting state).
_SHORT_FINGERPRINT = 16


class FitCall(NamedTuple):
    """The arguments of a call of `fit` that are needed to find and check its checkpoint."""

    start: TrainState
    step: TrainingStep
    #: The settings to compare, apart from those that `step` and the loaders hold.
    settings: Metadata
    batches: Loader
    validation: Loader | None
    #: The epoch and the position of the call's first batch.
    first: tuple[int, int]
    steps_left: Callable[[FitRecord], int]
    #: Whether `start` was left by a failed call on this folder, even if that call did not save it.
    continues_failed_call: bool


class Resumed(NamedTuple):
    trainable: TrainableState
    record: FitRecord
    was_finished: bool


class OpenedRun(NamedTuple):
    """A call that has been matched with its folder, and is ready for its next step."""

    #: What every checkpoint of this call stores: "run" identifies the call, and "calls" lists the
    #: origins of all the folder's calls.
    metadata: Metadata
    data: DataTracker
    #: Sketches of this process's training and validation data.
    samples: Metadata
    #: The index of the next batch within its epoch.
    position: int
    #: The signature of one of the training batches.
    signature: BatchSignature
    resumed: Resumed | None = None
    #: Whether the call has run here before, but its checkpoints are no longer kept.
    is_pruned: bool = False


def open_run(folder: CheckpointFolder, call: FitCall) -> OpenedRun:
    """Starts or resumes the call, and moves the training loader to the call's next batch.

    It raises ValueError if the folder belongs to another run.
    """
    run = identity.start_of(call.start, call.batches.placement)
    data = {"number of batches": call.batches.length, "validation": bool(call.validation)}
    run["settings"] = identity.settings_of(call.step) | call.settings | data
    stored = folder.metadata()
    calls = next(iter(stored.values()), {}).get("calls", [])
    try:
        saved = _find(folder, stored, call, run, calls) if stored else None
        opened = _begin(call, run) if saved is None else _resume(folder, call, run, saved)
    except identity.RunMismatch as evidence:
        raise synchronized(
            ValueError(
                f"the checkpoint folder {folder.path} belongs to another run: {evidence}. "
                "Give this run a new folder. Or, to go on from that one deliberately, pass fit "
                "state = trainer.restore(folder, like=state)."
            )
        ) from None
    origin = opened.metadata["run"]["origin"][:_SHORT_FINGERPRINT]
    if is_pruned := saved is None and origin in calls:
        warnings.warn(
            f"{folder.path} no longer has a checkpoint of this call, since later calls have taken "
            "its place. It trains again, without saving.",
            stacklevel=2,
        )
    metadata = opened.metadata | {"calls": [*dict.fromkeys([*calls, origin])]}
    return opened._replace(metadata=metadata, is_pruned=is_pruned)


def _find(
    folder: CheckpointFolder,
    stored: dict[Path, Metadata],
    call: FitCall,
    run: Metadata,
    calls: list[str],
) -> LoadedCheckpoint | None:
    """Loads the call's last checkpoint.

    It returns None if the call has to start afresh, because it continues from the end of another
    call or its checkpoints were pruned. It raises RunMismatch if the folder is of an unrelated run.
    """
    start, origin = call.start, run["origin"]
    shardings = _shardings(start, call.batches.placement)

    def ends_with_start(metadata: Metadata) -> bool:
        states = metadata["state"], metadata["best"]
        return any(x and x["fingerprint"] == origin for x in states)

    def starts_alike(metadata: Metadata) -> bool:
        ignored = migrations.arrays_with_changed_init(metadata, start)
        return identity.starts_alike(metadata["run"], run, ignored)

    own = [path for path, metadata in stored.items() if metadata["run"]["origin"] == origin]
    if not own and (call.continues_failed_call or any(map(ends_with_start, stored.values()))):
        return None
    if own := own or [path for path, metadata in stored.items() if starts_alike(metadata)]:
        return _load(folder, own, start, shardings)
    if origin[:_SHORT_FINGERPRINT] in calls:
        return None
    # Format 1 has no sketch of the starting state, and its fingerprints differ for states with
    # entries that were unfrozen during training. So load the checkpoint, and compare its converted
    # fingerprints, then its random key and first step.
    newest = next(iter(stored.values()))
    if newest["format"] == 1 and not format.differences(newest["state"], start):
        saved = _load(folder, [*stored], start, shardings)
        if ends_with_start(saved.metadata):
            return None
        same_key = (saved.arrays["state/key"] == format.arrays_of(start)["key"]).all()
        if same_key and saved.metadata["call"]["first_step"] == run["first_step"]:
            return saved
    if newest["run"].get("first_step") == run["first_step"]:
        # An injected learning rate is part of the state, so changing it also changes the starting
        # state. Check the settings first, so that the error names the real cause.
        identity.check_settings(newest["run"], run["settings"])
    raise identity.RunMismatch("it neither starts nor ends with this state")


def _begin(call: FitCall, run: Metadata) -> OpenedRun:
    loader, placement = call.batches, call.batches.placement
    samples = {
        "contents": contents_of(loader),
        "validation": validation_metadata(call.validation, {}),
    }
    data, position = begin_tracking(loader, call.start, call.first)
    signature = loader.first_signature(call.first[0], position)
    run |= identity.programs_of(call.step, call.start, signature.global_batch(placement), placement)
    return OpenedRun(
        {"run": run | {"name": identity.name_of(run)}}, data, samples, position, signature
    )


def _resume(
    folder: CheckpointFolder, call: FitCall, run: Metadata, saved: LoadedCheckpoint
) -> OpenedRun:
    loader, placement, metadata = call.batches, call.batches.placement, saved.metadata
    before, tolerance_scale = metadata["run"], identity.tolerance_scale_for(metadata["run"])
    identity.check_settings(before, run["settings"])
    state, best = (
        metadata[x] and _state(saved, x, call.start, placement) for x in ("state", "best")
    )
    record = format.record_from(saved.arrays, metadata["call"], state, best)
    if call.steps_left(record) < 0:
        raise synchronized(
            ValueError(
                f"the run in {folder.path} has gone further than this call asks: {record.steps} "
                "steps. Ask for at least as much, or use a new folder."
            )
        )
    data = _data_of_this_process(metadata, placement)
    # Validation data may change as long as it has not been evaluated.
    validated = (record.history.epochs and data.get("validation")) or {}
    validation = validation_metadata(call.validation, validated, tolerance_scale)
    samples = {"contents": contents_of(loader), "validation": validation}
    seeker = LoaderSeeker(loader, data, record, call.first, tolerance_scale)
    signature = seeker.check(samples["contents"], metadata["finished"])
    batch = identity.batch_like(before, signature.global_batch(placement))
    run |= identity.programs_of(call.step, call.start, batch, placement)
    identity.check_programs(before, run)
    run |= {"origin": before["origin"], "name": before.get("name") or identity.name_of(run)}
    record.position = seeker.seek(has_steps_left=call.steps_left(record) > 0)
    # On a CPU, a loaded array may alias the NumPy buffer that it was read into, and then cannot be
    # donated.
    trainable, frozen = placement.put(split(state))
    on_cpu = jax.default_backend() == "cpu"
    trainable = placement.copy(trainable) if on_cpu else donatable(trainable, frozen)
    tracker = DataTracker(loader, call.first, data)
    resumed = Resumed(trainable, record, metadata["finished"])
    return OpenedRun({"run": run}, tracker, samples, record.position, signature, resumed)


def _data_of_this_process(metadata: Metadata, placement: Placement) -> Metadata:
    each, processes = metadata["data"] or [], placement.processes
    if len(each) == processes.count:
        return each[processes.index]
    if metadata["format"] == FORMAT:  # The older formats have a warning of their own.
        warnings.warn(
            f"the checkpoint was written by {len(each)} processes, and there are now "
            f"{processes.count}, so its data could not be compared with this.",
            stacklevel=2,
        )
    return {}


def restore(folder: CheckpointFolder, like: TrainState, placement: Placement) -> TrainState:
    """The state that `fit` returned or would have: the newest, or the best under `monitor`."""
    stored = folder.metadata()
    if not stored:
        raise FileNotFoundError(f"{folder.path} holds no checkpoint.")
    format.check_like(next(iter(stored.values()))["state"], like)
    shardings = {} if placement.mesh is None else _shardings(like, placement)
    saved = _load(folder, [*stored], like, shardings)
    which = "best" if saved.metadata["finished"] and saved.metadata["best"] else "state"
    return _state(saved, which, like, placement)


def _shardings(like: TrainState, placement: Placement) -> dict[str, NamedSharding]:
    """The sharding of each array, by name: from the mesh if there is one, else from `like`."""
    if placement.mesh is None:
        found = {name: getattr(x, "sharding", None) for name, x in format.arrays_of(like).items()}
        return {name: x for name, x in found.items() if isinstance(x, NamedSharding)}
    return format.by_name(placement.shardings(format.tree_of(like)))


def _load(
    folder: CheckpointFolder,
    paths: list[Path],
    like: TrainState,
    shardings: dict[str, NamedSharding],
) -> LoadedCheckpoint:
    """Loads the first of these checkpoints that is intact, converted to the current format."""
    shapes = {name: x.shape for name, x in format.arrays_of(like).items()}

    def layout(name: str, shape: tuple[int, ...]) -> NamedSharding | None:
        name = name.partition("/")[2]
        if name in shardings and shapes[name] == shape:
            return shardings[name]
        return next((NamedSharding(x.mesh, jax.P()) for x in shardings.values()), None)

    saved = folder.newest(paths, layout)
    format.check_like(saved.metadata["state"], like)
    return migrations.migrated(saved, like)


def _state(
    saved: LoadedCheckpoint, which: str, like: TrainState, placement: Placement
) -> TrainState:
    state = format.state_from(saved.arrays, saved.metadata[which], like, f"{which}/")
    return state.replace(
        **placement.put({"key": state.key, "late": state.late, "pending": state.pending})
    )
