"""PEFT's config and tensor names, and LoRAs on layers that transformers fuses and we do not."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape
from lampjax.core.types import NumpyArray
from lampjax.models.generation import EncoderDecoder
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Family
from lampjax.models.hub.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source, read_json
from lampjax.models.hub.weights import TensorLocation
from lampjax.models.model import Model, provenance_of

#: PEFT trains and stores the heads of these tasks whole.
TRAINED_HEADS = {"classify": "SEQ_CLS", "tag": "TOKEN_CLS", "answer": "QUESTION_ANS"}
_TASK_TYPES = TRAINED_HEADS | {"generate": "CAUSAL_LM", "features": "FEATURE_EXTRACTION"}
ROOT = "base_model.model."
#: The endings of the names of an adapter's tensors.
FACTORS, TABLE_FACTORS = (
    ("lora_A.weight", "lora_B.weight"),
    ("lora_embedding_A", "lora_embedding_B"),
)
MAGNITUDE, ROWS = "lora_magnitude_vector", "trainable_tokens_delta"
# The names that PEFT's wrappers add to a module's path.
_WRAPPERS = re.compile(r"\.(token_adapter\.|base_layer\.)+")
# When PEFT copies the embeddings, it also stores the original and a duplicate, which we skip.
_SECOND_COPIES = re.compile(r"\.(original_module|modules_to_save)\.")
#: The two parameters of fused experts. PEFT wraps the experts' module once per parameter, in this
#: order, so only the nesting depth in a tensor's name shows which parameter the tensor adapts.
EXPERTS = ("gate_up_proj", "down_proj")
_EXPERTS_FACTOR = re.compile(r"(.*\.experts)(\.base_layer)?\.(lora_[AB]\.weight)")
# Keys of the adapter's config that loading can ignore: each mattered only in training, or chose
# something that the stored tensors already show.
_HARMLESS = """
    auto_mapping base_model_name_or_path bias eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform megatron_core
    modules_to_tie peft_version qalora_group_size revision runtime_config target_modules
    target_modules_to_tie task_type
"""


class Factors(NamedTuple):
    """An update of scale * a @ b. DoRA then scales each column to its `magnitude`.

    For experts, a and b have one more axis, the last, with an item for each expert.
    """

    a: NumpyArray
    b: NumpyArray
    scale: float
    magnitude: NumpyArray | None = None


class StoredAdapter:
    """An adapter's config and tensors, as read from its files.

    The methods take the name of a module in transformers, without the base model's prefix.
    """

    def __init__(self, source: Source, family: Family, ignore_options: Collection[str]) -> None:
        self.source, self._family = source.name, family
        # Look for the config first, since a missing config is the clearest error for a wrong
        # folder. Open the weights before parsing the config, since opening them also checks that
        # the config is not corrupt.
        path = source.path(ADAPTER_CONFIG)
        stored = source.tensors_in(ADAPTER_WEIGHTS)
        config = Config(f"{source.name}: {ADAPTER_CONFIG}", read_json(path))
        self._parameters = config.get("target_parameters") or []
        if not isinstance(self._parameters, list):
            config.malformed("target_parameters", "a list of names")
        #: The tensors, named as in the base model's checkpoint. Each is removed when it is used.
        self.tensors = {
            _WRAPPERS.sub(".", self._with_parameter(name, stored).removeprefix(ROOT)): x
            for name, x in stored.items()
            if not _SECOND_COPIES.search(name)
        }
        config.choice("peft_type", "LORA")
        # The other initialisations, such as PiSSA, also change the base model's weights.
        config.choice("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        self._rank, self._ranks = config.size("r", 8), config.inside("rank_pattern")
        self._alpha, self._alphas = config.number("lora_alpha", 8.0), config.inside("alpha_pattern")
        self._is_rslora = config.choice("use_rslora", False, True)
        self._copied = config.get("modules_to_save") or []
        self._token_ids = config.get("trainable_token_indices")
        self.dropout = config.number("lora_dropout", 0.0, 1)
        self.is_dora = config.choice("use_dora", False, True, None)
        self.keeps_ties = bool(config.get("ensure_weight_tying"))
        switched_off = [name for name, value in config.options.items() if not value]
        config.finish([*_HARMLESS.split(), *switched_off], ignore_options)

    def _with_parameter(self, name: str, stored: Collection[str]) -> str:
        """Inserts the adapted parameter's name into the name of a factor for joined experts."""
        if not (found := _EXPERTS_FACTOR.fullmatch(name)):
            return name
        module, inner, ending = found.groups()
        options = [f"{module}.{parameter}" for parameter in EXPERTS]
        if inner or f"{module}.base_layer.{ending}" in stored:
            return f"{options[not inner]}.{ending}"
        return f"{next(filter(self._is_target, options), module)}.{ending}"

    def _is_target(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{name}") for name in self._parameters)

    def modules_with(self, *endings: str) -> list[str]:
        """The modules that have a tensor whose name ends with one of `endings`."""
        names = [*map(self._family.unprefixed, self.tensors)]
        return sorted(
            {x.removesuffix(f".{e}") for e in endings for x in names if x.endswith(f".{e}")}
        )

    def tensors_of(self, module: str) -> dict[str, NumpyArray]:
        start = f"{self._full_name(module)}."
        return {k.removeprefix(start): x for k, x in self.tensors.items() if k.startswith(start)}

    def put(self, module: str, ending: str, tensor: NumpyArray) -> None:
        self.tensors[f"{self._full_name(module)}.{ending}"] = tensor

    def drop(self, module: str, *endings: str) -> None:
        name = self._full_name(module)
        for ending in endings:
            self.tensors.pop(f"{name}.{ending}", None)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        name = self._full_name(module)
        name = f"{name}.weight" if self._is_target(f"{name}.weight") else name
        rank = self._ranks.size(_key_for(self._ranks.options, name), self._rank)
        alpha = self._alphas.number(_key_for(self._alphas.options, name), self._alpha)
        return rank, alpha / rank ** (0.5 if self._is_rslora else 1)

    def is_copied(self, module: str) -> bool:
        """Whether PEFT trained a full copy of the module, or of a module that contains it."""
        module = module.removesuffix(".weight")
        return any(f".{name}." in f".{self._full_name(module)}." for name in self._copied)

    def token_ids(self, module: str, is_table: bool = False) -> list[int] | None:
        """The module's trained token ids. A plain list in the config applies to the embeddings."""
        if not isinstance(self._token_ids, dict):
            return self._token_ids if is_table else None
        name = f".{self._full_name(module)}"
        return next((x for key, x in self._token_ids.items() if name.endswith(f".{key}")), None)

    def take_factors(self, module: str, shape: Shape, is_table: bool) -> Factors:
        """Removes and returns the factors of a module whose matrix has `shape` in lampjax."""
        (rank, scale), (*inputs, outputs) = self.rank_and_scale(module), shape
        if len(inputs) != 1:
            raise ShapeError(
                f"{self.source} adapts {module}, whose weight has shape {shape}. lampjax puts a "
                "LoRA only on a Linear layer or an Embedding."
            )
        first, second = TABLE_FACTORS if is_table else FACTORS
        a, b = self.take(module, first, (rank, *inputs)), self.take(module, second, (outputs, rank))
        magnitude = self.take(module, MAGNITUDE, (outputs,)) if self.is_dora else None
        return Factors(a.T, b.T, scale, magnitude)

    def take_expert_factors(self, location: TensorLocation) -> Factors:
        """Removes and returns the factors of all experts, stored joined or as a module each."""
        experts, inputs, outputs = location.shape
        if "*" in location.tensor:
            modules = [x.tensor.removesuffix(".weight") for x in location.pieces()]
            each = [self.take_factors(module, (inputs, outputs), False) for module in modules]
            scale = each[0].scale or 1.0
            b = np.stack([x.b * np.float32(x.scale / scale) for x in each], -1)
            return Factors(np.stack([x.a for x in each], -1), b, scale, each[0].magnitude)
        rank, scale = self.rank_and_scale(location.tensor)
        a = self.take(location.tensor, FACTORS[0], (experts * rank, inputs))
        b = self.take(location.tensor, FACTORS[1], (outputs, rank * experts))
        b = b.reshape(outputs, rank, experts).swapaxes(0, 1)
        return Factors(a.reshape(experts, rank, inputs).T, b, scale)

    def take(self, module: str, ending: str, shape: Shape) -> NumpyArray:
        name = f"{self._full_name(module)}.{ending}"
        if (x := self.tensors.pop(name, None)) is None or x.shape != shape:
            state = "is missing" if x is None else f"has shape {x.shape}"
            raise ShapeError(
                f"{self.source}: {name} {state}, but for this model and a LoRA of rank "
                f"{self.rank_and_scale(module)[0]}, its config calls for {shape}."
            )
        return np.asarray(x, np.float32)

    def _full_name(self, module: str) -> str:
        for name in self.tensors:
            if (rest := self._family.unprefixed(name)).startswith(f"{module}."):
                return name.removesuffix(rest) + module
        return module


def joined_experts(module: str, x: Factors, modules: Collection[str]) -> dict[str, NumpyArray]:
    """PEFT's tensors for the LoRA `x` on joined experts. `modules` lists every adapted module."""
    owner, _, parameter = module.rpartition(".")
    is_inner = parameter == EXPERTS[0] and f"{owner}.{EXPERTS[1]}" in modules
    a, b = x.a.T.reshape(-1, len(x.a)), x.b.swapaxes(0, 1).reshape(x.b.shape[1], -1)
    names = (f"{owner}{'.base_layer' * is_inner}.{ending}" for ending in FACTORS)
    return dict(zip(names, map(np.ascontiguousarray, (a, b)), strict=True))


def fused(parts: list[tuple[TensorLocation, Factors]], magnitude: NumpyArray | None) -> Factors:
    """Joins the LoRAs on the parts of a fused layer into one LoRA.

    Its rank is the sum of the parts' ranks, unless all parts have the same `a`.
    """
    first = parts[0][1]
    is_shared = all(np.array_equal(x.a, first.a) for _, x in parts)
    a = first.a if is_shared else np.concatenate([x.a for _, x in parts], 1)
    b, start = np.zeros((a.shape[1], parts[0][0].shape[-1], *a.shape[2:]), first.b.dtype), 0
    scale = first.scale or 1.0
    for location, x in parts:
        b[start : start + len(x.b), location.part] = x.b * (x.scale / scale)
        start += 0 if is_shared else len(x.b)
    return Factors(a, b, scale, magnitude)


def split(whole: Factors, parts: Mapping[str, TensorLocation]) -> dict[str, Factors]:
    """Splits a fused layer's LoRA into one for each part, without the ranks that a part ignores."""
    found = {}
    for path, location in parts.items():
        b = whole.b[:, location.part]
        is_split = len(parts) > 1 and whole.b.any()
        used = b.reshape(len(b), -1).any(1) if is_split else np.ones(len(b), bool)
        magnitude = None if whole.magnitude is None else whole.magnitude[location.part]
        # DoRA's magnitude rescales this part of the fused weight even if the part's low-rank update
        # is zero, so keep the part's adapter.
        if magnitude is not None and not used.any():
            used = ~used
        if used.any():
            found[path] = Factors(whole.a[:, used], b[used], whole.scale, magnitude)
    return found


def _key_for(patterns: Iterable[str], module: str) -> str:
    return next((key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), "")


def config_for(
    model: Model,
    family: Family,
    factors: Mapping[str, Factors],
    tensors: Mapping[str, list[str]],
    parameters: Mapping[str, str],
) -> dict[str, Any]:
    """The contents of adapter_config.json.

    `tensors` maps each tensor of the base model to our entries in it. `parameters` has the tensor's
    name for each of the `factors` that PEFT adapts through `target_parameters`, as it does for
    experts.
    """

    def short(module: str) -> str:
        return module.rpartition(".")[2]

    def alpha_of(x: Factors) -> float:
        alpha = x.scale * len(x.b)
        return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha

    layers = {name.rpartition(".")[0] for name in tensors}
    modules = factors.keys() - parameters.keys()
    endings = set(map(short, modules))
    can_use_short_names = {layer for layer in layers if short(layer) in endings} == modules
    # A short name must not also match a bare parameter, which PEFT would then adapt too.
    can_use_short_names &= endings.isdisjoint(map(short, tensors))
    rank, alpha = len((first := next(iter(factors.values()))).b), alpha_of(first)
    exact = {f"^{re.escape(parameters.get(module, module))}": x for module, x in factors.items()}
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
        "base_model_name_or_path": provenance_of(model).source,
        "revision": provenance_of(model).revision,
        "inference_mode": True,
        "target_modules": sorted(endings if can_use_short_names else modules),
        **({"target_parameters": sorted(parameters.values())} if parameters else {}),
        "modules_to_save": sorted({name.partition(".")[0] for name in heads})
        if model.task in TRAINED_HEADS
        else None,
        "r": rank,
        "use_dora": first.magnitude is not None,
        "lora_alpha": alpha,
        "rank_pattern": {key: len(x.b) for key, x in exact.items() if len(x.b) != rank},
        "alpha_pattern": {key: alpha_of(x) for key, x in exact.items() if alpha_of(x) != alpha},
    }
