"""Rotary positions in a config: the arguments `rotary` and `max_length`."""

import math
from typing import Any

from lampjax import nn
from lampjax.models.hub.config import Config
from lampjax.models.hub.options import Arguments, Option


def rope(default_length: int) -> Option:
    return Option(lambda config: _read(config, default_length), _write)


def _read(config: Config, default_length: int) -> dict[str, Any]:
    length = config.size("max_position_embeddings", default_length)
    # transformers 5 has rope_parameters, and before it rope_theta stood beside rope_scaling.
    newer, older = config.inside("rope_parameters"), config.inside("rope_scaling")
    own = older if older.options else newer
    base = own.number("rope_theta", config.number("rope_theta", 10_000.0))
    for place in (config, own):
        place.choice("partial_rotary_factor", 1, None)
    kinds = ("default", "linear", "dynamic", "llama3", "yarn")
    kind = own.choice("rope_type", *dict.fromkeys([own.choice("type", *kinds), *kinds]))
    original = own.size("original_max_position_embeddings", length)
    factor = own.number("factor", length / original if kind == "yarn" else None)
    if kind != "default" and factor is None:
        own.malformed("factor", "a number")
    scaling: Any = None
    if kind == "linear":
        scaling = nn.LinearScaling(factor)
    elif kind == "dynamic":
        scaling = nn.DynamicScaling(factor, length)
    elif kind == "llama3":
        slow, fast = own.number("low_freq_factor", 1.0), own.number("high_freq_factor", 4.0)
        scaling = nn.Llama3Scaling(factor, original, slow, fast)
    elif kind == "yarn":
        gain, scales = own.number("attention_factor", None), ("mscale", "mscale_all_dim")
        above, below = (own.number(name, 0) * math.log(max(factor, 1)) / 10 for name in scales)
        gain = (1 + above) / (1 + below) if gain is None and above and below else gain
        slow, fast = own.number("beta_slow", 1.0), own.number("beta_fast", 32.0)
        truncate = own.choice("truncate", True, False)
        scaling = nn.YarnScaling(factor, original, slow, fast, gain, truncate)
    own.finish(["finetuned"])
    return {"max_length": length, "rotary": nn.Rotary(base=base, scaling=scaling)}


def _write(given: Arguments) -> dict[str, Any]:
    """In the older form, which every release reads."""
    x, length = given["rotary"].scaling, given["max_length"]
    scaling: dict[str, Any] | None = None
    if isinstance(x, nn.LinearScaling):
        scaling = {"rope_type": "linear"}
    elif isinstance(x, nn.DynamicScaling):
        scaling, length = {"rope_type": "dynamic"}, x.original_length
    elif isinstance(x, nn.Llama3Scaling):
        scaling = {"rope_type": "llama3", "low_freq_factor": x.slow, "high_freq_factor": x.fast}
    elif isinstance(x, nn.YarnScaling):
        scaling = {"rope_type": "yarn", "beta_slow": x.slow, "beta_fast": x.fast}
        scaling |= {"truncate": x.truncate} | ({"attention_factor": x.gain} if x.gain else {})
    if scaling is not None:
        scaling["factor"] = float(x.factor)
        if isinstance(x, nn.Llama3Scaling | nn.YarnScaling):
            scaling["original_max_position_embeddings"] = x.original_length
    base = given["rotary"].base
    return {"max_position_embeddings": length, "rope_theta": base, "rope_scaling": scaling}
