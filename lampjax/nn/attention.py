"""Multi-head attention."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from lampjax.core.bounds import poison
from lampjax.core.convert import as_dtype, as_number, is_float
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, Mask, op
from lampjax.core.shapes import Shape, as_shape
from lampjax.core.storage import TensorLike
from lampjax.nn.cache import CacheByRow, KeyValueCache
from lampjax.nn.inputs import as_rate, as_segments, as_variable, is_zero, positive
from lampjax.nn.linear import Linear
from lampjax.nn.lora import side_by_side
from lampjax.nn.normalization import NormLike, new_norm
from lampjax.nn.rotary import Rotary
from lampjax.ops.attention import Causal, attention, cached_attention, over_scores
from lampjax.ops.checks import check_soft_cap, require
from lampjax.ops.packing import check_segments, positions_in_texts
from lampjax.params import Module, Params, init
from lampjax.params.module import describe
from lampjax.variable import Variable

_PROJECTIONS = ("query", "key", "value", "out")


class MultiHeadAttention(Module):
    """Multi-head attention from a sequence to itself, or to a context.

    The layer projects its input to queries, keys and values, calls [`lj.attention`][lj.attention],
    and projects the result. Queries and keys pass first through `qk_norm` and then through
    `rotary`, if those are given.

    To take weights from PyTorch, use `np.split(in_proj_weight, 3)` and transpose each part.

    Args:
        dim: The number of features of the input and of the output.
        heads: The number of query heads.
        dropout: The dropout rate for the attention weights, in training.
        bias: Whether the projections have biases, or the names of those that do, such as
            `["query", "key", "value"]`.
        context_dim: The number of features of the context. The default is `dim`.
        key_heads: The number of heads of the keys and values. The default is `heads`. With fewer,
            groups of query heads share them (grouped-query attention).
        head_dim: The width of each head. The default is `dim / heads`.
        rotary: An [`nn.Rotary`][lj.nn.Rotary] that rotates the queries and keys by their positions.
            A layer that has one takes no context.
        qk_norm: A norm for the queries and keys of each head: a class such as `nn.RMSNorm`, a
            function of the width that builds a norm, or a built norm to copy.
        norm_across_heads: Whether `qk_norm` treats all heads as one vector.
        scale: The factor for the scores. The default is `1 / sqrt(head_dim)`.
        soft_cap: If given, each score `s` becomes `soft_cap * tanh(s / soft_cap)` before a call's
            `bias` is added, as in Gemma 2.
        window: If given, a query does not see keys more than `window - 1` positions before it.

    Attributes:
        query: A Linear whose weight has the shape `(dim, heads * head_dim)`.
        key: A Linear whose weight has the shape `(context_dim, key_heads * head_dim)`.
        value: A Linear whose weight has the shape `(context_dim, key_heads * head_dim)`.
        out: A Linear whose weight has the shape `(heads * head_dim, dim)`.
        query_norm: The `qk_norm` of the queries, or None.
        key_norm: The `qk_norm` of the keys, or None.

    Raises:
        ValueError: If `key_heads` does not divide `heads`, or if `heads` does not divide `dim` and
            no `head_dim` is given.

    Examples:
        >>> layer = nn.MultiHeadAttention(8, 2, rotary=nn.Rotary())
        >>> params = layer.init(jax.random.key(0))
        >>> layer(params, np.ones((3, 5, 8)), causal=True).shape
        (3, 5, 8)
        >>> y, cache = layer.decode(params, np.ones((3, 1, 8)), layer.init_cache(3, 20))
        >>> y.shape, int(cache.position)
        ((3, 1, 8), 1)
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        dropout: float = 0.0,
        *,
        bias: bool | Collection[str] = True,
        context_dim: int | None = None,
        key_heads: int | None = None,
        head_dim: int | None = None,
        rotary: Rotary | None = None,
        qk_norm: NormLike | None = None,
        norm_across_heads: bool = False,
        scale: float | None = None,
        soft_cap: float | None = None,
        window: int | None = None,
    ) -> None:
        self.dim, self.heads = positive(self, "dim", dim), positive(self, "heads", heads)
        self.key_heads = positive(self, "key_heads", heads if key_heads is None else key_heads)
        self.context_dim = positive(
            self, "context_dim", dim if context_dim is None else context_dim
        )
        self.dropout = as_rate(self, "the dropout rate", dropout)
        if head_dim is None and dim % heads:
            raise ValueError(
                f"{describe(self)}: dim {dim} does not divide into {heads} heads. Give head_dim."
            )
        if heads % self.key_heads:
            raise ValueError(f"{describe(self)}: key_heads {key_heads} must divide {heads} heads.")
        self.head_dim = positive(self, "head_dim", dim // heads if head_dim is None else head_dim)
        self.scale = None if scale is None else as_number(scale, f"{describe(self)}: scale")
        self.soft_cap, self.norm_across_heads = check_soft_cap(soft_cap), bool(norm_across_heads)
        if norm_across_heads and qk_norm is None:
            raise ValueError(f"{describe(self)} got norm_across_heads but no qk_norm to apply.")
        self.window = None if window is None else positive(self, "window", window)
        biased = set(bias) if isinstance(bias, Collection) else set(_PROJECTIONS if bias else ())
        if not biased <= set(_PROJECTIONS):
            raise ValueError(
                f"{describe(self)}: bias is True, False or a list out of {_PROJECTIONS}, but got "
                f"{bias!r}."
            )
        inner, shared = heads * self.head_dim, self.key_heads * self.head_dim

        def projection(name: str, inputs: int, outputs: int) -> Linear:
            # Glorot's bound. PyTorch stores the three projections as one matrix if their inputs
            # have the same width, so the fan-out is then 3 * dim.
            bound = math.sqrt(6 / (inputs + (3 if self.context_dim == dim else 1) * dim))
            start = init.uniform(-bound, bound)
            return Linear(inputs, outputs, name in biased, init=start, bias_init=init.zeros)

        self.query = projection("query", dim, inner)
        self.key = projection("key", self.context_dim, shared)
        self.value = projection("value", self.context_dim, shared)
        self.out = Linear(inner, dim, "out" in biased, bias_init=init.zeros)
        self.query_norm, self.key_norm = (
            None if qk_norm is None else new_norm(self, qk_norm, width)
            for width in ((inner, shared) if norm_across_heads else (self.head_dim,) * 2)
        )
        if rotary is not None and not isinstance(rotary, Module):
            raise TypeError(
                f"{describe(self)}: rotary is a layer, nn.Rotary(), but got {rotary!r}."
            )
        if isinstance(rotary, Rotary):
            rotary.features(self.head_dim)
        self.rotary = rotary

    def __call__(
        self,
        params: Params,
        x: TensorLike,
        context: TensorLike | KeyValueCache | None = None,
        *,
        mask: TensorLike | None = None,
        causal: Causal = False,
        bias: TensorLike | None = None,
        positions: TensorLike | None = None,
        segments: TensorLike | None = None,
        context_segments: TensorLike | None = None,
    ) -> Variable:
        """Attends from `x` to itself, or to the context.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Sequences of shape `(..., time, dim)`, which give the queries.
            context: Sequences of shape `(..., context_time, context_dim)`, which give the keys and
                values, or their cache from `context_cache`. The default is `x`.
            mask: Booleans that broadcast to `(..., heads, queries, keys)`, true where a query may
                attend. For padding of shape `(batch, keys)`, pass `mask[:, None, None, :]`.
            causal: Whether to hide the keys after each query. If the numbers of queries and keys
                differ, pass `"start"` to align the first of each, or `"end"` to align the last.
            bias: Numbers to add to the scores, which broadcast as `mask` does.
            positions: The position of each token for `rotary`, of shape `(..., time)`. The default
                counts from 0, and with `segments` starts again for each text.
            segments: For packed rows, integers of shape `(..., time)` that number the texts of each
                row from 1, with 0 for padding. A query then sees only its own text.
            context_segments: The same numbers for a packed context, of shape `(..., context_time)`.
                Each text reads the part of the context that has its number.

        Returns:
            The output, of shape `(..., time, dim)`. A query that sees no key gets only the bias of
            `out`.

        Raises:
            ShapeError: If an argument has the wrong shape.
            TypeError: If `mask` is not boolean.
            ValueError: If the arguments conflict: a context with `rotary`, `positions` without
                `rotary`, a context with only one of the two kinds of segments, or `causal` or
                `window` with a context that is cached or packed.
        """
        x = self._sequence(x, self.dim)
        if context is not None:
            self._check_takes_context()
        if positions is not None and self.rotary is None:
            raise ValueError(f"{describe(self)} got positions but has no rotary= to use them.")
        if segments is not None:
            segments = as_segments(self, segments, x.shape[:-1])
        if context_segments is not None or (context is not None and segments is not None):
            if causal or self.window is not None:
                raise ValueError(
                    f"{describe(self)} cannot line up packed texts with a packed context, so it "
                    "takes no causal= or window= with context_segments."
                )
            x, mask = self._with_packed_context(x, context, mask, segments, context_segments)
            segments = None
        if isinstance(context, KeyValueCache):
            self._check_cache(x, context)
            if causal or self.window is not None:
                raise ValueError(
                    f"{describe(self)} reads all of a context's cache, so it takes no causal= or "
                    "window=. Pass the context itself, or for self-attention use decode."
                )
            mask = self._mask(mask, x.shape, context.real.shape[-1])
            q = self._queries(params, self.query(params, _without_masked(x, mask, -1)), None)
            return self._attend_to_cache(params, q, context, None, mask, bias)
        source = self._sequence(x if context is None else context, self.context_dim)
        if source.shape[:-2] != x.shape[:-2]:
            raise ShapeError(
                f"{describe(self)} needs the same batch axes on x, {x.shape}, and on its context, "
                f"{source.shape}."
            )
        mask = self._mask(mask, x.shape, source.shape[-2])
        if segments is not None:
            x = source = _without_masked(x, (segments != 0)[..., None, None, :], -2)
        if context is None and mask is None:
            q, k, v = side_by_side(params, x, self.query, self.key, self.value)
        else:
            q = self.query(params, _without_masked(x, mask, -1))
            k, v = side_by_side(params, _without_masked(source, mask, -2), self.key, self.value)
        q = self._queries(params, q, positions, segments)
        k, v = self._for_cache(params, k, v, positions, segments)
        rows = None if segments is None else segments.reshape((-1, x.shape[-2]))
        attend = functools.partial(attention, causal=causal, window=self.window, segments=rows)
        return self._attend(params, attend, q, k, v, mask, bias)

    def _with_packed_context(
        self,
        x: Variable,
        context: TensorLike | KeyValueCache | None,
        mask: TensorLike | None,
        segments: Variable | None,
        context_segments: TensorLike | None,
    ) -> tuple[Variable, Variable]:
        """Builds the mask that shows each packed text only its own part of the context.

        Returns `x`, which carries the check of the segments, and that mask combined with `mask`.
        """
        if context is None or segments is None or context_segments is None:
            raise ValueError(
                f"{describe(self)} pairs packed texts with the parts of a context by their "
                "numbers, so it needs all three of segments, a context and context_segments."
            )
        is_cache = isinstance(context, KeyValueCache)
        tokens = context.real.shape if is_cache else as_variable(context).shape[:-1]  # type: ignore
        numbers = as_segments(
            self, context_segments, (*x.shape[:-2], tokens[-1]), "context_segments"
        )
        pairs = segments[..., None, :, None] == numbers[..., None, None, :]
        pairs &= numbers[..., None, None, :] != 0
        mask = self._mask(mask, x.shape, tokens[-1])
        return _checked_pairs(x, pairs, segments, numbers), pairs if mask is None else pairs & mask

    def context_cache(
        self, params: Params, context: TensorLike, *, mask: TensorLike | None = None
    ) -> KeyValueCache:
        """Computes the keys and values of a context once, so that many calls can reuse them.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            context: Sequences of shape `(..., context_time, context_dim)`.
            mask: Booleans of shape `(..., 1, 1, context_time)`, false for padding. The cache keeps
                the mask. By default there is no padding.

        Returns:
            A cache to pass in the place of `context`.

        Raises:
            ShapeError: If `mask` differs between heads or between queries.
            ValueError: If the layer has `rotary`.
        """
        self._check_takes_context()
        context = self._sequence(context, self.context_dim)
        *batch, length, _ = context.shape
        padding = self._mask(mask, context.shape, length)
        if padding is not None and not _is_padding(padding):
            raise ShapeError(
                f"{describe(self)}: a context's cache keeps only a mask of padding, such as "
                f"mask[:, None, None, :], but got shape {padding.shape}."
            )
        k, v = side_by_side(params, _without_masked(context, padding, -2), self.key, self.value)
        k, v = self._for_cache(params, k, v, None)
        empty = self.init_cache(batch, length, k.dtype)
        return empty.extended(k, v, _real_tokens(padding, (*batch, length)))

    def init_cache(
        self, batch: int | Sequence[int], length: int, dtype: DTypeLike = "float32"
    ) -> KeyValueCache:
        """Makes an empty cache for `decode`.

        Args:
            batch: The batch size, or the shape of the batch axes.
            length: The number of tokens for which the cache has room.
            dtype: The float dtype of the keys and values.

        Returns:
            A cache whose `position` is 0.
        """
        length, dtype = positive(self, "the cache's length", length), as_dtype(dtype)
        if not is_float(dtype):
            raise TypeError(f"{describe(self)}: a cache holds floats, not {dtype}.")
        shape = (*as_shape(batch), self.key_heads, length, self.head_dim)
        real = jnp.zeros((*as_shape(batch), length), bool)
        return KeyValueCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), real, jnp.int32(0))

    def decode(
        self,
        params: Params,
        x: TensorLike,
        cache: KeyValueCache,
        *,
        mask: TensorLike | None = None,
        bias: TensorLike | None = None,
    ) -> tuple[Variable, KeyValueCache]:
        """Runs causal self-attention on the next tokens, with a cache of the earlier tokens.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The next tokens, one or many, of shape `(..., time, dim)`.
            cache: The cache from `init_cache` or from the previous call.
            mask: For padded sequences, booleans of shape `(..., 1, 1, time)` that are true for the
                real tokens. The cache remembers them, and each sequence continues as it would
                alone: padding takes no rotary position and no part of a window. Any other mask
                broadcasts to `(..., heads, time, cache_length)`, and holds only for this call.
            bias: Numbers to add to the scores, which broadcast to
                `(..., heads, time, cache_length)`.

        Returns:
            The output, of shape `(..., time, dim)`, and the cache with the new tokens.

        Raises:
            IndexError: If the cache overflows. Under plain `jax.jit` the output is NaN instead.
            ShapeError: If the cache was made for another batch shape or for a layer of other sizes.
        """
        x = self._sequence(x, self.dim)
        self._check_cache(x, cache)
        count, length = x.shape[-2], cache.keys.shape[-2]
        if count > length:
            raise IndexError(
                f"{describe(self)}: {count} positions overflow a cache of length {length}."
            )
        real, mask = self._new_tokens(mask, x.shape, cache)
        positions = cache.positions(real)
        q, k, v = side_by_side(params, x, self.query, self.key, self.value)
        after = cache.extended(*self._for_cache(params, k, v, positions), real)
        if self.window is not None and not isinstance(cache, CacheByRow):
            # The window is measured in real tokens, so that padding uses up none of it.
            near = after.real.cumsum(-1)[..., None, :] > positions[..., None] + 1 - self.window
            mask = as_variable(
                near[..., None, :, :] if mask is None else mask & near[..., None, :, :]
            )
        q = self._queries(params, q, positions)
        return self._attend_to_cache(params, q, after, cache.position, mask, bias), after

    def _new_tokens(
        self, mask: TensorLike | None, x: Shape, cache: KeyValueCache
    ) -> tuple[Array, Variable | None]:
        """Splits the mask of `decode` in two: which new tokens are real, and a mask over the cache.

        The second is None if the given mask covered only the new tokens.
        """
        count, length = x[-2], cache.keys.shape[-2]
        mask = None if mask is None else as_variable(mask)
        if mask is not None and _is_padding(mask) and mask.shape[-1:] == (count,):
            return _real_tokens(self._mask(mask, x, count), x[:-1]), None
        mask = self._mask(mask, x, length)
        # Only `rotary` and `window` need to know which new tokens are padding. Without them,
        # applying the mask over the cache is enough.
        if mask is None or not _is_padding(mask) or (self.rotary is None and self.window is None):
            return _real_tokens(None, x[:-1]), mask
        slots = _real_tokens(mask, cache.real.shape)
        return lax.dynamic_slice_in_dim(slots, cache.position, count, slots.ndim - 1), mask

    def _queries(
        self,
        params: Params,
        q: Variable,
        positions: TensorLike | None,
        segments: Variable | None = None,
    ) -> Variable:
        return self._normed_and_rotated(
            params, self._split_heads(q), self.query_norm, positions, segments
        )

    def _for_cache(
        self,
        params: Params,
        k: Variable,
        v: Variable,
        positions: TensorLike | None,
        segments: Variable | None = None,
    ) -> tuple[Variable, Variable]:
        """Lays out projected keys and values as a cache does: (..., key heads, time, head_dim).

        The keys are also normalised and rotated.
        """
        keys = self._normed_and_rotated(
            params, self._split_heads(k), self.key_norm, positions, segments
        )
        return keys.transpose(-2, -3), self._split_heads(v).transpose(-2, -3)

    def _split_heads(self, x: Variable) -> Variable:
        return x.reshape((*x.shape[:-1], x.shape[-1] // self.head_dim, self.head_dim))

    def _normed_and_rotated(
        self,
        params: Params,
        x: Variable,
        norm: Any,
        positions: TensorLike | None,
        segments: Variable | None,
    ) -> Variable:
        """Applies `norm` and then `rotary` to queries or keys, (..., time, heads, head_dim)."""
        if self.norm_across_heads:
            x = self._split_heads(norm(params, x.reshape((*x.shape[:-2], math.prod(x.shape[-2:])))))
        elif norm is not None:
            x = norm(params, x)
        if segments is not None and self.rotary is not None:
            if isinstance(self.rotary, Rotary) and self.rotary.follows_length:
                return self.rotary(params, x, positions, segments=segments)
            positions = positions_in_texts(segments) if positions is None else positions
        return x if self.rotary is None else self.rotary(params, x, positions)

    def _attend_to_cache(
        self,
        params: Params,
        q: Variable,
        cache: KeyValueCache,
        position: Array | None,
        mask: Variable | None,
        bias: TensorLike | None,
    ) -> Variable:
        if isinstance(cache, CacheByRow):
            seen: dict[str, Any] = {"real": None, "window": self.window}
        else:
            seen = {"real": _flatten_batch(Variable(cache.real[..., None, None, :]), q.shape[:-3])}
        attend = functools.partial(cached_attention, position=position, **seen)
        return self._attend(
            params, attend, q, Variable(cache.keys), Variable(cache.values), mask, bias
        )

    def _attend(
        self,
        params: Params,
        attend: Callable[..., Variable],
        q: Variable,
        k: Variable,
        v: Variable,
        mask: Variable | None,
        bias: TensorLike | None,
    ) -> Variable:
        """Calls `attend`, an op that takes exactly one batch axis, then the output projection."""
        batch, (queries, heads, width) = q.shape[:-3], q.shape[-3:]
        if bias is not None:
            bias = self._over_scores("bias", bias, (*batch, heads, queries, k.shape[-2]))
        drops = not is_zero(self.dropout) and params.training
        y = attend(
            _flatten_batch(q, batch),
            # Transposing after the reshape lets XLA cancel this transpose against the one inside
            # the op, so that a cache is read without a copy.
            *(_flatten_batch(x, batch).transpose(1, 2) for x in (k, v)),
            mask=None if mask is None else _flatten_batch(mask, batch),
            bias=None if bias is None else _flatten_batch(bias, batch),
            scale=self.scale,
            soft_cap=self.soft_cap,
            dropout=self.dropout if drops else 0.0,
            key=params.next_key() if drops else None,
        )
        return self.out(params, y.reshape((*batch, queries, heads * width)))

    def _sequence(self, x: TensorLike, features: int) -> Variable:
        x = as_variable(x)
        if x.ndim < 2 or x.shape[-1] != features:
            raise ShapeError(
                f"{describe(self)} takes shape (..., time, {features}) but got shape {x.shape}."
            )
        return x

    def _check_takes_context(self) -> None:
        if self.rotary is not None:
            raise ValueError(
                f"{describe(self)} has rotary positions, which relate x to itself, so it takes no "
                "context. To attend to earlier positions of the same sequence, use decode."
            )

    def _check_cache(self, x: Variable, cache: KeyValueCache) -> None:
        *batch, heads, _, width = cache.keys.shape
        if (tuple(batch), heads, width) != (x.shape[:-2], self.key_heads, self.head_dim):
            raise ShapeError(
                f"{describe(self)} got shape {x.shape} with a cache of shape {cache.keys.shape}. "
                f"Make it with this layer, for a batch of shape {x.shape[:-2]}."
            )

    def _mask(self, mask: TensorLike | None, x: Shape, keys: int) -> Variable | None:
        if mask is None:
            return None
        mask = as_variable(mask)
        if mask.dtype != bool:
            raise TypeError(
                f"{describe(self)}: the mask must be boolean, true where a query may attend, but "
                f"has dtype {mask.dtype}. Make one with a comparison."
            )
        return self._over_scores("mask", mask, (*x[:-2], self.heads, x[-2], keys))

    def _over_scores(self, name: str, x: TensorLike, scores: Shape) -> Variable:
        x = as_variable(x)
        try:
            return x.reshape(over_scores(name, x.shape, scores))
        except ShapeError as error:
            raise ShapeError(f"{describe(self)}: {error}") from None


def _flatten_batch(x: Variable, batch: Shape) -> Variable:
    """Flattens all but the last three axes of `x` into one batch axis.

    An array that the whole batch shares, such as a common mask, keeps a batch axis of length 1.
    """
    if len(batch) == 1:
        return x
    if any(n != 1 for n in x.shape[:-3]):
        x = x.expand((*batch, *x.shape[-3:]))
    return x.reshape((math.prod(x.shape[:-3]), *x.shape[-3:]))


def _is_padding(mask: Variable) -> bool:
    """Whether the mask is the same for all heads and all queries, as a mask of padding is."""
    return all(n == 1 for n in mask.shape[-3:-1])


def _real_tokens(padding: Variable | None, shape: Shape) -> Array:
    """Turns a mask of padding (..., 1, 1, time), or None, into one boolean for each token."""
    return jnp.broadcast_to(True if padding is None else padding.value[..., 0, 0, :], shape)


def _without_masked(x: Variable, mask: Variable | None, across: int) -> Variable:
    # Zero the masked positions, or a NaN there would reach the gradients of the projections.
    return x if mask is None else _zeroed(x, mask, across)


@op(name="attention")
def _checked_pairs(x: Floats, pairs: Mask, segments: Index, context_segments: Index) -> Array:
    """Returns `x`, after checking both arrays of segments, and that each text has a context."""
    complaint = (
        "a text's number in segments does not occur in the same row of context_segments. Pack "
        "each text and its context into the same row, under the same number."
    )
    is_valid = require((pairs.any((-3, -1)) | (segments == 0)).all(-1), "attention", complaint)
    for numbers in (segments, context_segments):
        is_valid &= check_segments(numbers, "attention")
    return poison(x, is_valid[..., None, None])


@op(name="mask_positions")
def _zeroed(x: Floats, mask: Mask, across: int) -> Array:
    """Zeroes the positions of `x` that the mask hides for all heads and along all of axis `across`.

    With `across=-1` those are the queries that see no key, and with -2 the keys that no query sees.
    """
    return jnp.where(mask.any((-3, across))[..., None], x, 0)
