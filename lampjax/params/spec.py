"""The tree structure of a Registry: everything about it except the numbers."""

import functools
import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from lampjax.core.convert import is_inexact
from lampjax.core.errors import did_you_mean
from lampjax.core.shapes import Shape


class Entry(NamedTuple):
    """The description of one entry of a Registry."""

    name: str
    shape: Shape
    dtype: str
    #: "parameter", "buffer" or "lookup".
    kind: str = "parameter"
    #: A frozen weight is not trained, and a frozen Buffer is not written.
    frozen: bool = False
    #: A factor that the model applies to the value, such as a LoRA's alpha / rank. The factor is
    #: recorded so that using the value in a model with a different factor raises an error.
    scale: float | None = None

    @property
    def trainable(self) -> bool:
        return not self.frozen and self.kind != "buffer"


def kind_of(dtype: DTypeLike) -> str:
    """The kind of an entry that has no declaration: a weight if its dtype has gradients."""
    return "parameter" if is_inexact(dtype) else "buffer"


def other_scale(name: str, made_for: float | None, used_with: float | None) -> str | None:
    """An error message if values trained for one scale would be used with another, or else None."""
    if made_for is None or used_with is None or math.isclose(made_for, used_with):
        return None
    return (
        f"{name} was made for a scale (a LoRA's alpha / rank) of {made_for:g}, but the model has "
        f"{used_with:g}. Build the model with the same alpha"
    )


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


class Layout(str):
    """A digest of a model's names and shapes. Models with one layout can share Registries."""

    #: The shapes behind the digest, for error messages. A layout that was read from a file is a
    #: plain string, and lacks them.
    shapes: dict[str, Shape]


def layout_of(shapes: Iterable[tuple[str, Shape]]) -> str:
    ordered = sorted(shapes)
    layout = Layout(_digest(ordered))
    layout.shapes = dict(ordered)
    return layout


def first_difference(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    """Describes how `ours` first differs from `theirs`, as in "has 'w' as (2, 3), not (3, 3)"."""
    for name in sorted(ours.keys() | theirs.keys(), key=lambda name: (name not in ours, name)):
        if name not in ours or name not in theirs:
            return f"has {name!r}, which the other lacks" if name in ours else f"lacks {name!r}"
        if ours[name] != theirs[name]:
            return f"has {name!r} as {ours[name]}, not {theirs[name]}"
    return None


#: For each layout, how many leading axes `nn.Repeat` added to each entry. A model fills this in
#: when it is built, because a Registry that is loaded from a file has only the layout to look up.
stacked_axes: dict[str, dict[str, int]] = {}


def _natural(entry: Entry) -> tuple[list[Any], str]:
    """A key for sorting names by their numbers, so that `blocks.2` comes before `blocks.10`."""
    parts = re.split(r"([0-9]+)", entry.name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], entry.name


class Spec:
    """A Registry's entries, sorted by name, which JAX keeps as its tree structure.

    JAX compares tree structures on every call of a jitted function, so Specs compare by one digest.
    """

    #: The entries of the last Spec that compared unequal to this Spec. JAX's error for mismatched
    #: trees prints each Spec separately, so `__repr__` needs these entries to describe the
    #: difference.
    _last_mismatch: tuple[Entry, ...] | None = None

    def __init__(self, entries: Iterable[Entry], layout: str | None = None) -> None:
        self.entries = tuple(sorted(entries, key=_natural))
        self.positions = {entry.name: i for i, entry in enumerate(self.entries)}
        self.layout = layout or layout_of((entry.name, entry.shape) for entry in self.entries)
        self.digest = _digest((self.layout, [tuple(entry) for entry in self.entries]))

    def position(self, name: str) -> int:
        try:
            return self.positions[name]
        except KeyError:
            hint = did_you_mean(str(name), self.positions)
            raise KeyError(f"no parameter is named {name!r}.{hint}") from None

    @functools.cached_property
    def trainable(self) -> "Spec":
        entries = [entry for entry in self.entries if entry.trainable]
        return self if len(entries) == len(self.entries) else Spec(entries, self.layout)

    @functools.cached_property
    def key_paths(self) -> tuple[Any, ...]:
        return tuple(jax.tree_util.DictKey(name) for name in self.positions)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Spec) and self.digest != other.digest:
            self._last_mismatch, other._last_mismatch = other.entries, self.entries
        return isinstance(other, Spec) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.entries, self.layout)

    def __repr__(self) -> str:
        text, other = f"{len(self.entries)} entries", vars(self).pop("_last_mismatch", None)
        if other is not None:
            difference = first_difference(*map(_described, (self.entries, other)))
            text += f"; it {difference or 'belongs to another model'}"
        if fixed := [entry.name for entry in self.entries if not entry.trainable]:
            names = ", ".join(map(repr, fixed[:5])) + ", ..." * (len(fixed) > 5)
            text += (
                f"; gradients leave out {names} (frozen, or Buffers), so pair them with "
                "params.trainable, and put the result back with params.set(...)"
            )
        return text


def _described(entries: Iterable[Entry]) -> dict[str, str]:
    def facts(e: Entry) -> str:
        scale = "" if e.scale is None else f" for scale {e.scale:g}"
        return f"a {'frozen ' * e.frozen}{e.kind} of {e.dtype}{e.shape}{scale}"

    return {entry.name: facts(entry) for entry in entries}
