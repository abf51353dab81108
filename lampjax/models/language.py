"""Base classes for models that predict the next token: decoders and encoder-decoders."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from lampjax import nn
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, op
from lampjax.core.storage import TensorLike
from lampjax.models.blocks import decode_blocks, run_blocks
from lampjax.models.generation import Decoder, EncoderDecoder
from lampjax.models.heads import ClassifierHead, Labels, pooled, text_head
from lampjax.models.model import Model
from lampjax.models.stack import (
    BlockStack,
    Caches,
    check_batch,
    drop_shared_slots,
    restore_shared_slots,
    with_row_positions,
)
from lampjax.models.text import (
    as_ids,
    check_packable,
    given_inputs,
    key_mask,
    like_ids,
    real_tokens,
    with_mask_check,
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
    """A model that predicts tokens.

    Its output layer is `head`. If `head` is None, the output layer is tied to `tokens`, the token
    embeddings.
    """

    tokens: nn.Embedding
    pad_id: int | None
    #: The factor on the hidden states before the output layer.
    output_scale = 1.0
    #: With a cap c, each logit z becomes c * tanh(z / c).
    logit_cap: float | None = None

    def logits(self, params: Params, features: TensorLike) -> Variable:
        """Applies the output layer to hidden states, with the model's scale and soft cap.

        Args:
            params: The model's weights.
            features: Hidden states of shape `(..., dim)`, such as `features` returns.

        Returns:
            The next token's logits, of shape `(..., vocabulary)`.

        Raises:
            ValueError: If the model's task is not `"generate"`.
        """
        features = self._scaled_for_output(features)
        logits = (self.tokens.attend if self.head is None else self.head)(params, features)
        return logits if self.logit_cap is None else _capped(logits, self.logit_cap)

    def decode(
        self, params: Params, ids: TensorLike, cache: Caches, *args: Any, **kwargs: Any
    ) -> tuple[Variable, Caches]:
        """Reads the next tokens of a batch, using a cache of the tokens before them.

        Use it to write a search of your own. To generate text, call `generate` instead.

        Args:
            params: The model's weights.
            ids: The next token ids, of shape `(..., time)`.
            cache: The result of `init_cache`, or the cache that the previous call returned.
            *args: The further arguments of `advance`. Those are `mask` for a decoder, and `context`
                and then `mask` for an encoder-decoder.
            **kwargs: The same arguments, by name.

        Returns:
            The logits, of shape `(..., time, vocabulary)`, and the cache with `ids` added.

        Raises:
            ShapeError: If the cache was made for a batch of another shape.
        """
        features, cache = self.advance(params, ids, cache, *args, **kwargs)
        return self.logits(params, features), cache

    def next_logits(
        self, params: Params, ids: TensorLike, cache: Caches, *context: Caches, mask: TensorLike
    ) -> tuple[Variable, Caches]:
        """Decodes as `decode` does, but applies the output layer to the last token only.

        Only lampjax calls this method, during generation.

        Args:
            params: The model's weights.
            ids: The next token ids, of shape `(batch, time)`, padded on the left.
            cache: The result of `first_cache`, or the cache that the previous call returned.
            *context: For an encoder-decoder, the result of `context`.
            mask: True for the real tokens of `ids`.

        Returns:
            The logits, of shape `(batch, vocabulary)`, and the cache with `ids` added.
        """
        ids, real = Variable(ids).value, Variable(mask).value
        if not isinstance(cache[0], CacheByRow) or ids.shape[1] == 1:
            features, cache = self.advance(
                params, ids, restore_shared_slots(cache), *context, mask=real
            )
            return self.logits(params, features[..., -1, :]), drop_shared_slots(cache)
        # A CacheByRow needs the padding on the right, so move each row's real tokens to the front.
        counts = real.sum(1, keepdims=True)
        order = (jnp.arange(ids.shape[1])[None] - counts) % ids.shape[1]
        ids, real = (jnp.take_along_axis(x, order, 1) for x in (ids, real))
        features, cache = self.advance(
            params, ids, restore_shared_slots(cache), *context, mask=real
        )
        last = jnp.take_along_axis(features.value, jnp.maximum(counts - 1, 0)[..., None], 1)
        return self.logits(params, last[:, 0]), drop_shared_slots(cache)

    def first_cache(self, batch: int, length: int, dtype: DTypeLike) -> Caches:
        """Makes an empty cache in the form that `next_logits` takes.

        Only lampjax calls this method, during generation.

        Args:
            batch: The number of rows.
            length: The number of tokens that each row has room for.
            dtype: The dtype of the keys and values.

        Returns:
            One cache for each block. Only the first records which slots are filled.
        """
        cache = self.init_cache(batch, length, dtype)
        # A user's override of `init_cache`, `advance` or `decode` may expect one write position for
        # all rows, so a CacheByRow is used only if all of these methods are lampjax's own.
        handlers = (
            getattr(type(x), name, None)
            for x in (self, *(x for _, x in walk(self)))
            for name in ("init_cache", "advance", "decode")
        )
        is_ours = all(is_of_a_library(method) for method in handlers if method is not None)
        return drop_shared_slots(with_row_positions(cache) if is_ours else cache)

    def input_vocabulary(self) -> int | None:
        """Counts the token ids that a prompt may use.

        Only lampjax calls this method, to refuse an id that is out of range before it generates.

        Returns:
            The number of rows of the token embeddings.
        """
        return self.tokens.weight.shape[0] if type(self.tokens) is nn.Embedding else self.vocabulary

    @abc.abstractmethod
    def advance(self, *args: Any, **kwargs: Any) -> tuple[Variable, Caches]: ...

    def _scaled_for_output(self, features: Any) -> Any:
        if self._task != "generate":
            raise ValueError(
                f"{describe(self)} has a head for the task {self._task!r}, which predicts no "
                'tokens. Load or build it with task="generate".'
            )
        return features if self.output_scale == 1 else self.output_scale * features

    def _ids_for_loss(self, ids: TensorLike) -> Variable:
        ids = as_ids(self, ids)
        if ids.shape[-1] < 2:
            raise ShapeError(
                f"{describe(self)} predicts each token from the tokens before it, so its loss "
                f"needs at least two, but got shape {ids.shape}."
            )
        return ids

    def _loss(
        self,
        params: Params,
        features: Variable,
        ids: Variable,
        reduction: str,
        segments: TensorLike | None,
        **flags: TensorLike | None,
    ) -> Variable:
        """The cross-entropy of `ids[..., 1:]`, predicted from `features`.

        Each of `flags` is None or a mask in the shape of `ids`. A token counts only if every mask
        is true for it.
        """
        count = features.shape[-2]

        def following(x: Variable) -> Variable:
            """Shifts `x` left by one token to line it up with `features`, padding with zeros."""
            widths = [(0, 0)] * (x.ndim - 1) + [(0, count + 1 - x.shape[-1])]
            return Variable(jnp.pad(x.value[..., 1:], widths))

        has_next = following(Variable(jnp.ones(ids.shape, bool)))
        targets = where(has_next, following(ids.astype(int)), -100)
        if segments is not None:
            segment_inputs = as_segments(self, segments, ids.shape).value
            flags["segments"] = (segment_inputs != 0) & (
                segment_inputs == jnp.roll(segment_inputs, 1, -1)
            )
        for name, given in flags.items():
            if given is not None:
                wanted = following(like_ids(self, name, given, ids))
                features = with_mask_check(features, wanted, name)
                targets = where(wanted != 0, targets, -100)
        is_plain_table = self.head is None and type(self.tokens).attend is nn.Embedding.attend
        if not (is_plain_table or type(self.head) is nn.Linear):
            logits = self.logits(params, features).astype(jnp.promote_types(features.dtype, "f4"))
            loss = softmax_cross_entropy(logits, targets, reduction=reduction)
        else:
            features, head = self._scaled_for_output(features), self.head
            weight = params[(head or self.tokens).weight]
            bias = None if head is None else optional(params, head.bias)
            layer: dict[str, Any] = {"transposed": head is None, "soft_cap": self.logit_cap}
            loss = linear_cross_entropy(
                features, weight, targets, bias, reduction=reduction, **layer
            )
        return loss[..., : ids.shape[-1] - 1] if reduction == "none" else loss


class CausalModel(LanguageModel):
    """The base class of decoder-only language models, such as `GPT2` and `Llama`.

    A subclass gains a call for every task, `loss`, `generate`, `stream` and `complete`. Its
    constructor begins with `super().__init__(locals())`, and then sets the attributes below.

    Args:
        arguments: The arguments of the subclass's constructor, by name. They must include `task`.

    Attributes:
        vocabulary: The number of different tokens.
        max_length: The largest number of tokens in one text, or None if there is no limit.
        pad_id: The padding token, which a classifier skips, or None.
        tokens: The token embeddings, an `nn.Embedding`.
        blocks: The transformer blocks, in order.
        norm: The norm after the last block.
        head: The result of `new_head`. It is None if the output layer is tied to `tokens`.
        blocks_take_positions: A class attribute that says whether each block is called with
            `positions=`, as rotary attention needs. By default it is false.
    """

    tasks = ("generate", "features", "embed", "classify", "tag", "answer")
    blocks_take_positions: ClassVar[bool] = False
    blocks: Sequence[nn.TransformerBlock]
    norm: Callable[[Params, Variable], Variable]

    def __call__(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """Computes the next-token logits, or the result of the model's other task.

        Padding, on either side, changes no real token's result. A classifier reads the last token
        that is neither masked nor `pad_id`.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. By
                default every token is real.
            segments: For rows that hold several texts, the number of each token's text, in the
                shape of `ids`. Texts are numbered from 1, and padding is 0, as
                [`lj.data.Packed`][lj.data.Packed] makes them. Each text then gives what it would
                give alone.

        Returns:
            For the task `"generate"`, logits of shape `(..., time, vocabulary)`.
            [`Model`][lj.models.Model] lists the results of the other tasks.

        Raises:
            ShapeError: If a text has more tokens than `max_length`.
            TypeError: If `ids` is text, a tokenizer's whole output, or not integers.
            ValueError: If `segments` is given for `"classify"` or `"embed"`, which return one
                result for a whole row.
        """
        check_packable(self, self._task, segments)
        states = self.features(params, ids, mask, **given_inputs(segments=segments))
        if self._task == "generate":
            return self.logits(params, states)
        ids = as_ids(self, ids)
        real = real_tokens(self, mask, ids)
        if self._task == "classify":
            last = jnp.ones(ids.shape, bool) if real is None else real
            last = last if self.pad_id is None else (ids != self.pad_id) & last
            states = pooled(states, last, ["lasttoken"])
        return self._apply_head(params, states, real)

    def features(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """Runs the model without its head.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. By
                default every token is real.
            segments: For packed rows, the number of each token's text from 1, with 0 for padding.

        Returns:
            The last hidden states, of shape `(..., time, dim)`.
        """
        x, options = self._block_inputs(params, ids, mask, segments)
        return self.norm(params, run_blocks(params, self.blocks, x, None, **options))

    def _block_inputs(
        self, params: Params, ids: TensorLike, mask: TensorLike | None, segments: TensorLike | None
    ) -> tuple[Variable, dict[str, Any]]:
        """The input of the first block, and the keyword arguments for every block."""
        ids = as_ids(self, ids, self.max_length, segments)
        real = real_tokens(self, mask, ids)
        positions: TensorLike = np.arange(ids.shape[-1])
        if segments is not None:
            positions = positions_in_texts(segments, real)
        elif real is not None:
            positions = jnp.maximum(real.value.cumsum(-1) - 1, 0)
        x = with_mask_check(self.embed(params, ids, positions), mask)
        extra = {"positions": positions} if self.blocks_take_positions else {}
        extra |= given_inputs(segments=segments)
        return x, {"mask": key_mask(real), "causal": True, **extra}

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
        """Computes the cross-entropy of each real token, given the tokens before it.

        Pass the ids as they are, since this method shifts them. It holds only a tile of the logits
        at a time, or on a GPU up to 2 GB of them. With an adapter on the output layer, it holds
        them all.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. By
                default every token is real.
            segments: For packed rows, the number of each token's text from 1, with 0 for padding.
                The first token of each text does not count.
            scored: True or 1 for the tokens that count, such as those of a reply, in the shape of
                `ids`. By default every real token after the first counts.
            reduction: `"mean"` or `"sum"` over the tokens that count, or `"none"` for the loss of
                each token.

        Returns:
            A scalar. With `reduction="none"`, the losses of `ids[..., 1:]`, of shape `(..., time -
            1)`, with 0 for the tokens that do not count.

        Raises:
            ShapeError: If a row has fewer than two tokens.
            ValueError: If the model's task is not `"generate"`.

        Examples:
            >>> model = lj.models.Llama(vocabulary=50, dim=8, layers=1, heads=2, hidden=8)
            >>> params = jax.eval_shape(model.init, jax.random.key(0))
            >>> jax.eval_shape(model.loss, params, np.array([[3, 1, 4]])).shape
            ()
        """
        ids = self._ids_for_loss(ids)
        # The last token has no target, so the model need not read it. The token is still read if
        # that keeps the sequence length even, because accelerators are faster on even lengths.
        length = ids.shape[-1]
        reads_last = length % 2 == 0 and length <= (self.max_length or 0)
        if not self.reads_in_pieces:
            # The rotary frequencies depend on the text's length, so every token must be read.
            reads_last = length <= (self.max_length or length)
        read = slice(None if reads_last or segments is not None else -1)
        before = None if mask is None else like_ids(self, "mask", mask, ids)[..., read]
        features = self.features(params, ids[..., read], before, **given_inputs(segments=segments))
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
        follows_real = None if real is None else jnp.roll(real.value, 1, -1)
        flags = {"mask": mask, "scored": scored, "after": follows_real}
        return self._loss(params, features, ids, reduction, segments, **flags)

    def init_cache(self, batch: Batch, length: int, dtype: DTypeLike = "float32") -> Caches:
        """Makes the empty cache that `decode` starts from.

        Args:
            batch: The batch size, or the shape of the batch axes.
            length: The number of tokens that each row has room for. A layer with a sliding window
                also keeps this many.
            dtype: The dtype of the keys and values.

        Returns:
            A tuple with one `nn.KeyValueCache` for each block.
        """
        return tuple(block.init_cache(batch, length, dtype) for block in self.blocks)

    def advance(
        self, params: Params, ids: TensorLike, cache: Caches, mask: TensorLike | None = None
    ) -> tuple[Variable, Caches]:
        """Decodes as `decode` does, but returns hidden states instead of logits.

        Args:
            params: The model's weights.
            ids: The next token ids, of shape `(..., time)`.
            cache: The result of `init_cache`, or the cache that the previous call returned.
            mask: True or 1 for the real tokens of `ids`, by default all. The cache remembers it, so
                later calls do not attend to this padding either.

        Returns:
            The last hidden states, of shape `(..., time, dim)`, and the cache with `ids` added.
        """
        return self._advance(params, as_ids(self, ids, self.max_length), cache, mask)

    def _advance(
        self, params: Params, ids: Variable, cache: Caches, mask: TensorLike | None
    ) -> tuple[Variable, Caches]:
        check_batch(self, ids, cache)
        real = real_tokens(self, mask, ids)
        positions = cache[0].positions(jnp.ones(ids.shape, bool) if real is None else real.value)
        x = with_mask_check(self.embed(params, ids, positions), mask)
        x, cache = decode_blocks(params, self.blocks, x, cache, mask=key_mask(real))
        return self.norm(params, x), cache

    def embed(self, params: Params, ids: Variable, positions: TensorLike) -> Variable:
        """Computes the input of the first block from token ids.

        A subclass overrides this method to add position embeddings or to scale the vectors.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            positions: Each token's position in its text, of shape `(time,)` or `(..., time)`.

        Returns:
            A vector for each token, of shape `(..., time, dim)`.
        """
        return self.tokens(params, ids)

    def new_head(
        self, dim: int, labels: Labels | None, tied: bool, dropout: float
    ) -> Module | None:
        """Builds the head for the model's task. A subclass calls this method in its constructor.

        Args:
            dim: The width of the hidden states.
            labels: The number of classes or their names, or None if the task has no classes.
            tied: Whether the output layer shares its matrix with the token embeddings.
            dropout: The dropout rate before the head of the task `"tag"`.

        Returns:
            The head, or None for the task `"features"` and for a tied output layer.
        """
        if self._task == "generate":
            return None if tied else nn.Linear(dim, self.vocabulary, bias=False)
        if self._task == "classify" and labels is not None:
            return ClassifierHead(dim, labels, bias=False)
        return text_head(self._task, dim, labels, dropout)


class SequenceToSequence(LanguageModel, EncoderDecoder):
    """The base class of the encoder-decoders, T5 and Whisper."""

    tasks = ("generate", "features")
    decoder: BlockStack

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
        """Computes the decoder's next-token logits, given a source.

        Args:
            params: The model's weights.
            source: The encoder's input. For T5 that is token ids, of shape `(..., source_time)`.
                For Whisper it is a log-mel spectrogram, of shape `(..., 2 * source_length, mels)`.
            decoder_ids: The decoder's input, of shape `(..., time)`. It is already shifted, so it
                begins with `model.start_id`.
            mask: True or 1 for the source's real tokens, in the shape of `source`. By default every
                token is real. Whisper takes no mask.
            segments: For packed rows, the number of each source token's text from 1, with 0 for
                padding. Whisper takes no segments.
            decoder_segments: The same numbers for `decoder_ids`. A source and a target with the
                same number are a pair, and each target begins with the start token. Pass both kinds
                of segments or neither.

        Returns:
            Logits of shape `(..., time, vocabulary)`, or for the task `"features"` the decoder's
            last hidden states, of shape `(..., time, dim)`.

        Raises:
            ValueError: If only one of `segments` and `decoder_segments` is given.
        """
        segment_inputs = given_inputs(segments=segments, decoder_segments=decoder_segments)
        states = self.features(params, source, decoder_ids, mask, **segment_inputs)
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
        """Runs the encoder alone.

        Args:
            params: The model's weights.
            source: The encoder's input. For T5 that is token ids, of shape `(..., source_time)`.
                For Whisper it is a log-mel spectrogram, of shape `(..., 2 * source_length, mels)`.
            mask: True or 1 for the source's real tokens, in the shape of `source`. By default every
                token is real. Whisper takes no mask.
            segments: For packed rows, the number of each source token's text from 1, with 0 for
                padding. Whisper takes no segments.

        Returns:
            The encoder's last hidden states, of shape `(..., source_time, dim)` for T5 and `(...,
            source_length, dim)` for Whisper.
        """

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
        """Runs the encoder and the decoder, without the output layer.

        Args:
            params: The model's weights.
            source: The encoder's input. For T5 that is token ids, of shape `(..., source_time)`.
                For Whisper it is a log-mel spectrogram, of shape `(..., 2 * source_length, mels)`.
            decoder_ids: The decoder's input, of shape `(..., time)`. It is already shifted, so it
                begins with `model.start_id`.
            mask: True or 1 for the source's real tokens, in the shape of `source`. By default every
                token is real. Whisper takes no mask.
            segments: For packed rows, the number of each source token's text from 1, with 0 for
                padding. Whisper takes no segments.
            decoder_segments: The same numbers for `decoder_ids`. A source and a target with the
                same number are a pair, and each target begins with the start token. Pass both kinds
                of segments or neither.

        Returns:
            The decoder's last hidden states, of shape `(..., time, dim)`.
        """
        x = self.tokens(params, as_ids(self, decoder_ids, self.max_length, decoder_segments))
        states = self.encode(params, source, mask, **given_inputs(segments=segments))
        if (segments is None) != (decoder_segments is None):
            raise ValueError(
                f"{describe(self)} pairs the texts of packed rows by their numbers, so it needs "
                "both segments, for the source, and decoder_segments."
            )
        segment_inputs = given_inputs(segments=decoder_segments, context_segments=segments)
        return self.decoder(
            params, x, states, context_mask=_source_key_mask(mask), **segment_inputs
        )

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
        """Computes the cross-entropy of each target token, given the source and earlier tokens.

        It holds only a tile of the logits at a time, or on a GPU up to 2 GB of them.

        Args:
            params: The model's weights.
            source: The encoder's input. For T5 that is token ids, of shape `(..., source_time)`.
                For Whisper it is a log-mel spectrogram, of shape `(..., 2 * source_length, mels)`.
            decoder_ids: The start token and then the target, of shape `(..., time)`.
            mask: True or 1 for the source's real tokens, in the shape of `source`. By default every
                token is real. Whisper takes no mask.
            segments: For packed rows, the number of each source token's text from 1, with 0 for
                padding. Whisper takes no segments.
            decoder_segments: The same numbers for `decoder_ids`. A source and a target with the
                same number are a pair, and each target begins with the start token. Pass both kinds
                of segments or neither.
            scored: True or 1 for the tokens that count, in the shape of `decoder_ids`. By default
                every token after the start token counts, except for `pad_id`. If `pad_id` is also
                an end token, the first of each run of them counts.
            reduction: `"mean"` or `"sum"` over the tokens that count, or `"none"` for the loss of
                each token.

        Returns:
            A scalar. With `reduction="none"`, the losses of `decoder_ids[..., 1:]`, of shape `(...,
            time - 1)`, with 0 for the tokens that do not count.

        Raises:
            ShapeError: If `decoder_ids` has fewer than two tokens in a row.
        """
        ids = self._ids_for_loss(decoder_ids)
        if scored is None and self.pad_id is not None:
            is_pad = ids.value == self.pad_id
            # If the padding token is also an end token, its first occurrence is part of the text.
            is_end = self.pad_id in self.rules.stop_ids
            scored = ~(is_pad & jnp.roll(is_pad, 1, -1) if is_end else is_pad)
        segment_inputs = given_inputs(segments=segments, decoder_segments=decoder_segments)
        read = ids[..., :-1] if decoder_segments is None else ids
        features = self.features(params, source, read, mask, **segment_inputs)
        return self._loss(params, features, ids, reduction, decoder_segments, scored=scored)

    def context(self, params: Params, source: TensorLike, mask: TensorLike | None = None) -> Caches:
        """Encodes a source once, for the cross-attention of every later call of `decode`.

        Args:
            params: The model's weights.
            source: The encoder's input. For T5 that is token ids, of shape `(..., source_time)`.
                For Whisper it is a log-mel spectrogram, of shape `(..., 2 * source_length, mels)`.
            mask: True or 1 for the source's real tokens, in the shape of `source`. By default every
                token is real. Whisper takes no mask.

        Returns:
            The source's keys and values, as a tuple with one cache for each decoder block.
        """
        states, mask = self.encode(params, source, mask), _source_key_mask(mask)
        return tuple(x.context_cache(params, states, mask=mask) for x in self.decoder.blocks)

    def init_cache(self, batch: Batch, length: int, dtype: DTypeLike = "float32") -> Caches:
        """Makes the empty cache that `decode` starts from.

        Args:
            batch: The batch size, or the shape of the batch axes.
            length: The number of decoder tokens that each row has room for.
            dtype: The dtype of the keys and values.

        Returns:
            A tuple with one `nn.KeyValueCache` for each decoder block.
        """
        return tuple(block.init_cache(batch, length, dtype) for block in self.decoder.blocks)

    def advance(
        self,
        params: Params,
        ids: TensorLike,
        cache: Caches,
        context: Caches,
        mask: TensorLike | None = None,
    ) -> tuple[Variable, Caches]:
        """Decodes as `decode` does, but returns hidden states instead of logits.

        Args:
            params: The model's weights.
            ids: The decoder's next token ids, of shape `(..., time)`.
            cache: The result of `init_cache`, or the cache that the previous call returned.
            context: The result of `context` for the source.
            mask: True or 1 for the real tokens of `ids`, by default all. Any padding must come
                before them.

        Returns:
            The last hidden states, of shape `(..., time, dim)`, and the cache with `ids` added.
        """
        ids = as_ids(self, ids, self.max_length)
        check_batch(self, ids, cache)
        x = with_mask_check(self.tokens(params, ids), mask)
        return self.decoder.decode(params, x, cache, context, real_tokens(self, mask, ids))


@op(name="soft_cap", widen=True)
def _capped(logits: Floats, cap: float) -> Array:
    return cap * jnp.tanh(logits / cap)


def _source_key_mask(mask: TensorLike | None) -> Variable | None:
    return None if mask is None else key_mask(Variable(mask) != 0)
