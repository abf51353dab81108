"""MPNet."""

import dataclasses
from typing import Any

import numpy as np

from lampjax.models.families import bert
from lampjax.models.families.bert_variants import RoBERTa, roberta_family
from lampjax.models.families.t5 import RelativeBias
from lampjax.models.hub import options
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import projections, register, under
from lampjax.models.model import provenance_of
from lampjax.params import Params
from lampjax.variable import Variable

# transformers hard-codes these values, whatever the config says.
_PAD_ID, _BUCKETS, _REACH = 1, 32, 128


class MPNet(RoBERTa):
    """MPNet, which is RoBERTa with a learned attention bias for each relative position.

    Call it as [`BERT`][lj.models.BERT]. A call accepts `token_types`, but they change nothing. The
    padding token is always 1. `load` builds it for the model type `mpnet`.

    Args:
        *args: BERT's positional arguments, which are `vocabulary`, `max_length`, `dim`, `layers`,
            `heads`, `hidden` and `dropout`.
        buckets: The number of rows in the table of biases, at least 32. As in transformers, only
            the first 32 are read.
        **kwargs: Any of BERT's positional arguments by name, and its `attention_dropout`,
            `activation`, `eps`, `pooler`, `init_std`, `task`, `labels`, `head_dropout` and `tied`.

    Examples:
        >>> model = lj.models.MPNet(vocabulary=50, max_length=16, dim=8, layers=1, heads=2)
        >>> jax.jit(model)(model.init(jax.random.key(0)), np.array([[3, 5, 4]])).shape
        (1, 3, 8)
    """

    def __init__(self, *args: Any, buckets: int = _BUCKETS, **kwargs: Any) -> None:
        super().__init__(*args, token_types=0, pad_id=_PAD_ID, **kwargs)
        given = provenance_of(self).arguments
        given["buckets"] = buckets
        if buckets < _BUCKETS:
            raise ValueError(
                f"MPNet sorts distances into {_BUCKETS} buckets, so buckets "
                f"(relative_attention_num_buckets) must be at least that, but is {buckets}."
            )
        self.bias = RelativeBias(
            given["heads"], _BUCKETS, _REACH, False, given["init_std"], rows=buckets
        )

    def attention_options(self, params: Params, x: Variable) -> dict[str, Any]:
        positions = np.arange(x.shape[-2])
        bias = self.bias(params, positions, positions)
        return {"bias": bias.reshape((1,) * (x.ndim - 2) + bias.shape)}


def _read_positions(config: Config) -> dict[str, Any]:
    return {"max_length": config.size("max_position_embeddings", 512) - _PAD_ID - 1}


def _write_positions(given: options.Arguments) -> dict[str, Any]:
    return {"max_position_embeddings": _PAD_ID + 1 + given["max_length"]}


_BLOCK = bert.BLOCK | projections("attn", " ".join(f"attention.attn.{x}" for x in "qkvo"))
FAMILY = dataclasses.replace(
    roberta_family("mpnet", "MPNet", 30527),
    model=MPNet,
    options=[
        options.size("vocab_size", "vocabulary", 30527),
        options.Option(_read_positions, _write_positions),
        options.size("relative_attention_num_buckets", "buckets", _BUCKETS),
        *bert.SHARED_OPTIONS,
    ],
    names=bert.EMBEDDINGS
    | {"pooler": "pooler.dense", "bias.table": "encoder.relative_attention_bias"}
    | under("blocks.*", "encoder.layer.*", _BLOCK | {"norm1": "attention.LayerNorm"}),
    prefix="mpnet.",
    # transformers reads these keys for BERT, but not for MPNet.
    harmless="classifier_dropout type_vocab_size",
)
register(FAMILY)
