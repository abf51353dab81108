"""Snapshots of a loader: its `state_dict`, its PyTorch generators and the global generators."""

import sys
from typing import Any, NamedTuple

import numpy as np

from lampjax.train import global_rng
from lampjax.train.checkpoint.store import Metadata
from lampjax.train.loader import Loader


class LoaderSnapshot(NamedTuple):
    """A loader's state just before it gives the batch at `position` in `epoch`.

    Checkpoints store the fields by name, so do not rename them.
    """

    epoch: int
    position: int
    #: The loader's `state_dict` as JSON, or None if it has none that JSON can hold.
    own: Any
    generators: list[Any]
    global_generators: dict[str, Any] | None = None

    @staticmethod
    def of(loader: Loader, epoch: int, position: int) -> "LoaderSnapshot":
        source: Any = loader.batches
        try:
            own = _encoded(source.state_dict()) if has_state_dict(loader) else None
        except Exception:
            # `state_dict` failed, or JSON cannot hold it. Resuming then rereads the epoch.
            own = None
        states = [_encoded(x.get_state()) for x in _generators(loader)]
        # At the start of an epoch, it is not yet known whether the loader uses a global generator.
        global_states = global_rng.get_state() if loader.uses_global_rng or not position else None
        return LoaderSnapshot(epoch, position, own, states, global_states)

    @staticmethod
    def from_metadata(metadata: Metadata | None) -> "LoaderSnapshot | None":
        if metadata is None:
            return None
        return LoaderSnapshot(
            **metadata | {"global_generators": _decoded(metadata.get("global_generators"))}
        )

    def metadata(self, loader: Loader) -> Metadata:
        """This snapshot as JSON. It has the global generators only if the loader uses them."""
        states = _encoded(self.global_generators) if loader.uses_global_rng else None
        return self._asdict() | {"global_generators": states}

    def load(self, loader: Loader) -> None:
        source: Any = loader.batches
        for generator, state in zip(_generators(loader), self.generators, strict=False):
            generator.set_state(_decoded(state))
        if self.own is not None and has_state_dict(loader):
            source.load_state_dict(_decoded(self.own))
        self.load_global_generators()

    def load_global_generators(self) -> None:
        if self.global_generators is not None:
            global_rng.set_state(self.global_generators)


def has_state_dict(loader: Loader) -> bool:
    return all(hasattr(loader.batches, name) for name in ("state_dict", "load_state_dict"))


def _generators(loader: Loader) -> list[Any]:
    found = (getattr(part, "generator", None) for part in loader.parts())
    return [x for x in found if hasattr(x, "get_state") and hasattr(x, "set_state")]


def _encoded(x: Any) -> Any:
    """`x` as JSON, with tags that keep the types of dicts, tuples, bytes and arrays."""
    if x is None or isinstance(x, bool | int | float | str):
        return x
    if isinstance(x, dict):
        return {"dict": _encoded([*map(list, x.items())])}
    if type(x) in (list, tuple):
        items = [*map(_encoded, x)]
        return items if type(x) is list else {"tuple": items}
    if isinstance(x, bytes):
        return {"bytes": x.hex()}
    if not hasattr(x, "__array__") or (array := np.asarray(x)).dtype.kind not in "biuf":
        raise TypeError
    kind = "torch" if type(x).__module__.startswith("torch") else "numpy"
    return {kind: [array.dtype.str, array.shape, array.tobytes().hex()]}


def _decoded(x: Any) -> Any:
    if not isinstance(x, dict):
        return [*map(_decoded, x)] if isinstance(x, list) else x
    ((kind, held),) = x.items()
    if kind in ("dict", "tuple"):
        return (dict if kind == "dict" else tuple)(_decoded(held))
    if kind == "bytes":
        return bytes.fromhex(held)
    array = np.frombuffer(bytearray.fromhex(held[2]), held[0]).reshape(held[1])
    return sys.modules["torch"].from_numpy(array) if kind == "torch" else array[()]
