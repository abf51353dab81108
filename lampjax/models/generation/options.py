"""The options that `generate`, `stream` and `complete` share, and their checks."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import jax
import numpy as np
from jax import Array

from lampjax.core.keys import check_key
from lampjax.core.shapes import at_least
from lampjax.core.storage import TensorLike, unwrap
from lampjax.core.types import NumpyArray
from lampjax.models.generation.plan import Plan
from lampjax.models.generation.rules import Rules
from lampjax.models.generation.search import Beams, Sampling


class GenerationOptions(TypedDict, total=False):
    """The keyword arguments that `generate`, `stream` and `complete` share.

    An option that is left out, or None, takes the checkpoint's setting if there is one.

    Attributes:
        key: Sample with this key. Without one, the likeliest token is taken each time, and the next
            four options are refused.
        temperature: Divide the logits by this, by default 1. With 0, the likeliest token is taken.
        top_k: Draw from only this many of the likeliest tokens.
        top_p: Then draw from the fewest tokens that hold this share of the probability.
        min_p: Then draw from the tokens whose probability is at least this share of the likeliest
            token's.
        repetition_penalty: Divide the positive logits of the tokens so far by this, and multiply
            the negative ones.
        no_repeat_ngram_size: No run of this many tokens may occur twice. The prompt counts.
        beams: Search with this many beams, and give the best text. Beams cannot sample or stream.
        length_penalty: Beams are ranked by `log_probability / length ** length_penalty`. The
            default is 1.
        stop_id: A token, or a list of tokens, any of which ends a text. It replaces the
            checkpoint's end tokens.
        stop: A list of sequences of tokens, such as `[[198, 198]]`, which also end a text. The
            whole sequence must be new.
        min_new_tokens: Nothing stops a text until it has this many new tokens.
        process: A function `(logits, tokens)` that returns new logits for one text. It is traced as
            under `jit`, and runs after the penalties and before the temperature. `logits` has the
            shape `(vocabulary,)`. `tokens` is a vector of fixed length that ends with the text so
            far, and has -1 before that.
    """

    key: Array | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    beams: int | None
    length_penalty: float | None
    stop_id: int | Sequence[int] | None
    stop: Sequence[Sequence[int]] | None
    min_new_tokens: int | None
    process: Callable[[Array, Array], TensorLike] | None


_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_IN_TRANSFORMERS = {"do_sample": "key", "num_beams": "beams", "eos_token_id": "stop_id"}
_IN_TRANSFORMERS |= {
    "logits_processor": "process",
    "stop_strings": "stop",
    "attention_mask": "mask",
    "num_return_sequences": "complete with n",
}


def planned(vocabulary: int, rules: Rules, options: GenerationOptions) -> Plan:
    """Checks the options, fills in the checkpoint's defaults, and returns them as a Plan."""
    for name in options.keys() - GenerationOptions.__annotations__.keys():
        choices = f"The options are {', '.join(GenerationOptions.__annotations__)}."
        repair = f"Use {_IN_TRANSFORMERS[name]}=." if name in _IN_TRANSFORMERS else choices
        raise TypeError(f"generation has no option {name!r}. {repair}")
    given: dict[str, Any] = {name: x for name, x in options.items() if x is not None}
    defaults = dict(rules.defaults)
    if rules.unimplemented:
        warnings.warn(
            f"The checkpoint's generation settings include {', '.join(rules.unimplemented)}, which "
            "lampjax does not apply, so transformers may give other tokens.",
            stacklevel=4,
        )
    for name in ("beams",) if "key" in given else _FOR_SAMPLING:
        defaults.pop(name, None)
    try:
        return _planned(vocabulary, {"stop_id": rules.stop_ids} | defaults | given, given)
    except (TypeError, ValueError) as error:
        if used := {name: x for name, x in defaults.items() if name not in given}:
            error.add_note(f"The checkpoint's own settings are {used}.")
        raise


def _planned(vocabulary: int, chosen: dict[str, Any], given: dict[str, Any]) -> Plan:
    def count(name: str) -> int:
        return at_least(name, chosen.get(name, 0), 0)

    stop_ids, sequences = _stop_ids(chosen["stop_id"], vocabulary), _stops(chosen, vocabulary)
    stop_ids = np.unique(np.concatenate([stop_ids, *(x for x in sequences if len(x) == 1)]))
    sequences = [x for x in sequences if len(x) > 1]
    sampling = _sampling(vocabulary, chosen)
    search: Sampling | Beams = sampling
    if (beams := at_least("beams", chosen.get("beams", 1), 1)) > 1:
        if sampling.key is not None:
            raise ValueError(
                "beams search for the likeliest text, and do not sample. Leave out beams or key."
            )
        power = _number(chosen, "length_penalty", "finite", math.isfinite)
        ends = len(stop_ids) + len(sequences), chosen.get("early_stopping", False)
        search = Beams(1.0 if power is None else power, beams, *ends)
    elif "length_penalty" in given:
        raise ValueError("length_penalty ranks the results of beams, so it needs beams=2 or more.")
    if not callable(chosen.get("process", callable)):
        raise TypeError(
            f"process is a function of the logits and the tokens, but got {chosen['process']!r}."
        )
    return Plan(
        search,
        stop_ids,
        tuple(sequences),
        _number(chosen, "repetition_penalty", "above 0", lambda x: x > 0, off=1),
        count("min_new_tokens") or None,
        None if "min_new_tokens" in chosen else count("min_length") or None,
        chosen.get("process"),
        count("no_repeat_ngram_size"),
    )


def _sampling(vocabulary: int, chosen: dict[str, Any]) -> Sampling:
    top_k = at_least("top_k", chosen.get("top_k", vocabulary), 1)
    temperature = _number(chosen, "temperature", "finite and at least 0", lambda x: x >= 0)
    top_p = _number(chosen, "top_p", "above 0 and at most 1", lambda x: 0 < x <= 1, off=1)
    min_p = _number(chosen, "min_p", "from 0 to 1", lambda x: 0 <= x <= 1, off=0)
    if "key" in chosen:
        key, temperature = check_key(chosen["key"]), 1.0 if temperature is None else temperature
        return Sampling(key, temperature, top_p, min_p, top_k if top_k < vocabulary else None)
    is_greedy = top_k == 1 or (isinstance(temperature, float) and temperature == 0)
    if not is_greedy and chosen.keys() & _FOR_SAMPLING:
        raise ValueError(
            "temperature, top_k, top_p and min_p are for sampling, which needs "
            "key=jax.random.key(...). For the likeliest tokens, or beams, leave them out."
        )
    return Sampling()


def _number(
    chosen: dict[str, Any],
    name: str,
    allowed: str,
    is_allowed: Callable[[float], bool],
    off: float | None = None,
) -> Any:
    """The option as a float, or None if it is absent or equals `off`, the value with no effect."""
    if (value := unwrap(chosen.get(name))) is None or isinstance(value, jax.core.Tracer):
        return value
    if not (math.isfinite(value := float(value)) and is_allowed(value)):
        raise ValueError(f"{name} must be {allowed}, but is {value}.")
    return None if value == off else value


def _stop_ids(given: Any, vocabulary: int) -> NumpyArray:
    given = unwrap(sorted(given) if isinstance(given, set | frozenset) else given)
    if np.iterable(given) and any(np.ndim(x) for x in given):
        raise TypeError(
            f"stop_id is a token's id, or a list of them, but got {given!r}. To stop at a sequence "
            "of tokens, pass it as stop=[[first, second]]."
        )
    return _tokens("stop_id", np.ravel(given), vocabulary)


def _stops(chosen: dict[str, Any], vocabulary: int) -> list[NumpyArray]:
    given = unwrap(chosen.get("stop", ()))
    sequences = [np.asarray(x) for x in given] if np.iterable(given) else [np.asarray(given)]
    if any(x.ndim != 1 or not x.size for x in sequences):
        raise TypeError(
            "stop is a list of sequences of token ids, such as [[198, 198]], none of them empty, "
            f"but got {given!r}. Run text through the tokenizer first."
        )
    return [_tokens("stop", x, vocabulary) for x in sequences]


def _tokens(name: str, ids: NumpyArray, vocabulary: int) -> NumpyArray:
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{name} takes the ids of tokens, but got {ids.tolist()!r}.")
    for wrong in ids[(ids < 0) | (ids >= vocabulary)]:
        raise IndexError(f"{name} {wrong} is not among the {vocabulary} tokens.")
    return ids.astype(np.int32)
