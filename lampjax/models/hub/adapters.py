"""Adapters on a published model, and their files as PEFT stores them."""

import collections
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax import nn
from lampjax.core.errors import ShapeError
from lampjax.core.keys import check_key
from lampjax.core.types import KeyArray, NumpyArray
from lampjax.io.files import PathLike, as_path, on_host
from lampjax.models.hub import peft, tying
from lampjax.models.hub.choosing_family import family_of
from lampjax.models.hub.family import Family
from lampjax.models.hub.loading import head_names
from lampjax.models.hub.saving import adapted_layers, fold_adapters, standalone_model, unadapted
from lampjax.models.hub.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, FolderOrHubName, reading
from lampjax.models.hub.weights import (
    CheckpointTensors,
    TensorLocation,
    full_name,
    joined,
    locations_of,
    on_devices,
)
from lampjax.models.hub.writing import write_folder
from lampjax.models.model import AnyModel, Model, provenance_of, vocabulary_layers, with_provenance
from lampjax.models.quantizing import dequantized, integer_weights, with_float_weights
from lampjax.nn.adapters import EmbeddingLoRA, TrainedTokens, with_trained_tokens
from lampjax.nn.experts import Matrices, MatricesLoRA
from lampjax.nn.lora import Adapter, LowRank, column_lengths
from lampjax.params import Registry
from lampjax.params.globs import matches
from lampjax.params.module import describe, path_of, walk


def add_adapter(
    model: AnyModel,
    params: Registry,
    *globs: str,
    key: KeyArray,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    dora: bool = False,
    token_ids: Sequence[int] | None = None,
) -> tuple[AnyModel, Registry]:
    """Adds a LoRA to the matching layers of a model, and freezes its other weights.

    The adapters are float32, and start so that the model computes what it did before. The other
    weights keep their dtypes. A head that classifies, tags or answers stays trainable, in float32,
    as do a head that `load` has just started and an enlarged vocabulary.

    In a transformer, the layers are `blocks.*.attn.query`, `.key`, `.value` and `.out`, and either
    `blocks.*.mlp.gate`, `.up` and `.down` or `blocks.*.mlp.layers.0` and `.1`. T5 and Whisper have
    these under `encoder` and `decoder`, and also have `cross_attn`. Experts have `mlp.router`,
    `mlp.gates`, `mlp.ups` and `mlp.downs`, and each expert gets its own LoRA. The pattern
    `"tokens"` adapts the token embeddings, and a tied output layer with them.

    Args:
        model: A model of `lj.models`. Its weights may be integers.
        params: The model's own weights.
        *globs: Patterns for the layers to adapt, by default every attention's query and value.
        key: The random key for the adapters' initial values.
        rank: The rank of each update.
        alpha: Each update is multiplied by `alpha / rank`. By default that factor is 1.
        dropout: The dropout rate of each LoRA's input.
        dora: Whether each layer also learns the length of each of its columns (DoRA).
        token_ids: Tokens whose vectors are trained too, both in the token embeddings and in the
            output layer.

    Returns:
        The adapted model and its params.

    Raises:
        ValueError: If a LoRA on experts is given `dropout` or `dora`, or if `token_ids` is given
            for a model without tokens.

    Examples:
        >>> base = lj.models.Llama(vocabulary=50, dim=8, layers=1, heads=2, hidden=8)
        >>> key = jax.random.key(0)
        >>> model, params = lj.models.add_adapter(base, base.init(key), "*.query", key=key, rank=2)
        >>> list(params.trainable)
        ['blocks.0.attn.query.lora_a', 'blocks.0.attn.query.lora_b']
    """
    model, params = standalone_model(model, params, "add_adapter")
    adapted = model.replace(
        list(globs or ["*attn.query", "*attn.value"]),
        lambda layer: _low_rank(layer, rank, alpha, dropout, dora),
    )
    if token_ids is not None:
        if not (paths := _vocabulary_paths(model)):
            raise ValueError(f"add_adapter got token_ids, but {describe(model)} has no tokens.")
        adapted = adapted.replace(paths, lambda layer: with_trained_tokens(layer, token_ids))
        adapted = _marked_as_changed(adapted, [f"{path}.weight" for path in paths])
    trained = {n: x for n, x in params.arrays().items() if _is_trained_in_full(adapted, n)}
    for name, declared in adapted.parameters().items():
        if name not in params:
            trained[name] = declared.draw(check_key(key), name, None)
    drawn, before = _registry(adapted, params.arrays(), trained), adapted_layers(model)
    for path, layer in adapted_layers(adapted).items():
        if path not in before:
            trained |= {declared.name: x for declared, x in layer.starting_values(drawn).items()}
    return adapted, _registry(adapted, params.arrays(), trained)


def merge_adapter(model: AnyModel, params: Registry) -> tuple[AnyModel, Registry]:
    """Folds a model's adapters into its weights, and removes them.

    The weights keep their dtypes, except that an adapted layer whose weight was integers comes back
    in floats, since integers would round the update away. If an adapter untied the token embeddings
    from the output layer, the model stays untied.

    Args:
        model: The result of `add_adapter` or `load_adapter`.
        params: The adapted model's weights.

    Returns:
        The model without adapters, and its params with the updates added.

    Examples:
        >>> base = lj.models.Llama(vocabulary=50, dim=8, layers=1, heads=2, hidden=8)
        >>> key = jax.random.key(0)
        >>> model, params = lj.models.add_adapter(base, base.init(key), key=key)
        >>> lj.models.merge_adapter(model, params)[0] == base
        True
    """
    model, params = standalone_model(model, params, "merge_adapter")
    model, params = dequantized(model, params, [f"{path}.weight" for path in adapted_layers(model)])
    merged, layers = nn.LoRA.fold(model, params), adapted_layers(model)
    plain = model.replace(list(layers), unadapted)
    trained = [name for name in merged if not merged.is_frozen(name)]
    changed = (*provenance_of(model).changed, *trained, *(f"{path}.weight" for path in layers))
    declared = plain.parameters()
    return with_provenance(plain, changed=changed), Registry.from_entries(
        (declared[name].entry(name, x.dtype.name), x) for name, x in merged.arrays().items()
    )


def save_adapter(folder: PathLike, model: Model, params: Registry) -> None:
    """Writes a model's adapters in the format of PEFT.

    The head of a classifier, and every other entry that is not frozen, is stored with them. Where
    transformers fuses several layers into one, as GPT-2 does its query, key and value, their LoRAs
    become one LoRA of their summed rank. An adapter that has a LoRA on experts is saved with a
    dropout of 0, as PEFT requires.

    If the save fails or is killed, `load_adapter` returns either the earlier adapter or the new
    one, whole.

    Args:
        folder: The folder to write. Give the adapter a folder of its own, because transformers adds
            an adapter that lies in a model's folder whenever it loads that model.
        model: The result of `add_adapter` or `load_adapter`.
        params: The adapted model's weights.

    Raises:
        ValueError: If the model has no LoRA, or has DoRA beside a LoRA on experts, which PEFT
            cannot hold.

    Examples:
        >>> lj.models.save_adapter("adapter", model, state.params)  # doctest: +SKIP
    """
    target = as_path(folder)
    model, params = standalone_model(model, params, "save_adapter")
    layers = adapted_layers(model)
    family = family_of(model.replace(list(layers), unadapted) if layers else model)
    model, params = fold_adapters(model, params, _adapters_to_fold(model, params, family))
    layers = adapted_layers(model)
    if not (loras := {path: x for path, x in layers.items() if isinstance(x, LowRank)}):
        raise ValueError("save_adapter got a model without LoRA layers. Pass the adapted model.")
    locations, prefix = _locations(model, family)[0], family.prefix_for(model.task)
    arrays, integers = params.arrays(), integer_weights(model)
    by_tensor: dict[str, list[str]] = collections.defaultdict(list)
    for name, location in locations.items():
        by_tensor[full_name(location, prefix)].append(name)

    def host(name: str) -> NumpyArray:
        return on_host(integers[name].floats(arrays) if name in integers else arrays[name], name)

    def module_of(path: str) -> str:
        return full_name(locations[f"{path}.weight"], prefix).removesuffix(".weight")

    def magnitude_of(name: str) -> NumpyArray:
        """A weight's DoRA magnitude. PEFT has DoRA on every layer or on none.

        A layer without DoRA gets its columns' own lengths, which leaves its result unchanged.
        """
        layer = loras.get(path := name.removesuffix(".weight"))
        if layer is not None and layer.magnitude is not None:
            return host(f"{path}.magnitude")
        return on_host(column_lengths(layer.merged(params) if layer else host(name)), name)

    def factors_of(path: str) -> peft.Factors:
        a, b = (host(f"{path}.lora_{x}") for x in "ab")
        a, b = (np.moveaxis(x, 0, -1) if x.ndim > 2 else x for x in (a, b))
        return peft.Factors(a, b, loras[path].scale)

    parameters = {
        module_of(path): full_name(locations[f"{path}.weight"], prefix)
        for path, layer in loras.items()
        if isinstance(layer, Matrices)
    }
    factors, is_dora = {}, any(x.magnitude is not None for x in loras.values())
    if is_dora and parameters:
        raise ValueError("PEFT cannot hold DoRA beside a LoRA on experts. Use save or lj.io.save.")
    for tensor, names in by_tensor.items():
        paths = {name: name.removesuffix(".weight") for name in names}
        if parts := [(locations[name], factors_of(x)) for name, x in paths.items() if x in loras]:
            magnitude = np.concatenate([*map(magnitude_of, names)]) if is_dora else None
            factors[tensor.removesuffix(".weight")] = peft.fused(parts, magnitude)
    rows = {module_of(k): x for k, x in layers.items() if isinstance(x, TrainedTokens)}
    tables = {module_of(k) for k, x in loras.items() if isinstance(x, nn.Embedding)}
    copied = [module_of(path) for path in _copied_paths(model, params, family)]

    tensors = {}
    for tensor, names in by_tensor.items():
        module, _, ending = tensor.rpartition(".")
        if module in copied or any(_may_have_changed(model, params, name) for name in names):
            wrappers = ["token_adapter"] * (module in rows)
            wrappers += ["base_layer"] * (module in factors or module in rows)
            wrappers += ["base_layer" for x in peft.EXPERTS if f"{module}.{x}" in parameters]
            stored = ".".join([module, *wrappers, ending]) if wrappers else tensor
            tensors[stored] = joined((locations[name], host(name)) for name in names)
    if outside := [name for name in tensors if "/" in name]:
        raise ValueError(f"PEFT has no place for {outside[0]}. Freeze the head, or use save.")

    more: dict[str, Any] = {}
    if tying.is_tied(model) and (table := module_of("tokens")) in (*tables, *copied):
        # PEFT stores a tied tensor twice, under the names of the embeddings and the output layer.
        output, more["ensure_weight_tying"] = (
            str(tying.VocabularyModules.of(model, family).output),
            True,
        )
        if table in copied:
            tensors[f"{output}.weight"] = tensors[f"{table}.weight"]
            copied.append(output)
        else:
            factors[output] = factors[table]._replace(a=factors[table].b.T, b=factors[table].a.T)
    for module, (a, b, _, magnitude) in factors.items():
        if a.ndim > 2:
            tensors |= peft.joined_experts(module, factors[module], factors)
            continue
        endings = (*(peft.TABLE_FACTORS if module in tables else peft.FACTORS), peft.MAGNITUDE)
        for ending, x in zip(endings, (a.T, b.T, magnitude), strict=True):
            tensors |= {} if x is None else {f"{module}.{ending}": np.ascontiguousarray(x)}
    for module, layer in rows.items():
        tensors[f"{module}.token_adapter.{peft.ROWS}"] = host(str(layer.token_rows.name))
        more.setdefault("trainable_token_indices", {})[module] = list(layer.ids)

    config = peft.config_for(model, family, factors, by_tensor, parameters) | more
    config["modules_to_save"] = [*(config["modules_to_save"] or ()), *copied] or None
    # PEFT refuses an adapter that has both dropout and target_parameters.
    config["lora_dropout"] = 0.0 if parameters else max(x.dropout.rate for x in loras.values())
    config["fan_in_fan_out"] = any(matches(x, glob) for x in loras for glob in family.untransposed)
    weights = {ADAPTER_WEIGHTS: lambda: {peft.ROOT + name: x for name, x in tensors.items()}}
    write_folder(target, ADAPTER_CONFIG, weights, {ADAPTER_CONFIG: config})


def _adapters_to_fold(model: Model, params: Registry, family: Family) -> dict[str, Adapter]:
    """The adapters that PEFT cannot represent, which must be folded into their weights instead."""
    layers, vocabulary = adapted_layers(model), _vocabulary_paths(model)
    is_dora = any(getattr(x, "magnitude", None) is not None for x in layers.values())

    def is_folded(path: str) -> bool:
        name, is_lora = f"{path}.weight", isinstance(layers[path], LowRank)
        if _is_trained_in_full(model, name) or any(matches(path, x) for x in family.unadaptable):
            return True
        if path not in vocabulary:
            return False
        if provenance_of(model).is_untied:
            # In PEFT, the embeddings and the output layer still share their weight and token rows.
            is_shared = params.is_frozen(name) and _output_equals_table(model, params)
            return not is_lora or (_may_have_changed(model, params, name) and not is_shared)
        if path == "tokens" and tying.VocabularyModules.of(model, family).other_lookups:
            return is_lora or not provenance_of(model).arguments["tied"]
        return is_lora and is_dora and tying.is_tied(model)

    return {path: layer for path, layer in layers.items() if is_folded(path)}


def _copied_paths(model: Model, params: Registry, family: Family) -> list[str]:
    """The vocabulary layers that were trained in full, for PEFT's `modules_to_save`."""
    modules, adapted = tying.VocabularyModules.of(model, family), adapted_layers(model)
    paths = [path for path in _vocabulary_paths(model) if path not in adapted]
    trained = [path for path in paths if not params.is_frozen(f"{path}.weight")]
    if provenance_of(model).is_untied and not trained and not _output_equals_table(model, params):
        # List every matrix that may have changed. PEFT would load an unlisted weight into the
        # matrix that the embeddings and the output layer share.
        return [path for path in paths if _may_have_changed(model, params, f"{path}.weight")]
    # PEFT ties copied embeddings only to an output layer named lm_head, and never to other lookups.
    if modules.other_lookups or (tying.is_tied(model) and modules.output != "lm_head"):
        return [path for path in trained if path != "tokens"]
    return trained


def _output_equals_table(model: Model, params: Registry) -> bool:
    table, output = (params[layer.weight].value for layer in vocabulary_layers(model))
    return bool(jnp.array_equal(table, output.T))


def load_adapter(
    folder: FolderOrHubName,
    model: AnyModel,
    params: Registry,
    *,
    revision: str | None = None,
    ignore_options: Collection[str] = (),
) -> tuple[AnyModel, Registry]:
    """Adds an adapter that PEFT or `save_adapter` stored to its base model.

    What the adapter trained comes back trainable and in float32, as does a new head. The other
    weights are frozen. The adapter replaces any that the model has on the same layers.

    It reads rank and alpha patterns, rsLoRA, DoRA, trainable tokens, and stored biases and modules.
    A LoRA on a layer that is fused in transformers becomes one LoRA for each part, with the same
    results. If the adapter treats tied token embeddings and their output layer differently, the
    model gets an output layer of its own.

    Args:
        folder: A folder or a Hugging Face name, with `adapter_config.json` and
            `adapter_model.safetensors`.
        model: The base model. For an adapter that has a head, load the base with the adapter's task
            and labels.
        params: The base model's weights.
        revision: A branch, tag or commit on the hub, by default `main`.
        ignore_options: Unknown keys of the adapter's config to accept.

    Returns:
        The adapted model and its params.

    Raises:
        ValueError: If the adapter is for layers that the model lacks, if it uses an option that
            lampjax does not implement, such as `lora_bias` or PiSSA, or if the model has an adapter
            on a layer that this one does not replace.
        ShapeError: If a tensor does not fit the model, or if a LoRA is on a convolution. For an
            adapter with more tokens than the model, call `resize_vocabulary` first.
        FileNotFoundError: If the folder, the repository or one of the two files does not exist.

    Examples:
        >>> base, pretrained = lj.models.load("HuggingFaceTB/SmolLM2-135M")  # doctest: +SKIP
        >>> model, params = lj.models.load_adapter("adapter", base, pretrained)  # doctest: +SKIP
    """
    model, params = standalone_model(model, params, "load_adapter")
    before = adapted_layers(model)
    base = model.replace(list(before), unadapted) if before else model
    family = family_of(base)
    with reading(
        folder,
        revision,
        ADAPTER_CONFIG,
        lambda files: peft.StoredAdapter(files, family, ignore_options),
    ) as adapter:
        base, arrays = tying.resolve_ties(base, params.arrays(), family, adapter)
        adapted, params = _with_stored_adapter(base, arrays, family, adapter)
    if others := sorted(before.keys() - adapted_layers(adapted).keys()):
        raise ValueError(
            f"the model has an adapter on {others[0]}, which {adapter.source} does not replace. "
            "Pass the base model, or the result of merge_adapter if that adapter is to count."
        )
    return adapted, params


def _with_stored_adapter(
    base: AnyModel, arrays: dict[str, jax.Array], family: Family, adapter: peft.StoredAdapter
) -> tuple[AnyModel, Registry]:
    modules = adapter.modules_with(peft.FACTORS[0], peft.TABLE_FACTORS[0])
    modules = sorted({re.sub(r"(?<=\.experts\.)\d+(?=\.)", "*", module) for module in modules})
    wanted = {*modules, *(f"{module}.weight" for module in modules)}
    locations = max(
        _locations(base, family), key=lambda x: len(wanted & {p.tensor for p in x.values()})
    )
    layers: dict[str, Any] = dict(walk(with_float_weights(base)))
    vocabulary = {path: locations[f"{path}.weight"] for path in _vocabulary_paths(base)}
    for location in vocabulary.values():
        _check_vocabulary(adapter, location)
    copied = [k for k, x in vocabulary.items() if adapter.is_copied(x.tensor)]

    def parts_of(module: str) -> dict[str, TensorLocation]:
        """Our layers in one module of transformers. Empty if its adapter has no effect."""
        tensor = f"{module}.weight"
        found = {k: x for k, x in locations.items() if x.tensor in (tensor, module)}
        parts = {k.removesuffix(".weight"): x for k, x in found.items()}
        is_unread = not parts and any(matches(tensor, glob) for glob in family.spare)
        if is_unread or any(matches(path, glob) for path in parts for glob in family.unadaptable):
            adapter.drop(module, *peft.FACTORS, peft.MAGNITUDE)
            return {}
        if not parts:
            raise ValueError(
                f"{adapter.source} adapts {module}, which this model lacks. Load its own base."
            )
        return parts

    factors: dict[str, peft.Factors] = {}
    for module in modules:
        if parts := parts_of(module):
            path, location = next(iter(parts.items()))
            if isinstance(layers.get(path), Matrices) and len(location.shape) > 2:
                factors |= peft.split(adapter.take_expert_factors(location), parts)
                continue
            is_table = isinstance(layers[path], nn.Embedding)
            factors |= peft.split(adapter.take_factors(module, location.shape, is_table), parts)
    if not factors:
        raise ValueError(f"{adapter.source}: {ADAPTER_WEIGHTS} holds no LoRA for this model.")
    own: dict[str, Any] = {}
    for path, (a, b, _, magnitude) in factors.items():
        a, b = (np.moveaxis(x, -1, 0) if x.ndim > 2 else x for x in (a, b))
        own |= {f"{path}.lora_a": a, f"{path}.lora_b": b}
        own |= {} if magnitude is None else {f"{path}.magnitude": magnitude}
    token_ids = {}
    for module in adapter.modules_with(peft.ROWS):
        for path, location in parts_of(module).items():
            ids = token_ids[path] = adapter.token_ids(module, path in vocabulary) or []
            shape = len(ids), location.stored_shape[1]
            own[f"{path}.token_rows"] = adapter.take(module, peft.ROWS, shape)

    weights = CheckpointTensors(adapter.source, adapter.tensors, family)
    whole = {
        name: location for name, location in locations.items() if location.tensor in weights.tensors
    }
    described = (
        f"this model for the task {base.task!r} (load it with the adapter's task and labels)"
    )
    views = dict(weights.views(whole, family.spare, described))
    if copied or vocabulary.keys() & {*factors, *token_ids}:
        # If any vocabulary layer is adapted, PEFT also stores the untrained vocabulary matrices.
        frozen = [f"{path}.weight" for path in vocabulary if path not in copied]
        base, arrays = _with_frozen_weights(base, arrays, {x: views.pop(x, None) for x in frozen})

    def lora(layer: Any) -> LowRank:
        _, b, scale, magnitude = factors[path_of(layer)]
        dropout = 0.0 if isinstance(layer, Matrices) else adapter.dropout
        return _low_rank(layer, len(b), scale * len(b), dropout, magnitude is not None)

    adapted = with_float_weights(base, views).replace(list(factors), lora)
    if token_ids:
        adapted = adapted.replace(
            list(token_ids), lambda layer: with_trained_tokens(layer, token_ids[path_of(layer)])
        )
    trained = {name: x for name, x in arrays.items() if name in provenance_of(base).new_entries}
    trained |= {k: on_devices(k, x, np.dtype("float32"), None) for k, x in (views | own).items()}
    adapted = with_provenance(adapted, changed=(*provenance_of(base).changed, *views))
    return adapted, _registry(adapted, arrays, trained)


def _check_vocabulary(adapter: peft.StoredAdapter, location: TensorLocation) -> None:
    """Raises if the adapter was trained with another vocabulary size than this layer has."""
    module, axes = location.tensor.removesuffix(".weight"), {"weight": 0, peft.FACTORS[1]: 0}
    tensors, own = adapter.tensors_of(module), location.stored_shape[0]
    for ending, axis in (axes | {peft.TABLE_FACTORS[0]: -1}).items():
        if ending in tensors and (size := tensors[ending].shape[axis]) != own:
            raise ShapeError(
                f"{adapter.source} was trained with a vocabulary of {size} tokens, as its "
                f"{module}.{ending} shows, but the model has {own}. First call model, params = "
                f"lj.models.resize_vocabulary(model, params, {size}, key=key)."
            )


def _with_frozen_weights(
    model: AnyModel, arrays: dict[str, jax.Array], stored: Mapping[str, NumpyArray | None]
) -> tuple[AnyModel, dict[str, jax.Array]]:
    """Adopts each `stored` weight that differs from the model's own, and keeps them all frozen.

    A value of None means that the adapter does not store that weight.
    """
    new = {}
    for name, view in stored.items():
        if view is not None:
            dtype = arrays.get(f"{name}.scale", arrays[name]).dtype
            if not jnp.array_equal(x := on_devices(name, view, dtype, None), arrays[name]):
                new[name] = x
    model = with_provenance(
        with_float_weights(model, new), changed=(*provenance_of(model).changed, *new)
    )
    return _marked_as_changed(model, stored), arrays | new


def _marked_as_changed(model: AnyModel, names: Collection[str]) -> AnyModel:
    """Marks these entries as changed and not new, so an adapter stores but does not train them."""
    provenance = provenance_of(model)
    changed = (*provenance.changed, *(name for name in provenance.new_entries if name in names))
    return with_provenance(
        model,
        new_entries=tuple(x for x in provenance.new_entries if x not in names),
        changed=changed,
    )


def _low_rank(layer: Any, rank: int, alpha: float | None, dropout: float, dora: bool) -> LowRank:
    if isinstance(layer, Matrices):
        if dora or dropout:
            raise ValueError(
                f"{describe(layer)} belongs to experts, whose LoRA has no dropout and no DoRA, as "
                "in PEFT. Adapt them in a call of add_adapter without those options."
            )
        return MatricesLoRA(layer, rank, alpha)
    kind: Any = EmbeddingLoRA if isinstance(layer, nn.Embedding) else nn.LoRA
    adapted = kind(layer, rank, alpha, dropout)
    return adapted.as_dora() if dora else adapted


def _vocabulary_paths(model: Model) -> list[str]:
    return [*map(path_of, vocabulary_layers(model))]


def _is_trained_in_full(model: Model, name: str) -> bool:
    """Whether an entry is trained in full beside the adapters, as a classifier's head is."""
    is_head = model.task in peft.TRAINED_HEADS and name.startswith("head.")
    return is_head or name in provenance_of(model).new_entries


def _may_have_changed(model: Model, params: Registry, name: str) -> bool:
    parts = (name, f"{name}.scale", f"{name}.row_scale")  # Quantized weights have scales.
    is_trained = any(part in params and not params.is_frozen(part) for part in parts)
    return is_trained or _is_trained_in_full(model, name) or name in provenance_of(model).changed


def _registry(
    model: Model, arrays: Mapping[str, jax.Array], trained: Mapping[str, jax.Array]
) -> Registry:
    """The Registry of `model`. `trained` entries are float32 or wider. All others are frozen."""
    pairs = []
    for name, declared in model.parameters().items():
        x = trained[name] if name in trained else arrays[name]
        if name in trained:
            x = x.astype(jnp.promote_types(x.dtype, "float32"))
        pairs.append((declared.entry(name, x.dtype.name)._replace(frozen=name not in trained), x))
    return Registry.from_entries(pairs)


def _locations(model: Model, family: Family) -> list[dict[str, TensorLocation]]:
    """Two maps of the entries' locations: by PyTorch module names, and by published file names."""
    return [
        locations_of(model, x, head_names(model, family)) for x in (family.as_modules(), family)
    ]
