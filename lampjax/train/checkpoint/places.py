"""A loader's place, where it can say and be told: its `state_dict`, or a PyTorch generator."""

import sys
from typing import Any

import numpy as np

from lampjax.train.loop.source import Source


def _generators(source: Source) -> list[Any]:
    found = (getattr(part, "generator", None) for part in source.parts())
    return [x for x in found if hasattr(x, "get_state") and hasattr(x, "set_state")]


def has_state(source: Source) -> bool:
    return all(hasattr(source.batches, name) for name in ("state_dict", "load_state_dict"))


def place_of(source: Source) -> Any:
    """Where the loader stands, as JSON, or None if it cannot say."""
    loader: Any = source.batches
    own = loader.state_dict() if has_state(source) else None
    generators = [generator.get_state() for generator in _generators(source)]
    try:
        return _encoded([own, generators]) if own is not None or generators else None
    except TypeError:  # Only a pickle could hold it.
        return None


def go_to(source: Source, place: Any) -> None:
    if place is None:
        return
    loader: Any = source.batches
    own, generators = _decoded(place)
    for generator, state in zip(_generators(source), generators, strict=False):
        generator.set_state(state)
    if own is not None and has_state(source):
        loader.load_state_dict(own)


def _encoded(x: Any) -> Any:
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
