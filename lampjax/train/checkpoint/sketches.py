"""Sketches: a few numbers that tell other data from the same data, rounded differently.

A sketch is a sum of the elements with fixed random weights, and a bound on how far rounding moves
that. A checksum would change with the last bit of one element, which other cores may compute.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from lampjax.core.convert import is_half
from lampjax.train.loop.chunks import Array, Chunk

_ROW, _BLOCK = 2**10, 2**22
#: Four for fields of floats and four for those of integers; one for how the fields pair up,
#: and one for the number of rows.
_SLOTS, _JOINT, _ROWS = 10, 8, 9


def _weights(start: int, count: int, salt: int) -> Array:
    """Numbers from 1 to 2 of either sign, the same under every version of NumPy."""
    x = (np.arange(start, start + count, dtype=np.uint64) * 8 + salt + 1) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for _ in range(2):
        x = (x ^ (x >> 31)) * np.uint64(0xBF58476D1CE4E5B9)
    return (1 + (x >> 12) / 2.0**52) * np.where(x >> 11 & 1, 1, -1)


def _tolerance(dtype: np.dtype[Any]) -> float:
    return 1e-11 if dtype.kind in "biu" else 2e-3 if is_half(dtype) else 1e-5


def _projected(x: Array) -> Array:
    """The weighted sums over the last axis."""
    x = np.concatenate([x.real, x.imag], -1) if x.dtype.kind == "c" else x
    x = x.astype(np.float32) if x.dtype.kind == "V" else x
    weights = _weights(0, x.shape[-1], 0)
    if not np.isfinite(sums := np.einsum("...k,k->...", x, weights)).all():
        sums = np.einsum(
            "...k,k->...", np.nan_to_num(x, nan=0.37, posinf=1.7, neginf=-1.3), weights
        )
    return sums


class ArraySketch(NamedTuple):
    type: str
    total: float
    bound: float

    @staticmethod
    @np.errstate(all="ignore")
    def of(x: Array) -> "ArraySketch":
        total = squares = 0.0
        rows, done = np.atleast_1d(x), 0
        step = max(1, _BLOCK // max(1, math.prod(rows.shape[1:])))
        for start in range(0, len(rows), step):  # A mapped file may be larger than memory.
            flat = rows[start : start + step].ravel()
            whole = len(flat) // _ROW * _ROW
            sums = np.append(
                _projected(flat[:whole].reshape(-1, _ROW)), _projected(flat[whole:, None])
            )
            total += sums @ _weights(done, len(sums), 1)
            squares, done = squares + sums @ sums, done + len(sums)
        return ArraySketch(
            f"{jnp.dtype(x.dtype).name}{x.shape}",
            float(total),
            _tolerance(x.dtype) * math.sqrt(squares),
        )


def same_array(a: Sequence[Any], b: Sequence[Any], slack: float = 1) -> bool:
    """For two ArraySketches, as they are or from JSON. `slack` widens the bound for floats."""
    slack = 1 if "int" in a[0] or "bool" in a[0] else slack
    return a[0] == b[0] and not abs(a[1] - b[1]) > slack * max(a[2], b[2])


def same_arrays(a: Sequence[Any], b: Sequence[Any], slack: float = 1) -> bool:
    return len(a) == len(b) and all(same_array(x, y, slack) for x, y in zip(a, b, strict=True))


@np.errstate(all="ignore")
def sketches_of(chunk: Chunk) -> Array:
    """(batches, slots, 3): sums that do and do not depend on the rows' order, and a bound²."""
    sketches = np.zeros((chunk.stop, _SLOTS, 3))

    def add(slot: int, rows: Array, tolerance: float, salt: int) -> None:
        ordered = rows @ _weights(salt << 32, rows.shape[1], 1)
        sketches[:, slot] += np.stack([ordered, rows.sum(1), ((tolerance * rows) ** 2).sum(1)], 1)

    joint, loosest = np.ones((chunk.stop, 1)), 1e-11
    for i, buffer in enumerate(chunk.buffers):
        shape = buffer.shape[1:] or (1,)
        rows = _projected(buffer[: chunk.stop].reshape(chunk.stop, shape[0], math.prod(shape[1:])))
        tolerance = _tolerance(buffer.dtype)
        add(i % 4 + 4 * (buffer.dtype.kind in "biu"), rows, tolerance, i)
        if i == 0 or rows.shape == joint.shape:
            joint, loosest = joint * rows, max(loosest, tolerance)
    add(_JOINT, joint, loosest * len(chunk.buffers), 0)
    add(_ROWS, np.ones_like(joint), 1e-11, 0)
    return sketches


@dataclasses.dataclass(frozen=True, eq=False)
class Sketch:
    """That of a sequence of batches."""

    batches: int = 0
    sums: Array = dataclasses.field(default_factory=lambda: np.zeros((_SLOTS, 3)))

    @np.errstate(all="ignore")
    def plus(self, chunk: Chunk) -> "Sketch":
        sketches = sketches_of(chunk) if chunk.sketches is None else chunk.sketches
        new = sketches[chunk.start : chunk.stop].copy()
        new[:, :, 0] *= _weights(self.batches, len(new), 2)[:, None]
        return Sketch(self.batches + len(new), self.sums + new.sum(0))

    @np.errstate(all="ignore")
    def _same(self, other: "Sketch", column: int) -> bool:
        gaps = np.abs(self.sums[:, column] - other.sums[:, column])
        bounds = 2 * np.sqrt(np.maximum(self.sums[:, 2], other.sums[:, 2]))
        return self.batches == other.batches and not (gaps > bounds).any()

    def same_order(self, other: "Sketch") -> bool:
        return self._same(other, 0)

    def same_rows(self, other: "Sketch") -> bool:
        """Whether both have the same examples, in any order."""
        return self._same(other, 1)


def first_batch(chunk: Chunk) -> Sketch:
    return Sketch().plus(chunk.split(1)[0])
