"""Attention that reads nothing from a hidden key or value.

A weight of zero is not enough for that, since zero times NaN is NaN. So products see zeros in
place of non-finite numbers, and a NaN reaches the scores of the queries that may see it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.kernels.reference.capping import capped
from lampjax.kernels.reference.dropout import Draws


class Options(NamedTuple):
    scale: float
    #: A query sees no key after its own place.
    causal: bool = False
    #: It sees none that is this many places back, or more.
    window: int | None = None
    #: The place of the first query among the keys, to which `Operands.position` is added.
    first: int = 0
    #: The hidden values are known to be finite, as the empty slots of a cache are.
    hides_zeros: bool = False
    #: The mask is (B, 1, 1, S), and known to hide only keys that come after all the others.
    padded_at_end: bool = False
    #: Each row of the segments is known to have at most this many texts and stretches of padding.
    most_texts: int | None = None
    #: The soft cap on the scaled products, to which the bias is then added.
    cap: float | None = None


class Operands(NamedTuple):
    #: (B, H, T, D), (B, G, S, D) and (B, G, S, E), of one dtype. The result is (B, H, T, E).
    q: Array
    k: Array
    v: Array
    #: These have rank 4, and broadcast to (B, H, T, S). Dropout does not scale what it keeps.
    bias: Array | None = None
    mask: Array | None = None
    dropout: Draws | None = None
    #: For a cache: one number, or (B, 1, 1, 1) with one for each row.
    position: Array | None = None
    #: (B, 1, 1, S), where T equals S. A query sees only the keys that have its number, and these
    #: are side by side. The number 0 is padding, which sees nothing.
    segments: Array | None = None


def attend(options: Options, x: Operands) -> Array:
    q, k, v = x[:3]
    allowed = allowed_pairs(options, x)
    v, spoiled = split_values(v, may_hide_nan(options, x))
    terms, _, total = softmax_terms(scores_of(q, k, options, spoiled, x.bias, allowed))
    # The second mask keeps a huge hidden value, whose product may overflow, out of the gradient.
    weights = jnp.where(allowed, terms / total, 0)
    if x.dropout is not None:
        weights *= x.dropout.kept(jnp.arange(k.shape[2]))
    return weighted_sums(weights, v).astype(v.dtype)


def first_place(options: Options, x: Operands) -> Array | int:
    return options.first if x.position is None else options.first + x.position


def has_place_for_each_row(x: Operands) -> bool:
    return x.position is not None and x.position.ndim > 0


def may_hide_nan(options: Options, x: Operands) -> bool:
    hides = options.causal or options.window is not None or x.mask is not None
    return (hides or x.segments is not None) and not options.hides_zeros


def allowed_pairs(options: Options, x: Operands) -> Array:
    """Which keys each query may see. It broadcasts to (B, H, T, S)."""
    place, keys = first_place(options, x), jnp.arange(x.k.shape[2])
    allowed = allowed_keys(options, x.mask, place, x.q.shape[2], keys)
    return allowed if x.segments is None else allowed & same_text(x.segments.mT, x.segments)


def allowed_keys(
    options: Options, mask: Array | None, place: Array | int, count: int, keys: Array
) -> Array:
    """Which `keys`, given by place, `count` queries from `place` on may see. It has rank 4."""
    allowed = jnp.ones((1, 1, 1, 1), bool) if mask is None else mask
    queries, keys = place + jnp.arange(count)[None, None, :, None], keys[None, None, None]
    if options.causal:
        allowed &= keys <= queries
    if options.window is not None:
        allowed &= keys > queries - options.window
    return allowed


def same_text(of_queries: Array, of_keys: Array) -> Array:
    """Whether queries and keys with those numbers, which broadcast, belong to one text."""
    return (of_queries == of_keys) & (of_queries != 0)


def text_starts(segments: Array) -> Array:
    """Whether each token of `segments` (..., time) begins a text, or a stretch of padding."""
    changes = segments[..., 1:] != segments[..., :-1]
    return jnp.concatenate([jnp.ones_like(segments[..., :1], bool), changes], -1)


def text_spans(segments: Array) -> tuple[Array, Array]:
    """For each token, the place where its text starts, and the place after its last token."""
    axis, length = segments.ndim - 1, segments.shape[-1]
    places, starts = lax.broadcasted_iota(jnp.int32, segments.shape, axis), text_starts(segments)
    ends = jnp.where(jnp.roll(starts, -1, axis), places + 1, length)
    return lax.cummax(jnp.where(starts, places, 0), axis), lax.cummin(ends, axis, reverse=True)


def finite(x: Array) -> Array:
    """`x` with zeros for its NaNs and infinities."""
    return jnp.where(jnp.isfinite(x), x, 0)


def split_values(v: Array, some_hidden: bool) -> tuple[Array, Array | None]:
    """v (B, G, S, E) made finite, and (B, G, 1, S) with NaN for those that were not, else 0."""
    if not some_hidden:
        return v, None
    return finite(v), (lax.stop_gradient(v).astype(_wide(v)) * 0).sum(-1)[:, :, None]


def scores_of(
    q: Array, k: Array, options: Options, spoiled: Array | None, bias: Array | None, allowed: Array
) -> Array:
    """(B, H, T, S) in float32 or better, with -inf for what is hidden."""
    scores = _products(by_group(q, k), k) * options.scale
    if options.cap is not None:  # The slope of tanh at a hidden NaN would reach the gradients.
        seen = jnp.where(allowed, scores.reshape(*q.shape[:3], k.shape[2]), 0)
        scores = capped(seen, options.cap).reshape(scores.shape)
    scores = (scores if spoiled is None else scores + spoiled).reshape(*q.shape[:3], k.shape[2])
    scores = scores if bias is None else scores + bias.astype(scores.dtype)
    return jnp.where(allowed, scores, -jnp.inf)


def softmax_terms(scores: Array) -> tuple[Array, Array, Array]:
    """exp(scores - top), top, and the sum of the first: 1 for a query that sees no key."""
    lowest = jnp.finfo(scores.dtype).min
    top = jnp.maximum(lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf), lowest)
    terms = jnp.exp(scores - top)
    total = terms.sum(-1, keepdims=True)
    return terms, top, jnp.where(total == 0, 1, total)


def backward_by_reference(
    options: Options, arrays: tuple[Operands], saved: None, g: Array
) -> tuple[Operands]:
    """The backward pass of an entry that is made for inference."""
    return jax.vjp(functools.partial(attend, options), *arrays)[1](g)


def weighted_sums(weights: Array, v: Array) -> Array:
    """weights (B, H, T, S) times v (B, G, S, E), in v's precision and accumulated in float32."""
    sums = jnp.matmul(by_group(weights, v).astype(v.dtype), v, preferred_element_type=_wide(v))
    return sums.reshape(*weights.shape[:3], v.shape[3])


def by_group(x: Array, k: Array) -> Array:
    """x (B, H, T, ...) as (B, G, H / G * T, ...), so that the G heads of k need no repeating."""
    batch, heads, rows, width = x.shape
    return x.reshape(batch, k.shape[1], heads // k.shape[1] * rows, width)


def dot_products(a: Array, b: Array) -> Array:
    """Of each row of `a` with each row of `b`."""
    return jnp.einsum("...td,...sd->...ts", a, b, preferred_element_type=_wide(a))


def _wide(x: Array) -> jnp.dtype:
    return jnp.promote_types(x.dtype, jnp.float32)


_products = jax.custom_jvp(dot_products)
_products.defjvps(
    lambda tangent, _, q, k: dot_products(tangent, finite(k)),
    lambda tangent, _, q, k: dot_products(finite(q), tangent),
)
