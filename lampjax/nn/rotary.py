"""Rotary positions, and the scalings that stretch them over longer texts."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import ClassVar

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
    """The base of the scalings, which change the frequencies of a Rotary for longer texts."""

    #: How many times longer the texts may be than those of the original training.
    factor: float
    #: Whether the frequencies depend on the length of the text.
    follows_length: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "truncate" and (value is not None or name != "gain"):
                for number in np.ravel(value) if name in ("short", "long") else [value]:
                    _check_positive(type(self).__name__, name, number)

    def scaled(
        self, frequencies: Frequencies, base: float, positions: Array
    ) -> Frequencies | Array:
        """Computes the scaled frequencies. Only [`Rotary`][lj.nn.Rotary] calls this.

        Args:
            frequencies: The unscaled angle per position of each pair of features, of shape
                `(pairs,)`.
            base: The `base` of the Rotary.
            positions: The positions of the tokens, of shape `(..., time)`.

        Returns:
            Frequencies that broadcast to `(..., pairs)`.
        """
        return self._blend(frequencies, 0.0)

    def amplitude(self) -> float:
        """Gives the factor for the rotated features. Only [`Rotary`][lj.nn.Rotary] calls this.

        Returns:
            The `gain` or its default for a scaling that has one, and otherwise 1.
        """
        return 1.0

    def _blend(self, frequencies: Frequencies, unscaled: Frequencies | float) -> Frequencies:
        """Interpolates from `frequencies / factor` (`unscaled` is 0) to `frequencies` (1)."""
        unscaled = np.clip(unscaled, 0, 1)
        return frequencies * (unscaled + (1 - unscaled) / self.factor)


@dataclasses.dataclass(frozen=True)
class LinearScaling(_Scaling):
    """A scaling for [`Rotary`][lj.nn.Rotary] that divides every frequency by `factor`.

    It is the `rope_type` `"linear"` of transformers.

    Attributes:
        factor: How many times longer the texts may be than those of the original training.
    """


@dataclasses.dataclass(frozen=True)
class DynamicScaling(_Scaling):
    """A scaling for [`Rotary`][lj.nn.Rotary] that raises the base for long texts ("dynamic NTK").

    It is the `rope_type` `"dynamic"` of transformers. Keys in a cache keep the rotation that they
    were given, so beyond `original_length`, `decode` differs from one pass over the whole text.

    Attributes:
        factor: How many times longer the texts may be than those of the original training.
        original_length: The length of the texts in the original training. Texts up to this length
            are not scaled.
    """

    original_length: int
    follows_length = True

    def scaled(
        self, frequencies: Frequencies, base: float, positions: Array
    ) -> Frequencies | Array:
        length = positions.max(-1, keepdims=True, initial=0) + 1
        growth = 1 + self.factor * jnp.maximum(length / self.original_length - 1, 0)
        powers = -jnp.linspace(0, 1, len(frequencies), dtype=growth.dtype)
        return (frequencies[None] * growth.reshape(-1, 1) ** powers[None]).reshape(
            *growth.shape[:-1], len(frequencies)
        )


@dataclasses.dataclass(frozen=True)
class _Banded(_Scaling):
    """The base of the scalings that divide the low frequencies and keep the high frequencies."""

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
    """The scaling of Llama 3 for [`Rotary`][lj.nn.Rotary], which divides only the low frequencies.

    It is the `rope_type` `"llama3"` of transformers. A frequency is judged by the number of turns
    that it makes in `original_length` positions. Between `slow` and `fast` turns, the divided and
    the original frequency are blended linearly by that number.

    Attributes:
        factor: How many times longer the texts may be than those of the original training.
        original_length: The length of the texts in the original training.
        slow: A frequency with fewer turns than this is divided by `factor`.
        fast: A frequency with more turns than this is kept. It must be more than `slow`.
    """

    slow: float = 1.0
    fast: float = 4.0

    def scaled(
        self, frequencies: Frequencies, base: float, positions: Array
    ) -> Frequencies | Array:
        turns = frequencies * self.original_length / math.tau
        return self._blend(frequencies, (turns - self.slow) / (self.fast - self.slow))


@dataclasses.dataclass(frozen=True)
class YarnScaling(_Banded):
    """The YaRN scaling for [`Rotary`][lj.nn.Rotary], which divides only the low frequencies.

    It is the `rope_type` `"yarn"` of transformers. A frequency is judged by the number of turns
    that it makes in `original_length` positions. Between `slow` and `fast` turns, the divided and
    the original frequency are blended linearly by the index of the pair of features.

    Attributes:
        factor: How many times longer the texts may be than those of the original training.
        original_length: The length of the texts in the original training.
        slow: A frequency with fewer turns than this is divided by `factor`.
        fast: A frequency with more turns than this is kept. It must be more than `slow`.
        gain: The factor for the rotated features. The default is `1 + ln(factor) / 10`.
        truncate: Whether the two ends of the blend are rounded outwards to whole indices.
    """

    slow: float = 1.0
    fast: float = 32.0
    gain: float | None = None
    truncate: bool = True

    def scaled(
        self, frequencies: Frequencies, base: float, positions: Array
    ) -> Frequencies | Array:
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
    """A scaling for [`Rotary`][lj.nn.Rotary] that divides each frequency by a number of its own.

    It is the `rope_type` `"longrope"` of transformers. When a text grows past `original_length`,
    the keys in a layer's cache keep the rotation that they were given. The models of `lj.models`
    compute their keys again at that point.

    Attributes:
        factor: How many times longer the texts may be than those of the original training. It only
            sets the default of `gain`.
        original_length: The length of the texts in the original training.
        short: One divisor for each pair of features, for a text of up to `original_length` tokens.
        long: One divisor for each pair of features, for all the tokens of a longer text.
        gain: The factor for the rotated features. The default is
            `sqrt(1 + ln(factor) / ln(original_length))`.
    """

    original_length: int
    short: Sequence[float]
    long: Sequence[float]
    gain: float | None = None
    follows_length = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("short", "long"):  # As tuples, because the scaling must be hashable.
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))

    def scaled(
        self, frequencies: Frequencies, base: float, positions: Array
    ) -> Frequencies | Array:
        is_long = positions.max(-1, keepdims=True, initial=0) >= self.original_length
        return jnp.where(is_long, frequencies / self.long, frequencies / self.short)

    def amplitude(self) -> float:
        growth = math.log(max(self.factor, 1)) / math.log(max(self.original_length, 2))
        return self.gain or math.sqrt(1 + growth)


class Rotary(Module):
    """Rotary position embedding (RoPE), which rotates pairs of features by their token's position.

    Pair `i` is rotated by the angle `position * base ** (-2 * i / dim)`. Angles are computed in
    float32 or wider. The layer has no parameters, and is usually passed as the `rotary` of a
    [`MultiHeadAttention`][lj.nn.MultiHeadAttention].

    Args:
        dim: How many leading features of each head are rotated, an even number. By default all are.
        base: The base of the frequencies, which must be more than 1.
        scaling: A `LinearScaling`, `DynamicScaling`, `Llama3Scaling`, `YarnScaling` or
            `LongRopeScaling`, for texts that are longer than those of the original training.
        interleaved: Whether pair `i` is the features `2 * i` and `2 * i + 1`. By default it is the
            features `i` and `i + dim / 2`.

    Examples:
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
        """Counts the features that are rotated in each head. Attention layers call this as a check.

        Args:
            width: The number of features of a head.

        Returns:
            `dim`, or `width` if `dim` is None.

        Raises:
            ShapeError: If that number is odd or more than `width`, or if a LongRopeScaling does not
                have one divisor for each pair.
        """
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
        """Rotates queries or keys.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Queries or keys of shape `(..., time, heads, width)`.
            positions: The position of each token, as integers or float32, of shape `(..., time)` or
                `(time,)`. The default counts from 0.
            segments: For packed rows, integers of shape `(..., time)` that number the texts of each
                row. The default positions then start again for each text, and a scaling that
                depends on the length uses each text's own.

        Returns:
            An array of the shape of `x`.

        Raises:
            ShapeError: If `x`, `positions` or `segments` has the wrong shape.
            TypeError: If `positions` are in half precision, which cannot count far enough.
        """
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
    unscaled, amplitude = base ** (-np.arange(0, dim, 2) / dim), 1.0
    frequencies: Frequencies | Array = unscaled
    # A scaling may depend on the largest position in a text. Take that maximum over the whole row
    # or, if rows are packed, over each token's own text.
    texts = positions
    if segments is not None:
        texts = largest_in_texts(jnp.broadcast_to(positions, segments.shape), segments)[..., None]
    if scaling is not None:
        frequencies, amplitude = scaling.scaled(unscaled, base, texts), scaling.amplitude()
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
    """Makes XLA compute the sines and cosines once, by stacking them behind a barrier.

    On a CPU, it would otherwise compute each of them again for every head.
    """
    return jnp.unstack(lax.optimization_barrier(jnp.stack(tables)))
