"""Reading a checkpoint's generation settings, and its end, forced and suppressed tokens."""

from collections.abc import Collection, Mapping
from typing import Any

from lampjax.models.generation import Rules
from lampjax.models.hub.config import Config
from lampjax.models.hub.languages import CODES
from lampjax.models.hub.options import GENERATION

FILE = "generation_config.json"
# If generation_config.json exists, only these keys fall back on config.json.
_FALLBACKS = ("eos_token_id", "decoder_start_token_id", "forced_decoder_ids")
#: The settings that lampjax implements, each with the value that turns it off.
_SETTINGS = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": None,
    "num_beams": 1,
    "length_penalty": 1,
    "early_stopping": False,
}
#: The settings that lampjax only warns about, each with the value that turns it off.
_UNIMPLEMENTED = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "guidance_scale": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "stop_strings": None,
    "watermarking_config": None,
}


def generation_options(
    config: Mapping[str, Any], from_file: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Combines generation_config.json with the generation settings in config.json.

    `from_file` is the contents of generation_config.json, or None if there is no such file.
    """
    keys = GENERATION.split() if from_file is None else _FALLBACKS
    given = {key: value for key, value in (from_file or {}).items() if value is not None}
    return {key: config[key] for key in keys if config.get(key) is not None} | given


def rules_of(config: Config, vocabulary: int, ignore_options: Collection[str]) -> Rules:
    def possible(*ids: int) -> tuple[int, ...]:
        return tuple(token for token in ids if 0 <= token < vocabulary)

    def forced(name: str) -> int | None:
        if (ids := config.ids(name)) != possible(*ids) or len(ids) > 1:
            config.malformed(name, f"one token out of {vocabulary}")
        return ids[0] if ids else None

    stop_ids = possible(*config.ids("eos_token_id"))
    words = [] if "bad_words_ids" in ignore_options else config.get("bad_words_ids", [])
    if not isinstance(words, list) or not all(isinstance(w, list) and len(w) == 1 for w in words):
        config.malformed("bad_words_ids", "a list of single tokens, or be in ignore_options,")
    banned = [token for (token,) in words if token not in stop_ids]
    languages = config.inside("lang_to_id").options.values()
    return Rules(
        stop_ids,
        possible(*config.ids("suppress_tokens"), *banned),
        possible(*config.ids("begin_suppress_tokens")),
        forced("forced_bos_token_id"),
        forced("forced_eos_token_id"),
        _tokens_after_start(config),
        tuple(sorted(possible(*languages))),
        _defaults(config),
        tuple(
            name
            for name, off in _UNIMPLEMENTED.items()
            if config.get(name) not in (None, off, [], {})
        ),
    )


def _defaults(config: Config) -> tuple[tuple[str, Any], ...]:
    """The checkpoint's default generation options. They are validated when generation runs."""
    given = {name: config.get(name, off) for name, off in _SETTINGS.items()}
    return tuple(
        (
            "beams" if name == "num_beams" else name,
            x if isinstance(x, int | float | str) else str(x),
        )
        for name, x in given.items()
        if x not in (None, _SETTINGS[name])
    )


def _tokens_after_start(config: Config) -> tuple[int | None, ...]:
    """The tokens that Whisper forces after the start token: language, task and "no timestamps"."""
    languages, tasks = (config.inside(name).options for name in ("lang_to_id", "task_to_id"))
    language, task = config.get("language"), config.get("task")
    pairs = config.get("forced_decoder_ids", []) if language is None and task is None else []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and len(pair) == 2 and pair[0] == i
        for i, pair in enumerate(pairs, 1)
    ):
        config.malformed("forced_decoder_ids", "[position, token] pairs for positions from 1")
    tokens: list[int | None] = [token for _, token in pairs] or [None]
    if language is not None:
        name = str(language).lower()
        tokens[0] = languages.get(name, languages.get(f"<|{CODES.get(name, name)}|>"))
        if tokens[0] is None:
            config.malformed("language", "one of those in lang_to_id")
    if task is not None or (language is not None and tasks):
        tokens.append(tasks[config.choice("task", *dict.fromkeys(["transcribe", *tasks]))])
    tokens += [token for token in config.ids("no_timestamps_token_id") if token != tokens[-1]]
    return tuple(x for i, x in enumerate(tokens) if x is not None or (i == 0 and languages))
