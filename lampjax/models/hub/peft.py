"""PEFT's config, and its LoRAs on layers that are fused there and apart here."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from lampjax.core.errors import ShapeError
from lampjax.models.generation import EncoderDecoder
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Family
from lampjax.models.hub.source import ADAPTER_CONFIG, Source, read_json
from lampjax.models.hub.weights import Place
from lampjax.models.model import Model, notes_of

#: PEFT trains and stores the heads of these tasks whole.
WHOLE_HEADS = {"classify": "SEQ_CLS", "tag": "TOKEN_CLS", "answer": "QUESTION_ANS"}
_TASK_TYPES = WHOLE_HEADS | {"generate": "CAUSAL_LM", "features": "FEATURE_EXTRACTION"}
# The tensors show what these chose, or they mattered only to training.
_HARMLESS = """
    auto_mapping base_model_name_or_path bias eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform megatron_core
    peft_version qalora_group_size revision runtime_config target_modules task_type
"""


class Factors(NamedTuple):
    """An update of scale * a @ b."""

    a: npt.NDArray[Any]
    b: npt.NDArray[Any]
    scale: float


class Settings(NamedTuple):
    #: Each usual value is followed by the exceptions, by pattern.
    rank: int
    ranks: Config
    alpha: float
    alphas: Config
    #: The scale is alpha over the rank to this power.
    power: float
    dropout: float
    #: The last names of the modules that PEFT copied and trained whole, without their ties.
    copied: list[str]

    def of(self, module: str) -> tuple[int, float]:
        """Its rank and its scale."""
        rank = self.ranks.size(_key_for(self.ranks.options, module), self.rank)
        alpha = self.alphas.number(_key_for(self.alphas.options, module), self.alpha)
        return rank, alpha / rank**self.power


def read_config(source: Source, ignore_options: Collection[str]) -> Settings:
    config = Config(f"{source.name}: {ADAPTER_CONFIG}", read_json(source.path(ADAPTER_CONFIG)))
    config.choice("peft_type", "LORA")
    # The other ways to start, such as PiSSA, also change the base model.
    config.choice("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    whole = [] if config.get("ensure_weight_tying") else config.get("modules_to_save") or []
    settings = Settings(
        config.size("r", 8),
        config.inside("rank_pattern"),
        config.number("lora_alpha", 8.0),
        config.inside("alpha_pattern"),
        0.5 if config.choice("use_rslora", False, True) else 1,
        config.number("lora_dropout", 0.0, 1),
        [str(name).rpartition(".")[2] for name in whole],
    )
    switched_off = [name for name, value in config.options.items() if not value]
    config.finish([*_HARMLESS.split(), *switched_off], ignore_options)
    return settings


def fused(parts: list[tuple[Place, Factors]]) -> Factors:
    """One update for a fused layer. Its rank is the sum of the parts', unless they share `a`."""
    first = parts[0][1]
    is_shared = all(np.array_equal(x.a, first.a) for _, x in parts)
    a = first.a if is_shared else np.concatenate([x.a for _, x in parts], 1)
    b, start = np.zeros((a.shape[1], parts[0][0].shape[-1]), first.b.dtype), 0
    scale = first.scale or 1.0
    for place, x in parts:
        b[start : start + len(x.b), place.part] = x.b * (x.scale / scale)
        start += 0 if is_shared else len(x.b)
    return Factors(a, b, scale)


def split(whole: Factors, parts: Mapping[str, Place]) -> dict[str, Factors]:
    """The reverse of `fused`: each part of a trained layer keeps the ranks that it uses."""
    found = {}
    for path, place in parts.items():
        b = whole.b[:, place.part]
        used = b.any(1) if len(parts) > 1 and whole.b.any() else np.ones(len(b), bool)
        if used.any():
            found[path] = Factors(whole.a[:, used], b[used], whole.scale)
    return found


def taken(
    source: str,
    stored: dict[str, npt.NDArray[Any]],
    module: str,
    parts: Mapping[str, Place],
    rank: int,
    scale: float,
) -> Factors:
    """The factors of one module, which are removed from `stored`."""
    if not parts:
        raise ValueError(
            f"{source} adapts {module}, which this model lacks. Load its own base model."
        )
    *inputs, outputs = next(iter(parts.values())).shape
    found = []
    for name, shape in (("lora_A", (rank, *inputs)), ("lora_B", (outputs, rank))):
        x = stored.pop(f"{module}.{name}.weight", None)
        if x is None or x.shape != shape or len(inputs) != 1:
            state = "is missing" if x is None else f"has shape {x.shape}"
            raise ShapeError(
                f"{source}: {module}.{name}.weight {state}, but a LoRA of rank {rank} on a Linear "
                f"layer of this model has {shape}."
            )
        found.append(np.asarray(x.T, np.float32))
    return Factors(found[0], found[1], scale)


def _key_for(patterns: Iterable[str], module: str) -> str:
    return next((key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), "")


def config_for(
    model: Model, family: Family, factors: Mapping[str, Factors], tensors: Mapping[str, list[str]]
) -> dict[str, Any]:
    def short(module: str) -> str:
        return module.rpartition(".")[2]

    def alpha_of(x: Factors) -> float:
        alpha = x.scale * len(x.b)
        return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha

    layers = {name.rpartition(".")[0] for name in tensors}
    endings = set(map(short, factors))
    is_every = {layer for layer in layers if short(layer) in endings} == factors.keys()
    rank, alpha = len((first := next(iter(factors.values()))).b), alpha_of(first)
    exact = {f"^{re.escape(module)}": x for module, x in factors.items()}
    heads = [tensor for tensor, names in tensors.items() if names[0].startswith("head.")]
    task_type = _TASK_TYPES.get(model.task) if model.reads_text else None
    if task_type == "CAUSAL_LM" and isinstance(model, EncoderDecoder):
        task_type = "SEQ_2_SEQ_LM"
    architecture = family.architecture(model.task).classes.split()[0]
    return {
        "peft_type": "LORA",
        "task_type": task_type,
        "auto_mapping": None
        if task_type
        else {"base_model_class": architecture, "parent_library": "transformers"},
        "base_model_name_or_path": notes_of(model).source,
        "revision": notes_of(model).revision,
        "inference_mode": True,
        "target_modules": sorted(endings if is_every else factors),
        "modules_to_save": sorted({name.partition(".")[0] for name in heads})
        if model.task in WHOLE_HEADS
        else None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {key: len(x.b) for key, x in exact.items() if len(x.b) != rank},
        "alpha_pattern": {key: alpha_of(x) for key, x in exact.items() if alpha_of(x) != alpha},
    }
