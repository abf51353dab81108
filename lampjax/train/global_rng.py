"""The global random generators of Python, NumPy and PyTorch, which loaders often draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


def get_state() -> dict[str, Any]:
    """The states of all the generators, as plain values that can be compared."""
    kind, key, *rest = np.random.get_state()  # noqa: NPY002
    state = {"random": random.getstate(), "numpy": (kind, np.asarray(key).tobytes(), *rest)}
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state().numpy().tobytes()
    return state


def set_state(state: dict[str, Any]) -> None:
    random.setstate(state["random"])
    kind, key, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((kind, np.frombuffer(key, np.uint32), position, has_gauss, gauss))  # noqa: NPY002
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restores the generators after the block, as if it had drawn nothing from them."""
    before = get_state()
    try:
        yield
    finally:
        set_state(before)
