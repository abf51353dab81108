"""Rotary positions, and the scalings that stretch them over longer texts."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array, lax

from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Numbers, Tensor, op
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_segments, as_variable, positive
from lampjax.ops.packing import largest_in_texts, positions_in_texts
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable

Frequencies = npt.NDArray[np.float64]


def _check_positive(owner: str, name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{owner}: {name} must be a number but is {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{owner}: {name} must be positive and finite but is {value}.")


@dataclasses.dataclass(frozen=True)
class _Scaling:
    #: How many times longer the texts may be than those of the original training.
    factor: float
    #: Whether the frequencies depend on the length of the text.
    follows_length: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "truncate" and (value is not None or name != "gain"):
                for number in np.ravel(value) if name in ("short", "long") else [value]:
                    _check_positive(type(self).__name__, name, number)

    def scaled(self, frequencies: Frequencies, base: float, positions: Array) -> Any:
        """The frequencies to use at `positions` (..., time), which broadcast to (..., pairs)."""
        return self._blend(frequencies, 0.0)

    def amplitude(self) -> float:
        return 1.0

    def _blend(self, frequencies: Frequencies, unscaled: Any) -> Frequencies:
        unscaled = np.clip(unscaled, 0, 1)
        return frequencies * (unscaled + (1 - unscaled) / self.factor)


@dataclasses.dataclass(frozen=True)
class LinearScaling(_Scaling):
    """Divides every frequency by `factor`."""


@dataclasses.dataclass(frozen=True)
class DynamicScaling(_Scaling):
    """Raises the base for a sequence longer than `original_length` ("dynamic NTK").

    Keys in a cache keep the rotation that they had, so beyond that length `decode` differs from one
    pass over the whole sequence.
    """

    original_length: int
    follows_length = True

    def scaled(self, frequencies: Frequencies, base: float, positions: Array) -> Any:
        length = positions.max(-1, keepdims=True, initial=0) + 1
        growth = 1 + self.factor * jnp.maximum(length / self.original_length - 1, 0)
        powers = -jnp.linspace(0, 1, len(frequencies), dtype=growth.dtype)
        return (frequencies[None] * growth.reshape(-1, 1) ** powers[None]).reshape(
            *growth.shape[:-1], len(frequencies)
        )


@dataclasses.dataclass(frozen=True)
class _Banded(_Scaling):
    original_length: int
    slow: float
    fast: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.slow >= self.fast:
            name = type(self).__name__
            raise ValueError(f"{name}: slow, {self.slow}, must be less than fast, {self.fast}.")


@dataclasses.dataclass(frozen=True)
class Llama3Scaling(_Banded):
    """Divides by `factor` the frequencies that make under `slow` turns in `original_length`.

    Those that make over `fast` turns stay, and those between are blended by their turns.
    """

    slow: float = 1.0
    fast: float = 4.0

    def scaled(self, frequencies: Frequencies, base: float, positions: Array) -> Any:
        turns = frequencies * self.original_length / math.tau
        return self._blend(frequencies, (turns - self.slow) / (self.fast - self.slow))


@dataclasses.dataclass(frozen=True)
class YarnScaling(_Banded):
    """As Llama3Scaling, but blended by the pair's index, between whole ones if `truncate`.

    It also multiplies what it rotates by `gain`, which defaults to 1 + ln(factor) / 10.
    """

    slow: float = 1.0
    fast: float = 32.0
    gain: float | None = None
    truncate: bool = True

    def scaled(self, frequencies: Frequencies, base: float, positions: Array) -> Any:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_length / (math.tau * turns), base)
            for turns in (self.fast, self.slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return self._blend(frequencies, 1 - (np.arange(pairs) - first) / (last - first or 1e-3))

    def amplitude(self) -> float:
        return self.gain or 1 + math.log(max(self.factor, 1)) / 10


@dataclasses.dataclass(frozen=True)
class LongRopeScaling(_Scaling):
    """Divides each pair's frequency by its own number: that in `short`, or in `long`.

    `long` is for a whole sequence that is longer than `original_length`. It also multiplies what it
    rotates by `gain`, which defaults to sqrt(1 + ln(factor) / ln(original_length)). A layer's cache
    keeps the rotation that its keys had. The models of `lj.models` make theirs again.
    """

    original_length: int
    short: Sequence[float]
    long: Sequence[float]
    gain: float | None = None
    follows_length = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("short", "long"):  # A list has no hash.
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))

    def scaled(self, frequencies: Frequencies, base: float, positions: Array) -> Any:
        is_long = positions.max(-1, keepdims=True, initial=0) >= self.original_length
        return jnp.where(is_long, frequencies / self.long, frequencies / self.short)

    def amplitude(self) -> float:
        growth = math.log(max(self.factor, 1)) / math.log(max(self.original_length, 2))
        return self.gain or math.sqrt(1 + growth)


class Rotary(Module):
    """Turns pairs of features of x (..., time, heads, width) by angles that grow with position.

    Pair i of the first `dim` features, by default all, turns by position * base ** (-2 i / dim).
    It is features i and i + dim / 2, or if `interleaved`, 2 i and 2 i + 1. `positions` (..., time)
    default to 0, 1, 2 and so on. Angles are computed in float32 or better. With the `segments`
    of packed rows, they start again for each text, and each text is scaled by its own length.

    >>> rotary = nn.Rotary()
    >>> x = np.tile([1.0, 0.0], (2, 1, 1))
    >>> rotary(rotary.init(jax.random.key(0)), x).numpy().round(2)[:, 0]
    array([[1.  , 0.  ],
           [0.54, 0.84]], dtype=float32)
    """

    def __init__(
        self,
        dim: int | None = None,
        base: float = 10_000.0,
        *,
        scaling: _Scaling | None = None,
        interleaved: bool = False,
    ) -> None:
        self.dim = None if dim is None else positive(self, "dim", dim)
        _check_positive("Rotary", "base", base)
        if base <= 1:
            raise ValueError(f"Rotary: base must be more than 1, such as 10,000, but is {base}.")
        if not isinstance(scaling, _Scaling | None):
            raise TypeError(
                "Rotary: scaling is an nn.LinearScaling, DynamicScaling, YarnScaling, "
                f"Llama3Scaling or LongRopeScaling, but got {scaling!r}."
            )
        self.base, self.scaling, self.interleaved = float(base), scaling, bool(interleaved)

    @property
    def follows_length(self) -> bool:
        """Whether a token's angles depend on the length of its text."""
        return self.scaling is not None and self.scaling.follows_length

    def features(self, width: int) -> int:
        """How many features of a head that wide it turns."""
        dim = self.dim or width
        if dim % 2 or dim > width:
            raise ShapeError(
                f"{describe(self)} cannot turn {dim} features of a head of {width}: it takes an "
                "even number, up to the head's width."
            )
        if isinstance(self.scaling, LongRopeScaling):
            short, long = len(self.scaling.short), len(self.scaling.long)
            if short != dim // 2 or long != dim // 2:
                raise ShapeError(
                    f"{describe(self)} turns {dim // 2} pairs of features, and needs a "
                    f"short_factor and a long_factor for each, but has {short} and {long}."
                )
        return dim

    def __call__(
        self,
        params: Params,
        x: TensorLike,
        positions: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        x = as_variable(x)
        if x.ndim < 3:
            raise ShapeError(f"{describe(self)} takes (..., time, heads, width) but got {x.shape}.")
        if segments is not None:
            segments = as_segments(self, segments, x.shape[:-2])
            positions = positions_in_texts(segments) if positions is None else positions
        places = as_variable(jnp.arange(x.shape[-3]) if positions is None else positions)
        if places.shape not in (x.shape[:-2], x.shape[-3:-2], (1,) * (x.ndim - 3) + x.shape[-3:-2]):
            raise ShapeError(
                f"{describe(self)} takes positions of shape {x.shape[:-2]} or {x.shape[-3:-2]} but "
                f"got {places.shape}."
            )
        if places.dtype.kind not in "iu" and places.dtype.itemsize < 4:
            raise TypeError(
                f"{describe(self)} takes positions as integers or float32, but got {places.dtype}."
            )
        dim = self.features(x.shape[-1])
        segments = segments if self.follows_length else None
        return _rotated(x, places, dim, self.base, self.scaling, self.interleaved, segments)


@op(name="rotary", widen=True)
def _rotated(
    x: Floats,
    positions: Numbers,
    dim: int,
    base: float,
    scaling: _Scaling | None,
    interleaved: bool,
    segments: Tensor | None,
) -> Array:
    positions = positions.astype(x.dtype).reshape(
        (1,) * (x.ndim - 2 - positions.ndim) + positions.shape
    )
    frequencies, amplitude = base ** (-np.arange(0, dim, 2) / dim), 1.0
    # The positions that decide the frequencies: those of a row, or the last of each token's text.
    texts = positions
    if segments is not None:
        texts = largest_in_texts(jnp.broadcast_to(positions, segments.shape), segments)[..., None]
    if scaling is not None:
        frequencies, amplitude = scaling.scaled(frequencies, base, texts), scaling.amplitude()
    speeds = jnp.broadcast_to(jnp.asarray(frequencies, x.dtype), (*texts.shape[:-1], dim // 2))
    speeds = speeds[..., None, None, :] if segments is None else speeds[..., None, :]
    angles = positions[..., None, None] * speeds
    cos, sin = amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
    cos, sin = lax.platform_dependent(cos, sin, cpu=_stored, default=lambda *tables: tables)
    if interleaved:
        a, b = jnp.unstack(x[..., :dim].reshape(*x.shape[:-1], dim // 2, 2), axis=-1)
    else:
        a, b = jnp.split(x[..., :dim], 2, -1)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return jnp.concatenate([turned.reshape(*x.shape[:-1], dim), x[..., dim:]], -1)


def _stored(*tables: Array) -> tuple[Array, ...]:
    """On a CPU, XLA would compute each sine again for every head, unless it is in a stack."""
    return jnp.unstack(lax.optimization_barrier(jnp.stack(tables)))
