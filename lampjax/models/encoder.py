"""BERT."""

from typing import Any

import numpy as np

from lampjax import nn
from lampjax.core.storage import TensorLike
from lampjax.models.text import as_ids, key_mask, like_ids, started
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import as_variable, positive
from lampjax.ops import gelu
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable


class BERT(Module):
    """A text encoder: ids (..., time) give the last hidden states (..., time, dim).

    `mask` is true, or 1, for real tokens, and `token_types` says which segment each is in.

    >>> model = lj.models.BERT(vocabulary=50, max_length=16, dim=8, layers=1, heads=2)
    >>> jax.jit(model)(model.init(jax.random.key(0)), np.array([[3, 1, 4]])).shape
    (1, 3, 8)
    """

    def __init__(
        self,
        vocabulary: int = 30522,
        max_length: int = 512,
        dim: int = 768,
        layers: int = 12,
        heads: int = 12,
        hidden: int | None = None,
        dropout: float = 0.0,
        *,
        attention_dropout: float | None = None,
        activation: Stage = gelu,
        eps: float = 1e-12,
        token_types: int = 2,
        pooler: bool = True,
        init_std: float = 0.02,
    ) -> None:
        self.vocabulary = positive(self, "vocabulary", vocabulary)
        self.max_length = positive(self, "max_length", max_length)
        self.dim = positive(self, "dim", dim)
        self.tokens = started(nn.Embedding(vocabulary, dim), init_std)
        self.positions = started(nn.Embedding(max_length, dim), init_std)
        self.token_types = started(nn.Embedding(token_types, dim), init_std)
        self.norm = nn.LayerNorm(dim, eps)
        self.dropout = nn.Dropout(dropout)
        options: dict[str, Any] = {
            "activation": activation,
            "eps": eps,
            "attention_dropout": attention_dropout,
            "norm_first": False,
        }
        self.blocks = [
            started(nn.TransformerBlock(dim, heads, hidden, dropout, **options), init_std)
            for _ in range(positive(self, "layers", layers))
        ]
        self.pooler = started(nn.Linear(dim, dim), init_std) if pooler else None

    def __call__(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        token_types: TensorLike | None = None,
    ) -> Variable:
        ids = as_ids(self, ids, self.max_length)
        types = 0 if token_types is None else like_ids(self, "token_types", token_types, ids)
        x = self.tokens(params, ids) + self.token_types(params, types)
        x = x + self.positions(params, np.arange(ids.shape[-1]))
        x = self.dropout(params, self.norm(params, x))
        if mask is not None:
            x, mask = key_mask(x, like_ids(self, "mask", mask, ids))
        for block in self.blocks:
            x = block(params, x, mask=mask)
        return x

    def pool(self, params: Params, states: TensorLike) -> Variable:
        """tanh(pooler(the first token's state)): the input of BERT's classification heads."""
        if self.pooler is None:
            raise ValueError(f"{describe(self)} was built or saved without a pooler.")
        return self.pooler(params, as_variable(states)[..., 0, :]).tanh()
