"""Attention one tile at a time, so that memory grows linearly with the length.

The backward pass recomputes each tile's dropout mask and, unless there are few keys, its weights.
`tiling.py` decides how the tiles are cut.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import widened
from lampjax.core.types import PyTree
from lampjax.kernels.common.tiling import Box, Strip, Tiling, tiling_of
from lampjax.kernels.cpu.products import inner_over_rows
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.attention import (
    Operands,
    Options,
    allowed_keys,
    by_group,
    dot_products,
    finite,
    first_place,
    has_place_for_each_row,
    may_hide_nan,
    same_text,
    scores_of,
    softmax_terms,
    split_values,
    weighted_sums,
)
from lampjax.kernels.reference.capping import through_cap


class _Tile(NamedTuple):
    """Where one tile lies, with its part of the bias, the mask and the dropout mask.

    `rows` and `keys` are relative to the tile's block, and `scores` to the whole (B, H, T, S).
    """

    rows: Box
    keys: Box
    scores: Box
    bias: Array | None
    allowed: Array
    kept: Array | None

    def dropped(self, x: Array) -> Array:
        return x if self.kept is None else jnp.where(self.kept, x, 0)


def _on_tile(
    f: Callable[[_Tile], Any],
    options: Options,
    x: Operands,
    tiling: Tiling,
    strip: Strip,
    block: Array,
    row: Array,
) -> Any:
    """Calls `f` on the tile of this block and strip whose first query is `row`."""
    # Make `row` depend on the block. jax 0.10 hoists whatever does not depend on the block out of
    # the loop, and so would compute every tile's mask at once.
    row += 0 * block

    def from_key(column: Any, keys: int) -> Any:
        return f(_tile(options, x, tiling, strip._replace(keys=keys), block, row, column))

    length = x.k.shape[2]
    if tiling.key_ranges is not None:
        rows = Box((block // tiling.blocks[1], 0, row, 0), (1, 1, strip.rows, 1))
        first, end = rows.of(tiling.key_ranges.first).min(), rows.of(tiling.key_ranges.end).max()
        widths = tiling.key_ranges.widths
        branches = [functools.partial(from_key, jnp.minimum(first, length - n), n) for n in widths]
        return lax.switch((end - first > jnp.array(widths)).sum(), branches)
    if tiling.slides:
        end = first_place(options, x) + row + strip.rows
        return from_key(jnp.clip(end - strip.keys, 0, length - strip.keys), strip.keys)
    return from_key(0, strip.keys)


def _tile(
    options: Options,
    x: Operands,
    tiling: Tiling,
    strip: Strip,
    block: Array,
    row: Array,
    column: Any,
) -> _Tile:
    examples, heads = x.q.shape[0] // tiling.blocks[0], x.q.shape[1] // tiling.blocks[1]
    corner = block // tiling.blocks[1] * examples, block % tiling.blocks[1] * heads, row, column
    scores = Box(corner, (examples, heads, strip.rows, strip.keys))
    bias, mask, draws = jax.tree.map(scores.of, (x.bias, x.mask, x.dropout))
    place = first_place(options, x) + row
    place = scores.of(place) if has_place_for_each_row(x) else place
    keys, width = column + jnp.arange(strip.keys), max(x.k.shape[3], x.v.shape[3])
    allowed = allowed_keys(options, mask, place, strip.rows, keys)
    if x.segments is not None:
        allowed &= same_text(scores.of(x.segments.mT), scores.of(x.segments))
    return _Tile(
        Box((0, 0, row, 0), (examples, heads, strip.rows, width)),
        Box((0, 0, column, 0), (examples, heads, strip.keys, width)),
        scores,
        bias,
        allowed,
        None if draws is None else draws.kept(keys),
    )


def _joined(strips: list[Array]) -> Array:
    """Joins the strips into one array of shape (examples, heads, queries, width).

    Each strip has the shape (tiles, examples, heads, rows, width).
    """
    return jnp.concatenate([lax.collapse(jnp.moveaxis(x, 0, 2), 2, 4) for x in strips], 2)


@dataclasses.dataclass(frozen=True)
class TiledAttention:
    """Tiled attention, with the sizes that suit one platform."""

    #: How many scores a tile holds.
    scores: int
    #: A call with at most this many scores uses the reference, which at that size is as fast as
    #: tiling and needs no more memory.
    least: int
    #: Up to this many keys, the attention weights are saved for the backward pass.
    kept_keys: int
    #: Whether half precision is widened before the products.
    widens: bool

    def implementation(self, name: str, platform: str | None) -> Implementation:
        return Implementation(name, platform, self._forward, self._backward, self._supports)

    def _supports(self, options: Options, x: Operands) -> bool:
        # A single query needs no tiling, since its scores take no more memory than the keys do.
        return x.q.shape[2] > 1 and math.prod(x.q.shape[:3]) * x.k.shape[2] > self.least

    def _blocks(self, tiling: Tiling, *arrays: Array) -> tuple[Array, ...]:
        split = [tiling.split(widened(a) if self.widens else a) for a in arrays]
        return jnp.arange(len(split[0])), *split

    def _forward(self, options: Options, x: Operands) -> tuple[Array, PyTree]:
        tiling = tiling_of(options, x, self.scores)

        def of_block(arrays: tuple[Array, ...]) -> tuple[Array, list[Any]]:
            block, q, k, v = arrays
            v, nan_terms = split_values(v, may_hide_nan(options, x))

            def of_tile(tile: _Tile) -> tuple[Array, PyTree]:
                nans = None if nan_terms is None else tile.keys.of(nan_terms.mT).mT
                queries, keys = tile.rows.of(q), tile.keys.of(k)
                scores = scores_of(queries, keys, options, nans, tile.bias, tile.allowed)
                terms, top, total = softmax_terms(scores)
                output = weighted_sums(tile.dropped(terms), tile.keys.of(v)) / total
                return output.astype(v.dtype), (terms if self._keeps(x, tiling) else top, total)

            step = functools.partial(_on_tile, of_tile, options, x, tiling)
            done = [
                lax.map(functools.partial(step, s, block), s.first_rows()) for s in tiling.strips
            ]
            return _joined([output for output, _ in done]), [kept for _, kept in done]

        output, kept = lax.map(of_block, self._blocks(tiling, x.q, x.k, x.v))
        return tiling.joined(output).astype(x.q.dtype), (output, kept)

    def _keeps(self, x: Operands, tiling: Tiling) -> bool:
        return x.k.shape[2] <= self.kept_keys and tiling.key_ranges is None

    def _backward(
        self, options: Options, arrays: tuple[Operands], saved: PyTree, cotangent: Array
    ) -> tuple[Operands]:
        (x,), (output, kept) = arrays, saved
        tiling = tiling_of(options, x, self.scores)
        blocks = self._blocks(tiling, x.q, x.k, x.v, cotangent)
        keeps = self._keeps(x, tiling)
        if not keeps:  # Otherwise XLA may keep the forward pass's scores to use again.
            blocks, draws = lax.optimization_barrier((blocks, x.dropout))
            x = x._replace(dropout=draws)

        def of_block(of_bias: Array | None, arrays: PyTree) -> tuple[Array | None, Any]:
            block, q, k, v, cotangent, output, kept = arrays
            expected = (widened(output) * cotangent).sum(-1, keepdims=True)

            def step(strip: Strip, sums: Any, this: Any) -> tuple[Any, Array]:
                row, saved = this
                add = functools.partial(of_tile, sums, saved)
                return _on_tile(add, options, x, tiling, strip, block, row)

            def of_tile(sums: Any, saved: PyTree, tile: _Tile) -> tuple[Any, Array]:
                (of_k, of_v, of_bias), (terms, total) = sums, saved
                queries, keys = tile.rows.of(q), tile.keys.of(k)
                if not keeps:
                    scores = scores_of(queries, keys, options, None, tile.bias, tile.allowed)
                    terms = jnp.exp(scores - terms)
                g = by_group(tile.rows.of(cotangent) / total, k).astype(v.dtype)
                gaps = tile.dropped(dot_products(g, tile.keys.of(v)).reshape(terms.shape))
                gaps -= tile.rows.of(expected) / total
                of_biased = of_scores = jnp.where(tile.allowed, terms * gaps, 0)
                if options.cap is not None:
                    unbiased = scores_of(queries, keys, options, None, None, tile.allowed)
                    unbiased = jnp.where(tile.allowed, unbiased, 0)
                    of_scores = through_cap(of_biased, unbiased, options.cap)
                sums = (
                    _plus(of_k, tile, by_group(finite(queries), k), by_group(of_scores, k)),
                    _plus(of_v, tile, g, by_group(tile.dropped(terms), k)),
                    None if of_bias is None else tile.scores.added_to(of_bias, of_biased),
                )
                return sums, weighted_sums(of_scores, finite(keys))

            sums: Any = (*(jnp.zeros_like(a.mT[..., :0], expected.dtype) for a in (k, v)), of_bias)
            of_queries = []
            for strip, tiles in zip(tiling.strips, kept, strict=True):
                moves = tiling.slides or tiling.key_ranges is not None
                sums = (*_grown(sums[:2], k.shape[2] if moves else strip.keys), sums[2])
                each = strip.first_rows(), tiles
                sums, part = lax.scan(functools.partial(step, strip), sums, each)
                of_queries.append(part)
            of_k, of_v = (a.mT for a in _grown(sums[:2], k.shape[2]))
            return sums[2], (_joined(of_queries) * options.scale, of_k * options.scale, of_v)

        wide = widened(cotangent).dtype
        of_bias = None if x.bias is None else jnp.zeros_like(x.bias, wide)
        of_bias, grads = lax.scan(of_block, of_bias, (*blocks, output, kept))
        of_q, of_k, of_v = (tiling.joined(a.astype(x.q.dtype)) for a in grads)
        of_bias = jax.tree.map(lambda g, bias: g.astype(bias.dtype), of_bias, x.bias)
        return (x._replace(q=of_q, k=of_k, v=of_v, bias=of_bias),)


def _plus(total: Array, tile: _Tile, small: Array, large: Array) -> Array:
    """Adds a tile's share, `small.T @ large`, to the gradient of the keys or of the values.

    That gradient is held transposed, so that the large factor needs no transposing.
    """
    share = inner_over_rows(small, large.astype(small.dtype), total.dtype)
    if share.shape == total.shape:
        return total + share
    return Box((0, 0, 0, tile.scores.corner[3]), share.shape).added_to(total, share)


def _grown(sums: tuple[Array, ...], keys: int) -> list[Array]:
    """The transposed gradients, padded with zeros to this many keys."""
    return [jnp.pad(x, [(0, 0)] * 3 + [(0, keys - x.shape[3])]) for x in sums]


TILES_IN_CACHE = TiledAttention(2**20, 2**12, kept_keys=256, widens=True).implementation(
    "tiles in cache", "cpu"
)
TILES = TiledAttention(2**26, 2**18, kept_keys=0, widens=False).implementation("tiles", None)
