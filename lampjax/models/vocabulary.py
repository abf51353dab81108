"""Changing the number of tokens that a model knows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from lampjax import nn
from lampjax.core.convert import widened
from lampjax.core.keys import check_key
from lampjax.core.shapes import at_least
from lampjax.core.types import KeyArray
from lampjax.models.generation import Rules
from lampjax.models.model import (
    PREDICTS_TOKENS,
    AnyModel,
    Model,
    provenance_of,
    vocabulary_layers,
    with_provenance,
)
from lampjax.models.quantizing import check_own_params, dequantized
from lampjax.nn.integers import IntegerWeight
from lampjax.nn.lora import Adapter
from lampjax.params import Module, Parameter, Registry
from lampjax.params.module import describe, fields_of, map_parameters, path_of, walk, with_fields

#: The noise on a new token's vector, as a fraction of the old vectors' standard deviation.
_NOISE_SCALE = 0.02


def resize_vocabulary(
    model: AnyModel, params: Registry, size: int, *, key: KeyArray
) -> tuple[AnyModel, Registry]:
    """Changes the number of tokens that a model knows, such as after adding some to a tokenizer.

    The token embeddings and the output layer keep the vectors of the first `size` tokens. A new
    token starts at the mean of the old ones, plus a little noise, so that predictions barely
    change. Both layers come back in floats, even if they were integers. If they grew, an adapter
    trains and saves them whole.

    Args:
        model: A model of `lj.models` that reads or predicts tokens.
        params: The model's own weights.
        size: The new number of tokens, such as `len(tokenizer)`. A smaller size drops the last
            tokens.
        key: The random key for the new tokens' noise.

    Returns:
        The resized model and its params.

    Raises:
        TypeError: If the model has no token embeddings.
        ValueError: If `size` would drop the padding token, the start token or a token that
            generation forces, or if either layer already has an adapter.

    Examples:
        >>> model, key = lj.models.Llama(50, dim=8, layers=1, heads=2, hidden=8), jax.random.key(0)
        >>> model, params = lj.models.resize_vocabulary(model, model.init(key), 52, key=key)
        >>> model.vocabulary, params["tokens.weight"].shape
        (52, (52, 8))
    """
    check_own_params(model, params, "resize_vocabulary")
    size, key = at_least("resize_vocabulary: size", size, 1), check_key(key)
    if not isinstance(model, Model) or not (layers := vocabulary_layers(model)):
        raise TypeError(
            f"resize_vocabulary takes a model of lj.models with a table of tokens, and "
            f"{describe(model)} is not one."
        )
    table: Any = layers[0]
    if size == table.rows:
        return model, params
    for adapted in (layer for layer in layers if isinstance(layer, Adapter)):
        raise ValueError(
            f"{describe(adapted)} has an adapter for {table.rows} tokens. Resize the vocabulary "
            "first, or merge that adapter with lj.models.merge_adapter."
        )
    weights = [layer.weight for layer in layers]
    integers = [str(x.values.name) for x in weights if isinstance(x, IntegerWeight)]
    model, params = dequantized(model, params, integers)
    axes = _vocabulary_axes(model)
    grown = tuple(axes) if size > table.rows else ()
    model = _resized_model(model, axes, size, grown)

    is_adapted = any(isinstance(x, Adapter) for _, x in walk(model))
    pairs = []
    for i, (entry, x) in enumerate(zip(params.entries, params.arrays().values(), strict=True)):
        if entry.name in axes:
            x = _resized(x, jax.random.fold_in(key, i), axes[entry.name], size)
        if is_adapted and entry.name in grown:  # Trainable, as `add_adapter` would make it.
            entry, x = entry._replace(frozen=False), widened(x)
        elif is_adapted and entry.name in integers:
            entry = entry._replace(frozen=True)
        pairs.append((entry._replace(shape=x.shape, dtype=x.dtype.name), x))
    return model, Registry.from_entries(pairs)


def _vocabulary_axes(model: Model) -> dict[str, int]:
    """For each entry that has an axis over the vocabulary, the index of that axis."""
    found: list[tuple[Any, int]] = []
    for layer in vocabulary_layers(model):
        if isinstance(layer, nn.Embedding):
            found += [(x, 0) for x in (layer.weight, getattr(layer, "lora_a", None))]
        else:
            found += [(layer.weight, -1), (layer.bias, -1)]
    if model.task in PREDICTS_TOKENS and model.head is not None:
        found.append((getattr(model.head, "bias", None), -1))
        if not hasattr(model.head, "out") and model.head not in vocabulary_layers(model):
            raise TypeError(
                f"resize_vocabulary cannot tell which weights of {describe(model.head)} have an "
                "item for each token. Resize the model before you replace its head."
            )
    return {str(x.name): axis for x, axis in found if isinstance(x, Parameter)}


@functools.partial(jax.jit, static_argnums=(2, 3))
def _resized(x: jax.Array, key: KeyArray, axis: int, size: int) -> jax.Array:
    old = jnp.moveaxis(x, axis, 0)
    mean, std = widened(old).mean(0, keepdims=True), widened(old).std(0, keepdims=True)
    noise = jax.random.normal(key, (max(size - len(old), 0), *old.shape[1:]), mean.dtype)
    new = (mean + _NOISE_SCALE * std * noise).astype(x.dtype)
    return jnp.moveaxis(jnp.concatenate([old[:size], new]), 0, axis)


def _resized_model(
    model: AnyModel, axes: dict[str, int], size: int, grown: tuple[str, ...]
) -> AnyModel:
    def resized_layer(layer: Module) -> Module:
        if not isinstance(layer, nn.Embedding):
            return with_fields(layer, out_features=size)
        _check_kept(size, "padding token", layer.pad_id)
        return with_fields(layer, rows=size)

    def resized_parameter(parameter: Parameter) -> Parameter:
        if parameter.name not in axes:
            return parameter
        shape = list(parameter.shape)
        shape[axes[parameter.name]] = size
        return parameter.changed(shape=tuple(shape), value=None)

    model = model.replace([path_of(x) for x in vocabulary_layers(model)], resized_layer)
    model = _with_vocabulary_size(map_parameters(model, resized_parameter), size)
    return with_provenance(
        model, new_entries=tuple(dict.fromkeys((*provenance_of(model).new_entries, *grown)))
    )


def _with_vocabulary_size(model: AnyModel, size: int) -> AnyModel:
    """Sets the vocabulary size in the model's fields and arguments, and in any text tower's."""
    own = fields_of(model)
    fields: dict[str, Any] = {"vocabulary": size} if "vocabulary" in own else {}
    changes: dict[str, Any] = {"vocabulary": size}
    for name, part in own.items():
        if isinstance(part, Model) and vocabulary_layers(part):
            fields[name] = _with_vocabulary_size(part, size)
            changes[name] = provenance_of(fields[name]).arguments
    arguments = {name: changes.get(name, x) for name, x in provenance_of(model).arguments.items()}
    _check_kept(size, "start token", own.get("start_id"))
    if "rules" in own:
        fields["rules"] = _rules_within(own["rules"], size)
    return with_provenance(with_fields(model, **fields), arguments=arguments)


def _rules_within(rules: Rules, size: int) -> Rules:
    """The generation rules without the token ids that a smaller vocabulary no longer has."""
    for token in (rules.first_id, rules.last_id, *rules.opening):
        _check_kept(size, "forced token", token)
    lists = ("stop_ids", "suppressed", "suppressed_first", "languages")
    kept: dict[str, Any] = {k: tuple(x for x in getattr(rules, k) if x < size) for k in lists}
    return rules._replace(**kept)


def _check_kept(size: int, role: str, token: int | None) -> None:
    if token is not None and token >= size:
        raise ValueError(
            f"resize_vocabulary: {size} tokens would leave out the model's {role}, {token}. The "
            f"size must be at least {token + 1}."
        )
