"""LoRA on a published model, and its files as PEFT stores them."""

import collections
import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from lampjax import nn
from lampjax.core.errors import ShapeError
from lampjax.core.keys import check_key
from lampjax.io import container
from lampjax.io.files import PathLike, as_path, on_host
from lampjax.models.generation import EncoderDecoder
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Family
from lampjax.models.hub.loading import Where, head_names
from lampjax.models.hub.saving import (
    adapted_layers,
    checked,
    family_of,
    folded,
    unadapted,
    write_folder,
)
from lampjax.models.hub.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source, read_json
from lampjax.models.hub.weights import Place, Weights, full_name, joined, on_devices, places_of
from lampjax.models.model import Model, notes_of
from lampjax.params import Registry
from lampjax.params.globs import matches

_ROOT = "base_model.model."
#: PEFT trains and stores the heads of these tasks whole.
_WHOLE_HEADS = {"classify": "SEQ_CLS", "tag": "TOKEN_CLS", "answer": "QUESTION_ANS"}
_TASK_TYPES = _WHOLE_HEADS | {"generate": "CAUSAL_LM", "features": "FEATURE_EXTRACTION"}
# The tensors show what these chose, or they mattered only to training.
_HARMLESS = """
    auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform megatron_core modules_to_save
    peft_version qalora_group_size revision runtime_config target_modules task_type
"""


class _Factors(NamedTuple):
    """An update of scale * a @ b."""

    a: npt.NDArray[Any]
    b: npt.NDArray[Any]
    scale: float


def add_adapter(
    model: Any,
    params: Registry,
    *globs: str,
    key: jax.Array,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
) -> tuple[Any, Registry]:
    """The model with `nn.LoRA` on the matching layers, by default every query and value.

    The adapters are float32. The rest keeps its dtype and is frozen, but for a head that
    classifies, tags or answers, and any that `load` has just started.

    >>> base = lj.models.Llama(vocabulary=50, dim=8, layers=1, heads=2, hidden=8)
    >>> key = jax.random.key(0)
    >>> model, params = lj.models.add_adapter(base, base.init(key), "*.query", key=key, rank=2)
    >>> list(params.trainable)
    ['blocks.0.attn.query.lora_a', 'blocks.0.attn.query.lora_b']
    """
    model, params = checked(model, params, "add_adapter")
    adapted = model.replace(
        list(globs or ["*attn.query", "*attn.value"]), lambda x: nn.LoRA(x, rank, alpha, dropout)
    )
    trained = {n: x for n, x in params.arrays().items() if _goes_with_adapter(model, n)}
    for name, declared in adapted.parameters().items():
        if name not in params:
            trained[name] = declared.draw(check_key(key), name, None)
    return adapted, _registry(adapted, params, trained)


def save_adapter(folder: PathLike, model: Any, params: Registry) -> None:
    """Writes the LoRA layers for PEFT, with the head and whatever else is not frozen."""
    target = as_path(folder)
    model, params = checked(model, params, "save_adapter")
    in_head = {
        k: x for k, x in adapted_layers(model).items() if _goes_with_adapter(model, f"{k}.weight")
    }
    model, params = folded(model, params, in_head)
    if not (layers := adapted_layers(model)):
        raise ValueError("save_adapter got a model without LoRA layers. Pass the adapted model.")
    family = family_of(model.replace(list(layers), unadapted))
    places, prefix = _places(model, family)[0], family.prefix_for(model.task)
    arrays = params.arrays()
    by_tensor: dict[str, list[str]] = collections.defaultdict(list)
    for name, place in places.items():
        by_tensor[full_name(place, prefix)].append(name)

    def host(name: str) -> npt.NDArray[Any]:
        return on_host(arrays[name], name)

    factors, tensors = {}, {}
    for tensor, names in by_tensor.items():
        paths = {name: name.removesuffix(".weight") for name in names}
        if parts := [
            (places[name], _Factors(host(f"{x}.lora_a"), host(f"{x}.lora_b"), layers[x].scale))
            for name, x in paths.items()
            if x in layers
        ]:
            factors[tensor.removesuffix(".weight")] = _fused(parts)
    for tensor, names in by_tensor.items():
        if any(_may_have_changed(model, params, name) for name in names):
            module, _, ending = tensor.rpartition(".")
            stored = f"{module}.base_layer.{ending}" if module in factors else tensor
            tensors[stored] = joined((places[name], host(name)) for name in names)
    if outside := [name for name in tensors if "/" in name]:
        raise ValueError(f"PEFT has no place for {outside[0]}. Freeze the head, or use save.")
    for module, (a, b, _) in factors.items():
        tensors[f"{module}.lora_A.weight"] = np.ascontiguousarray(a.T)
        tensors[f"{module}.lora_B.weight"] = np.ascontiguousarray(b.T)
    config = _config(model, family, factors, by_tensor)
    config["lora_dropout"] = max(layer.dropout.rate for layer in layers.values())
    config["fan_in_fan_out"] = any(matches(x, glob) for x in layers for glob in family.untransposed)
    weights = (ADAPTER_WEIGHTS, {_ROOT + name: x for name, x in tensors.items()})
    write_folder(target, iter([weights]), {ADAPTER_CONFIG: config})


def load_adapter(
    folder: Where,
    model: Any,
    params: Registry,
    *,
    revision: str | None = None,
    ignore_options: Collection[str] = (),
) -> tuple[Any, Registry]:
    """The model with the LoRA that PEFT or `save_adapter` stored, in a folder or on the hub.

    What the adapter holds is trainable, in float32, and the rest is frozen. It takes the place of
    any LoRA that the model has on the same layers.
    """
    model, params = checked(model, params, "load_adapter")
    source, before = Source(folder, revision), adapted_layers(model)
    config = Config(f"{source.name}: {ADAPTER_CONFIG}", read_json(source.path(ADAPTER_CONFIG)))
    config.choice("peft_type", "LORA")
    # The other ways to start, such as PiSSA, also change the base model.
    config.choice("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    ranks, alphas = config.inside("rank_pattern"), config.inside("alpha_pattern")
    rank, alpha = config.size("r", 8), config.number("lora_alpha", 8.0)
    power = 0.5 if config.choice("use_rslora", False, True) else 1
    dropout = config.number("lora_dropout", 0.0, 1)
    switched_off = [name for name, value in config.options.items() if not value]
    config.finish([*_HARMLESS.split(), *switched_off], ignore_options)

    base = model.replace(list(before), unadapted) if before else model
    family = family_of(base)
    stored = container.read(source.path(ADAPTER_WEIGHTS)).arrays
    stored = {k.removeprefix(_ROOT).replace(".base_layer.", "."): x for k, x in stored.items()}
    modules = {name.removesuffix(".lora_A.weight") for name in stored if ".lora_A." in name}
    wanted = {family.unprefixed(module) + ".weight" for module in modules}
    places = max(_places(base, family), key=lambda x: len(wanted & {p.tensor for p in x.values()}))
    factors: dict[str, _Factors] = {}
    for module in sorted(modules):
        own_rank = ranks.size(_key_for(ranks.options, module), rank)
        scale = alphas.number(_key_for(alphas.options, module), alpha) / own_rank**power
        tensor = family.unprefixed(module) + ".weight"
        parts = {k.removesuffix(".weight"): x for k, x in places.items() if x.tensor == tensor}
        factors |= _split(_taken(source.name, stored, module, parts, own_rank, scale), parts)
    if not factors:
        raise ValueError(f"{source.name}: {ADAPTER_WEIGHTS} holds no LoRA for a Linear layer.")
    if others := sorted(before.keys() - factors.keys()):
        raise ValueError(
            f"the model has a LoRA on {others[0]}, which {source.name} does not replace. Pass the "
            "base model, with the params of nn.LoRA.fold if that LoRA is to count."
        )

    weights = Weights(source.name, stored, family)
    whole = {name: place for name, place in places.items() if place.tensor in weights.tensors}
    described = (
        f"this model for the task {model.task!r} (load it with the adapter's task and labels)"
    )
    views = dict(weights.views(whole, family.spare, described))
    adapted = base.replace(
        list(factors),
        lambda x: nn.LoRA(x, r := len((f := factors[x._lj_path]).b), f.scale * r, dropout),
    )
    for path, (a, b, _) in factors.items():
        views |= {f"{path}.lora_a": a, f"{path}.lora_b": b}
    trained = {name: on_devices(name, x, np.dtype("float32"), None) for name, x in views.items()}
    return adapted, _registry(adapted, params, trained)


def _goes_with_adapter(model: Model, name: str) -> bool:
    is_head = model.task in _WHOLE_HEADS and name.startswith("head.")
    return is_head or name in notes_of(model).fresh


def _may_have_changed(model: Model, params: Registry, name: str) -> bool:
    return _goes_with_adapter(model, name) or not params.is_frozen(name)


def _registry(model: Model, base: Registry, trained: Mapping[str, Any]) -> Registry:
    """The entries of `model`: those `trained`, in float32 or better, and the rest frozen."""
    arrays, pairs = base.arrays(), []
    for name, declared in model.parameters().items():
        x = trained[name] if name in trained else arrays[name]
        if name in trained:
            x = x.astype(jnp.promote_types(x.dtype, "float32"))
        pairs.append((declared.entry(name, x.dtype.name)._replace(frozen=name not in trained), x))
    return Registry.from_entries(pairs)


def _places(model: Model, family: Family) -> list[dict[str, Place]]:
    """By the names of the modules of transformers, and by those that it had in its files."""
    renamed = dataclasses.replace(family, names={**family.names, **family.modules})
    return [places_of(model, x, head_names(model, family)) for x in (renamed, family)]


def _fused(parts: list[tuple[Place, _Factors]]) -> _Factors:
    """One update for a fused layer. Its rank is the sum of the parts', unless they share `a`."""
    first = parts[0][1]
    is_shared = all(np.array_equal(x.a, first.a) for _, x in parts)
    a = first.a if is_shared else np.concatenate([x.a for _, x in parts], 1)
    b, start = np.zeros((a.shape[1], parts[0][0].shape[-1]), first.b.dtype), 0
    scale = first.scale or 1.0
    for place, x in parts:
        b[start : start + len(x.b), place.part] = x.b * (x.scale / scale)
        start += 0 if is_shared else len(x.b)
    return _Factors(a, b, scale)


def _split(whole: _Factors, parts: Mapping[str, Place]) -> dict[str, _Factors]:
    """The reverse of `_fused`: each part of a trained layer keeps the ranks that it uses."""
    found = {}
    for path, place in parts.items():
        b = whole.b[:, place.part]
        used = b.any(1) if len(parts) > 1 and whole.b.any() else np.ones(len(b), bool)
        if used.any():
            found[path] = _Factors(whole.a[:, used], b[used], whole.scale)
    return found


def _taken(
    source: str,
    stored: dict[str, npt.NDArray[Any]],
    module: str,
    parts: Mapping[str, Place],
    rank: int,
    scale: float,
) -> _Factors:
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
    return _Factors(found[0], found[1], scale)


def _key_for(patterns: Iterable[str], module: str) -> str:
    return next((key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), "")


def _config(
    model: Model, family: Family, factors: Mapping[str, _Factors], tensors: Mapping[str, list[str]]
) -> dict[str, Any]:
    def short(module: str) -> str:
        return module.rpartition(".")[2]

    def alpha_of(x: _Factors) -> float:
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
        if model.task in _WHOLE_HEADS
        else None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {key: len(x.b) for key, x in exact.items() if len(x.b) != rank},
        "alpha_pattern": {key: alpha_of(x) for key, x in exact.items() if alpha_of(x) != alpha},
    }
