"""The rows of a family's `options`, which map config keys to a constructor's arguments and back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array

from lampjax.core.op import Floats, op
from lampjax.models.hub.config import MAX_LAYERS, Config
from lampjax.ops import gelu, relu, silu, swish1, tanh
from lampjax.params.fields import identity

Arguments: TypeAlias = Mapping[str, Any]


@op(widen=True)
def quick_gelu(x: Floats) -> Array:
    """Computes `x * sigmoid(1.702 * x)`, the approximation of GELU that CLIP was trained with.

    Args:
        x: Floats of any shape.

    Returns:
        The activations, in the shape and dtype of `x`.
    """
    return x * jax.nn.sigmoid(1.702 * x)


tanh_gelu = functools.partial(gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "gelu": gelu,
    "gelu_python": gelu,
    "gelu_new": tanh_gelu,
    "gelu_fast": tanh_gelu,
    "gelu_pytorch_tanh": tanh_gelu,
    "quick_gelu": quick_gelu,
    "relu": relu,
    "silu": silu,
    "swish": swish1,
    "tanh": tanh,
}


class Option(NamedTuple):
    """One row of a family's `options`, which reads some config keys and writes them back.

    The other functions of this module make the usual rows. Build an `Option` yourself for a row
    that involves several keys.

    Attributes:
        read: A function from the config to a dict with some of the constructor's arguments. It must
            read each key through a method of the config, such as `config.get(key)`,
            `config.size(key, default)`, `config.number(key, default)` or `config.choice(key,
            *values)`, since a key that is never read is an error. `config.arguments` has the
            results of the earlier rows.
        write: A function from all of the constructor's arguments to a dict of config keys.
    """

    read: Callable[[Config], dict[str, Any]]
    write: Callable[[Arguments], dict[str, Any]]


def plain(key: str, argument: str, read: Callable[[Config], Any]) -> Option:
    """Makes a row for one key and one argument, with your own function to read the key.

    Args:
        key: The key in the config.
        argument: The name of the constructor's argument.
        read: A function from the config to the argument's value. Saving writes that value
            unchanged.

    Returns:
        The `Option` that reads and writes the key.
    """
    return Option(lambda config: {argument: read(config)}, lambda given: {key: given[argument]})


def size(key: str, argument: str, default: int | None) -> Option:
    """Makes a row for a positive integer, such as a width.

    Args:
        key: The key in the config.
        argument: The name of the constructor's argument.
        default: The argument's value if the key is missing or null.

    Returns:
        The `Option` that reads and writes the key.

    Examples:
        >>> lj.models.options.size("hidden_size", "dim", 768).write({"dim": 64})
        {'hidden_size': 64}
    """
    return plain(key, argument, lambda config: config.size(key, default))


def size_or_null(key: str, argument: str, default: int | None) -> Option:
    """Makes a row for a positive integer, where a null in the config gives None.

    Args:
        key: The key in the config.
        argument: The name of the constructor's argument.
        default: The argument's value if the key is missing.

    Returns:
        The `Option` that reads and writes the key.
    """
    return plain(key, argument, lambda c: c.size(key, None if key in c.options else default))


def depth(key: str, argument: str, default: int | None) -> Option:
    """Makes a row for a number of layers, from 1 to 1,000.

    The limit keeps a damaged config from building a model without end.

    Args:
        key: The key in the config.
        argument: The name of the constructor's argument.
        default: The argument's value if the key is missing or null.

    Returns:
        The `Option` that reads and writes the key.
    """
    return plain(key, argument, lambda config: config.size(key, default, MAX_LAYERS))


def number(key: str, argument: str, default: float | None) -> Option:
    """Makes a row for a finite float of at least 0, such as a scale.

    Args:
        key: The key in the config.
        argument: The name of the constructor's argument.
        default: The argument's value if the key is missing or null.

    Returns:
        The `Option` that reads and writes the key.
    """
    return plain(key, argument, lambda config: config.number(key, default))


def fraction(key: str, argument: str, default: float | None) -> Option:
    """Makes a row for a float from 0 to 1, such as a dropout rate.

    Args:
        key: The key in the config.
        argument: The name of the constructor's argument.
        default: The argument's value if the key is missing or null.

    Returns:
        The `Option` that reads and writes the key.
    """
    return plain(key, argument, lambda config: config.number(key, default, 1))


def flag(key: str, argument: str, default: bool) -> Option:
    """Makes a row for a boolean.

    Args:
        key: The key in the config.
        argument: The name of the constructor's argument.
        default: The argument's value if the key is missing.

    Returns:
        The `Option` that reads and writes the key.
    """
    return plain(key, argument, lambda config: config.choice(key, default, not default))


def token(key: str, argument: str, default: int | None) -> Option:
    """Makes a row for a token's id. Null or a negative id gives None, and a list its first id.

    Args:
        key: The key in the config.
        argument: The name of the constructor's argument.
        default: The argument's value if the key is missing.

    Returns:
        The `Option` that reads and writes the key.
    """

    def read(config: Config) -> int | None:
        ids = config.ids(key) if key in config.options or default is None else (default,)
        return ids[0] if ids and ids[0] >= 0 else None

    return plain(key, argument, read)


def activation(key: str, argument: str, default: str) -> Option:
    """Makes a row that maps the name of an activation in transformers to its function.

    The known names are `gelu`, `gelu_python`, `gelu_new`, `gelu_fast`, `gelu_pytorch_tanh`,
    `quick_gelu`, `relu`, `silu`, `swish` and `tanh`.

    Args:
        key: The key in the config.
        argument: The name of the constructor's argument.
        default: The name to assume if the key is missing. Saving also prefers this name.

    Returns:
        The `Option` that reads and writes the key.
    """

    def read(config: Config) -> dict[str, Any]:
        return {argument: ACTIVATIONS[config.choice(key, *dict.fromkeys([default, *ACTIVATIONS]))]}

    return Option(read, lambda given: {key: activation_name(given[argument], default)})


def activation_name(function: Callable[..., Any], preferred: str) -> str:
    """Finds the name that transformers has for an activation function.

    Args:
        function: The activation, such as `lj.relu`.
        preferred: The name to return if it is one of several names for the function.

    Returns:
        The name to write in a config.

    Raises:
        ValueError: If transformers has no name for the function.

    Examples:
        >>> lj.models.options.activation_name(lj.relu, "gelu")
        'relu'
    """
    for name in (preferred, *ACTIVATIONS):
        if identity(ACTIVATIONS[name]) == identity(function):
            return name
    raise ValueError(
        f"transformers has no name for the activation {function!r}. Use lj.gelu, lj.relu, "
        "lj.silu or lj.tanh."
    )


def fixed(key: str, *implemented: object) -> Option:
    """Makes a row that refuses every value of a key but those that the model implements.

    Args:
        key: The key in the config, which may also be missing.
        *implemented: The values to accept.

    Returns:
        An `Option` that only checks the key, and writes nothing.
    """

    def read(config: Config) -> dict[str, Any]:
        config.choice(key, *implemented)
        return {}

    return Option(read, lambda given: {})


def unused(key: str) -> Option:
    """Makes a row for a training feature that lampjax lacks, such as layer drop.

    A config that turns the feature on is refused, unless `ignore_options` names the key.

    Args:
        key: The key in the config. A value of false, 0 or null means that the feature is off.

    Returns:
        An `Option` that only checks the key, and writes nothing.
    """

    def read(config: Config) -> dict[str, Any]:
        if not config.options.get(key):
            config.get(key)
        return {}

    return Option(read, lambda given: {})


def nested(key: str, argument: str, rows: Sequence[Option]) -> Option:
    """Makes a row for a config inside the config, such as that of one of CLIP's towers.

    Args:
        key: The key that holds the inner config.
        argument: The name of the constructor's argument, which gets a dict of what `rows` read.
        rows: The rows for the inner config.

    Returns:
        The `Option` that reads and writes the key.
    """

    def read(config: Config) -> dict[str, Any]:
        part = config.part(key)
        return {argument: {k: x for row in (*COMMON, *rows) for k, x in row.read(part).items()}}

    def write(given: Arguments) -> dict[str, Any]:
        return {key: {k: x for row in rows for k, x in row.write(given[argument]).items()}}

    return Option(read, write)


def always(**arguments: Any) -> Option:
    """Makes a row that gives the same arguments for every config of a family.

    Args:
        **arguments: Any arguments of the model's constructor, such as `qk_norm=True`.

    Returns:
        An `Option` that reads and writes no key.
    """
    return Option(lambda config: arguments, lambda given: {})


#: The keys that any config of transformers may have.
COMMON = (
    fixed("add_cross_attention", False),
    fixed("cross_attention_hidden_size", None),
    fixed("tie_encoder_decoder", False),
    fixed("pruned_heads", {}, None),
    fixed("quantization_config", None),
)
# The keys in the three lists below do not affect what a call of the model computes.
_BOOKKEEPING = """
    _commit_hash _name_or_path _num_labels architectures finetuning_task id2label label2id
    model_type name_or_path num_labels problem_type task_specific_params tokenizer_class
    transformers_version transformers.js_config sbert_ce_default_activation_function
    sentence_transformers unsloth_fixed unsloth_version
"""
_HOW_TO_RUN = """
    _attn_implementation _attn_implementation_autoset attn_implementation chunk_size_feed_forward
    dtype gradient_checkpointing is_encoder_decoder output_attentions output_hidden_states
    output_past return_dict tf_legacy_loss torch_dtype torchscript use_bfloat16 use_cache
"""
#: The generation settings, which older releases of transformers kept in config.json.
GENERATION = """
    bos_token_id decoder_start_token_id eos_token_id eos_token_ids pad_token_id sep_token_id
    bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping
    encoder_no_repeat_ngram_size exponential_decay_length_penalty forced_bos_token_id
    forced_decoder_ids forced_eos_token_id length_penalty max_length min_length
    no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_scores prefix
    remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens temperature
    top_k top_p typical_p
"""
HARMLESS = frozenset(" ".join([_BOOKKEEPING, _HOW_TO_RUN, GENERATION]).split())
