"""The config options that the families of `Llama` share. The rotary ones are in `rope.py`."""

from collections.abc import Callable
from typing import Any

from lampjax.models.hub import options
from lampjax.models.hub.config import Config
from lampjax.models.hub.options import Arguments, Option

FULL, SLIDING = "full_attention", "sliding_attention"
_EXPERT_COUNTS = ("num_experts", "num_local_experts")


def sizes(
    vocabulary: int,
    dim: int,
    layers: int,
    heads: int,
    hidden: int,
    key_heads: int | None = None,
    head_dim: int | None = None,
) -> list[Option]:
    """The options for a decoder's sizes. The arguments are a family's defaults in transformers."""
    return [
        options.size("vocab_size", "vocabulary", vocabulary),
        options.size("hidden_size", "dim", dim),
        options.depth("num_hidden_layers", "layers", layers),
        options.size("num_attention_heads", "heads", heads),
        options.size("intermediate_size", "hidden", hidden),
        options.size_or_null("num_key_value_heads", "key_heads", key_heads),
        Option(
            lambda config: {"head_dim": config.size("head_dim", head_dim)},
            lambda given: {"head_dim": head_width(given)},
        ),
    ]


def settings(
    eps: float = 1e-6,
    tied: bool = False,
    pad_id: int | None = None,
    activation: tuple[str, str] = ("hidden_act", "silu"),
    dropout_key: str = "lampjax_dropout",
) -> list[Option]:
    """The other options that every decoder has, with a family's defaults in transformers.

    `activation` is the config's key for the activation, and that key's default. Most families have
    no dropout on the residual stream in transformers, which ignores the default `dropout_key`.
    """
    return [
        options.fraction("attention_dropout", "attention_dropout", 0.0),
        options.fraction(dropout_key, "dropout", 0.0)._replace(
            write=lambda given: {dropout_key: given["dropout"]} if given["dropout"] else {}
        ),
        options.fraction("classifier_dropout", "head_dropout", 0.1),
        options.activation(activation[0], "activation", activation[1]),
        options.fraction("rms_norm_eps", "eps", eps),
        options.flag("tie_word_embeddings", "tied", tied),
        options.fraction("initializer_range", "init_std", 0.02),
        options.token("pad_token_id", "pad_id", pad_id),
        options.fixed("rope_interleaved", False),
    ]


def head_width(arguments: Arguments) -> int:
    return arguments["head_dim"] or arguments["dim"] // arguments["heads"]


def factor(key: str, argument: str) -> Option:
    """An option for a positive factor, which is 1 by default."""
    return options.plain(key, argument, lambda config: _positive(config, key, 1.0))


def soft_cap(key: str, argument: str, default: float | None) -> Option:
    """An option for a soft cap, which null turns off.

    It is written as a float, because transformers refuses an integer.
    """
    return Option(
        lambda c: {argument: _positive(c, key, None if key in c.options else default)},
        lambda given: {key: given[argument] and float(given[argument])},
    )


def _positive(config: Config, key: str, default: float | None) -> float | None:
    if (value := config.number(key, default)) == 0:
        config.malformed(key, "more than 0")
    return value


BIAS = Option(
    lambda config: {"bias": config.choice("attention_bias", False, True)},
    lambda given: {"attention_bias": given["bias"] is True},
)
MLP_BIAS = options.flag("mlp_bias", "mlp_bias", False)
NO_BIAS = [options.fixed("attention_bias", False), options.fixed("mlp_bias", False)]


def _attention_scale(given: Arguments) -> float:
    return float(given["attention_scale"] or head_width(given) ** -0.5)


ATTENTION_MULTIPLIER = factor("attention_multiplier", "attention_scale")._replace(
    write=lambda given: {"attention_multiplier": _attention_scale(given)}
)
QUERY_SCALAR = Option(
    lambda config: {"attention_scale": config.size("query_pre_attn_scalar", 256) ** -0.5},
    lambda given: {"query_pre_attn_scalar": round(_attention_scale(given) ** -2)},
)
SCALED_EMBEDDINGS = Option(
    lambda config: {"embedding_scale": config.arguments["dim"] ** 0.5}, lambda given: {}
)


def _width(config: Config, default: int | None) -> int | None:
    """The config's `sliding_window`. A null means no window, and a missing key the default."""
    return config.size("sliding_window", None if "sliding_window" in config.options else default)


def _switched_width(config: Config) -> int | None:
    """The config's `sliding_window` if `use_sliding_window` is on, and otherwise None."""
    width = _width(config, 4096)
    return width if config.choice("use_sliding_window", False, True) else None


def one_window(default: int | None) -> Option:
    """The same window, or none, in every layer."""
    return Option(
        lambda config: {"window": _width(config, default)},
        lambda given: {"sliding_window": given["window"][0]},
    )


SWITCHED_WINDOW = Option(
    lambda config: {"window": _switched_width(config)},
    lambda given: {
        "use_sliding_window": any(given["window"]),
        "sliding_window": given["window"][0],
    },
)


def _sliding_layers(config: Config, by_default: Callable[[int], object]) -> list[bool]:
    """For each layer, whether it has a sliding window, from `layer_types` or `by_default(i)`."""
    layers = range(config.arguments["layers"])
    kinds = config.get("layer_types") or [SLIDING if by_default(i) else FULL for i in layers]
    is_list = isinstance(kinds, list) and len(kinds) == len(layers)
    if not is_list or any(kind not in (FULL, SLIDING) for kind in kinds):
        config.malformed("layer_types", f"one of {(FULL, SLIDING)} for each layer")
    return [kind == SLIDING for kind in kinds]


def _windows(config: Config, width: int | None, sliding: list[bool]) -> dict[str, Any]:
    if width is None and any(sliding):
        config.malformed(
            "sliding_window", "a positive integer, since some layers have a sliding window,"
        )
    return {"window": [width if slides else None for slides in sliding]}


def _write_windows(given: Arguments, default: int | None = None) -> dict[str, Any]:
    return {
        "sliding_window": next(filter(None, given["window"]), default),
        "layer_types": [SLIDING if x else FULL for x in given["window"]],
    }


def alternating_windows(period: int, key: str | None = None) -> Option:
    """Gemma's windows. By default, every layer has one except the last of each `period` layers.

    `layer_types` overrides that pattern. `key` names a config key that overrides `period`.
    """

    def read(config: Config) -> dict[str, Any]:
        every = period if key is None else config.size(key, period)
        sliding = _sliding_layers(config, lambda i: (i + 1) % every)
        return _windows(config, _width(config, 4096), sliding)

    return Option(read, lambda given: _write_windows(given, 4096))


def _read_windows_from_layer(config: Config) -> dict[str, Any]:
    width, first = _switched_width(config), config.number("max_window_layers", 28)
    return {"window": [width if x else None for x in _sliding_layers(config, lambda i: i >= first)]}


def _write_windows_from_layer(given: Arguments) -> dict[str, Any]:
    windows = given["window"]
    first = next((i for i, x in enumerate(windows) if x), len(windows))
    return _write_windows(given) | {"use_sliding_window": any(windows), "max_window_layers": first}


def _read_windows_without_rope(config: Config) -> dict[str, Any]:
    width, rotaries = _width(config, None), config.arguments["rotary"]
    is_on = config.choice("use_sliding_window", False, True) and width is not None
    return _windows(config, width, _sliding_layers(config, lambda i: is_on and rotaries[i] is None))


#: Qwen's windows, which by default start at the layer `max_window_layers`.
WINDOWS_FROM_LAYER = Option(_read_windows_from_layer, _write_windows_from_layer)
#: SmolLM3's windows, which by default are in the layers without rotary positions.
WINDOWS_WITHOUT_ROPE = Option(
    _read_windows_without_rope,
    lambda given: _write_windows(given) | {"use_sliding_window": any(given["window"])},
)


def experts(key: str, default: int, top_k: int) -> list[Option]:
    """The options for a decoder with experts in every layer.

    transformers has two keys for the number of experts. Both are read, and `key` is written.
    """

    def read_count(config: Config) -> dict[str, Any]:
        names = [name for name in _EXPERT_COUNTS if name in config.options]
        counts = {0 if config.get(name) == 0 else config.size(name, default) for name in names}
        if len(counts) > 1:
            config.malformed(names[0], f"the same as {names[1]}")
        return {"experts": next(iter(counts), default) or None}

    def write_count(given: Arguments) -> dict[str, Any]:
        if count := next(filter(None, given["experts"]), None):
            return {key: count}
        # No layer has experts, so the count is unused, but the two keys must still agree.
        return dict.fromkeys(_EXPERT_COUNTS, default)

    def read_balance(config: Config) -> dict[str, Any]:
        weight = config.number("router_aux_loss_coef", 0.001)
        return {"balance": weight * config.choice("output_router_logits", False, True)}

    def write_balance(given: Arguments) -> dict[str, Any]:
        weight = {"router_aux_loss_coef": float(given["balance"])} if given["balance"] else {}
        return {"output_router_logits": bool(weight)} | weight

    return [
        Option(read_count, write_count),
        options.size("num_experts_per_tok", "top_k", top_k),
        Option(read_balance, write_balance),
    ]


def _read_dense_layers(config: Config) -> dict[str, Any]:
    step, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list) or not all(type(i) is int for i in dense):
        config.malformed("mlp_only_layers", "a list of the numbers of layers")
    count, layers = config.arguments["experts"], range(config.arguments["layers"])
    each = [None if i in dense or (i + 1) % step else count for i in layers]
    return {"experts": each} | ({} if any(each) else {"balance": 0.0})


def _write_dense_layers(given: Arguments) -> dict[str, Any]:
    dense = [i for i, count in enumerate(given["experts"]) if count is None]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


#: Removes the experts from the layers that the config marks as dense. It must follow `experts`.
DENSE_LAYERS = Option(_read_dense_layers, _write_dense_layers)
EXPERT_HIDDEN = options.size("moe_intermediate_size", "expert_hidden", 768)._replace(
    write=lambda given: {"moe_intermediate_size": given["expert_hidden"] or given["hidden"]}
)
