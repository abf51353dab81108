"""Llama, and the families that differ from it in an option or two: Mistral, Qwen2 and Qwen3."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

from lampjax import nn
from lampjax.models.families.rope import rope
from lampjax.models.heads import Labels
from lampjax.models.hub import options
from lampjax.models.hub.config import MOST_LAYERS, Config
from lampjax.models.hub.family import Architecture, Family, projections, register, under
from lampjax.models.language import CausalModel
from lampjax.models.model import started
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import positive
from lampjax.ops import silu


class Llama(CausalModel):
    """A causal language model with rotary positions, RMSNorm and a gated MLP.

    It is called as any `CausalModel`. `bias`, `key_heads`, `head_dim` and `window` are those of
    `nn.MultiHeadAttention`, and `window` may be a list with one for each layer. A scaling of the
    `rotary` positions may extend `max_length`.

    >>> model = lj.models.Llama(vocabulary=50, dim=8, layers=1, heads=2, hidden=8)
    >>> jax.jit(model)(model.init(jax.random.key(0)), np.array([[3, 1, 4]])).shape
    (1, 3, 50)
    """

    blocks_take_positions = True

    def __init__(
        self,
        vocabulary: int = 32000,
        max_length: int = 2048,
        dim: int = 4096,
        layers: int = 32,
        heads: int = 32,
        hidden: int = 11008,
        *,
        key_heads: int | None = None,
        head_dim: int | None = None,
        rotary: nn.Rotary | None = None,
        window: int | Sequence[int | None] | None = None,
        bias: bool | Collection[str] = False,
        mlp_bias: bool = False,
        qk_norm: bool = False,
        attention_dropout: float = 0.0,
        activation: Stage = silu,
        eps: float = 1e-6,
        tied: bool = False,
        init_std: float = 0.02,
        task: str = "generate",
        labels: Labels | None = None,
        head_dropout: float = 0.0,
        pad_id: int | None = None,
    ) -> None:
        rotary, key_heads = rotary or nn.Rotary(), heads if key_heads is None else key_heads
        layers = positive(self, "layers", layers)
        window = list(window) if isinstance(window, Sequence) else [window] * layers
        super().__init__(locals())
        if len(window) != layers:
            raise ValueError(f"Llama has {layers} layers but got {len(window)} windows.")
        self.vocabulary, self.pad_id = positive(self, "vocabulary", vocabulary), pad_id
        self.max_length = _reach(positive(self, "max_length", max_length), rotary.scaling)
        self.reads_in_pieces = not isinstance(rotary.scaling, nn.DynamicScaling)
        self.tokens = started(nn.Embedding(vocabulary, dim, pad_id=pad_id), init_std)
        norm = functools.partial(nn.RMSNorm, eps=eps)

        def block(window: int | None) -> nn.TransformerBlock:
            attention = nn.MultiHeadAttention(
                dim,
                heads,
                attention_dropout,
                bias=bias,
                key_heads=key_heads,
                head_dim=head_dim,
                rotary=rotary,
                qk_norm=norm if qk_norm else None,
                window=window,
            )
            mlp = nn.GatedMLP(dim, hidden, activation, bias=mlp_bias)
            return nn.TransformerBlock(dim, norm=norm, attention=attention, mlp=mlp)

        self.blocks = [started(block(each), init_std) for each in window]
        self.norm = norm(dim)
        self.head = started(self.new_head(dim, labels, tied, head_dropout), init_std)


def _reach(length: int, scaling: Any) -> int | None:
    """Configs give either the length of the original training, or what the scaling makes of it."""
    if isinstance(scaling, nn.DynamicScaling):
        return None
    original = getattr(scaling, "original_length", length)
    return length if scaling is None else max(length, int(original * scaling.factor))


def _architectures(name: str) -> dict[str, Architecture]:
    return {
        "generate": Architecture(f"{name}ForCausalLM", {"head": "lm_head"}),
        "features": Architecture(f"{name}Model"),
        "classify": Architecture(f"{name}ForSequenceClassification", {"head.out": "score"}),
        "tag": Architecture(f"{name}ForTokenClassification", {"head.out": "score"}),
        "answer": Architecture(
            f"{name}ForQuestionAnswering",
            {"head.out": "qa_outputs"},
            None if name == "Mistral" else "transformer.",
        ),
    }


def _options(
    vocabulary: int, hidden: int, length: int, key_heads: int | None, head_dim: int | None = None
) -> list[options.Option]:
    """What the four share, with their defaults."""
    return [
        options.size("vocab_size", "vocabulary", vocabulary),
        options.size("hidden_size", "dim", 4096),
        options.depth("num_hidden_layers", "layers", 32),
        options.size("num_attention_heads", "heads", 32),
        options.size("intermediate_size", "hidden", hidden),
        options.size_or_null("num_key_value_heads", "key_heads", key_heads),
        options.Option(
            lambda config: {"head_dim": config.size("head_dim", head_dim)},
            lambda given: {"head_dim": given["head_dim"] or given["dim"] // given["heads"]},
        ),
        rope(length),
        options.fraction("attention_dropout", "attention_dropout", 0.0),
        options.fraction("classifier_dropout", "head_dropout", 0.1),
        options.activation("hidden_act", "activation", "silu"),
        options.fraction("rms_norm_eps", "eps", 1e-6),
        options.flag("tie_word_embeddings", "tied", False),
        options.fraction("initializer_range", "init_std", 0.02),
        options.token("pad_token_id", "pad_id", None),
        options.fixed("rope_interleaved", False),
    ]


def _read_windows(config: Config) -> dict[str, Any]:
    width = config.size("sliding_window", None if "sliding_window" in config.options else 4096)
    width = width if config.choice("use_sliding_window", False, True) else None
    layers = range(config.size("num_hidden_layers", 32, MOST_LAYERS))
    first = config.number("max_window_layers", 28)
    kinds = config.get("layer_types") or [_KINDS[i >= first] for i in layers]
    if (
        not isinstance(kinds, list)
        or len(kinds) != len(layers)
        or any(x not in _KINDS for x in kinds)
    ):
        config.malformed("layer_types", f"one of {_KINDS} for each layer")
    return {"window": [width if kind == _KINDS[1] else None for kind in kinds]}


def _write_windows(given: options.Arguments) -> dict[str, Any]:
    windows = given["window"]
    return {
        "use_sliding_window": any(windows),
        "sliding_window": next(filter(None, windows), None),
        "max_window_layers": next((i for i, x in enumerate(windows) if x), len(windows)),
        "layer_types": [_KINDS[x is not None] for x in windows],
    }


_KINDS = ("full_attention", "sliding_attention")
_WINDOWS = options.Option(_read_windows, _write_windows)
_BIAS = options.Option(
    lambda config: {"bias": config.choice("attention_bias", False, True)},
    lambda given: {"attention_bias": given["bias"] is True},
)
_WINDOW = options.size_or_null("sliding_window", "window", 4096)._replace(
    write=lambda given: {"sliding_window": given["window"][0]}
)
_NO_BIAS = [options.fixed("attention_bias", False), options.fixed("mlp_bias", False)]
_BLOCK = projections("attn", " ".join(f"self_attn.{x}_proj" for x in "qkvo")) | {
    "attn.query_norm": "self_attn.q_norm",
    "attn.key_norm": "self_attn.k_norm",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
FAMILY = Family(
    "llama",
    Llama,
    options=[
        *_options(32000, 11008, 2048, None),
        _BIAS,
        options.flag("mlp_bias", "mlp_bias", False),
        options.fixed("sliding_window", None),
    ],
    names={"tokens": "embed_tokens", "norm": "norm"} | under("blocks.*", "layers.*", _BLOCK),
    architectures=_architectures("Llama"),
    prefix="model.",
    harmless="is_decoder is_llama_config max_sequence_length pretraining_tp",
    # The frequencies were once stored.
    spare=["*rotary_emb.inv_freq"],
    copies={"lm_head.weight": "embed_tokens.weight"},
)


def _variant(name: str, *rows: options.Option) -> Family:
    heads = _architectures(name)
    return dataclasses.replace(FAMILY, model_type=name.lower(), options=rows, architectures=heads)


register(FAMILY)
register(_variant("Mistral", *_options(32000, 14336, 131072, 8), _WINDOW, *_NO_BIAS))
register(
    _variant(
        "Qwen2",
        *_options(151936, 22016, 32768, 32),
        _WINDOWS,
        options.always(bias=("query", "key", "value")),
        options.fixed("attention_bias", True, False),  # transformers does not read it.
        options.fixed("use_mrope", False),
    )
)
register(
    _variant(
        "Qwen3",
        *_options(151936, 22016, 32768, 32, 128),
        _WINDOWS,
        _BIAS,
        options.always(qk_norm=True),
    )
)
