"""Scaled dot-product attention."""

import math
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
from jax import Array

from lampjax import kernels
from lampjax.core import context
from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import is_half, widened
from lampjax.core.errors import ShapeError
from lampjax.core.keys import check_key
from lampjax.core.op import Floats, Index, Mask, Reals, op
from lampjax.core.shapes import Shape
from lampjax.core.types import KeyArray
from lampjax.kernels.reference.attention import Operands, Options, text_starts
from lampjax.kernels.reference.dropout import AttentionDropout
from lampjax.kernels.reference.products import promoted
from lampjax.ops.checks import check_count, check_range, check_soft_cap, require
from lampjax.ops.packing import check_segments

Causal: TypeAlias = bool | Literal["start", "end"]

#: The maximum number of packed texts per row that an optimistic step assumes. The limit is small
#: because cuDNN reserves memory for each possible text, as if that text filled the row.
_MAX_TEXTS_PER_ROW = 30


@op(checks="segments")
def attention(
    q: Floats,
    k: Floats,
    v: Floats,
    *,
    mask: Mask | None = None,
    causal: Causal = False,
    segments: Index | None = None,
    bias: Reals | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    window: int | None = None,
    dropout: float = 0.0,
    key: KeyArray | None = None,
) -> Array:
    """Computes scaled dot-product attention, `softmax(q @ k.T * scale + bias) @ v`, per head.

    Nothing is read from a hidden key or value, not even a NaN, and a query that can see no key
    gives zeros. Memory grows linearly with the length, unless `mask` or `bias` has a value for
    every pair of a query and a key.

    Args:
        q: The queries, of shape `(batch, queries, heads, width)`. If the examples share them, or
            share the keys and values, that batch may be 1.
        k: The keys, of shape `(batch, keys, key_heads, width)`. `key_heads` must divide `heads`,
            and query head `h` reads key and value head `h // (heads // key_heads)`.
        v: The values, of shape `(batch, keys, key_heads, value_width)`.
        mask: Booleans that broadcast to `(batch, heads, queries, keys)`, true where a query may
            attend to a key. For a padding mask of shape `(batch, keys)`, pass
            `mask[:, None, None, :]`.
        causal: Whether to hide the keys after each query. True needs as many queries as keys. For
            other lengths, `"start"` aligns the first query with the first key, and `"end"` aligns
            the last with the last, as a cache needs.
        segments: For rows that hold several texts, integers of shape `(batch, time)` that number
            each row's texts from 1, with 0 for padding. A query sees only its own text. The keys of
            other texts are skipped, so the work depends on the texts' lengths.
        bias: Numbers to add to the scores, which broadcast to `(batch, heads, queries, keys)`. They
            get a gradient.
        scale: The factor for the products of queries and keys. None means `1 / sqrt(width)`.
        soft_cap: With a number `c`, each scaled product `s` becomes `c * tanh(s / c)` before the
            bias is added.
        window: With a number `n`, keys more than `n - 1` positions before a query are hidden.
        dropout: The probability of dropping each attention weight.
        key: The random key for dropout. It is needed unless `dropout` is 0.

    Returns:
        The attended values, of shape `(batch, queries, heads, value_width)`.

    Raises:
        ShapeError: If the shapes do not fit together, or if the numbers of queries and keys differ
            with `causal=True`, with `segments`, or with a `window` but no alignment.
        ValueError: If `segments` has a negative number, or uses one number for two separate parts
            of a row. Plain `jax.jit` cannot raise, and gives NaN instead.

    Examples:
        >>> q = k = np.zeros((1, 3, 1, 4))
        >>> v = np.array([1.0, 3.0, 8.0]).reshape(1, 3, 1, 1)
        >>> lj.attention(q, k, v, causal=True).numpy().ravel()
        array([1., 2., 4.], dtype=float32)
        >>> lj.attention(q[:, 2:], k, v, causal="end", window=2).item()
        5.5
        >>> lj.attention(q, k, v, causal=True, segments=[[1, 2, 2]]).numpy().ravel()
        array([1. , 3. , 5.5], dtype=float32)
    """
    q, k, v = _of_one_batch(q, k, v)
    x = _operands(q, k, v, mask, bias)
    if (causal or False) not in (False, True, "start", "end"):
        raise ValueError(f'causal is True, False, "start" or "end", but got {causal!r}.')
    queries, keys = q.shape[1], k.shape[1]
    if (causal or window is not None) and not isinstance(causal, str) and queries != keys:
        raise ShapeError(
            f"{'causal=True' if causal else 'a window'} needs as many queries as keys, but there "
            f'are {queries} and {keys}. Pass causal="end" if the queries are the last positions, '
            'as with a cache, or causal="start" if they are the first.'
        )
    if window is not None:
        window = min(check_count("window", window, 1), 2**30)
    if segments is not None:
        x = _with_segments(x, segments)
    first = keys - queries if causal == "end" else 0
    rules = {"causal": bool(causal), "window": window, "first": first}
    return _attend(x, scale, dropout, key, cap=check_soft_cap(soft_cap), **rules)


@op(name="attention")
def cached_attention(
    q: Floats,
    k: Floats,
    v: Floats,
    real: Mask | None,
    position: Index | None,
    *,
    mask: Mask | None = None,
    bias: Reals | None = None,
    window: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    dropout: float = 0.0,
    key: KeyArray | None = None,
) -> Array:
    """`attention` over a key-value cache, whose filled slots the mask `real` (B, 1, 1, S) marks.

    The values in the other slots must be finite. With a `position`, attention is causal, and the
    first query is at that slot. The position is one number, or one for each row. A `window` counts
    slots, including those of padding.
    """
    x = _operands(q, k, v, real if mask is None else mask if real is None else real & mask, bias)
    if position is None:
        return _attend(x, scale, dropout, key, cap=soft_cap, hides_zeros=mask is None)
    places = position[..., None] + jnp.arange(q.shape[1]).reshape((1,) * position.ndim + (-1,))
    _, fits = check_index(places, k.shape[1], "decode overflows its cache", "position")
    x = x._replace(position=position.reshape(-1, 1, 1, 1) if position.ndim else position)
    window = None if window is None or window >= k.shape[1] else window
    rules = {"window": window, "hides_zeros": mask is None and window is None and q.shape[1] == 1}
    y = _attend(x, scale, dropout, key, cap=soft_cap, causal=True, **rules)
    # If a write runs past the end of the cache, JAX shifts it back over earlier slots. Every query
    # of that row is then wrong, so the whole row is poisoned.
    return poison(y, fits.all(-1).reshape(-1, 1, 1, 1))


def over_scores(name: str, given: Shape, scores: Shape) -> Shape:
    """Checks that a mask or a bias broadcasts to the scores, and gives its shape at their rank."""
    shape = (1,) * (len(scores) - len(given)) + given
    fits = len(shape) == len(scores) and all(
        n in (1, m) for n, m in zip(shape, scores, strict=True)
    )
    if not fits:
        raise ShapeError(
            f"{name} must broadcast to (..., heads, queries, keys) = {scores} but has shape "
            f"{given}. Pass {name}[:, None, None, :] for (batch, keys), or {name}[:, None] for "
            "(batch, queries, keys)."
        )
    return shape


def _of_one_batch(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    """Repeats the queries, or the keys and values, if all the examples share them."""

    def repeated(x: Array, like: Array) -> Array:
        if x.shape[0] != 1 or like.shape[0] == 1:
            return x
        return jnp.broadcast_to(widened(x), (like.shape[0], *x.shape[1:])).astype(x.dtype)

    if not (q.ndim == k.ndim == v.ndim == 4 and k.shape[0] == v.shape[0]):
        return q, k, v
    return repeated(q, k), repeated(k, q), repeated(v, q)


def _operands(q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None) -> Operands:
    """Checks the shapes, and puts heads before time, as the kernels expect."""
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and q.shape[::3] == k.shape[::3]
        and k.shape[:3] == v.shape[:3]
        and 0 not in k.shape[2:]
    ):
        raise ShapeError("q must be (B, T, H, D), k (B, S, G, D) and v (B, S, G, E).")
    batch, queries, heads, _ = q.shape
    if heads % k.shape[2]:
        raise ShapeError(f"{heads} query heads do not divide among {k.shape[2]} key heads.")
    scores = (batch, heads, queries, k.shape[1])
    if mask is not None:
        mask = mask.reshape(over_scores("mask", mask.shape, scores))
    if bias is not None:
        if bias.dtype.kind in "bc":
            raise TypeError("bias is real numbers to add to the scores. Pass booleans as mask=.")
        bias = bias.reshape(over_scores("bias", bias.shape, scores)) * 1.0
    q, k, v = (x.swapaxes(1, 2) for x in promoted(q, k, v))
    return Operands(q, k, v, bias, mask)


def _with_segments(x: Operands, segments: Array) -> Operands:
    """Checks `segments` and adds it to the operands."""
    (batch, _, queries, _), keys = x.q.shape, x.k.shape[2]
    if queries != keys:
        raise ShapeError(
            f"segments needs as many queries as keys, but there are {queries} and {keys}. "
            "For two sequences, pass mask=(of_queries[:, :, None] == of_keys[:, None])[:, None]."
        )
    if segments.shape not in ((batch, keys), (1, keys), (keys,)):
        raise ShapeError(f"segments must have shape (batch, time) = {(batch, keys)}.")
    segments = jnp.broadcast_to(segments, (batch, keys))[:, None, None]
    is_valid = check_segments(segments, "attention")[..., None]
    return x._replace(v=poison(x.v, is_valid), segments=segments)


def _assuming_padding_at_end(options: Options, x: Operands) -> tuple[Options, Operands]:
    """In an optimistic step, assumes that a mask over the keys hides only the end of each row.

    cuDNN can then take lengths, which is faster than a mask. If the assumption is wrong, the step
    fails its check, and the Trainer repeats it with the exact program.
    """
    is_padding = x.mask is not None and x.mask.shape[1:] == (1, 1, x.k.shape[2])
    suits = is_half(x.q.dtype) and x.bias is None and options.window is None
    suits = suits and x.segments is None
    if x.mask is None or not (context.current().optimistic and is_padding and suits):
        return options, x
    is_at_end = (x.mask[..., :-1] >= x.mask[..., 1:]).all()
    checked = poison(x.v, require(is_at_end, "attention", "the padding is not at the end."))
    return options._replace(padded_at_end=True), x._replace(v=checked)


def _assuming_few_texts(options: Options, x: Operands) -> tuple[Options, Operands]:
    """In an optimistic step, assumes that no row has more than `_MAX_TEXTS_PER_ROW` texts.

    cuDNN's packed attention needs such a bound. If the assumption is wrong, the step fails its
    check, and the Trainer repeats it with the exact program.
    """
    if x.segments is None or not context.current().optimistic:
        return options, x
    bounded, entry = options._replace(most_texts=_MAX_TEXTS_PER_ROW), kernels.CUDNN_PACKED_ATTENTION
    if not (entry.supports(bounded, x) and entry.available()):
        return options, x
    are_few = (text_starts(x.segments).sum(-1) <= _MAX_TEXTS_PER_ROW).all()
    checked = poison(x.v, require(are_few, "attention", "a row has too many texts."))
    return bounded, x._replace(v=checked)


def _attend(
    x: Operands,
    scale: float | Array | None,
    rate: float | Array,
    key: KeyArray | None,
    **rules: Any,
) -> Array:
    """Applies the scale and dropout around the kernel. `rules` are further fields of `Options`."""
    width = x.q.shape[3]
    scale = check_range("scale", width**-0.5 if scale is None else scale)
    if isinstance(scale, Array):
        if scale.ndim:
            raise ShapeError(
                "scale is one number. To scale each head differently, multiply q instead."
            )
        x, scale = x._replace(q=(widened(x.q) * scale).astype(x.q.dtype)), 1.0
    elif math.isinf(scale):
        raise ValueError(f"scale must be finite, but got {scale}.")
    options = Options(float(scale), **rules)
    rate = check_range("dropout", rate, 0, 1)
    if not isinstance(rate, Array) and rate == 0:
        options, x = _assuming_few_texts(*_assuming_padding_at_end(options, x))
        return kernels.attend(options, x).swapaxes(1, 2)
    draws = AttentionDropout.of(check_key(key), rate, x.q.shape[:3])
    y = kernels.attend(options, x._replace(dropout=draws)).swapaxes(1, 2)
    return (widened(y) / (1 - rate + (rate == 1))).astype(y.dtype)
