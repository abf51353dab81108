"""The files of sentence-transformers, which say how states become a text's embedding."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from lampjax import nn
from lampjax.core.types import NumpyArray
from lampjax.models.heads import POOLINGS, Pooling
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Names, Tensors
from lampjax.models.hub.source import WEIGHTS, Source, read_json
from lampjax.nn.containers import Stage
from lampjax.ops import gelu, l2_normalize, relu, tanh

MODULES = "modules.json"
_TRANSFORMER, _WHOLE = "sentence_bert_config.json", "config_sentence_transformers.json"
#: The files that `save` writes back unchanged. They mostly configure the tokenizer and prompts.
KEPT = (_TRANSFORMER, _WHOLE)
#: Patterns for all the files that an embedding model has beside those of its transformer.
PATTERNS = (
    *(MODULES, *KEPT, f"[0-9]*_Dense/{WEIGHTS}"),
    *(f"[0-9]*_{kind}/config.json" for kind in ("Pooling", "Dense", "Normalize")),
)

_KEYS = (
    *("cls_token", "max_tokens", "mean_tokens"),
    *("mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"),
)
_FLAGS = {mode: f"pooling_mode_{key}" for mode, key in zip(POOLINGS, _KEYS, strict=True)}
_ACTIVATIONS: dict[str, Stage | None] = {
    "torch.nn.modules.activation.Tanh": tanh,
    "torch.nn.modules.activation.ReLU": relu,
    "torch.nn.modules.activation.GELU": gelu,
    "torch.nn.modules.linear.Identity": None,
}


def modules_of(source: Source) -> list[tuple[str, str]]:
    """The type and folder of each module after the transformer, or [] without a modules.json."""
    if (path := source.optional(MODULES)) is None:
        return []
    listed = read_json(path, list)
    if not all(
        isinstance(x, dict) and re.fullmatch(r"(\w[\w-]*)?", str(x.get("path"))) for x in listed
    ):
        raise ValueError(
            f"{path} must give each module a type, and a folder beside it as its path."
        )
    return [(str(x.get("type")).rpartition(".")[2], x.get("path")) for x in listed[1:]]


def read_pooling(
    source: Source, kept: Mapping[str, Any], ignore_options: Collection[str]
) -> tuple[Pooling, Tensors]:
    """Builds the pooling head that the files describe, and returns it with its tensors.

    The tensors are named as in `names_of`. `kept` has the contents of the `KEPT` files, by name.
    """
    modules = [(kind, folder) for kind, folder in modules_of(source) if kind != "Dropout"]
    kinds = [kind for kind, _ in modules]
    if kinds[:1] != ["Pooling"] or not {*kinds[1:]} <= {"Dense", "Normalize"}:
        found = f"its {MODULES} has {', '.join(kinds)}" if kinds else f"it has no {MODULES}"
        raise ValueError(
            f'task="embed" takes a Pooling and then Dense and Normalize modules from '
            f'{source.name}, but {found}. For the states of its tokens, use task="features".'
        )

    def config_in(folder: str) -> Config:
        name = f"{folder}/config.json"
        return Config(f"{source.name}: {name}", read_json(source.path(name)))

    config = config_in(modules[0][1])
    flagged = [mode for mode, key in _FLAGS.items() if config.choice(key, False, True)]
    modes = config.get("pooling_mode", flagged or "mean")
    modes = modes if isinstance(modes, list) else [modes]
    if not modes or not all(mode in POOLINGS for mode in modes):
        config.malformed("pooling_mode", f"out of {', '.join(POOLINGS)}")
    if config.options.get("include_prompt"):
        config.get("include_prompt")
    config.finish(["word_embedding_dimension", "embedding_dimension"], ignore_options)

    layers: list[Stage] = []
    tensors: dict[str, NumpyArray] = {}
    for number, (kind, folder) in enumerate(modules[1:], 2):
        if kind == "Normalize":
            layers.append(l2_normalize)
            continue
        config = config_in(folder)
        sizes = config.size("in_features", 1), config.size("out_features", 1)
        layers.append(nn.Linear(*sizes, config.choice("bias", True, False)))
        layers += filter(None, [_ACTIVATIONS[config.choice("activation_function", *_ACTIVATIONS)]])
        config.choice("use_residual", False)
        for key in ("module_input_name", "module_output_name"):
            config.choice(key, "sentence_embedding")
        config.finish((), ignore_options)
        stored = source.tensors_in(f"{folder}/{WEIGHTS}")
        tensors |= {f"{number}_Dense/{name}": x for name, x in stored.items()}
    transformer, whole = (Config(f"{source.name}: {name}", kept.get(name, {})) for name in KEPT)
    _check_gives_states(transformer, ignore_options)
    return Pooling(modes, layers, whole.size("truncate_dim", None)), tensors


def _check_gives_states(config: Config, ignore_options: Collection[str]) -> None:
    """Refuses a Transformer module whose output is not the stored model's last hidden states."""
    config.choice("transformer_task", "feature-extraction")
    config.choice("module_output_name", "token_embeddings")
    text = config.inside("modality_config").inside("text")
    text.choice("method", "forward")
    text.choice("method_output_name", "last_hidden_state")
    for key in {"config_args", "config_kwargs"} - {*ignore_options}:  # They override config.json.
        config.choice(key, None, {})


def names_of(head: Pooling) -> Names:
    """The checkpoint's name for each Linear in the head. It begins with the layer's own folder."""
    modules = [i for i, x in enumerate(head.layers) if x not in _ACTIVATIONS.values()]
    return {f"head.layers.{i}": f"{number}_Dense/linear" for number, i in enumerate(modules, 2)}


def files_of(head: Pooling, dim: int, kept: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON files that describe `head` to sentence-transformers, by their paths."""
    pooling: dict[str, Any] = {key: mode in head.modes for mode, key in _FLAGS.items()}
    if list(head.modes) != [mode for mode in POOLINGS if mode in head.modes]:
        # The boolean pooling flags imply a fixed order of modes, which this head does not follow.
        # `pooling_mode` keeps the order, but only newer sentence-transformers versions read it.
        pooling = {"pooling_mode": head.modes}
    modules: list[tuple[str, Any]] = [("Pooling", {"word_embedding_dimension": dim} | pooling)]
    names = {function: name for name, function in _ACTIVATIONS.items()}
    for layer, before in zip(head.layers, (None, *head.layers), strict=False):
        if type(layer) is nn.Linear:
            sizes = {"in_features": layer.in_features, "out_features": layer.out_features}
            options = {"bias": layer.bias is not None, "activation_function": names[None]}
            modules.append(("Dense", sizes | options))
        elif layer in names and isinstance(before, nn.Linear):
            modules[-1][1]["activation_function"] = names[layer]
        elif layer is l2_normalize:
            modules.append(("Normalize", None))
        else:
            raise ValueError(f"sentence-transformers has no module for {layer!r} in the head.")
    folders = [("Transformer", ""), *((k, f"{i}_{k}") for i, (k, _) in enumerate(modules, 1))]
    listed = [
        {"idx": i, "name": str(i), "path": folder, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, folder) in enumerate(folders)
    ]
    configs = {f"{i}_{k}/config.json": x for i, (k, x) in enumerate(modules, 1) if x is not None}
    if head.truncate_dim != (whole := kept.get(_WHOLE, {})).get("truncate_dim"):
        configs[_WHOLE] = whole | {"truncate_dim": head.truncate_dim}
    return configs | {MODULES: listed}
