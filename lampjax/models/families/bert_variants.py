"""RoBERTa, XLM-RoBERTa and DistilBERT."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from lampjax import nn
from lampjax.core.storage import TensorLike
from lampjax.models.families import bert
from lampjax.models.heads import ClassifierHead, Labels
from lampjax.models.hub import options
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Architecture, Family, projections, register, under
from lampjax.models.model import provenance_of
from lampjax.nn.containers import run_stage
from lampjax.ops import gelu, relu, tanh
from lampjax.ops.packing import positions_in_texts
from lampjax.params import Module, Params
from lampjax.variable import Variable


class RoBERTa(bert.BERT):
    """RoBERTa and XLM-RoBERTa, which are BERT with other positions and heads.

    Call it as [`BERT`][lj.models.BERT]. Its positions count only the tokens that are not `pad_id`,
    and start at `pad_id + 1`. Its classifier has a dense layer of its own instead of the pooler.
    `load` builds it for the model types `roberta` and `xlm-roberta`.

    Args:
        *args: BERT's positional arguments, which are `vocabulary`, `max_length`, `dim`, `layers`,
            `heads`, `hidden` and `dropout`.
        pad_id: The padding token. It takes up no position, and its embedding gets no gradient from
            being looked up.
        **kwargs: Any of those by name, and BERT's `attention_dropout`, `activation`, `eps`,
            `token_types`, `pooler`, `init_std`, `task`, `labels`, `head_dropout` and `tied`.

    Examples:
        >>> model = lj.models.RoBERTa(vocabulary=50, max_length=16, dim=8, layers=1, heads=2)
        >>> model.positions.rows
        18
    """

    classifies_pooled = False
    pad_id: int

    def __init__(self, *args: Any, pad_id: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, pad_id=pad_id, **kwargs)

    def places(self, ids: Variable, segments: TensorLike | None) -> TensorLike:
        real = ids.value != self.pad_id
        if segments is not None:
            return jnp.where(real, positions_in_texts(segments, real).value + 1, 0) + self.pad_id
        return jnp.where(real, real.cumsum(-1), 0) + self.pad_id

    def new_positions(self) -> nn.Embedding:
        return nn.Embedding(self.pad_id + 1 + self.max_length, self.dim, pad_id=self.pad_id)

    def new_head(
        self, labels: Labels | None, rate: float, given: options.Arguments
    ) -> Module | None:
        if self._task == "classify" and labels is not None:
            return ClassifierHead(self.dim, labels, rate, activation=tanh, input_dropout=rate)
        return super().new_head(labels, rate, {**given, "activation": gelu})


def _read_positions(config: Config) -> dict[str, Any]:
    if (pad_id := options.token("pad_token_id", "id", 1).read(config)["id"]) is None:
        config.malformed("pad_token_id", "a token's id")
    return {
        "pad_id": pad_id,
        "max_length": config.size("max_position_embeddings", 512) - pad_id - 1,
    }


def _write_positions(given: options.Arguments) -> dict[str, Any]:
    rows = given["pad_id"] + 1 + given["max_length"]
    return {"pad_token_id": given["pad_id"], "max_position_embeddings": rows}


def roberta_family(model_type: str, name: str, vocabulary: int) -> Family:
    classifier = {"head.dense": "classifier.dense", "head.out": "classifier.out_proj"}
    token_head = {"dense": "dense", "norm": "layer_norm", "out": "decoder", "bias": "bias"}
    return dataclasses.replace(
        bert.FAMILY,
        model_type=model_type,
        model=RoBERTa,
        options=[
            options.size("vocab_size", "vocabulary", vocabulary),
            options.Option(_read_positions, _write_positions),
            *bert.OPTIONS,
        ],
        architectures=bert.architectures(name)
        | {
            "classify": Architecture(f"{name}ForSequenceClassification", classifier),
            "fill": Architecture(f"{name}ForMaskedLM", under("head", "lm_head", token_head)),
        },
        prefix="roberta.",
        spare=["embeddings.position_ids", "pooler.*", "lm_head.bias"],
        copies={
            "lm_head.decoder.weight": "embeddings.word_embeddings.weight",
            "lm_head.decoder.bias": "lm_head.bias",
        },
        fillers=lambda model: bert.fillers(model, "lm_head.bias"),
    )


register(roberta_family("roberta", "Roberta", 50265))
register(roberta_family("xlm-roberta", "XLMRoberta", 30522))


class _OutputDropoutMLP(nn.MLP):
    """An MLP whose dropout follows its last layer."""

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        hidden = run_stage(self.activation, params, self.layers[0](params, x))
        return self.dropout(params, self.layers[1](params, hidden))


class DistilBERT(bert.BERT):
    """DistilBERT, which is BERT without a pooler or token types.

    Call it as [`BERT`][lj.models.BERT]. A call accepts `token_types`, but they change nothing. The
    default sizes are BERT's, so pass `layers=6` for the published size. `load` builds it for the
    model type `distilbert`.

    Args:
        *args: BERT's positional arguments, which are `vocabulary`, `max_length`, `dim`, `layers`,
            `heads`, `hidden` and `dropout`.
        answer_dropout: The dropout rate before the head of the task `"answer"`.
        **kwargs: Any of BERT's positional arguments by name, and its `attention_dropout`,
            `activation`, `eps`, `init_std`, `task`, `labels`, `head_dropout`, `tied` and `pad_id`.
            Here `head_dropout` is for `"classify"` alone, and `"tag"` uses `dropout`.

    Examples:
        >>> lj.models.DistilBERT(50, dim=8, layers=1, heads=2, task="classify", labels=2).labels
        ('LABEL_0', 'LABEL_1')
    """

    classifies_pooled = False

    def __init__(self, *args: Any, answer_dropout: float = 0.0, **kwargs: Any) -> None:
        self.answer_dropout = answer_dropout
        super().__init__(*args, token_types=0, pooler=False, **kwargs)
        provenance_of(self).arguments["answer_dropout"] = answer_dropout

    def new_block(self, given: options.Arguments) -> Module:
        mlp = _OutputDropoutMLP(
            [self.dim, given["hidden"], self.dim], given["activation"], given["dropout"]
        )
        named = {name: given[name] for name in ("eps", "attention_dropout")}
        return nn.TransformerBlock(self.dim, given["heads"], norm_first=False, mlp=mlp, **named)

    def new_head(
        self, labels: Labels | None, rate: float, given: options.Arguments
    ) -> Module | None:
        if self._task == "classify" and labels is not None:
            return ClassifierHead(self.dim, labels, rate, activation=relu)
        if self._task == "answer":
            return ClassifierHead(self.dim, ("start", "end"), self.answer_dropout)
        return super().new_head(labels, given["dropout"], given)


_BLOCK = projections("attn", " ".join(f"attention.{x}_lin" for x in ("q", "k", "v", "out"))) | {
    "norm1": "sa_layer_norm",
    "mlp.layers.0": "ffn.lin1",
    "mlp.layers.1": "ffn.lin2",
    "norm2": "output_layer_norm",
}
_CLASSIFIER = {"head.dense": "pre_classifier", "head.out": "classifier"}
_MASKED_TOKEN_HEAD = {
    "head.dense": "vocab_transform",
    "head.norm": "vocab_layer_norm",
    "head.out": "vocab_projector",
    "head.bias": "vocab_projector.bias",
}
_DISTILBERT = Family(
    "distilbert",
    DistilBERT,
    options=[
        options.size("vocab_size", "vocabulary", 30522),
        options.size("max_position_embeddings", "max_length", 512),
        options.size("dim", "dim", 768),
        options.depth("n_layers", "layers", 6),
        options.size("n_heads", "heads", 12),
        options.size("hidden_dim", "hidden", 3072),
        options.fraction("dropout", "dropout", 0.1),
        options.fraction("attention_dropout", "attention_dropout", 0.1),
        options.fraction("qa_dropout", "answer_dropout", 0.1),
        options.fraction("seq_classif_dropout", "head_dropout", 0.2)._replace(
            write=lambda given: {"seq_classif_dropout": given["head_dropout"] or 0.0}
        ),
        options.activation("activation", "activation", "gelu"),
        options.fraction("initializer_range", "init_std", 0.02),
        options.flag("tie_word_embeddings", "tied", True),
        options.token("pad_token_id", "pad_id", 0),
        options.fixed("is_decoder", False),
    ],
    names=bert.EMBEDDINGS | under("blocks.*", "transformer.layer.*", _BLOCK),
    architectures=bert.architectures("DistilBert")
    | {
        "classify": Architecture("DistilBertForSequenceClassification", _CLASSIFIER),
        "fill": Architecture("DistilBertForMaskedLM", _MASKED_TOKEN_HEAD),
    },
    prefix="distilbert.",
    # sinusoidal_pos_embds only chose the initial position embeddings, which the checkpoint stores.
    harmless="sinusoidal_pos_embds tie_weights_",
    spare=["embeddings.position_ids"],
    other_heads={"MultipleChoice": "*classifier.*"},
    copies={"vocab_projector.weight": "embeddings.word_embeddings.weight"},
)
register(_DISTILBERT)
