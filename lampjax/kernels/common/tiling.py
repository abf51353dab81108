"""Decides how attention's scores (B, H, T, S) are cut into tiles.

The examples and heads are cut into *blocks*, and the queries into *strips*. A strip is a loop over
tiles of one shape. A tile is one block, a run of queries, and all the keys that those queries may
see. In packed rows, that range of keys is known only when the program runs.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.sharding import mesh_of
from lampjax.kernels.reference.attention import (
    Operands,
    Options,
    has_place_for_each_row,
    text_spans,
)

#: Causal attention uses this many strips, to skip masked keys. Each strip is compiled separately.
_STRIPS = 4
_LEAST_ROWS, _MOST_ROWS = 64, 1024
#: How many tile widths are compiled for packed rows. Each tile uses the narrowest width that covers
#: its keys.
_WIDTHS = 4


class Strip(NamedTuple):
    """`tiles` consecutive tiles from query `first` on, each of `rows` queries by `keys` keys."""

    first: int
    tiles: int
    rows: int
    keys: int

    def first_rows(self) -> Array:
        return self.first + self.rows * jnp.arange(self.tiles)


class KeyRanges(NamedTuple):
    """The range of keys that each query of a packed row may see."""

    #: For each query, the index of its first key and the index after its last key, (B, 1, T, 1).
    first: Array
    end: Array
    #: The numbers of keys that a tile may have, in rising order. The last is always enough.
    widths: tuple[int, ...]


class Tiling(NamedTuple):
    """The blocks and strips of one call."""

    #: How many blocks there are along the batch, and along the heads.
    blocks: tuple[int, int]
    strips: tuple[Strip, ...]
    #: Whether a tile's keys start where its first query's window does, and not at 0.
    slides: bool
    #: Set only for packed rows. These ranges then decide each tile's keys, in place of
    #: `Strip.keys`.
    key_ranges: KeyRanges | None = None

    def split(self, x: Array) -> Array:
        """x (B, heads, time, width) as (blocks, examples, heads, time, width)."""
        return x.reshape(math.prod(self.blocks), len(x) // self.blocks[0], -1, *x.shape[2:])

    def joined(self, x: Array) -> Array:
        """The reverse of `split`."""
        return x.reshape(self.blocks[0] * x.shape[1], -1, *x.shape[3:])


def tiling_of(options: Options, x: Operands, scores: int) -> Tiling:
    """Cuts a call into tiles that each hold about `scores` scores."""
    (batch, heads, queries, _), (_, groups, keys, _) = x.q.shape, x.k.shape
    # A loop over a batch that is split over devices would give each device all of the work.
    on_mesh = mesh_of(x) is not None
    fewest_heads = batch * heads if on_mesh else heads // groups
    reach = options.window if options.causal and options.window else keys
    slides = reach + _LEAST_ROWS <= keys // 2 and not has_place_for_each_row(x)
    most_rows = min(max(scores // ((2 * reach if slides else keys) * fewest_heads), 16), _MOST_ROWS)
    # In a packed row, a tile with fewer queries spans fewer keys. But a GPU's tiles need enough
    # queries to keep the GPU busy.
    packed_rows = min(most_rows, math.isqrt(scores) // 8, _MOST_ROWS // 2)
    if x.segments is not None and not on_mesh and min(reach, keys) > 2 * packed_rows:
        return _packed_tiling(options, x, scores, packed_rows)
    if slides:
        rows = min(most_rows, max(reach // 2, _LEAST_ROWS))
        strips = [Strip(*run, run[2] + reach - 1) for run in _runs(queries, rows, 1)]
    elif options.causal and x.position is None:
        rows = min(most_rows, max(math.ceil(queries / _STRIPS), _LEAST_ROWS))
        strips = [
            Strip(first, tiles, rows, min(max(options.first + first + tiles * rows, 1), keys))
            for first, tiles, rows in _runs(queries, rows, _STRIPS)
        ]
    else:
        strips = [Strip(*run, keys) for run in _runs(queries, most_rows, 1)]
    if on_mesh:
        return Tiling((1, 1), tuple(strips), slides)
    most_groups = max(scores // (queries * strips[-1].keys * fewest_heads), 1)
    blocks = _fewest_parts(batch, most_groups // groups), _fewest_parts(groups, most_groups)
    return Tiling(blocks, tuple(strips), slides)


def _packed_tiling(options: Options, x: Operands, scores: int, rows: int) -> Tiling:
    """Tiles of one example each, whose keys span only the texts that their queries are in."""
    assert x.segments is not None
    (batch, heads, length, _), groups = x.q.shape, x.k.shape[1]
    (first, end), places = text_spans(x.segments), jnp.arange(length)[None, None, None]
    end = jnp.minimum(end, places + 1) if options.causal else end
    first = jnp.maximum(first, places + 1 - options.window) if options.window else first
    first, end = jnp.where(x.segments != 0, first, length), jnp.where(x.segments != 0, end, 0)
    widest = min(length, rows + options.window) if options.causal and options.window else length
    steps = (2 * (widest / (2 * rows)) ** (i / (_WIDTHS - 1)) for i in range(_WIDTHS - 1))
    widths = sorted({*(min(rows * round(step), widest) for step in steps), widest})
    strips = tuple(Strip(*run, widest) for run in _runs(length, rows, 1))
    blocks = batch, _fewest_parts(groups, scores // (rows * widest * heads // groups))
    return Tiling(blocks, strips, False, KeyRanges(first.mT, end.mT, tuple(widths)))


def _runs(queries: int, rows: int, steps: int) -> Iterator[tuple[int, int, int]]:
    """Yields (first query, tiles, rows per tile) for up to `steps` strips and any leftover rows."""
    rows = min(rows, queries)
    tiles, rest = divmod(queries, rows)
    per_strip = math.ceil(tiles / steps)
    for tile in range(0, tiles, per_strip):
        yield tile * rows, min(per_strip, tiles - tile), rows
    if rest:
        yield queries - rest, 1, rest


def _fewest_parts(length: int, most: int) -> int:
    """The smallest number of equal parts of `length` in which no part is larger than `most`."""
    return next(n for n in range(1, length + 1) if length % n == 0 and length // n <= max(most, 1))


class Box(NamedTuple):
    """A slice of an array. An axis of length 1 is taken whole, to be broadcast."""

    corner: tuple[Array | int, ...]
    shape: tuple[int, ...]

    def _within(self, x: Array) -> "Box":
        corner = [at if n > 1 else 0 for at, n in zip(self.corner, x.shape, strict=True)]
        return Box(tuple(map(jnp.int32, corner)), tuple(map(min, self.shape, x.shape)))

    def of(self, x: Array) -> Array:
        return lax.dynamic_slice(x, *self._within(x), allow_negative_indices=False)

    def added_to(self, x: Array, part: Array) -> Array:
        """`x` with `part` added here, summed over the axes along which `x` is broadcast."""
        part = part.sum([axis for axis, n in enumerate(x.shape) if n == 1], keepdims=True)
        corner = self._within(x).corner
        return lax.dynamic_update_slice(x, self.of(x) + part, corner, allow_negative_indices=False)
