"""T5, and its encoder alone."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from lampjax import nn
from lampjax.core.storage import TensorLike
from lampjax.models.heads import Pooling
from lampjax.models.hub import options
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Architecture, Family, Tensors, projections, register, under
from lampjax.models.hub.weights import are_equal
from lampjax.models.language import SequenceToSequence
from lampjax.models.model import Model, started
from lampjax.models.stack import Stack
from lampjax.models.text import (
    as_ids,
    check_packable,
    checked_against,
    over_keys,
    packing,
    real_tokens,
)
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import positive
from lampjax.ops import relu
from lampjax.params import Module, Params, init
from lampjax.variable import Variable


class RelativeBias(Module):
    """A learned score (heads, queries, keys) for each distance. Far ones share `buckets`.

    The table may have more `rows` than there are buckets. Nothing reads those.
    """

    def __init__(
        self, heads: int, buckets: int, reach: int, causal: bool, std: float, rows: int = 0
    ) -> None:
        self.buckets = buckets
        self.table = nn.Embedding(max(buckets, rows), heads, init=init.normal(std))
        self.reach, self.causal = positive(self, "reach", reach), causal
        if not 0 < buckets // (2 if causal else 4) < reach:
            raise ValueError(
                f"RelativeBias cannot share {buckets} buckets among {reach} distances."
            )

    def __call__(self, params: Params, queries: Any, keys: Any) -> Variable:
        """`queries` and `keys` are places. The queries may have batch axes."""
        keys = jnp.expand_dims(keys, range(queries.ndim))
        offsets = jnp.clip(keys - queries[..., None], -self.reach, self.reach)
        buckets = jnp.asarray(self._buckets())[offsets + self.reach]
        return self.table(params, buckets).transpose(-1, -2).transpose(-2, -3)

    def _buckets(self) -> np.ndarray[Any, Any]:
        """Of the offsets from -reach to reach. Rounding in float32 decides some, as in training."""
        offsets, count = (
            np.arange(-self.reach, self.reach + 1),
            self.buckets // (2 - self.causal),
        )
        distances, exact = np.maximum(-offsets, 0) if self.causal else abs(offsets), count // 2
        ratios = np.maximum(distances, exact).astype("f4") / exact
        logs = np.log(ratios, dtype="f8").astype("f4") / math.log(self.reach / exact)
        far = np.minimum(exact + (logs * (count - exact)).astype(int), count - 1)
        return np.where(distances < exact, distances, far) + count * (
            (offsets > 0) & (not self.causal)
        )


class T5(SequenceToSequence):
    """An encoder-decoder for text: `model(params, ids, decoder_ids, mask=None)`.

    With `gated`, the MLPs are GatedMLPs. With `scaled`, the output layer reads the states divided
    by the square root of `dim`.

    >>> model = lj.models.T5(vocabulary=50, dim=8, layers=1, heads=2, hidden=8, head_dim=4)
    >>> model.generate(model.init(jax.random.key(0)), [[3, 1, 4]], 5).shape
    (1, 6)
    """

    def __init__(
        self,
        vocabulary: int = 32128,
        dim: int = 512,
        layers: int = 6,
        heads: int = 8,
        hidden: int = 2048,
        dropout: float = 0.0,
        *,
        decoder_layers: int | None = None,
        head_dim: int = 64,
        buckets: int = 32,
        reach: int = 128,
        activation: Stage = relu,
        gated: bool = False,
        eps: float = 1e-6,
        tied: bool = True,
        scaled: bool = True,
        start_id: int = 0,
        pad_id: int | None = 0,
        task: str = "generate",
    ) -> None:
        super().__init__(given := dict(locals()))
        self.vocabulary = positive(self, "vocabulary", vocabulary)
        self.start_id, self.pad_id = start_id, pad_id
        self.output_scale = dim**-0.5 if scaled else 1.0
        self.tokens = nn.Embedding(vocabulary, dim)
        self.encoder = _stack(self, given, layers, decodes=False)
        self.decoder = _stack(self, given, decoder_layers or layers, decodes=True)
        has_head = task == "generate" and not tied
        self.head = started(nn.Linear(dim, vocabulary, False) if has_head else None, dim**-0.5)

    def encode(
        self,
        params: Params,
        source: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        return _encoded(self, params, source, mask, segments)


class T5Encoder(Model):
    """T5's encoder, with T5's arguments: `model(params, ids, mask=None)` gives its states."""

    tasks = ("features", "embed")

    def __init__(self, *args: Any, task: str = "features", **kwargs: Any) -> None:
        given = inspect.signature(T5).bind(*args, task=task, **kwargs)
        given.apply_defaults()
        super().__init__(given.arguments)
        self.tokens = nn.Embedding(given.arguments["vocabulary"], given.arguments["dim"])
        self.encoder = _stack(self, given.arguments, given.arguments["layers"], decodes=False)
        self.head = Pooling() if task == "embed" else None

    def __call__(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        check_packable(self, self._task, segments)
        real = real_tokens(self, mask, as_ids(self, ids))
        return self._output(params, self.features(params, ids, mask, segments=segments), real)

    def features(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """The last hidden states, (..., time, dim)."""
        return _encoded(self, params, ids, mask, segments)


def _stack(model: Model, given: options.Arguments, layers: int, decodes: bool) -> Stack:
    dim, heads, width, rate = (given[name] for name in ("dim", "heads", "head_dim", "dropout"))
    norm, std = functools.partial(nn.RMSNorm, eps=given["eps"]), dim**-0.5

    def attention() -> nn.MultiHeadAttention:
        layer = nn.MultiHeadAttention(dim, heads, rate, bias=False, head_dim=width, scale=1)
        # The scores are not scaled, so the queries start small instead.
        return started(layer, std).replace("query", lambda x: started(x, std * width**-0.5))

    def block() -> Module:
        mlp: Module = nn.MLP([dim, given["hidden"], dim], given["activation"], rate, bias=False)
        if given["gated"]:
            mlp = nn.GatedMLP(dim, given["hidden"], given["activation"], rate)
        parts: dict[str, Any] = {
            "dropout": rate,
            "norm": norm,
            "attention": attention(),
            "mlp": mlp,
        }
        if decodes:
            return nn.DecoderBlock(dim, cross_attention=attention(), **parts)
        return nn.TransformerBlock(dim, **parts)

    blocks = [block() for _ in range(positive(model, "layers", layers))]
    bias = RelativeBias(heads, given["buckets"], given["reach"], decodes, std)
    return Stack(blocks, norm(dim), rate, bias=bias, output_dropout=rate)


def _encoded(
    model: T5 | T5Encoder,
    params: Params,
    ids: TensorLike,
    mask: TensorLike | None,
    segments: TensorLike | None,
) -> Variable:
    ids = as_ids(model, ids, segments=segments)
    real = real_tokens(model, mask, ids)
    x = checked_against(model.tokens(params, ids), mask)
    return model.encoder(params, x, mask=over_keys(real), **packing(segments=segments))


def _read_mlp(config: Config) -> dict[str, Any]:
    kinds = [gate + name for name in ("relu", *options.ACTIVATIONS) for gate in ("", "gated-")]
    kind = config.choice("feed_forward_proj", *dict.fromkeys(kinds))
    name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    # Where these two are stored, they are what transformers goes by.
    gated = kind.startswith("gated-")
    return options.activation("dense_act_fn", "activation", name).read(config) | {
        "gated": config.choice("is_gated_act", gated, not gated)
    }


def _write_mlp(given: options.Arguments) -> dict[str, Any]:
    name, gated = options.activation_name(given["activation"], "relu"), given["gated"]
    kind = "gated-gelu" if gated and name == "gelu_new" else "gated-" * gated + name
    return {"feed_forward_proj": kind, "dense_act_fn": name, "is_gated_act": gated}


def _read_scaled(config: Config) -> dict[str, Any]:
    """Before transformers 5, one key said both whether the table is tied and whether to scale."""
    tied = config.choice("tie_word_embeddings", True, False)
    return {"scaled": config.choice("scale_decoder_outputs", tied, not tied)}


def _is_tied(tensors: Tensors) -> dict[str, Any]:
    head, table = tensors.get("lm_head.weight"), tensors.get("shared.weight")
    return {"tied": head is None or table is None or are_equal(head, table)}


def _names(stack: str, *branches: dict[str, str]) -> dict[str, str]:
    """Each branch of a block is a numbered layer, with its own norm."""
    names = {
        f"{stack}.bias.table": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{stack}.norm": f"{stack}.final_layer_norm",
    }
    for i, branch in enumerate(branches):
        branch = branch | {f"norm{i + 1}": "layer_norm"}
        names |= under(f"{stack}.blocks.*", f"{stack}.block.*.layer.{i}", branch)
    return names


_SELF = projections("attn", " ".join(f"SelfAttention.{x}" for x in "qkvo"))
_CROSS = projections("cross_attn", " ".join(f"EncDecAttention.{x}" for x in "qkvo"))
_MLP = under(
    "mlp",
    "DenseReluDense",
    {"layers.0": "wi", "layers.1": "wo", "gate": "wi_0", "up": "wi_1", "down": "wo"},
)
FAMILY = Family(
    "t5",
    T5,
    options=[
        options.size("vocab_size", "vocabulary", 32128),
        options.size("d_model", "dim", 512),
        options.depth("num_layers", "layers", 6),
        options.depth("num_decoder_layers", "decoder_layers", None),
        options.size("num_heads", "heads", 8),
        options.size("d_kv", "head_dim", 64),
        options.size("d_ff", "hidden", 2048),
        options.size("relative_attention_num_buckets", "buckets", 32),
        options.size("relative_attention_max_distance", "reach", 128),
        options.fraction("dropout_rate", "dropout", 0.1),
        options.fraction("layer_norm_epsilon", "eps", 1e-6),
        options.token("decoder_start_token_id", "start_id", 0),
        options.token("pad_token_id", "pad_id", 0),
        options.Option(_read_mlp, _write_mlp),
        options.Option(
            _read_scaled,
            lambda x: {"scale_decoder_outputs": x["scaled"], "tie_word_embeddings": x["tied"]},
        ),
        options.fixed("is_decoder", False),
    ],
    names={"tokens": "shared"}
    | _names("encoder", _SELF, _MLP)
    | _names("decoder", _SELF, _CROSS, _MLP),
    architectures={
        "generate": Architecture(
            "T5ForConditionalGeneration T5WithLMHeadModel", {"head": "lm_head"}
        ),
        "features": Architecture("T5Model"),
    },
    harmless="classifier_dropout initializer_factor n_positions",
    spare=["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"],
    copies={
        f"{name}.weight": "shared.weight"
        for name in ("encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
    },
    inspect=_is_tied,
)
register(FAMILY)
register(
    dataclasses.replace(
        FAMILY, model=T5Encoder, architectures={"features": Architecture("T5EncoderModel")}
    )
)
