"""GPT-2."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from lampjax import nn
from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.models import generation
from lampjax.models.config import tanh_gelu
from lampjax.models.text import as_ids, key_mask, like_ids, started
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import positive
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable

Caches: TypeAlias = tuple[nn.KeyValueCache, ...]


class GPT2(Module):
    """A causal language model: ids (..., time) give next-token logits (..., time, vocabulary).

    `mask` is true, or 1, for real tokens. Padding, on either side, changes no real token's logits.
    `dropout` also applies to the embeddings and the attention weights, unless they have their own.

    >>> model = lj.models.GPT2(vocabulary=50, max_length=16, dim=8, layers=1, heads=2)
    >>> params = model.init(jax.random.key(0))
    >>> model.generate(params, [[3, 1, 4]], 5).shape
    (1, 8)
    """

    def __init__(
        self,
        vocabulary: int = 50257,
        max_length: int = 1024,
        dim: int = 768,
        layers: int = 12,
        heads: int = 12,
        hidden: int | None = None,
        dropout: float = 0.0,
        *,
        embedding_dropout: float | None = None,
        attention_dropout: float | None = None,
        activation: Stage = tanh_gelu,
        eps: float = 1e-5,
        tied: bool = True,
        init_std: float = 0.02,
    ) -> None:
        self.vocabulary = positive(self, "vocabulary", vocabulary)
        self.max_length = positive(self, "max_length", max_length)
        self.tokens = started(nn.Embedding(vocabulary, dim), init_std)
        self.positions = started(nn.Embedding(max_length, dim), init_std)
        self.dropout = nn.Dropout(dropout if embedding_dropout is None else embedding_dropout)
        options: dict[str, Any] = {
            "activation": activation,
            "eps": eps,
            "attention_dropout": attention_dropout,
        }
        residual_std = init_std / math.sqrt(2 * positive(self, "layers", layers))
        self.blocks = [
            started(
                nn.TransformerBlock(dim, heads, hidden, dropout, **options), init_std, residual_std
            )
            for _ in range(layers)
        ]
        self.norm = nn.LayerNorm(dim, eps)
        self.head = None if tied else started(nn.Linear(dim, vocabulary, bias=False), init_std)

    def __call__(self, params: Params, ids: TensorLike, mask: TensorLike | None = None) -> Variable:
        return self.logits(params, self.features(params, ids, mask))

    def features(self, params: Params, ids: TensorLike, mask: TensorLike | None = None) -> Variable:
        """The last hidden states, (..., time, dim)."""
        ids = as_ids(self, ids, self.max_length)
        if mask is None:
            x = self._embed(params, ids, np.arange(ids.shape[-1]))
        else:
            mask = like_ids(self, "mask", mask, ids)
            x = self._embed(params, ids, generation.positions_of(mask.value != 0))
            x, mask = key_mask(x, mask)
        for block in self.blocks:
            x = block(params, x, mask=mask, causal=True)
        return self.norm(params, x)

    def logits(self, params: Params, features: TensorLike) -> Variable:
        """The output layer alone."""
        return (self.tokens.attend if self.head is None else self.head)(params, features)

    def init_cache(self, batch: int | Sequence[int], length: int, dtype: Any = "float32") -> Caches:
        """Empty caches for `decode`, with room for `length` tokens."""
        return tuple(block.init_cache(batch, length, dtype) for block in self.blocks)

    def decode(
        self, params: Params, ids: TensorLike, cache: Caches, mask: TensorLike | None = None
    ) -> tuple[Variable, Caches]:
        """The logits for the next ids (..., time), and the cache after them.

        `mask` marks the real ones among these ids. The cache remembers it for later calls.
        """
        features, cache = self.advance(params, ids, cache, mask)
        return self.logits(params, features), cache

    def advance(
        self, params: Params, ids: TensorLike, cache: Caches, mask: TensorLike | None = None
    ) -> tuple[Variable, Caches]:
        """`decode`, giving features."""
        ids = as_ids(self, ids, self.max_length)
        if (batch := cache[0].real.shape[:-1]) != ids.shape[:-1]:
            raise ShapeError(
                f"{describe(self)} got ids of shape {ids.shape} with a cache for a batch of shape "
                f"{batch}. Make it with init_cache({ids.shape[:-1]}, length)."
            )
        mask = None if mask is None else like_ids(self, "mask", mask, ids)
        real = jnp.ones(ids.shape, bool) if mask is None else mask.value != 0
        x, after = self._embed(params, ids, cache[0].positions(real)), []
        if mask is not None:
            x, mask = key_mask(x, mask)
        for block, before in zip(self.blocks, cache, strict=True):
            x, filled = block.decode(params, x, before, mask=mask)
            after.append(filled)
        return self.norm(params, x), tuple(after)

    def generate(
        self,
        params: Params,
        ids: TensorLike,
        max_new_tokens: int,
        *,
        key: jax.Array | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        stop_id: int | None = None,
        mask: TensorLike | None = None,
    ) -> Variable:
        """The prompts (..., time) and their continuations, from one compiled loop.

        Without a key it takes the likeliest token each time. With one it samples from
        softmax(logits / temperature), by default at 1, and among the `top_k` likeliest if that is
        given. A sequence that produces `stop_id` repeats it to the end. `mask` marks the real
        tokens of padded prompts.
        """
        ids = as_ids(self, ids, self.max_length)
        count = max_new_tokens and positive(self, "max_new_tokens", max_new_tokens)
        if ids.shape[-1] + count > self.max_length:
            raise ShapeError(
                f"{describe(self)} has {self.max_length} positions, too few for a prompt of "
                f"{ids.shape[-1]} tokens and {count} new ones. Shorten one or the other."
            )
        if stop_id is not None and not 0 <= stop_id < self.vocabulary:
            raise IndexError(f"stop_id {stop_id} is not among the {self.vocabulary} tokens.")
        mask = None if mask is None else like_ids(self, "mask", mask, ids)
        top_k = None if top_k is None else min(positive(self, "top_k", top_k), self.vocabulary)
        return generation.generate(self, params, ids, mask, count, key, temperature, top_k, stop_id)

    def _embed(self, params: Params, ids: TensorLike, positions: TensorLike) -> Variable:
        return self.dropout(params, self.tokens(params, ids) + self.positions(params, positions))
