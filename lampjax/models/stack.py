"""The encoder or the decoder of an encoder-decoder, and conversions between forms of cache."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax import nn
from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.core.types import NumpyArray
from lampjax.models.blocks import decode_blocks, run_blocks
from lampjax.models.text import key_mask
from lampjax.nn.cache import CacheByRow
from lampjax.nn.inputs import with_rank_of
from lampjax.ops.packing import positions_in_texts
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable

Caches: TypeAlias = tuple[nn.KeyValueCache, ...]
Positions: TypeAlias = Array | NumpyArray


class BlockStack(Module):
    """Transformer blocks and a final norm, for inputs of shape (..., time, dim).

    Position information comes either from the embeddings `positions`, which are added to the input,
    or from `bias(params, queries, keys)`, which is added to the attention scores of every block.
    """

    def __init__(
        self,
        blocks: Sequence[Any],
        norm: nn.LayerNorm | nn.RMSNorm,
        dropout: float,
        *,
        positions: nn.Embedding | None = None,
        bias: Callable[[Params, Positions, Positions], Variable] | None = None,
        output_dropout: float = 0.0,
    ) -> None:
        self.positions, self.bias, self.dropout = positions, bias, nn.Dropout(dropout)
        self.blocks, self.norm, self.output_dropout = list(blocks), norm, nn.Dropout(output_dropout)

    def __call__(
        self, params: Params, x: Variable, *context: Variable, **masks: Variable | None
    ) -> Variable:
        positions = np.arange(x.shape[-2])
        bias = self._bias(params, x, positions, positions)
        # Positions restart in each packed text for the position embeddings only. The attention bias
        # depends on relative distances, which packing does not change.
        segments = masks.get("segments")
        x = self._with_positions(
            params, x, positions if segments is None else positions_in_texts(segments)
        )
        x = run_blocks(params, self.blocks, x, *context, bias=bias, **masks)
        return self.output_dropout(params, self.norm(params, x))

    def decode(
        self, params: Params, x: Variable, cache: Caches, context: Caches, real: Variable | None
    ) -> tuple[Variable, Caches]:
        queries = jnp.reshape(cache[0].position, (-1, 1)) + jnp.arange(x.shape[-2])[None]
        queries = queries if jnp.ndim(cache[0].position) else queries[0]
        bias = self._bias(params, x, queries, jnp.arange(cache[0].keys.shape[-2]))
        positions = cache[0].positions(jnp.ones(x.shape[:-1], bool) if real is None else real.value)
        x, mask = self._with_positions(params, x, positions), key_mask(real)
        x, cache = decode_blocks(params, self.blocks, x, cache, context, mask=mask, bias=bias)
        return self.output_dropout(params, self.norm(params, x)), cache

    def _with_positions(self, params: Params, x: Variable, positions: TensorLike) -> Variable:
        x = x if self.positions is None else x + with_rank_of(x, self.positions(params, positions))
        return self.dropout(params, x)

    def _bias(
        self, params: Params, x: Variable, queries: Positions, keys: Positions
    ) -> Variable | None:
        if self.bias is None:
            return None
        bias = self.bias(params, queries, keys)
        return bias.reshape((1,) * (x.ndim + 1 - bias.ndim) + bias.shape)


def with_row_positions(cache: Caches) -> Caches:
    """Converts an empty cache to the form in which each row has its own write position."""
    changes: dict[str, Any] = {"real": None, "position": jnp.zeros(len(cache[0].keys), jnp.int32)}
    return tuple(CacheByRow(**vars(layer) | changes) for layer in cache)


def drop_shared_slots(cache: Caches) -> Caches:
    """Drops `real` and `position` from every layer's cache but the first.

    All layers fill the same slots, so generation carries only one copy of these arrays.
    """
    nothing: dict[str, Any] = {"real": None, "position": None}
    return cache[0], *(dataclasses.replace(layer, **nothing) for layer in cache[1:])


def restore_shared_slots(cache: Caches) -> Caches:
    """Copies `real` and `position` from the first layer's cache back to the other layers'."""
    real, position = cache[0].real, cache[0].position
    return tuple(dataclasses.replace(layer, real=real, position=position) for layer in cache)


def check_batch(model: Module, ids: Variable, cache: Caches) -> None:
    if (batch := cache[0].keys.shape[:-3]) != ids.shape[:-1]:
        raise ShapeError(
            f"{describe(model)} got ids of shape {ids.shape} with a cache for a batch of shape "
            f"{batch}. Make it with init_cache({ids.shape[:-1]}, length)."
        )
