"""Adapters for embeddings and output layers: a LoRA on a table, and training only some tokens."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.op import Floats, Index, op
from lampjax.core.storage import TensorLike
from lampjax.nn.embedding import Embedding
from lampjax.nn.inputs import as_variable, optional, with_features, with_rank_of
from lampjax.nn.linear import Linear
from lampjax.nn.lora import Adapter, LowRank
from lampjax.ops.linear import add_low_rank, low_rank_input
from lampjax.params import Module, Parameter, Params, Registry, init
from lampjax.params.module import describe, with_fields
from lampjax.variable import Variable


class _AdaptedTable(Adapter, Embedding):
    def __init__(self, table: Embedding) -> None:
        if type(table) is not Embedding:
            raise TypeError(
                f"{describe(table)} cannot take this adapter, which is for a plain nn.Embedding. A "
                "table takes a LoRA or trained tokens, and only one of them."
            )
        self.rows, self.dim, self.pad_id = table.rows, table.dim, table.pad_id
        self.weight = table.weight

    def unadapted(self) -> Embedding:
        return with_fields(Embedding(self.rows, self.dim, pad_id=self.pad_id), weight=self.weight)


class EmbeddingLoRA(_AdaptedTable, LowRank):
    """An Embedding whose table is `weight + alpha / rank * lora_a @ lora_b`.

    As in PEFT, `lora_a` is the factor that starts at zero, and `dropout` applies only to `attend`.
    """

    def __init__(
        self, table: Embedding, rank: int, alpha: float | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__(table)
        self._declare((self.rows, self.dim), rank, alpha, dropout, init.zeros, init.normal(1.0))

    def __call__(self, params: Params, ids: TensorLike) -> Variable:
        low = self._detach_padding(params.rows(self.lora_a, ids), ids)
        y = add_low_rank(super().__call__(params, ids), low * self.scale, params[self.lora_b])
        return self._with_magnitude(params, y)

    def attend(self, params: Params, x: TensorLike) -> Variable:
        x = self._with_magnitude(params, with_features(self, x, self.dim))
        low = low_rank_input(self.dropout(params, x), params[self.lora_b].T)
        return add_low_rank(super().attend(params, x), low * self.scale, params[self.lora_a].T)


class TrainedTokens(Adapter):
    """An adapter that replaces the vectors of the tokens `ids` with the trained `token_rows`."""

    def _declare(self, ids: Sequence[int], vocabulary: int, dim: int) -> None:
        given = np.asarray(ids)
        if given.ndim != 1 or given.dtype.kind not in "iu" or len({*given.tolist()}) < len(given):
            raise ValueError(f"the tokens to train are a list of different ids, not {ids!r:.80}.")
        if outside := given[(given < 0) | (given >= vocabulary)].tolist():
            raise IndexError(
                f"token {outside[0]} cannot be trained: the model has {vocabulary} tokens. To add "
                "some, first use lj.models.resize_vocabulary."
            )
        self.ids: tuple[int, ...] = tuple(given.tolist())
        self.token_rows = Parameter((len(given), dim), init=init.normal(0.02))

    def _with_own_logits(
        self, params: Params, x: TensorLike, logits: Variable, bias: Variable | None = None
    ) -> Variable:
        """Replaces the logits of the trained tokens with logits from `token_rows`."""
        own = low_rank_input(as_variable(x), params[self.token_rows].T)
        own = own if bias is None else own + with_rank_of(own, bias[np.array(self.ids)])
        return _with_columns(logits, np.array(self.ids), own)


class TrainedRows(_AdaptedTable, TrainedTokens):
    """A table in which only some rows are trained, for lookups and as a tied output layer."""

    def __init__(self, table: Embedding, ids: Sequence[int]) -> None:
        super().__init__(table)
        self._declare(ids, self.rows, self.dim)

    def __call__(self, params: Params, ids: TensorLike) -> Variable:
        vectors = super().__call__(params, ids)
        vectors = _with_rows(vectors, ids, np.array(self.ids), params[self.token_rows])
        return self._detach_padding(vectors, ids)

    def attend(self, params: Params, x: TensorLike) -> Variable:
        return self._with_own_logits(params, x, super().attend(params, x))

    def merged(self, params: Registry) -> Array:
        rows = params[self.token_rows].value
        return widened(params[self.weight].value).at[np.array(self.ids)].set(rows)

    def starting_values(self, params: Params) -> dict[Parameter, Array]:
        return {self.token_rows: params.rows(self.weight, np.array(self.ids)).value}


class TrainedColumns(TrainedTokens, Linear):
    """An output layer in which only some tokens' columns are trained."""

    def __init__(self, linear: Linear, ids: Sequence[int]) -> None:
        if type(linear) is not Linear:
            raise TypeError(
                f"{describe(linear)} cannot have tokens trained: only a plain nn.Linear can. An "
                "output layer takes a LoRA or trained tokens, and only one of them."
            )
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias = linear.weight, linear.bias
        self._declare(ids, self.out_features, self.in_features)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        logits = super().__call__(params, x)
        return self._with_own_logits(params, x, logits, optional(params, self.bias))

    def merged(self, params: Registry) -> Array:
        rows = params[self.token_rows].value
        return widened(params[self.weight].value).at[:, np.array(self.ids)].set(rows.T)

    def starting_values(self, params: Params) -> dict[Parameter, Array]:
        return {self.token_rows: params[self.weight].value[:, np.array(self.ids)].T}


def with_trained_tokens(layer: Any, ids: Sequence[int]) -> Module:
    return TrainedRows(layer, ids) if isinstance(layer, Embedding) else TrainedColumns(layer, ids)


@op(name="lookup")
def _with_rows(vectors: Floats, ids: Index, trained_ids: Index, rows: Floats) -> Array:
    matches = ids[..., None] == trained_ids.reshape((1,) * ids.ndim + trained_ids.shape)
    own = rows[matches.argmax(-1)].astype(vectors.dtype)
    return jnp.where(matches.any(-1, keepdims=True), own, vectors)


@op(name="linear")
def _with_columns(logits: Floats, ids: Index, own: Floats) -> Array:
    return logits.at[..., ids].set(own.astype(logits.dtype), unique_indices=True)
