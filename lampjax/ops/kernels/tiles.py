"""Attention a tile at a time, so that scores stay in cache and long sequences need little memory.

A tile is some heads, some queries and all the keys that those may see. The backward pass computes
a long tile's weights again rather than keep them.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.ops.kernels.backward import with_backward
from lampjax.ops.kernels.choice import on_several_devices
from lampjax.ops.kernels.products import inner_over_rows
from lampjax.ops.kernels.scores import allowed_keys, finite, softmax_terms, split_values

#: The most keys whose weights are kept for the backward pass.
_KEPT_KEYS = 256
#: Causal attention skips hidden keys in this many steps. Each step is compiled separately.
_STRIPS = 4
_LEAST_ROWS = 64


class _Strip(NamedTuple):
    """`tiles` runs of `rows` queries each, from query `first` on, against the first `keys`."""

    first: int
    tiles: int
    rows: int
    keys: int


class _Plan(NamedTuple):
    batch: int
    heads: int
    heads_per_tile: int
    strips: tuple[_Strip, ...]
    causal: bool


def attend_in_tiles(
    q: Array, k: Array, v: Array, mask: Array | None, causal: bool, tile: int
) -> Array:
    """Attention on (B, H, time, features), with about `tile` scores at a time. q is scaled."""
    batch, heads, queries, _ = q.shape
    keys, lanes = k.shape[2], batch * heads
    # A loop over a batch that is split over devices would give each device all of the work.
    fewest = lanes if on_several_devices(q, k, v) else 1
    strips = tuple(_strips(queries, keys, causal, max(tile // (keys * fewest), 16)))
    most = min(max(tile // (queries * keys), fewest), lanes)
    per_tile = next(n for n in range(most, 0, -1) if lanes % n == 0)
    plan = _Plan(batch, heads, per_tile, strips, causal)
    inputs = tuple(x.reshape(-1, per_tile, *x.shape[2:]) for x in (q, k, v))
    forward, backward = functools.partial(_forward, plan), functools.partial(_backward, plan)
    return with_backward(forward, backward, inputs, mask).reshape(batch, heads, queries, -1)


def _strips(queries: int, keys: int, causal: bool, most_rows: int) -> Iterator[_Strip]:
    steps = _STRIPS if causal else 1
    rows = min(queries, most_rows, max(math.ceil(queries / steps), _LEAST_ROWS))
    tiles, rest = divmod(queries, rows)
    per_strip = math.ceil(tiles / steps)
    runs = [(i * rows, min(per_strip, tiles - i), rows) for i in range(0, tiles, per_strip)]
    for first, count, rows in runs + [(queries - rest, 1, rest)] * bool(rest):
        yield _Strip(first, count, rows, min(first + count * rows, keys) if causal else keys)


def _allowed(plan: _Plan, strip: _Strip, mask: Array | None, group: Array, row: Array) -> Any:
    """Which keys the tile's queries may see, broadcasting to (heads, rows, keys)."""
    if mask is not None:
        lanes = group * plan.heads_per_tile + jnp.arange(plan.heads_per_tile)
        if mask.shape[2] > 1:
            mask = lax.dynamic_slice_in_dim(mask, row, strip.rows, 2)
        mask = mask[..., : strip.keys]
        if mask.shape[:2] == (1, 1):
            mask = mask[0]
        else:
            mask = mask[lanes // plan.heads % mask.shape[0], lanes % plan.heads % mask.shape[1]]
    return allowed_keys(mask, plan.causal, row + jnp.arange(strip.rows), strip.keys)


def _first_rows(strip: _Strip) -> Array:
    return strip.first + strip.rows * jnp.arange(strip.tiles)


def _rows(x: Array, row: Array, strip: _Strip) -> Array:
    return lax.dynamic_slice_in_dim(x, row, strip.rows, 1, allow_negative_indices=False)


def _joined(strips: list[Array]) -> Array:
    """(heads, queries, features) from each strip's (tiles, heads, rows, features)."""
    return jnp.concatenate([lax.collapse(x.swapaxes(0, 1), 1, 3) for x in strips], 1)


def _forward(plan: _Plan, inputs: tuple[Array, ...], mask: Array | None) -> tuple[Array, Any]:
    def of_heads(heads: tuple[Array, ...]) -> tuple[Array, list[Any]]:
        group, q, k, v = heads
        v, spoiled = split_values(v, hides=plan.causal or mask is not None)

        def of_tile(strip: _Strip, row: Array) -> tuple[Array, Any]:
            allowed, keys = _allowed(plan, strip, mask, group, row), slice(strip.keys)
            terms, top, total = softmax_terms(
                _rows(q, row, strip), k[:, keys], spoiled[..., keys], allowed
            )
            return terms @ v[:, keys] / total, (terms if k.shape[1] <= _KEPT_KEYS else top, total)

        done = [lax.map(functools.partial(of_tile, s), _first_rows(s)) for s in plan.strips]
        return _joined([output for output, _ in done]), [kept for _, kept in done]

    output, kept = lax.map(of_heads, (jnp.arange(len(inputs[0])), *inputs))
    return output, (inputs, mask, output, kept)


def _backward(plan: _Plan, saved: Any, cotangent: Array) -> Any:
    inputs, mask, output, kept = saved

    def of_heads(heads: Any) -> tuple[Array, ...]:
        group, q, k, v, output, cotangent, kept = heads
        expected = (output * cotangent).sum(-1, keepdims=True)

        def of_tile(strip: _Strip, sums: Any, tile: Any) -> tuple[Any, Array]:
            row, (terms, total) = tile
            allowed = _allowed(plan, strip, mask, group, row)
            queries, keys = _rows(q, row, strip), k[:, : strip.keys]
            if k.shape[1] > _KEPT_KEYS:
                terms = jnp.exp(jnp.where(allowed, queries @ keys.mT, -jnp.inf) - terms)
            g = _rows(cotangent, row, strip) / total
            gaps = g @ v[:, : strip.keys].mT - _rows(expected, row, strip) / total
            of_scores = jnp.where(allowed, terms * gaps, 0)
            shares = inner_over_rows(finite(queries), of_scores), inner_over_rows(g, terms)
            return jax.tree.map(jnp.add, sums, shares), of_scores @ finite(keys)

        # The keys' and values' gradients are held transposed, so that the large factor never is.
        sums, of_queries = tuple(jnp.zeros((len(x), x.shape[2], 0), x.dtype) for x in (k, v)), []
        for strip, tiles in zip(plan.strips, kept, strict=True):
            step = functools.partial(of_tile, strip)
            sums, part = lax.scan(step, _grown(sums, strip.keys), (_first_rows(strip), tiles))
            of_queries.append(part)
        return _joined(of_queries), *(x.mT for x in _grown(sums, k.shape[1]))

    return lax.map(of_heads, (jnp.arange(len(output)), *inputs, output, cotangent, kept))


def _grown(sums: tuple[Array, ...], keys: int) -> tuple[Array, ...]:
    return tuple(jnp.pad(x, ((0, 0), (0, 0), (0, keys - x.shape[2]))) for x in sums)
