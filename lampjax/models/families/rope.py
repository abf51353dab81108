"""The config options for rotary positions, which give the arguments `rotary` and `max_length`."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from lampjax import nn
from lampjax.models.families.decoder_options import FULL, SLIDING, head_width
from lampjax.models.hub.config import Config
from lampjax.models.hub.options import Arguments, Option

_Rotaries: TypeAlias = nn.Rotary | Sequence[nn.Rotary | None]
_LENGTH, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


def rope(default_length: int, default_base: float = 10_000.0) -> Option:
    """The option for a model whose layers all have the same rotary positions."""

    def read(config: Config) -> dict[str, Any]:
        length, settings = config.size(_LENGTH, default_length), _parameters(config)
        config.choice("partial_rotary_factor", 1, None)
        rotary = _rotary(settings, config.number("rope_theta", default_base), length)
        return {"max_length": length, "rotary": rotary}

    return Option(read, lambda given: _write(given, given["rotary"]))


def rope_in_some_layers(default_length: int, default_base: float) -> Option:
    """SmolLM3's option. Its `no_rope_layers` has a 0 for each layer without rotary positions."""
    everywhere = rope(default_length, default_base)

    def read(config: Config) -> dict[str, Any]:
        found, flags = everywhere.read(config), _layers_with_rope(config)
        return found | {"rotary": [found["rotary"] if flag else None for flag in flags]}

    def write(given: Arguments) -> dict[str, Any]:
        flags = [int(x is not None) for x in given["rotary"]]
        return everywhere.write(given) | {"no_rope_layers": flags}

    return Option(read, write)


def _layers_with_rope(config: Config) -> list[int]:
    layers, interval = config.arguments["layers"], config.size("no_rope_layer_interval", 4)
    if (flags := config.get("no_rope_layers")) is None:
        return [int((i + 1) % interval != 0) for i in range(layers)]
    if not isinstance(flags, list) or len(flags) < layers or any(x not in (0, 1) for x in flags):
        config.malformed("no_rope_layers", "a 1 or a 0 for each layer")
    return flags[:layers]


def rope_by_kind(default_length: int) -> Option:
    """Gemma 3's option. Layers with a sliding window have other rotary settings than the rest."""

    def read(config: Config) -> dict[str, Any]:
        length, by_kind = config.size(_LENGTH, default_length), config.inside("rope_parameters")
        config.choice("partial_rotary_factor", 1, None)
        older, full, sliding = config.inside("rope_scaling"), *map(by_kind.inside, (FULL, SLIDING))
        by_kind.finish()
        if older.options:
            full = Config(older.where, {**full.options, **older.options})
        for settings in (full, sliding):
            settings.choice("truncate", True)  # transformers ignores this key in a nested config.
        for_full = _rotary(full, config.number("rope_theta", 1_000_000.0), length)
        for_sliding = _rotary(sliding, config.number("rope_local_base_freq", 10_000.0), length)
        each = [for_sliding if window else for_full for window in config.arguments["window"]]
        return {"max_length": length, "rotary": each}

    def write(given: Arguments) -> dict[str, Any]:
        pairs = list(zip(given["rotary"], given["window"], strict=True))
        for_full = _write(given, [x for x, window in pairs if not window])
        for_sliding = _write(given, [x for x, window in pairs if window])
        older = for_full | {"rope_local_base_freq": for_sliding["rope_theta"]}
        if for_sliding["rope_scaling"] is None:
            return older
        by_kind = {
            kind: {"rope_type": "default", "rope_theta": x["rope_theta"]}
            | (x["rope_scaling"] or {})
            for kind, x in ((FULL, for_full), (SLIDING, for_sliding))
        }
        return older | {"rope_scaling": None, "rope_parameters": by_kind}

    return Option(read, write)


def global_and_local_rope(length: int, global_base: float, local_base: float) -> Option:
    """ModernBERT's option, for `rotary` and `local_rotary`. `rope_scaling` applies to both."""
    keys = {FULL: ("rotary", "global_rope_theta"), SLIDING: ("local_rotary", "local_rope_theta")}

    def read(config: Config) -> dict[str, Any]:
        by_kind, older = config.inside("rope_parameters"), config.inside("rope_scaling")
        bases = {FULL: config.number("global_rope_theta", global_base)}
        # A null local base means the same as the global base.
        is_null = config.get("local_rope_theta", local_base) is None
        bases[SLIDING] = bases[FULL] if is_null else config.number("local_rope_theta", local_base)
        found = {"max_length": config.size(_LENGTH, length)}
        for kind, (argument, _) in keys.items():
            settings = by_kind.inside(kind)
            if older.options:
                settings = Config(older.where, {**settings.options, **older.options})
            settings.choice("truncate", True)  # transformers ignores this key in a nested config.
            found[argument] = _rotary(settings, bases[kind], found["max_length"])
        by_kind.finish()
        return found

    def write(given: Arguments) -> dict[str, Any]:
        found: dict[str, Any] = {"rope_scaling": None, "rope_parameters": {}}
        found[_LENGTH] = given["max_length"]
        for kind, (argument, key) in keys.items():
            found[key] = given[argument].base
            scaling = _write(given, [given[argument]])["rope_scaling"] or {"rope_type": "default"}
            found["rope_parameters"][kind] = scaling | {"rope_theta": found[key]}
        return found

    return Option(read, write)


def partial_rope(default_length: int) -> Option:
    """Phi-3's option. It may rotate only part of each head, and its only scaling is LongRoPE."""

    def read(config: Config) -> dict[str, Any]:
        length, settings = config.size(_LENGTH, default_length), _parameters(config)
        width, key = head_width(config.arguments), "partial_rotary_factor"
        dim = int(width * settings.number(key, config.number(key, 1.0, 1), 1))
        if dim % 2 or not dim:
            holder = settings if key in settings.options else config
            holder.malformed(key, f"a fraction that gives an even part of the head width, {width},")
        # Early Phi-3 configs called LongRoPE "su" or "yarn".
        is_long = _kind(settings, ("default", "longrope", "su", "yarn")) != "default"
        overrides = {_ORIGINAL: config.size(_ORIGINAL, 4096), key: None, "type": "default"}
        overrides["rope_type"] = "longrope" if is_long else "default"
        settings = Config(settings.where, {**settings.options, **overrides})
        base = config.number("rope_theta", 10_000.0)
        rotary = _rotary(settings, base, length, None if dim == width else dim)
        return {"max_length": length, "rotary": rotary}

    def write(given: Arguments) -> dict[str, Any]:
        keys, rotary = _write(given, given["rotary"]), _first(given["rotary"])
        width = head_width(given)
        part = (dim := rotary.dim or width) / width
        keys["partial_rotary_factor"] = part if int(width * part) == dim else (dim + 0.5) / width
        if isinstance(rotary.scaling, nn.LongRopeScaling):  # transformers 4 needs this form.
            settings = keys["rope_scaling"]
            settings["type"], keys[_ORIGINAL] = settings.pop("rope_type"), settings.pop(_ORIGINAL)
            if settings["factor"] == keys[_LENGTH] / keys[_ORIGINAL]:
                del settings["factor"]
        return keys

    return Option(read, write)


def _parameters(config: Config) -> Config:
    """The rotary settings: `rope_scaling` before transformers 5, and `rope_parameters` since."""
    newer, older = config.inside("rope_parameters"), config.inside("rope_scaling")
    return older if older.options else newer


def _kind(settings: Config, kinds: Sequence[str]) -> str:
    """The kind of scaling, which a config gives as `rope_type` or under the older key `type`."""
    return settings.choice("rope_type", *dict.fromkeys([settings.choice("type", *kinds), *kinds]))


def _rotary(
    settings: Config, default_base: float, length: int, dim: int | None = None
) -> nn.Rotary:
    settings.choice("partial_rotary_factor", 1, None)
    base = settings.number("rope_theta", default_base)
    rotary = nn.Rotary(dim, base, scaling=_scaling(settings, length))
    settings.finish(["finetuned"])
    return rotary


def _scaling(settings: Config, length: int) -> Any:
    kind, original = _kind(settings, _KINDS), settings.size(_ORIGINAL, length)
    factor = settings.number("factor", length / original if kind in ("yarn", "longrope") else None)
    if kind == "default":
        return None
    if factor is None:
        settings.malformed("factor", "a number")
    if kind == "linear":
        return nn.LinearScaling(factor)
    if kind == "dynamic":
        return nn.DynamicScaling(factor, length)
    if kind == "llama3":
        slow = settings.number("low_freq_factor", 1.0)
        fast = settings.number("high_freq_factor", 4.0)
        return nn.Llama3Scaling(factor, original, slow, fast)
    gain = settings.number("attention_factor", None)
    if kind == "longrope":
        short, long = _divisors(settings, "short_factor"), _divisors(settings, "long_factor")
        return nn.LongRopeScaling(factor, original, short, long, gain)
    scales = ("mscale", "mscale_all_dim")
    above, below = (settings.number(name, 0) * math.log(max(factor, 1)) / 10 for name in scales)
    gain = (1 + above) / (1 + below) if gain is None and above and below else gain
    slow, fast = settings.number("beta_slow", 1.0), settings.number("beta_fast", 32.0)
    truncate = settings.choice("truncate", True, False)
    return nn.YarnScaling(factor, original, slow, fast, gain, truncate)


def _divisors(settings: Config, name: str) -> tuple[float, ...]:
    value = settings.get(name)
    if not isinstance(value, list) or not all(type(x) in (int, float) and x > 0 for x in value):
        settings.malformed(name, "a list of positive numbers")
    return tuple(value)


def _first(rotaries: _Rotaries) -> nn.Rotary:
    if isinstance(rotaries, nn.Rotary):
        return rotaries
    return next((x for x in rotaries if x is not None), nn.Rotary())


def _write(given: Arguments, rotaries: _Rotaries) -> dict[str, Any]:
    """The config keys for the first of `rotaries`, in the older form that all versions read."""
    rotary, length = _first(rotaries), given["max_length"]
    x = rotary.scaling
    scaling: dict[str, Any] | None = None
    if isinstance(x, nn.LinearScaling):
        scaling = {"rope_type": "linear"}
    elif isinstance(x, nn.DynamicScaling):
        scaling, length = {"rope_type": "dynamic"}, x.original_length
    elif isinstance(x, nn.Llama3Scaling):
        scaling = {"rope_type": "llama3", "low_freq_factor": x.slow, "high_freq_factor": x.fast}
    elif isinstance(x, nn.YarnScaling):
        scaling = {"rope_type": "yarn", "beta_slow": x.slow, "beta_fast": x.fast}
        scaling["truncate"] = x.truncate
    elif isinstance(x, nn.LongRopeScaling):
        scaling = {"rope_type": "longrope", "short_factor": x.short, "long_factor": x.long}
    if scaling is not None and x is not None:
        scaling["factor"] = float(x.factor)
        if isinstance(x, nn.Llama3Scaling | nn.YarnScaling | nn.LongRopeScaling):
            scaling[_ORIGINAL] = x.original_length
        if isinstance(x, nn.YarnScaling | nn.LongRopeScaling) and x.gain:
            scaling["attention_factor"] = x.gain
    return {_LENGTH: length, "rope_theta": rotary.base, "rope_scaling": scaling}
