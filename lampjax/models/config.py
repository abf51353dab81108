"""Reading a published config.json so that no option goes unnoticed."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from lampjax.models.source import Source
from lampjax.ops import gelu, relu, swish1, tanh

tanh_gelu = functools.partial(gelu, approximate=True)

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "gelu": gelu,
    "gelu_python": gelu,
    "gelu_new": tanh_gelu,
    "gelu_fast": tanh_gelu,
    "gelu_pytorch_tanh": tanh_gelu,
    "relu": relu,
    "silu": swish1,
    "swish": swish1,
    "tanh": tanh,
}

# Each of these leaves the function from inputs to outputs alone.
_BOOKKEEPING = """
    _commit_hash _name_or_path _num_labels architectures finetuning_task id2label label2id
    name_or_path num_labels problem_type task_specific_params tokenizer_class transformers_version
"""
_HOW_TO_RUN = """
    _attn_implementation_autoset attn_implementation chunk_size_feed_forward dtype
    gradient_checkpointing output_attentions output_hidden_states output_past return_dict
    tf_legacy_loss torch_dtype torchscript use_bfloat16 use_cache
"""
_TOKEN_IDS = """
    bos_token_id decoder_start_token_id eos_token_id eos_token_ids pad_token_id sep_token_id
"""
# Older releases of transformers stored these defaults for the arguments of their own `generate`.
_GENERATION = """
    bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping
    encoder_no_repeat_ngram_size exponential_decay_length_penalty forced_bos_token_id
    forced_eos_token_id length_penalty max_length min_length no_repeat_ngram_size num_beam_groups
    num_beams num_return_sequences output_scores prefix remove_invalid_values repetition_penalty
    return_dict_in_generate suppress_tokens temperature top_k top_p typical_p
"""
_NOT_THE_MODEL = frozenset(" ".join([_BOOKKEEPING, _HOW_TO_RUN, _TOKEN_IDS, _GENERATION]).split())
# A model is built before its weights are read, which for a damaged number would never end.
_MOST_LAYERS, _MOST_LABELS = 1000, 10**7


class Config:
    """The options of one model. Each must be read, or known not to matter, before `finish`."""

    def __init__(self, source: Source, model_type: str) -> None:
        self.where, self.options = f"{source.name}: config.json", source.config()
        self.unread = set(self.options)
        if "model_type" not in self.options and {"architecture", "pretrained_cfg"} & self.unread:
            raise ValueError(
                f"{source.name} is a checkpoint of timm, whose weights have other names. Use one "
                "in the format of transformers, such as 'microsoft/resnet-50'."
            )
        if (found := self.get("model_type", model_type)) != model_type:
            raise ValueError(f"{self.where} has model_type {found!r}, not {model_type!r}.")
        self.choice("add_cross_attention", False)
        self.choice("cross_attention_hidden_size", None)
        self.choice("is_encoder_decoder", False)
        self.choice("tie_encoder_decoder", False)
        self.choice("pruned_heads", {}, None)

    def get(self, name: str, default: Any) -> Any:
        self.unread.discard(name)
        return self.options.get(name, default)

    def choice(self, name: str, *implemented: Any) -> Any:
        """The option, which must have one of these values. The first is its default."""
        if (value := self.get(name, implemented[0])) not in implemented:
            choices = " or ".join(map(repr, implemented))
            raise ValueError(
                f"{self.where} sets {name} to {value!r}, which lampjax does not implement. "
                f"It must be {choices}."
            )
        return value

    def size(self, name: str, default: int, most: float = math.inf) -> int:
        value = default if self.get(name, None) is None else self.options[name]
        if not _is_size(value):
            self._malformed(name, "a positive integer")
        if value > most:
            self._malformed(name, f"at most {most:,}")
        return value

    def depth(self, name: str, default: int) -> int:
        return self.size(name, default, _MOST_LAYERS)

    def sizes(self, name: str, default: list[int]) -> list[int]:
        value = self.get(name, default)
        if not isinstance(value, list) or not all(map(_is_size, value)):
            self._malformed(name, "a list of positive integers")
        return value

    def depths(self, name: str, default: list[int]) -> list[int]:
        if sum(value := self.sizes(name, default)) > _MOST_LAYERS:
            self._malformed(name, f"at most {_MOST_LAYERS:,} in all")
        return value

    def fraction(self, name: str, default: float) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 <= value <= 1:
            self._malformed(name, "a number from 0 to 1")
        return float(value)

    def activation(self, name: str, default: str) -> Callable[..., Any]:
        return _ACTIVATIONS[self.choice(name, *dict.fromkeys([default, *_ACTIVATIONS]))]

    def saved_as(self, *kinds: str) -> bool:
        """Whether the name of the class that saved the weights contains one of `kinds`."""
        return any(kind in str(self.options.get("architectures")) for kind in kinds)

    def labels(self) -> list[str]:
        """The names of the classes, in order."""
        if (names := self.get("id2label", None)) is None:
            return [f"LABEL_{i}" for i in range(self.size("num_labels", 2, _MOST_LABELS))]
        if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
            self._malformed("id2label", "a name for each class from 0")
        return [str(names[str(i)]) for i in range(len(names))]

    def finish(self, harmless: Collection[str], ignore_options: Collection[str]) -> None:
        ignored = {ignore_options} if isinstance(ignore_options, str) else set(ignore_options)
        if unknown := sorted(self.unread - _NOT_THE_MODEL - set(harmless) - ignored):
            found = ", ".join(f"{name}={self.options[name]!r:.60}" for name in unknown)
            raise ValueError(
                f"{self.where} has options that lampjax does not implement: {found}. If they do "
                f"not change what the model computes, pass ignore_options={unknown}."
            )

    def _malformed(self, name: str, expected: str) -> NoReturn:
        value = self.options[name]
        raise ValueError(f"{self.where}: {name} must be {expected} but is {value!r:.60}.")


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0
