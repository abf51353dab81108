"""BERT."""

from typing import Any

import numpy as np

from lampjax import nn
from lampjax.core.storage import TensorLike
from lampjax.core.types import NumpyArray
from lampjax.models.blocks import run_blocks
from lampjax.models.heads import Labels, MaskedTokenHead, text_head
from lampjax.models.hub import options
from lampjax.models.hub.family import Architecture, Family, Tensors, projections, register, under
from lampjax.models.model import Model, with_normal_init
from lampjax.models.text import (
    as_ids,
    check_packable,
    given_inputs,
    key_mask,
    like_ids,
    real_tokens,
    with_mask_check,
)
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import as_variable, positive, with_rank_of
from lampjax.ops import gelu
from lampjax.ops.packing import positions_in_texts
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable


class BERT(Model):
    """BERT, a text encoder with learned position embeddings.

    Call it as `model(params, ids, mask=None, token_types=None)`. The default sizes are those of
    BERT-base. `load` builds it for the model type `bert`.

    Args:
        vocabulary: The number of different tokens.
        max_length: The largest number of tokens in one text.
        dim: The width of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
        hidden: The width of each MLP's hidden layer, by default `4 * dim`.
        dropout: The dropout rate of the embeddings and inside the blocks.
        attention_dropout: The dropout rate of the attention weights, by default `dropout`.
        activation: The activation function of the MLPs.
        eps: The number that each norm adds to the variance.
        token_types: The number of token types. With 0, the model has no embeddings for them.
        pooler: Whether a model for the task `"features"` has the dense layer that `pool` applies.
            BERT's classifier always has it, and the other tasks never do.
        init_std: The standard deviation of the normal distribution that new matrices are drawn
            from.
        task: One of `"features"`, `"embed"`, `"classify"`, `"tag"`, `"answer"` and `"fill"`.
            [`Model`][lj.models.Model] says what a call returns for each.
        labels: The number of classes, or their names. The tasks `"classify"` and `"tag"` need it,
            and the others refuse it.
        head_dropout: The dropout rate before the head of `"classify"` or `"tag"`, by default
            `dropout`.
        tied: Whether the output layer of `"fill"` shares its matrix with the token embeddings.
        pad_id: The padding token. Looking it up gives its embedding no gradient.

    Examples:
        >>> model = lj.models.BERT(vocabulary=50, max_length=16, dim=8, layers=1, heads=2)
        >>> jax.jit(model)(model.init(jax.random.key(0)), np.array([[3, 1, 4]])).shape
        (1, 3, 8)
    """

    tasks = ("features", "embed", "classify", "tag", "answer", "fill")
    #: Whether the classifier reads the pooler's output, instead of the first token's state.
    classifies_pooled = True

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
        task: str = "features",
        labels: Labels | None = None,
        head_dropout: float | None = None,
        tied: bool = True,
        pad_id: int | None = None,
    ) -> None:
        hidden = 4 * dim if hidden is None else hidden
        attention_dropout = dropout if attention_dropout is None else attention_dropout
        super().__init__(given := dict(locals()))
        self.vocabulary, self.pad_id = positive(self, "vocabulary", vocabulary), pad_id
        self.max_length = positive(self, "max_length", max_length)
        self.dim = positive(self, "dim", dim)
        self.tokens = with_normal_init(nn.Embedding(vocabulary, dim, pad_id=pad_id), init_std)
        self.positions = with_normal_init(self.new_positions(), init_std)
        self.token_types = with_normal_init(
            nn.Embedding(token_types, dim) if token_types else None, init_std
        )
        self.norm = nn.LayerNorm(dim, eps)
        self.dropout = nn.Dropout(dropout)
        count = positive(self, "layers", layers)
        self.blocks = [with_normal_init(self.new_block(given), init_std) for _ in range(count)]
        if task != "features":
            pooler = task == "classify" and self.classifies_pooled
        self.pooler = with_normal_init(nn.Linear(dim, dim) if pooler else None, init_std)
        rate = dropout if head_dropout is None else head_dropout
        self.head = with_normal_init(self.new_head(labels, rate, given), init_std)

    def __call__(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        token_types: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """Encodes a batch of texts, and applies the head of the model's task.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. The
                padding must be on the right. By default every token is real.
            token_types: For a pair of texts, the part that each token is in, as integers in the
                shape of `ids`. By default they are all 0.
            segments: For rows that hold several texts, the number of each token's text, in the
                shape of `ids`. Texts are numbered from 1, and padding is 0, as
                [`lj.data.Packed`][lj.data.Packed] makes them. Each text then gives what it would
                give alone.

        Returns:
            For the task `"features"`, the last hidden states, of shape `(..., time, dim)`.
            [`Model`][lj.models.Model] lists the results of the other tasks.

        Raises:
            ShapeError: If a text has more tokens than `max_length`.
            TypeError: If `ids` is text, a tokenizer's whole output, or not integers.
            ValueError: If `segments` is given for `"classify"` or `"embed"`, which return one
                result for a whole row.
        """
        check_packable(self, self._task, segments)
        states = self.features(params, ids, mask, token_types, **given_inputs(segments=segments))
        if self._task == "fill":
            return self.head(params, states, self.tokens)
        if self._task == "classify":
            states = self.pool(params, states) if self.classifies_pooled else states[..., 0, :]
        return self._apply_head(params, states, real_tokens(self, mask, as_ids(self, ids)))

    def features(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        token_types: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """Runs the encoder without its head.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. The
                padding must be on the right. By default every token is real.
            token_types: For a pair of texts, the part that each token is in. By default all 0.
            segments: For packed rows, the number of each token's text from 1, with 0 for padding.

        Returns:
            The last hidden states, of shape `(..., time, dim)`.
        """
        ids = as_ids(self, ids, self.max_length, segments)
        types = 0 if token_types is None else like_ids(self, "token_types", token_types, ids)
        x, real = self.tokens(params, ids), real_tokens(self, mask, ids)
        places = self.places(ids, segments)
        for table, rows in ((self.token_types, types), (self.positions, places)):
            x = x if table is None else x + with_rank_of(x, table(params, rows))
        x = with_mask_check(self.dropout(params, self.norm(params, x)), mask)
        more = given_inputs(segments=segments) | self.attention_options(params, x)
        return run_blocks(params, self.blocks, x, mask=key_mask(real), **more)

    def pool(self, params: Params, states: TensorLike) -> Variable:
        """Applies the pooler and then tanh to the first token's state, as BERT's classifier does.

        Args:
            params: The model's weights.
            states: The result of `features`, of shape `(..., time, dim)`.

        Returns:
            One vector for each text, of shape `(..., dim)`.

        Raises:
            ValueError: If the model has no pooler.
        """
        if self.pooler is None:
            raise ValueError(f"{describe(self)} was built or saved without a pooler.")
        return self.pooler(params, as_variable(states)[..., 0, :]).tanh()

    # The variants of BERT override the methods below.

    def attention_options(self, params: Params, x: Variable) -> dict[str, Any]:
        """Computes extra keyword arguments for every block, such as MPNet's attention bias.

        Only lampjax calls this method. A variant of BERT may override it.

        Args:
            params: The model's weights.
            x: The input of the first block, of shape `(..., time, dim)`.

        Returns:
            The arguments by name. BERT has none.
        """
        return {}

    def places(self, ids: Variable, segments: TensorLike | None) -> TensorLike:
        """Finds each token's row in the table of position embeddings.

        Only lampjax calls this method. A variant of BERT may override it.

        Args:
            ids: Token ids, as integers of shape `(..., time)`.
            segments: For packed rows, the number of each token's text, and otherwise None.

        Returns:
            Integers of shape `(time,)` or `(..., time)`.
        """
        return np.arange(ids.shape[-1]) if segments is None else positions_in_texts(segments)

    def new_positions(self) -> nn.Embedding:
        """Builds the position embeddings.

        Only the constructor calls this method. A variant of BERT may override it.

        Returns:
            A table with a row for every index that `places` can return.
        """
        return nn.Embedding(self.max_length, self.dim)

    def new_block(self, given: options.Arguments) -> Module:
        """Builds one transformer block.

        Only the constructor calls this method. A variant of BERT may override it.

        Args:
            given: The constructor's arguments, by name.

        Returns:
            A block that applies its norms after the attention and after the MLP.
        """
        sizes = (given[name] for name in ("dim", "heads", "hidden", "dropout"))
        named = {name: given[name] for name in ("activation", "eps", "attention_dropout")}
        return nn.TransformerBlock(*sizes, norm_first=False, **named)

    def new_head(
        self, labels: Labels | None, rate: float, given: options.Arguments
    ) -> Module | None:
        """Builds the head for the model's task.

        Only the constructor calls this method. A variant of BERT may override it.

        Args:
            labels: The number of classes or their names, or None if the task has no classes.
            rate: The dropout rate before a head that has classes.
            given: The constructor's arguments, by name.

        Returns:
            The head, or None for the task `"features"`.
        """
        if self._task == "fill":
            return MaskedTokenHead(
                self.dim, self.vocabulary, given["activation"], given["eps"], given["tied"]
            )
        return text_head(self._task, self.dim, labels, rate)


def has_pooler(tensors: Tensors) -> dict[str, Any]:
    """The argument `pooler`. An identity matrix is what `identity_pooler` wrote, so it is none."""
    weight = tensors.get("pooler.dense.weight")
    return {"pooler": weight is not None and not np.array_equal(weight, np.eye(len(weight)))}


def identity_pooler(model: Any, width: int) -> dict[str, NumpyArray]:
    """The tensors of an identity pooler, if transformers expects a pooler and `model` has none."""
    if model.task not in ("features", "embed") or model.pooler is not None:
        return {}
    return {"pooler.dense.weight": np.eye(width), "pooler.dense.bias": np.zeros(width)}


def fillers(model: BERT, tied_bias: str) -> dict[str, NumpyArray]:
    """The tensors that transformers expects and `model` lacks: a pooler, or an unused bias."""
    is_untied = model.task == "fill" and model.head.bias is None
    bias = {tied_bias: np.zeros(model.vocabulary)} if is_untied else {}
    return identity_pooler(model, model.dim) | bias


def architectures(name: str) -> dict[str, Architecture]:
    """The Architectures that BERT and its variants share. `name` begins each class's name."""
    return {
        "features": Architecture(f"{name}Model"),
        "tag": Architecture(f"{name}ForTokenClassification", {"head.out": "classifier"}),
        "answer": Architecture(f"{name}ForQuestionAnswering", {"head.out": "qa_outputs"}),
    }


#: The options that BERT shares with MPNet.
SHARED_OPTIONS = [
    options.size("hidden_size", "dim", 768),
    options.depth("num_hidden_layers", "layers", 12),
    options.size("num_attention_heads", "heads", 12),
    options.size("intermediate_size", "hidden", 3072),
    options.fraction("hidden_dropout_prob", "dropout", 0.1),
    options.fraction("attention_probs_dropout_prob", "attention_dropout", 0.1),
    options.activation("hidden_act", "activation", "gelu"),
    options.fraction("layer_norm_eps", "eps", 1e-12),
    options.fraction("initializer_range", "init_std", 0.02),
    options.flag("tie_word_embeddings", "tied", True),
    options.fixed("position_embedding_type", "absolute"),
    options.fixed("is_decoder", False),
]
OPTIONS = [
    *SHARED_OPTIONS,
    options.fraction("classifier_dropout", "head_dropout", None),
    options.size("type_vocab_size", "token_types", 2),
    options.fixed("directionality", "bidi"),
    options.fixed("pooler_type", "first_token_transform"),
]
EMBEDDINGS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_ATTENTION = "attention.self.query attention.self.key attention.self.value attention.output.dense"
BLOCK = projections("attn", _ATTENTION) | {
    "norm1": "attention.output.LayerNorm",
    "mlp.layers.0": "intermediate.dense",
    "mlp.layers.1": "output.dense",
    "norm2": "output.LayerNorm",
}
_MASKED_TOKEN_HEAD = {
    "dense": "transform.dense",
    "norm": "transform.LayerNorm",
    "out": "decoder",
    "bias": "bias",
}
FAMILY = Family(
    "bert",
    BERT,
    options=[
        options.size("vocab_size", "vocabulary", 30522),
        options.size("max_position_embeddings", "max_length", 512),
        options.token("pad_token_id", "pad_id", 0),
        *OPTIONS,
    ],
    names=EMBEDDINGS | {"pooler": "pooler.dense"} | under("blocks.*", "encoder.layer.*", BLOCK),
    architectures=architectures("Bert")
    | {
        "classify": Architecture("BertForSequenceClassification", {"head.out": "classifier"}),
        "fill": Architecture(
            "BertForMaskedLM BertForPreTraining",
            under("head", "cls.predictions", _MASKED_TOKEN_HEAD),
        ),
    },
    prefix="bert.",
    # These are left over from the TensorFlow release.
    harmless="pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head",
    # Older checkpoints store the position ids. Most heads do not read the pooler.
    spare=["embeddings.position_ids", "pooler.*", "cls.seq_relationship.*", "cls.predictions.bias"],
    other_heads={"MultipleChoice": "classifier.*"},
    copies={
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    inspect=has_pooler,
    fillers=lambda model: fillers(model, "cls.predictions.bias"),
)
register(FAMILY)
