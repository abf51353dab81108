"""The transformer block."""

from collections.abc import Sequence
from typing import Any

from lampjax.core.storage import TensorLike
from lampjax.nn.attention import KeyValueCache, MultiHeadAttention
from lampjax.nn.containers import MLP, Stage
from lampjax.nn.dropout import Dropout
from lampjax.nn.inputs import with_features
from lampjax.nn.normalization import LayerNorm
from lampjax.ops.activations import gelu
from lampjax.params import Module, Params
from lampjax.variable import Variable


class TransformerBlock(Module):
    """x + attn(norm1(x)), then x + mlp(norm2(x)), on (..., time, dim).

    `hidden` defaults to 4 * dim. `dropout` applies to the output of both branches and, unless
    `attention_dropout` is given, to the attention weights. With `norm_first=False` each norm
    follows its sum instead. `context`, `mask` and `causal` are those of `MultiHeadAttention`.

    >>> block = nn.TransformerBlock(8, 2)
    >>> block(block.init(jax.random.key(0)), np.ones((3, 5, 8)), causal=True).shape
    (3, 5, 8)
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        hidden: int | None = None,
        dropout: float = 0.0,
        *,
        activation: Stage = gelu,
        norm_first: bool = True,
        eps: float = 1e-5,
        attention_dropout: float | None = None,
        context_dim: int | None = None,
        key_heads: int | None = None,
    ) -> None:
        rate = dropout if attention_dropout is None else attention_dropout
        self.norm_first = norm_first
        self.norm1 = LayerNorm(dim, eps)
        self.attn = MultiHeadAttention(
            dim, heads, rate, context_dim=context_dim, key_heads=key_heads
        )
        self.norm2 = LayerNorm(dim, eps)
        self.mlp = MLP([dim, 4 * dim if hidden is None else hidden, dim], activation)
        self.dropout = Dropout(dropout)

    def __call__(
        self,
        params: Params,
        x: TensorLike,
        context: TensorLike | None = None,
        *,
        mask: TensorLike | None = None,
        causal: bool = False,
    ) -> Variable:
        x = with_features(self, x, self.norm1.features)
        attended = self.attn(params, self._queries(params, x), context, mask=mask, causal=causal)
        return self._after_attention(params, x, attended)

    def init_cache(
        self, batch: int | Sequence[int], length: int, dtype: Any = "float32"
    ) -> KeyValueCache:
        """An empty cache with room for `length` positions. `batch` is a size or a shape."""
        return self.attn.init_cache(batch, length, dtype)

    def decode(
        self, params: Params, x: TensorLike, cache: KeyValueCache, *, mask: TensorLike | None = None
    ) -> tuple[Variable, KeyValueCache]:
        """The causal block on the next positions, x (..., T, dim), and the cache after them."""
        x = with_features(self, x, self.norm1.features)
        attended, cache = self.attn.decode(params, self._queries(params, x), cache, mask=mask)
        return self._after_attention(params, x, attended), cache

    def _queries(self, params: Params, x: Variable) -> Variable:
        return self.norm1(params, x) if self.norm_first else x

    def _after_attention(self, params: Params, x: Variable, attended: Variable) -> Variable:
        x = x + self.dropout(params, attended)
        if self.norm_first:
            return x + self.dropout(params, self.mlp(params, self.norm2(params, x)))
        x = self.norm1(params, x)
        return self.norm2(params, x + self.dropout(params, self.mlp(params, x)))
