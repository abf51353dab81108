"""Writing a model as transformers does."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax import nn
from lampjax.core.errors import ShapeError
from lampjax.core.types import NumpyArray
from lampjax.io.files import PathLike, as_path, on_host
from lampjax.models.hub import generation_config, sentence_files
from lampjax.models.hub.choosing_family import family_of
from lampjax.models.hub.family import Family, Tensors
from lampjax.models.hub.folder import Folder
from lampjax.models.hub.loading import head_names
from lampjax.models.hub.source import ADAPTER_CONFIG, CONFIG, INDEX, WEIGHTS
from lampjax.models.hub.weights import TensorLocation, full_name, joined, locations_of
from lampjax.models.hub.writing import write_folder
from lampjax.models.model import LABELLED, AnyModel, Model, provenance_of
from lampjax.models.quantizing import dequantized, integer_weights, registry_for, with_float_weights
from lampjax.nn.lora import Adapter
from lampjax.params import Module, Registry
from lampjax.params.module import describe, path_of, walk, with_fields

#: Each weights file is assembled in memory, so a large model is split into shards of this size.
SHARD_BYTES = 2 * 10**9
_OUTDATED = """
    _num_labels auto_map id2label label2id num_labels rope_parameters text_config_dict
    transformers_version vision_config_dict
"""


def save(folder: PathLike, model: Model, params: Registry) -> None:
    """Writes a model to a folder that both `load` and transformers can open.

    The weights keep their dtypes, and are split into files of about 2 GB. An embedding model also
    gets the files of sentence-transformers. Save the tokenizer with its own library.

    A LoRA is folded into its weights, which are then written in float32 so that none of the update
    is rounded away. To keep it apart, use [`save_adapter`][lj.models.save_adapter]. Integer weights
    are written as the float32 numbers that they stand for. transformers expects a pooler in a BERT
    or ViT without a head, so the identity is written if the model has none.

    The files of an earlier model in the folder are removed. Other files, such as a tokenizer's,
    stay. If the save fails or is killed, `load` returns either the earlier model or the new one,
    whole, so the disk needs room for both. With several processes, all must call this function, and
    the first writes.

    Args:
        folder: The folder to write, which is created if it does not exist.
        model: A model of `lj.models`, loaded or built by hand. It may be a part of your own model,
            such as `model.encoder`.
        params: The weights of the model, or of the whole that it is a part of.

    Raises:
        ValueError: If the model was changed so that transformers would compute something else. The
            message names the layer. `lj.io.save` can store any model's weights.
        TypeError: If `model` is not a model of `lj.models`, or `params` is not a Registry.
        KeyError: If `params` has other entries than the model declares.
        FileExistsError: If the folder holds an adapter, which transformers would add to the model.

    Examples:
        >>> lj.models.save("classifier", model, state.params)  # doctest: +SKIP
        >>> model, params = lj.models.load("classifier")  # doctest: +SKIP
    """
    target = as_path(folder)
    model, params = standalone_model(model, params, "save")
    if Folder(target, ADAPTER_CONFIG).find(ADAPTER_CONFIG):
        raise FileExistsError(
            f"{target} holds an adapter, which transformers would add to the model. Save the model "
            "in another folder."
        )
    labels = model.labels
    model, arrays, read = _in_plain_floats(model, params)
    family = family_of(model)
    prefix = family.prefix_for(model.task)
    tensors: dict[str, list[tuple[TensorLocation, str]]] = collections.defaultdict(list)
    for name, location in locations_of(model, family, head_names(model, family)).items():
        for piece in location.pieces():
            tensors[full_name(piece, prefix)].append((piece, name))
    dtype = jnp.result_type(*(x.dtype for x in arrays.values()))
    files = _files(model, family, labels, dtype.name)
    shards = _shards({k: sum(_bytes(p, arrays[n]) for p, n in x) for k, x in tensors.items()})
    fillers = {
        name: x.astype(dtype) if x.dtype.kind == "f" else x
        for name, x in family.fillers(model).items()
    }
    if WEIGHTS not in shards:
        own = {name: file for file, names in shards.items() if "/" not in file for name in names}
        where = own | dict.fromkeys(fillers, next(iter(shards)))
        total = sum(x.nbytes for x in (*arrays.values(), *fillers.values()))
        files[INDEX] = {"metadata": {"total_size": total}, "weight_map": where}

    def gathered(file: str) -> Tensors:
        # The tensors cut from one entry are consecutive, so a cache of size 1 is enough to compute
        # each entry only once.
        entry = functools.lru_cache(1)(lambda x: on_host(read(x), x))
        return {
            name.rpartition("/")[2]: joined((p, entry(x)) for p, x in tensors[name])
            for name in shards[file]
        } | (fillers if file == next(iter(shards)) else {})

    write_folder(target, CONFIG, {x: functools.partial(gathered, x) for x in shards}, files)


def standalone_model(model: AnyModel, params: Registry, caller: str) -> tuple[AnyModel, Registry]:
    """Checks that `params` fit `model`. A part of a larger model gets names that stand alone."""
    if not isinstance(model, Model):
        got = describe(model) if isinstance(model, Module) else type(model).__name__
        raise TypeError(
            f"{caller} takes a model of lj.models, and then its params, but got {got}. Pass the "
            "part that is one, or use lj.io.save."
        )
    if not isinstance(params, Registry):
        repair = " Pass state.params." if hasattr(params, "params") else ""
        raise TypeError(f"{caller} takes a Registry but got {type(params).__name__}.{repair}")
    if path_of(model):
        is_whole = next(iter(model.parameters())) in params
        model, params = with_fields(model), params.under(path_of(model)) if is_whole else params
    declared = model.parameters()
    for name in sorted(declared.keys() ^ set(params)):
        lack = "the params lack" if name in declared else f"{describe(model)} lacks"
        raise KeyError(f"{caller} takes a model and its own params, but {lack} {name}.")
    for name, x in params.arrays().items():
        if np.shape(x) != params[declared[name]].shape:
            raise ShapeError(f"{name} has shape {np.shape(x)}, not {declared[name].shape}.")
    return model, params


def adapted_layers(model: Module) -> dict[str, Any]:
    return {path: layer for path, layer in walk(model) if isinstance(layer, Adapter)}


def fold_adapters(
    model: AnyModel, params: Registry, layers: Mapping[str, Adapter]
) -> tuple[AnyModel, Registry]:
    """Folds the adapters in `layers` into their weights.

    Those weights become float32, because half precision would round the update away.
    """
    if not layers:
        return model, params
    merged = {f"{path}.weight": _folded_weight(x, params) for path, x in layers.items()}
    plain = with_float_weights(model.replace(list(layers), unadapted), merged)
    return plain, registry_for(plain, params.arrays() | merged, params).unfreeze(*merged)


def _folded_weight(layer: Adapter, params: Registry) -> jax.Array:
    own = params.under(path_of(layer))
    own = own.astype(jnp.result_type("float32", *own.arrays().values()))
    return nn.LoRA.fold(*dequantized(with_fields(layer), own)).arrays()["weight"]


def _in_plain_floats(model: Model, params: Registry) -> tuple[Model, Tensors, Callable[[str], Any]]:
    """Prepares to write the model with its LoRAs folded in and its integers as floats.

    Returns that plain model, an array with the right shape and dtype for each entry, and a function
    that computes an entry's real value. The values are computed one at a time, because all of them
    together may not fit in memory.
    """
    layers, integers, arrays = adapted_layers(model), integer_weights(model), params.arrays()
    plain = with_float_weights(model.replace(list(layers), unadapted) if layers else model)
    adapters = {f"{path}.weight": layer for path, layer in layers.items()}

    def read(name: str) -> Any:
        if name in adapters:
            return _folded_weight(adapters[name], params)
        return integers[name].floats(arrays) if name in integers else arrays[name]

    def stand_in(name: str) -> Any:
        if name not in adapters and name not in integers:
            return arrays[name]
        result = jax.eval_shape(lambda: read(name))
        return np.broadcast_to(np.zeros((), result.dtype), result.shape)

    return plain, {name: stand_in(name) for name in plain.parameters()}, read


def unadapted(layer: Adapter) -> Module:
    return layer.unadapted()


def _files(
    model: Model, family: Family, labels: tuple[str, ...] | None, dtype: str
) -> dict[str, Any]:
    """The JSON files to write, by name."""
    provenance = provenance_of(model)
    files = dict(provenance.files)
    # Without these nulls, transformers would fill in default ids from another vocabulary.
    original = files.get("config.json", {"bos_token_id": None, "eos_token_id": None})
    outdated = _OUTDATED.split() + ["problem_type"] * any(
        x.startswith("head.") for x in provenance.new_entries
    )
    config = {key: value for key, value in original.items() if key not in outdated}
    for key, value in family.config(provenance.arguments).items():
        # A tower's config also keeps the keys that lampjax has no use for.
        is_tower = key.endswith("_config") and isinstance(value, dict)
        config[key] = (config.get(key) or {}) | value if is_tower else value
    config |= {
        "model_type": family.model_type,
        "architectures": family.architecture(model.task).classes.split()[:1],
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    if model.task in LABELLED and labels is not None:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {name: i for i, name in enumerate(labels)}
    if model.task == "generate":
        files[generation_config.FILE] = generation_config.generation_options(
            config, files.get(generation_config.FILE)
        )
    if model.task == "embed":
        files |= sentence_files.files_of(model.head, model.tokens.dim, files)  # type: ignore[attr-defined]
    return files | {"config.json": config}


def _bytes(location: TensorLocation, entry: NumpyArray) -> int:
    return entry.nbytes // len(entry) if location.item else entry.nbytes


def _shards(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """Assigns tensors to files, given each tensor's size in bytes.

    A tensor whose name begins with a folder goes into that folder's own weights file.
    """
    parts: list[list[str]] = [[]]
    apart, filled = collections.defaultdict(list), 0
    for name, size in sizes.items():
        if "/" in name:
            apart[f"{name.partition('/')[0]}/{WEIGHTS}"].append(name)
            continue
        if parts[-1] and filled + size > SHARD_BYTES:
            parts, filled = [*parts, []], 0
        parts[-1].append(name)
        filled += size
    names = [f"model-{i:05}-of-{len(parts):05}.safetensors" for i in range(1, len(parts) + 1)]
    return dict(zip(names if len(parts) > 1 else [WEIGHTS], parts, strict=True)) | apart
