"""Attention in which a masked key or value cannot affect the result, even if it is NaN.

A weight of zero is not enough for that, since zero times NaN is NaN. So non-finite values become
zeros before the products, and a NaN is added to the scores of the queries that may see them.

In shapes, B is the batch, H the query heads, G the key heads, T the queries and S the keys. D is
the width of a key, and E the width of a value.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.kernels.reference.capping import capped
from lampjax.kernels.reference.dropout import AttentionDropout


class Options(NamedTuple):
    scale: float
    #: Whether a query is barred from the keys after its own position.
    causal: bool = False
    #: A query sees no key that is this many positions back, or more.
    window: int | None = None
    #: The position of the first query among the keys, to which `Operands.position` is added.
    first: int = 0
    #: Whether the masked values are known to be finite, as the empty slots of a cache are.
    hides_zeros: bool = False
    #: Whether the mask is (B, 1, 1, S), and is known to mask only the last keys of each row.
    padded_at_end: bool = False
    #: An upper bound on the number of texts and runs of padding in each row of the segments.
    most_texts: int | None = None
    #: The soft cap on the scaled query-key products. The bias is added after the cap.
    cap: float | None = None


class Operands(NamedTuple):
    #: (B, H, T, D), (B, G, S, D) and (B, G, S, E), of one dtype. The result is (B, H, T, E).
    q: Array
    k: Array
    v: Array
    #: The bias, the mask and the dropout mask have rank 4, and broadcast to (B, H, T, S). Dropout
    #: here does not rescale the weights that it keeps.
    bias: Array | None = None
    mask: Array | None = None
    dropout: AttentionDropout | None = None
    #: How many tokens a cache held before this call: a scalar, or (B, 1, 1, 1) for each row.
    position: Array | None = None
    #: For packed rows, the number of each token's text, (B, 1, 1, S). T must equal S. A query sees
    #: only the keys of its own text, which are contiguous. The number 0 is padding, which sees
    #: nothing.
    segments: Array | None = None


def attend(options: Options, x: Operands) -> Array:
    q, k, v = x[:3]
    allowed = allowed_pairs(options, x)
    v, nan_terms = split_values(v, may_hide_nan(options, x))
    terms, _, total = softmax_terms(scores_of(q, k, options, nan_terms, x.bias, allowed))
    # Mask again after the softmax. A huge masked value may overflow in the backward pass's product,
    # and this keeps the overflow out of the gradient.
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
    """A mask of rank 4: which `keys` each of `count` queries may see.

    `keys` holds the keys' positions, and `place` is the position of the first query.
    """
    allowed = jnp.ones((1, 1, 1, 1), bool) if mask is None else mask
    queries, keys = place + jnp.arange(count)[None, None, :, None], keys[None, None, None]
    if options.causal:
        allowed &= keys <= queries
    if options.window is not None:
        allowed &= keys > queries - options.window
    return allowed


def same_text(of_queries: Array, of_keys: Array) -> Array:
    """Whether queries and keys belong to the same text, given their segment numbers."""
    return (of_queries == of_keys) & (of_queries != 0)


def text_starts(segments: Array) -> Array:
    """Whether each token of `segments` (..., time) begins a text, or a stretch of padding."""
    changes = segments[..., 1:] != segments[..., :-1]
    return jnp.concatenate([jnp.ones_like(segments[..., :1], bool), changes], -1)


def text_spans(segments: Array) -> tuple[Array, Array]:
    """For each token, the index at which its text starts, and the index after its text ends."""
    axis, length = segments.ndim - 1, segments.shape[-1]
    places, starts = lax.broadcasted_iota(jnp.int32, segments.shape, axis), text_starts(segments)
    ends = jnp.where(jnp.roll(starts, -1, axis), places + 1, length)
    return lax.cummax(jnp.where(starts, places, 0), axis), lax.cummin(ends, axis, reverse=True)


def finite(x: Array) -> Array:
    """`x` with zeros for its NaNs and infinities."""
    return jnp.where(jnp.isfinite(x), x, 0)


def split_values(v: Array, some_hidden: bool) -> tuple[Array, Array | None]:
    """Returns v (B, G, S, E) with zeros for non-finite numbers, and a term to add to the scores.

    The term is (B, G, 1, S). It is NaN for each value that was not finite, and 0 for the others.
    """
    if not some_hidden:
        return v, None
    return finite(v), (lax.stop_gradient(v).astype(_wide(v)) * 0).sum(-1)[:, :, None]


def scores_of(
    q: Array,
    k: Array,
    options: Options,
    nan_terms: Array | None,
    bias: Array | None,
    allowed: Array,
) -> Array:
    """The scores (B, H, T, S), in float32 or better, with -inf where a key is masked."""
    scores = _products(by_group(q, k), k) * options.scale
    if options.cap is not None:  # The slope of tanh at a hidden NaN would reach the gradients.
        seen = jnp.where(allowed, scores.reshape(*q.shape[:3], k.shape[2]), 0)
        scores = capped(seen, options.cap).reshape(scores.shape)
    scores = (scores if nan_terms is None else scores + nan_terms).reshape(*q.shape[:3], k.shape[2])
    scores = scores if bias is None else scores + bias.astype(scores.dtype)
    return jnp.where(allowed, scores, -jnp.inf)


def softmax_terms(scores: Array) -> tuple[Array, Array, Array]:
    """Returns `exp(scores - top)`, each row's maximum `top`, and each row's sum of exponentials.

    The sum is set to 1 for a query that sees no key.
    """
    lowest = jnp.finfo(scores.dtype).min
    top = jnp.maximum(lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf), lowest)
    terms = jnp.exp(scores - top)
    total = terms.sum(-1, keepdims=True)
    return terms, top, jnp.where(total == 0, 1, total)


def backward_by_reference(
    options: Options, arrays: tuple[Operands], saved: None, g: Array
) -> tuple[Operands]:
    """The reference's backward pass, for implementations that have only a forward pass."""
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
    """The dot product of each row of `a` with each row of `b`."""
    return jnp.einsum("...td,...sd->...ts", a, b, preferred_element_type=_wide(a))


def _wide(x: Array) -> jnp.dtype:
    return jnp.promote_types(x.dtype, jnp.float32)


_products = jax.custom_jvp(dot_products)
_products.defjvps(
    lambda tangent, _, q, k: dot_products(tangent, finite(k)),
    lambda tangent, _, q, k: dot_products(finite(q), tangent),
)
