"""Chats with a language model, a line at a time: python -m lampjax.examples.chat"""

import argparse
import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import jax

import lampjax as lj
from lampjax.examples.conversation import (
    Messages,
    Template,
    add_model_options,
    load,
    without_traceback,
)


def questions() -> Iterator[str]:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line.encode(errors="replace").decode()


def prompt_within(template: Template, messages: Messages, limit: float) -> list[int]:
    """The prompt's ids, with the earliest turns dropped until it has at most `limit` tokens."""
    first = int(messages[0]["role"] == "system")
    for start in range(first, len(messages), 2):
        if len(ids := template.prompt(messages[:first] + messages[start:])) <= limit:
            return ids
    raise ValueError(
        f"That message takes {len(ids):,} tokens, and with --max-new-tokens kept free the model "
        f"has room for {max(limit, 0):,}."
    )


def print_reply(template: Template, tokens: Iterator[int]) -> str:
    """Prints a reply as it is generated, until it ends or Ctrl-C is pressed. Returns its text."""
    from tokenizers.decoders import DecodeStream

    decoder, reply = DecodeStream(skip_special_tokens=True), ""
    with contextlib.suppress(KeyboardInterrupt):
        for token in tokens:
            print(piece := decoder.step(template.tokenizer, token) or "", end="", flush=True)
            reply += piece
    print(flush=True)
    return reply


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Chat with a model. Ctrl-D ends the chat.")
    add = parser.add_argument
    add_model_options(parser, "float32")
    add("name", nargs="?", help="the same as --model")
    add("--adapter", help="a LoRA, such as lampjax.examples.finetune writes")
    add("--system", help="what the model is told before the chat")
    add("--temperature", type=float, default=0.2, help="0 for the likeliest words (%(default)s)")
    add("--max-new-tokens", type=int, default=200, help="the longest reply (%(default)s)")
    options = parser.parse_args(argv)
    options.model = options.name or options.model
    if options.max_new_tokens < 1 or not 0 <= options.temperature < math.inf:
        parser.error("--max-new-tokens must be at least 1, and --temperature at least 0")

    with without_traceback():
        template = Template(options.model)
        model, params = load(options)
        if options.adapter is not None:
            model, params = lj.models.load_adapter(options.adapter, model, params)
    end = template.tokenizer.token_to_id(template.special.get("eos_token", ""))
    stops = [*model.rules.stop_ids, *([] if end is None else [end])]
    sampling: dict[str, Any] = {"temperature": options.temperature, "top_p": 0.9, "stop_id": stops}
    messages = [{"role": "system", "content": options.system}] if options.system else []
    room = (model.max_length or math.inf) - options.max_new_tokens
    print("The first reply waits for the model to compile.", file=sys.stderr)

    for turn, question in enumerate(questions()):
        asked = [*messages, {"role": "user", "content": question}]
        try:
            ids = prompt_within(template, asked, room)
        except ValueError as error:
            print(error, file=sys.stderr)
            continue
        key = jax.random.fold_in(jax.random.key(options.seed), turn)
        tokens = model.stream(params, ids, options.max_new_tokens, key=key, **sampling)
        reply = print_reply(template, itertools.takewhile(lambda token: token not in stops, tokens))
        messages = [*asked, {"role": "assistant", "content": reply}]


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    main()
