"""ModernBERT."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax import nn
from lampjax.core.op import Floats, Index, Mask, op
from lampjax.core.storage import TensorLike
from lampjax.core.types import KeyArray
from lampjax.models.blocks import run_blocks
from lampjax.models.families.decoder_options import FULL, SLIDING
from lampjax.models.families.rope import global_and_local_rope
from lampjax.models.heads import ClassifierHead, Labels, Pooling, TokenLogits, pooled
from lampjax.models.hub import options
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Architecture, Family, projections, register, under
from lampjax.models.model import Model, with_normal_init
from lampjax.models.text import (
    as_ids,
    check_packable,
    given_inputs,
    key_mask,
    real_tokens,
    with_mask_check,
)
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import is_zero, positive
from lampjax.nn.lora import side_by_side
from lampjax.ops import attention, gelu
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable

_GLOBAL_BASE, _LOCAL_BASE = 160_000.0, 10_000.0


class LocalAttention(nn.MultiHeadAttention):
    """Self-attention to the tokens at most `reach` positions away, on either side.

    `mask` marks the real keys, and has the shape (..., 1, 1, time).
    """

    def __init__(self, *args: Any, reach: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reach = reach

    def __call__(  # type: ignore[override]
        self,
        params: Params,
        x: Variable,
        *,
        mask: Variable | None = None,
        segments: Variable | None = None,
    ) -> Variable:
        if (length := x.shape[-2]) <= self.reach + 1:
            return super().__call__(params, x, mask=mask, segments=segments)
        rows = None if segments is None else segments.reshape((-1, length))
        q, k, v = (
            y.reshape((-1, length, self.heads, self.head_dim))
            for y in side_by_side(params, x, self.query, self.key, self.value)
        )
        q, k = (self.rotary(params, y, segments=rows) for y in (q, k))  # type: ignore[misc]
        real = None if mask is None else mask.reshape((-1, length))
        drops = not is_zero(self.dropout) and params.training
        rate, key = (self.dropout, params.next_key()) if drops else (0.0, None)
        y = _attend_nearby(q, k, v, real, rows, self.reach, rate, key)
        return self.out(params, y.reshape(x.shape))


@op(name="attention")
def _attend_nearby(
    q: Floats,
    k: Floats,
    v: Floats,
    real: Mask | None,
    segments: Index | None,
    reach: int,
    dropout: float,
    key: KeyArray | None,
) -> Array:
    """Local attention whose cost is linear in the length.

    A long row is cut into chunks, and each chunk of queries attends to its own keys and to `reach`
    more on each side.
    """
    batch, length = q.shape[:2]
    size = max(2 * reach, 1)
    size, margin = (size, reach) if length > 2 * size else (length, 0)
    count = -(-length // size)

    def chunks(x: Array, margin: int) -> Array:
        """(batch, length, ...) as (batch * count, size + 2 * margin, ...), with zeros outside."""
        ends = (margin, (count + 1) * size - length - margin)
        x = jnp.pad(x, [(0, 0), ends, *[(0, 0)] * (x.ndim - 2)])
        x = x.reshape(batch, count + 1, size, *x.shape[2:])
        x = jnp.concatenate([x[:, :-1], x[:, 1:, : 2 * margin]], 2)
        return x.reshape(batch * count, *x.shape[2:])

    offsets = np.arange(size + 2 * margin) - margin - np.arange(size)[:, None]
    real = jnp.ones((batch, length), bool) if real is None else real
    mask = (abs(offsets) <= reach)[None] & chunks(real, margin)[:, None]
    if segments is not None:
        mask &= chunks(segments, 0)[:, :, None] == chunks(segments, margin)[:, None]
    q, k, v = chunks(q, 0), chunks(k, margin), chunks(v, margin)
    y = attention(q, k, v, mask=mask[:, None], dropout=dropout, key=key).value
    return y.reshape(batch, count * size, *y.shape[2:])[:, :length]


class ModernBERTBlock(Module):
    """Attention and then a gated MLP, each after a norm. Dropout follows only the attention."""

    def __init__(self, given: options.Arguments, is_first: bool, is_global: bool) -> None:
        dim, rate = given["dim"], given["attention_dropout"]
        norm = functools.partial(nn.LayerNorm, dim, given["eps"], bias=given["norm_bias"])
        self.norm1 = None if is_first else norm()  # The embeddings were just normalised.
        sizes, bias = (dim, given["heads"], rate), given["attention_bias"]
        self.attn = (
            nn.MultiHeadAttention(*sizes, bias=bias, rotary=given["rotary"])
            if is_global
            else LocalAttention(
                *sizes, bias=bias, rotary=given["local_rotary"], reach=given["window"] // 2
            )
        )
        self.dropout = nn.Dropout(rate)
        self.norm2 = norm()
        self.mlp = nn.GatedMLP(
            dim, given["hidden"], given["activation"], given["mlp_dropout"], bias=given["mlp_bias"]
        )

    def __call__(self, params: Params, x: Variable, **masks: Any) -> Variable:
        y = self.attn(params, x if self.norm1 is None else self.norm1(params, x), **masks)
        x = x + self.dropout(params, y)
        return x + self.mlp(params, self.norm2(params, x))


class ModernBERT(Model):
    """ModernBERT, a text encoder with rotary positions and both global and local attention.

    Call it as `model(params, ids, mask=None)`. The default sizes are those of ModernBERT-base. The
    heads of `"classify"`, `"tag"`, `"answer"` and `"fill"` begin with `model.transform`, which is a
    dense layer, an activation and a norm. `load` builds it for the model type `modernbert`.

    Args:
        vocabulary: The number of different tokens.
        max_length: The largest number of tokens in one text. `nn.DynamicScaling` removes the limit.
        dim: The width of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
        hidden: The width of each gated MLP's hidden layer.
        window: In a local layer, each token attends to `window // 2` tokens on each side.
        global_every: The first layer, and then one in this many, attends to the whole text.
        is_global: For each layer, whether it attends to the whole text. It overrides
            `global_every`.
        rotary: The rotary positions of the global layers, by default with a base of 160,000.
        local_rotary: The rotary positions of the local layers, by default with a base of 10,000.
        activation: The activation function of the MLPs' gates.
        eps: The number that each norm adds to the variance.
        embedding_dropout: The dropout rate of the embeddings.
        attention_dropout: The dropout rate of the attention weights and of the attention's output.
        mlp_dropout: The dropout rate inside the MLPs.
        attention_bias: Whether the attention's projections have biases.
        mlp_bias: Whether the MLPs have biases.
        norm_bias: Whether the norms have biases.
        init_std: The standard deviation of the normal distribution that new matrices are drawn
            from.
        task: One of `"features"`, `"embed"`, `"classify"`, `"tag"`, `"answer"` and `"fill"`.
            [`Model`][lj.models.Model] says what a call returns for each.
        labels: The number of classes, or their names. The tasks `"classify"` and `"tag"` need it,
            and the others refuse it.
        pooling: `"cls"` to classify from the first token's state, or `"mean"` from the mean of the
            real tokens' states.
        head_dropout: The dropout rate before the last layer of `"classify"`, `"tag"` or `"answer"`.
        transform_activation: The activation function of `transform`.
        transform_bias: Whether the dense layer of `transform` has a bias.
        output_bias: Whether the output layer of `"fill"` has a bias.
        tied: Whether the output layer of `"fill"` shares its matrix with the token embeddings.
        pad_id: The padding token. Looking it up gives its embedding no gradient.

    Examples:
        >>> model = lj.models.ModernBERT(50, dim=8, layers=2, heads=2, hidden=8, window=2)
        >>> jax.jit(model)(model.init(jax.random.key(0)), np.array([[3, 1, 4]])).shape
        (1, 3, 8)
    """

    tasks = ("features", "embed", "classify", "tag", "answer", "fill")

    def __init__(
        self,
        vocabulary: int = 50368,
        max_length: int = 8192,
        dim: int = 768,
        layers: int = 22,
        heads: int = 12,
        hidden: int = 1152,
        *,
        window: int = 128,
        global_every: int = 3,
        is_global: Sequence[bool] | None = None,
        rotary: nn.Rotary | None = None,
        local_rotary: nn.Rotary | None = None,
        activation: Stage = gelu,
        eps: float = 1e-5,
        embedding_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        mlp_dropout: float = 0.0,
        attention_bias: bool = False,
        mlp_bias: bool = False,
        norm_bias: bool = False,
        init_std: float = 0.02,
        task: str = "features",
        labels: Labels | None = None,
        pooling: str = "cls",
        head_dropout: float = 0.0,
        transform_activation: Stage = gelu,
        transform_bias: bool = False,
        output_bias: bool = True,
        tied: bool = True,
        pad_id: int | None = None,
    ) -> None:
        rotary = rotary or nn.Rotary(base=_GLOBAL_BASE)
        local_rotary = local_rotary or nn.Rotary(base=_LOCAL_BASE)
        if is_global is None:
            is_global = [
                i % positive(self, "global_every", global_every) == 0 for i in range(layers)
            ]
        super().__init__(given := dict(locals()))
        if len(is_global) != positive(self, "layers", layers):
            raise ValueError(
                f"{describe(self)}: is_global needs a flag for each of {layers} layers."
            )
        if pooling not in ("cls", "mean"):
            raise ValueError(f'{describe(self)}: pooling is "cls" or "mean", not {pooling!r}.')
        positive(self, "window", window)
        self.vocabulary, self.pad_id = positive(self, "vocabulary", vocabulary), pad_id
        is_unlimited = any(isinstance(x.scaling, nn.DynamicScaling) for x in (rotary, local_rotary))
        self.max_length = None if is_unlimited else positive(self, "max_length", max_length)
        self.pooling = pooling
        self.tokens = with_normal_init(nn.Embedding(vocabulary, dim, pad_id=pad_id), init_std)
        self.input_norm = nn.LayerNorm(dim, eps, bias=norm_bias)
        self.dropout = nn.Dropout(embedding_dropout)
        self.blocks = [
            with_normal_init(ModernBERTBlock(given, i == 0, x), init_std)
            for i, x in enumerate(is_global)
        ]
        self.norm = nn.LayerNorm(dim, eps, bias=norm_bias)
        transform = nn.Sequential(
            nn.Linear(dim, dim, transform_bias),
            transform_activation,
            nn.LayerNorm(dim, eps, bias=norm_bias),
        )
        self.transform = with_normal_init(
            None if task in ("features", "embed") else transform, init_std
        )
        head: Module | None = Pooling() if task == "embed" else None
        if task == "fill":
            head = TokenLogits(dim, vocabulary, tied, output_bias)
        elif task == "answer" or labels is not None:
            head = ClassifierHead(dim, ("start", "end") if labels is None else labels, head_dropout)
        self.head = with_normal_init(head, init_std)

    def __call__(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """Encodes a batch of texts, and applies the head of the model's task.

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
            For the task `"features"`, the last hidden states, of shape `(..., time, dim)`.
            [`Model`][lj.models.Model] lists the results of the other tasks.

        Raises:
            ShapeError: If a text has more tokens than `max_length`.
            ValueError: If `segments` is given for `"classify"` or `"embed"`, which return one
                result for a whole row.
        """
        check_packable(self, self._task, segments)
        states = self.features(params, ids, mask, segments=segments)
        real = real_tokens(self, mask, as_ids(self, ids))
        if self._task == "classify":
            states = pooled(states, real, [self.pooling])
        if self.transform is not None:
            states = self.transform(params, states)
        if self._task == "fill":
            return self.head(params, states, self.tokens)
        return self._apply_head(params, states, real)

    def features(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """Runs the encoder without `transform` and the head.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. By
                default every token is real.
            segments: For packed rows, the number of each token's text from 1, with 0 for padding.

        Returns:
            The last hidden states, of shape `(..., time, dim)`.
        """
        ids = as_ids(self, ids, self.max_length, segments)
        x = self.dropout(params, self.input_norm(params, self.tokens(params, ids)))
        masks = given_inputs(mask=key_mask(real_tokens(self, mask, ids)), segments=segments)
        return self.norm(params, run_blocks(params, self.blocks, with_mask_check(x, mask), **masks))


def _read_layers(config: Config) -> dict[str, Any]:
    count, is_global = config.size("num_hidden_layers", 22), None
    if (kinds := config.get("layer_types")) is not None:
        is_list = isinstance(kinds, list) and len(kinds) == count
        if not is_list or not all(kind in (FULL, SLIDING) for kind in kinds):
            config.malformed("layer_types", f"{FULL} or {SLIDING} for each layer")
        is_global = [kind == FULL for kind in kinds]
    window, reach = config.size("local_attention", 128), config.size("sliding_window", None)
    return {"is_global": is_global, "window": 2 * reach if reach else window}


def _write_layers(given: options.Arguments) -> dict[str, Any]:
    kinds = [FULL if x else SLIDING for x in given["is_global"]]
    return {"layer_types": kinds, "local_attention": given["window"]}


_BLOCK = projections("attn", "attn.Wqkv attn.Wqkv attn.Wqkv attn.Wo") | {
    "norm1": "attn_norm",
    "norm2": "mlp_norm",
    "mlp.gate": "mlp.Wi",
    "mlp.up": "mlp.Wi",
    "mlp.down": "mlp.Wo",
}
_TRANSFORM = {"transform.0": "head.dense", "transform.2": "head.norm"}
_CLASSIFIER = _TRANSFORM | {"head.out": "classifier"}
_MASKED_TOKEN_HEAD = _TRANSFORM | {"head.out": "decoder", "head.bias": "decoder.bias"}
FAMILY = Family(
    "modernbert",
    ModernBERT,
    options=[
        options.size("vocab_size", "vocabulary", 50368),
        options.size("hidden_size", "dim", 768),
        options.size("num_attention_heads", "heads", 12),
        options.size("intermediate_size", "hidden", 1152),
        options.depth("num_hidden_layers", "layers", 22),
        options.size("global_attn_every_n_layers", "global_every", 3),
        options.Option(_read_layers, _write_layers),
        global_and_local_rope(8192, _GLOBAL_BASE, _LOCAL_BASE),
        options.activation("hidden_activation", "activation", "gelu"),
        options.fraction("norm_eps", "eps", 1e-5),
        *(
            options.fraction(name, name, 0.0)
            for name in ("embedding_dropout", "attention_dropout", "mlp_dropout")
        ),
        *(options.flag(name, name, False) for name in ("attention_bias", "mlp_bias", "norm_bias")),
        options.fraction("initializer_range", "init_std", 0.02),
        options.plain(
            "classifier_pooling", "pooling", lambda x: x.choice("classifier_pooling", "cls", "mean")
        ),
        options.fraction("classifier_dropout", "head_dropout", 0.0),
        options.activation("classifier_activation", "transform_activation", "gelu"),
        options.flag("classifier_bias", "transform_bias", False),
        options.flag("decoder_bias", "output_bias", True),
        options.flag("tie_word_embeddings", "tied", True),
        options.token("pad_token_id", "pad_id", 50283),
        *(options.fixed(name, False) for name in ("causal_mask", "is_causal", "is_decoder")),
    ],
    names={"tokens": "embeddings.tok_embeddings", "input_norm": "embeddings.norm"}
    | {"norm": "final_norm"}
    | under("blocks.*", "layers.*", _BLOCK),
    architectures={
        "features": Architecture("ModernBertModel"),
        "classify": Architecture("ModernBertForSequenceClassification", _CLASSIFIER),
        "tag": Architecture("ModernBertForTokenClassification", _CLASSIFIER),
        "answer": Architecture("ModernBertForQuestionAnswering", _CLASSIFIER),
        "fill": Architecture("ModernBertForMaskedLM", _MASKED_TOKEN_HEAD),
    },
    prefix="model.",
    # Most of these keys concern speed or special tokens. The last five belong to BERT, and
    # transformers also ignores them for ModernBERT.
    harmless="""
        cls_token_id deterministic_flash_attn initializer_cutoff_factor mask_token_id
        reference_compile repad_logits_with_grad sparse_pred_ignore_index sparse_prediction
        attention_probs_dropout_prob hidden_act hidden_dropout_prob layer_norm_eps
        position_embedding_type
    """,
    other_heads={"MultipleChoice": "classifier.*"},
    copies={"decoder.weight": "embeddings.tok_embeddings.weight"},
)
register(FAMILY)
