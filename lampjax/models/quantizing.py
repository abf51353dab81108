"""Quantisation of a whole model: which weights become integers, and converting both ways."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from lampjax import nn
from lampjax.core.convert import is_float
from lampjax.models.model import PREDICTS_TOKENS, Model, provenance_of, vocabulary_layers
from lampjax.nn.integers import IntegerWeight
from lampjax.ops.integers import rounded_to_integers
from lampjax.params import Module, Registry
from lampjax.params.module import describe, map_parameters, path_of, walk

AnyModule = TypeVar("AnyModule", bound=Module)


def quantize(model: AnyModule, params: Registry, bits: int) -> tuple[AnyModule, Registry]:
    """Stores a model's matrices as integers of 8 or 4 bits, without needing sample data.

    At 8 bits a matrix takes half the memory of bfloat16, and at 4 bits 28% of it. To avoid holding
    the float model at all, pass `bits=` to [`load`][lj.models.load].

    - The weights of `nn.Linear`, also under a LoRA or inside `nn.Repeat`, and the matrices of
      `nn.Experts` get `bits`.
    - In a model of `lj.models`, the token embeddings and the output layer over the vocabulary
      always get 8 bits. Any other head, and an enlarged vocabulary, stay in floats.
    - Routers, biases, norms, convolutions and other tables stay in floats, and stay trainable or
      frozen as they were.

    The integers and their scales are frozen entries. A layer that has them still takes a LoRA.

    Args:
        model: Any whole Module, and not a part of another.
        params: The model's own weights, with no other entries.
        bits: 8 or 4.

    Returns:
        The new model and its params.

    Raises:
        ValueError: If `bits` is neither 8 nor 4, if the model has no linear layer, or if a weight
            already has another number of bits.
        KeyError: If `params` has other entries than the model declares.

    Examples:
        >>> model = nn.MLP([64, 32, 2])
        >>> model, params = lj.models.quantize(model, model.init(jax.random.key(0)), bits=8)
        >>> params["layers.0.weight"].dtype.name, list(params.trainable)
        ('int8', ['layers.0.bias', 'layers.1.bias'])
    """
    check_bits(bits)
    check_own_params(model, params, "quantize")
    quantized, arrays = with_integer_weights(model, bits), params.arrays()
    before = integer_weights(model)
    for name, weight in integer_weights(quantized).items():
        if name in before:
            continue
        if not is_float(dtype := arrays[name].dtype):
            raise TypeError(f"quantize rounds real floats, but {name} holds {dtype}.")
        arrays |= weight.named(rounded_to_integers(arrays[name], weight.bits, weight.is_table))
    return quantized, registry_for(quantized, arrays, params)


def check_bits(bits: object) -> None:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 8 or 4, but is {bits!r}.")


def check_own_params(model: Module, params: Registry, caller: str) -> None:
    if not isinstance(model, Module) or not isinstance(params, Registry):
        repair = " Pass state.params." if hasattr(params, "params") else ""
        raise TypeError(
            f"{caller} takes a Module and then its Registry, but got {type(model).__name__} and "
            f"{type(params).__name__}.{repair}"
        )
    if path := path_of(model):
        raise ValueError(
            f"{caller} takes a whole model, but {describe(model)} is a part of one. Pass "
            f"copy.deepcopy(part) and params.under({path!r})."
        )
    declared = model.parameters()
    for name in sorted(declared.keys() ^ set(params)):
        lack = "the params lack" if name in declared else f"{describe(model)} lacks"
        raise KeyError(f"{caller} takes a model and its own params, but {lack} {name}.")
    for parameter in declared.values():
        params.entry(parameter)  # Raises if `params` has the shapes of a different model.


def integer_weights(model: Module) -> dict[str, IntegerWeight]:
    """The model's integer weights, by the names of the float entries that they replaced."""
    return {str(x.values.name): x for _, x in walk(model) if isinstance(x, IntegerWeight)}


def with_integer_weights(model: AnyModule, bits: int) -> AnyModule:
    """`model`, with an IntegerWeight in the place of each weight that `quantize` rounds."""
    chosen, before = _chosen_weights(with_float_weights(model), int(bits)), integer_weights(model)
    if not chosen:
        raise ValueError(f"{describe(model)} has no Linear layer to store in {bits} bits.")
    for name, weight in before.items():
        if chosen.pop(name, weight).bits != weight.bits:
            raise ValueError(
                f"{name} already has {weight.bits} bits. For {bits}, start from the float model."
            )
    return map_parameters(model, lambda x: chosen.get(x.name, x))


def _chosen_weights(model: Module, bits: int) -> dict[str, IntegerWeight]:
    layers = [model, *(x for _, x in walk(model) if isinstance(x, Module))]
    matrices: list[Any] = [x.weight for x in layers if isinstance(x, nn.Linear | nn.LoRA)]
    # A router stays in floats: it is small, and its errors would send tokens to other experts.
    experts = [x for x in layers if isinstance(x, nn.Experts)]
    matrices += [part.weight for x in experts for part in (x.gates, x.ups, x.downs)]
    chosen = {x.name: IntegerWeight(x, bits) for x in matrices}
    for published in (x for x in layers if isinstance(x, Model)):
        # Rounding errors in these layers go straight into the logits, so they always get 8 bits.
        for layer in vocabulary_layers(published):
            weight: Any = layer.weight
            if weight.kind != "lookup":
                chosen[weight.name] = IntegerWeight(weight, 8, isinstance(layer, nn.Embedding))
        for name in _kept_in_floats(published):
            chosen.pop(name, None)
    return chosen


def _kept_in_floats(model: Model) -> list[str]:
    """The entries left unquantized so they can be trained: a task's head, and any new entries."""
    prefix = f"{path_of(model)}." if path_of(model) else ""
    has_small_head = model.task not in PREDICTS_TOKENS
    head = [name for name in model.parameters() if name.startswith(f"{prefix}head.")]
    return head * has_small_head + [prefix + name for name in provenance_of(model).new_entries]


def with_float_weights(model: AnyModule, names: Collection[str] | None = None) -> AnyModule:
    """`model` with float Parameters instead of the named integer weights, by default of all."""
    weights = integer_weights(model).items()
    new = {name: x.as_parameter() for name, x in weights if names is None or name in names}
    if not new:
        return model
    return map_parameters(model, lambda x: new.get(x.values.name, x), kind=IntegerWeight)


def dequantized(
    model: AnyModule, params: Registry, names: Collection[str] | None = None
) -> tuple[AnyModule, Registry]:
    """Converts the named integer weights, by default all, to floats in their scales' dtype."""
    plain, arrays = with_float_weights(model, names), params.arrays()
    for name, weight in integer_weights(model).items():
        if names is None or name in names:
            arrays[name] = weight.floats(arrays).astype(params.entry(weight.scale).dtype)
    return plain, registry_for(plain, arrays, params)


def registry_for(model: Module, arrays: Mapping[str, Any], before: Registry) -> Registry:
    """Builds the Registry of `model` from `arrays`.

    An entry stays frozen or trainable as it was in `before`, unless its dtype has changed.
    """
    pairs = []
    for name, declared in model.parameters().items():
        entry = declared.entry(name, arrays[name].dtype.name)
        if name in before and before.entry(name).dtype == entry.dtype:
            entry = entry._replace(frozen=before.is_frozen(name))
        pairs.append((entry, arrays[name]))
    return Registry.from_entries(pairs)
