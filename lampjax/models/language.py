"""Models that predict the next token: with a decoder alone, or with an encoder before it."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax import nn
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, op
from lampjax.core.storage import TensorLike
from lampjax.models.blocks import decode_blocks, run_blocks
from lampjax.models.generation import Decoder, EncoderDecoder
from lampjax.models.heads import Head, Labels, pooled, text_head
from lampjax.models.model import Model
from lampjax.models.stack import Caches, Stack, by_row, check_batch, sharing_slots, with_slots
from lampjax.models.text import (
    as_ids,
    check_packable,
    checked_against,
    like_ids,
    over_keys,
    packing,
    real_tokens,
)
from lampjax.nn.cache import CacheByRow
from lampjax.nn.inputs import as_segments, optional
from lampjax.ops import linear_cross_entropy, softmax_cross_entropy, where
from lampjax.ops.packing import positions_in_texts
from lampjax.params import Module, Params
from lampjax.params.functions import is_of_a_library
from lampjax.params.module import describe, walk
from lampjax.variable import Variable

Batch: TypeAlias = int | Sequence[int]


class LanguageModel(Model, Decoder):
    """Its output layer is its `head`, or where that is None, the table of `tokens`."""

    tokens: nn.Embedding
    pad_id: int | None
    #: What the states are multiplied by before the output layer.
    output_scale = 1.0
    #: With a cap c, each logit z becomes c * tanh(z / c).
    logit_cap: float | None = None

    def logits(self, params: Params, features: TensorLike) -> Variable:
        """The output layer alone."""
        features = self._for_output(features)
        logits = (self.tokens.attend if self.head is None else self.head)(params, features)
        return logits if self.logit_cap is None else _capped(logits, self.logit_cap)

    def decode(
        self, params: Params, ids: TensorLike, cache: Any, *args: Any, **kwargs: Any
    ) -> tuple[Variable, Caches]:
        """The logits for the next ids (..., time), and the cache after them. See `advance`."""
        features, cache = self.advance(params, ids, cache, *args, **kwargs)
        return self.logits(params, features), cache

    def next_logits(
        self, params: Params, ids: TensorLike, cache: Any, *context: Any, mask: TensorLike
    ) -> tuple[Variable, Caches]:
        ids, real = Variable(ids).value, Variable(mask).value
        if not isinstance(cache[0], CacheByRow) or ids.shape[1] == 1:
            features, cache = self.advance(params, ids, with_slots(cache), *context, mask=real)
            return self.logits(params, features[..., -1, :]), sharing_slots(cache)
        # Such a cache takes the padding after the tokens.
        counts = real.sum(1, keepdims=True)
        order = (jnp.arange(ids.shape[1])[None] - counts) % ids.shape[1]
        ids, real = (jnp.take_along_axis(x, order, 1) for x in (ids, real))
        features, cache = self.advance(params, ids, with_slots(cache), *context, mask=real)
        last = jnp.take_along_axis(features.value, jnp.maximum(counts - 1, 0)[..., None], 1)
        return self.logits(params, last[:, 0]), sharing_slots(cache)

    def first_cache(self, batch: int, length: int, dtype: Any) -> Caches:
        cache = self.init_cache(batch, length, dtype)
        # Code of the user's that handles the cache may expect one position for all rows.
        handlers = (
            getattr(type(x), name, None)
            for x in (self, *(x for _, x in walk(self)))
            for name in ("init_cache", "advance", "decode")
        )
        is_ours = all(is_of_a_library(method) for method in handlers if method is not None)
        return sharing_slots(by_row(cache) if is_ours else cache)

    def input_vocabulary(self) -> int | None:
        return self.tokens.weight.shape[0] if type(self.tokens) is nn.Embedding else self.vocabulary

    @abc.abstractmethod
    def advance(self, *args: Any, **kwargs: Any) -> tuple[Variable, Caches]: ...

    def _for_output(self, features: Any) -> Any:
        if self._task != "generate":
            raise ValueError(
                f"{describe(self)} has a head for the task {self._task!r}, which predicts no "
                'tokens. Load or build it with task="generate".'
            )
        return features if self.output_scale == 1 else self.output_scale * features

    def _to_score(self, ids: TensorLike) -> Variable:
        ids = as_ids(self, ids)
        if ids.shape[-1] < 2:
            raise ShapeError(
                f"{describe(self)} scores each token from those before it, so its loss needs at "
                f"least two, but got shape {ids.shape}."
            )
        return ids

    def _loss(
        self,
        params: Params,
        features: Variable,
        ids: Variable,
        reduction: str,
        segments: TensorLike | None,
        **flags: Any,
    ) -> Variable:
        """The cross-entropy of ids[1:], where all the `flags` are set, from those features."""
        count = features.shape[-2]

        def following(x: Variable) -> Variable:
            """For each of the features, what `x` has for the next token. The last may have none."""
            widths = [(0, 0)] * (x.ndim - 1) + [(0, count + 1 - x.shape[-1])]
            return Variable(jnp.pad(x.value[..., 1:], widths))

        has_next = following(Variable(jnp.ones(ids.shape, bool)))
        targets = where(has_next, following(ids.astype(int)), -100)
        if segments is not None:
            numbers = as_segments(self, segments, ids.shape).value
            flags["segments"] = (numbers != 0) & (numbers == jnp.roll(numbers, 1, -1))
        for name, given in flags.items():
            if given is not None:
                wanted = following(like_ids(self, name, given, ids))
                features = checked_against(features, wanted, name)
                targets = where(wanted != 0, targets, -100)
        is_plain_table = self.head is None and type(self.tokens).attend is nn.Embedding.attend
        if not (is_plain_table or type(self.head) is nn.Linear):
            logits = self.logits(params, features).astype(jnp.promote_types(features.dtype, "f4"))
            loss = softmax_cross_entropy(logits, targets, reduction=reduction)
        else:
            features, head = self._for_output(features), self.head
            weight = params[(head or self.tokens).weight]
            bias = None if head is None else optional(params, head.bias)
            layer: dict[str, Any] = {"transposed": head is None, "soft_cap": self.logit_cap}
            loss = linear_cross_entropy(
                features, weight, targets, bias, reduction=reduction, **layer
            )
        return loss[..., : ids.shape[-1] - 1] if reduction == "none" else loss


class CausalModel(LanguageModel):
    """ids (..., time) give next-token logits (..., time, vocabulary), or another task's result.

    `mask` is true, or 1, for real tokens. Padding, on either side, changes no real token's result.
    A classifier reads the last token that is neither masked nor the `pad_id`.

    `segments` is for rows that hold several texts, as `lj.data.Packed` makes them. It numbers the
    texts from 1, with 0 for padding, and each text gives what it would alone.
    """

    tasks = ("generate", "features", "embed", "classify", "tag", "answer")
    #: Whether the blocks take the positions, as rotary attention does.
    blocks_take_positions: ClassVar[bool] = False
    blocks: Sequence[nn.TransformerBlock]
    norm: Any

    def __call__(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        check_packable(self, self._task, segments)
        states = self.features(params, ids, mask, **packing(segments=segments))
        if self._task == "generate":
            return self.logits(params, states)
        ids = as_ids(self, ids)
        real = real_tokens(self, mask, ids)
        if self._task == "classify":
            last = jnp.ones(ids.shape, bool) if real is None else real
            last = last if self.pad_id is None else (ids != self.pad_id) & last
            states = pooled(states, last, ["lasttoken"])
        return self._output(params, states, real)

    def features(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """The last hidden states, (..., time, dim)."""
        x, options = self._block_inputs(params, ids, mask, segments)
        return self.norm(params, run_blocks(params, self.blocks, x, None, **options))

    def _block_inputs(
        self, params: Params, ids: TensorLike, mask: TensorLike | None, segments: TensorLike | None
    ) -> tuple[Variable, dict[str, Any]]:
        """The input of the first block, and the keywords that all blocks get."""
        ids = as_ids(self, ids, self.max_length, segments)
        real = real_tokens(self, mask, ids)
        positions: TensorLike = np.arange(ids.shape[-1])
        if segments is not None:
            positions = positions_in_texts(segments, real)
        elif real is not None:
            positions = jnp.maximum(real.value.cumsum(-1) - 1, 0)
        x = checked_against(self.embed(params, ids, positions), mask)
        placed = {"positions": positions} if self.blocks_take_positions else {}
        placed |= packing(segments=segments)
        return x, {"mask": over_keys(real), "causal": True, **placed}

    def loss(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
        scored: TensorLike | None = None,
        reduction: str = "mean",
    ) -> Variable:
        """The cross-entropy of each real token after the first, without holding all the logits.

        Nothing is shifted by the caller. `scored`, in the shape of `ids`, marks the tokens that
        count, such as those of a reply. With `segments`, no text's first token counts.
        """
        ids = self._to_score(ids)
        # The last token predicts nothing. Where that makes the length even, which accelerators
        # are faster on, it is read all the same.
        length = ids.shape[-1]
        whole = length % 2 == 0 and length <= (self.max_length or 0)
        if not self.reads_in_pieces:  # The length of the text has a say in every token's result.
            whole = length <= (self.max_length or length)
        read = slice(None if whole or segments is not None else -1)
        before = None if mask is None else like_ids(self, "mask", mask, ids)[..., read]
        features = self.features(params, ids[..., read], before, **packing(segments=segments))
        return self._next_token_loss(params, features, ids, mask, segments, scored, reduction)

    def _next_token_loss(
        self,
        params: Params,
        features: Variable,
        ids: Variable,
        mask: TensorLike | None,
        segments: TensorLike | None,
        scored: TensorLike | None,
        reduction: str,
    ) -> Variable:
        real = real_tokens(self, mask, ids)
        follows = None if real is None else jnp.roll(real.value, 1, -1)
        flags = {"mask": mask, "scored": scored, "after": follows}
        return self._loss(params, features, ids, reduction, segments, **flags)

    def init_cache(self, batch: Batch, length: int, dtype: Any = "float32") -> Caches:
        """Empty caches for `decode`, with room for `length` tokens."""
        return tuple(block.init_cache(batch, length, dtype) for block in self.blocks)

    def advance(
        self, params: Params, ids: TensorLike, cache: Caches, mask: TensorLike | None = None
    ) -> tuple[Variable, Caches]:
        """`decode`, giving features. The cache remembers which ids `mask` marks as real."""
        return self._advance(params, as_ids(self, ids, self.max_length), cache, mask)

    def _advance(
        self, params: Params, ids: Variable, cache: Caches, mask: TensorLike | None
    ) -> tuple[Variable, Caches]:
        check_batch(self, ids, cache)
        real = real_tokens(self, mask, ids)
        positions = cache[0].positions(jnp.ones(ids.shape, bool) if real is None else real.value)
        x = checked_against(self.embed(params, ids, positions), mask)
        x, cache = decode_blocks(params, self.blocks, x, cache, mask=over_keys(real))
        return self.norm(params, x), cache

    def embed(self, params: Params, ids: Variable, positions: TensorLike) -> Variable:
        """The input of the first block."""
        return self.tokens(params, ids)

    def new_head(
        self, dim: int, labels: Labels | None, tied: bool, dropout: float
    ) -> Module | None:
        """The head for this model's task. `dropout` is that of tagging."""
        if self._task == "generate":
            return None if tied else nn.Linear(dim, self.vocabulary, bias=False)
        if self._task == "classify" and labels is not None:
            return Head(dim, labels, bias=False)
        return text_head(self._task, dim, labels, dropout)


class SequenceToSequence(LanguageModel, EncoderDecoder):
    """A source and decoder_ids (..., time) give next-token logits (..., time, vocabulary).

    `decoder_ids` begin with the start token. `mask` is true, or 1, for the source's real tokens.

    Packed rows take `segments` for the source and `decoder_segments` for the `decoder_ids`. The
    texts that have one number are a pair, and each of the decoder's begins with the start token.
    """

    tasks = ("generate", "features")
    decoder: Stack

    def __call__(
        self,
        params: Params,
        source: TensorLike,
        decoder_ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
        decoder_segments: TensorLike | None = None,
    ) -> Variable:
        numbers = packing(segments=segments, decoder_segments=decoder_segments)
        states = self.features(params, source, decoder_ids, mask, **numbers)
        return self.logits(params, states) if self._task == "generate" else states

    @abc.abstractmethod
    def encode(
        self,
        params: Params,
        source: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """The encoder's last hidden states."""

    def features(
        self,
        params: Params,
        source: TensorLike,
        decoder_ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
        decoder_segments: TensorLike | None = None,
    ) -> Variable:
        """The decoder's last hidden states, (..., time, dim)."""
        x = self.tokens(params, as_ids(self, decoder_ids, self.max_length, decoder_segments))
        states = self.encode(params, source, mask, **packing(segments=segments))
        if (segments is None) != (decoder_segments is None):
            raise ValueError(
                f"{describe(self)} pairs the texts of packed rows by their numbers, so it needs "
                "both segments, for the source, and decoder_segments."
            )
        numbers = packing(segments=decoder_segments, context_segments=segments)
        return self.decoder(params, x, states, context_mask=_over_source(mask), **numbers)

    def loss(
        self,
        params: Params,
        source: TensorLike,
        decoder_ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
        decoder_segments: TensorLike | None = None,
        scored: TensorLike | None = None,
        reduction: str = "mean",
    ) -> Variable:
        """The cross-entropy of the `decoder_ids` after the start token, a tile of logits at a time.

        `scored`, in their shape, marks those that count. By default all do but the padding.
        """
        ids = self._to_score(decoder_ids)
        if scored is None and self.pad_id is not None:
            is_pad = ids.value == self.pad_id
            # Where the end token also pads, the first of them is part of the text.
            is_end = self.pad_id in self.rules.stop_ids
            scored = ~(is_pad & jnp.roll(is_pad, 1, -1) if is_end else is_pad)
        numbers = packing(segments=segments, decoder_segments=decoder_segments)
        read = ids[..., :-1] if decoder_segments is None else ids
        features = self.features(params, source, read, mask, **numbers)
        return self._loss(params, features, ids, reduction, decoder_segments, scored=scored)

    def context(self, params: Params, source: TensorLike, mask: TensorLike | None = None) -> Caches:
        """The keys and values of the source, for `decode`."""
        states, mask = self.encode(params, source, mask), _over_source(mask)
        return tuple(x.context_cache(params, states, mask=mask) for x in self.decoder.blocks)

    def init_cache(self, batch: Batch, length: int, dtype: Any = "float32") -> Caches:
        """Empty caches for `decode`, with room for `length` tokens."""
        return tuple(block.init_cache(batch, length, dtype) for block in self.decoder.blocks)

    def advance(
        self,
        params: Params,
        ids: TensorLike,
        cache: Caches,
        context: Caches,
        mask: TensorLike | None = None,
    ) -> tuple[Variable, Caches]:
        """`decode`, giving features. `mask` marks the real ids, with any padding before them."""
        ids = as_ids(self, ids, self.max_length)
        check_batch(self, ids, cache)
        x = checked_against(self.tokens(params, ids), mask)
        return self.decoder.decode(params, x, cache, context, real_tokens(self, mask, ids))


@op(name="soft_cap", widen=True)
def _capped(logits: Floats, cap: float) -> Array:
    return cap * jnp.tanh(logits / cap)


def _over_source(mask: TensorLike | None) -> Variable | None:
    return None if mask is None else over_keys(Variable(mask) != 0)
