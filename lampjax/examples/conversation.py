"""What the chat and finetune examples share: a model, its tokenizer and its chat template."""

import argparse
import contextlib
import datetime
import json
import os
from collections.abc import Iterator
from typing import Any, NoReturn, TypeAlias

import lampjax as lj
from lampjax.models.hub.source import Source, read_json

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Each message has a "role" and a "content". A reply may also have a "weight".
Messages: TypeAlias = list[dict[str, Any]]


class Template:
    """A model's tokenizer and chat template, which turn messages into token ids."""

    def __init__(self, model: str) -> None:
        try:
            import jinja2.sandbox
            import tokenizers
        except ImportError as error:
            raise ImportError(f"This needs {error.name}: pip install 'lampjax[hub]'.") from None
        source = Source(model)
        path = source.path("tokenizer.json")
        try:
            self.tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises a plain Exception.
            raise ValueError(f"{path} is not a tokenizer: {error}") from None
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        settings = read_json(source.path("tokenizer_config.json"))
        text = settings.get("chat_template")
        if own_file := source.optional("chat_template.jinja"):
            text = own_file.read_text(encoding="utf-8")
        if isinstance(text, list):
            text = next((x["template"] for x in text if x["name"] == "default"), None)
        if not text:
            raise ValueError(f"{model} has no chat template. Name a model that was tuned to chat.")
        self.special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        # A chat template is code from whoever published the model, so it runs in a sandbox.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda x, **options: json.dumps(
            x, ensure_ascii=False, **options
        )
        sandbox.globals.update(
            raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime
        )
        self._error = jinja2.TemplateError
        with self._rendering():
            self._template = sandbox.from_string(text)

    def prompt(self, messages: Messages) -> list[int]:
        """The ids of the conversation, followed by the tokens that open the assistant's reply."""
        return self.tokenizer.encode(self._text(messages, True), add_special_tokens=False).ids

    def example(self, messages: Messages) -> tuple[list[int], list[bool]]:
        """The ids of the conversation, and a flag for each that says whether to train on it.

        The flags are true for each reply whose weight is not 0, and for the token that ends it.
        """
        text = self._text(messages, False)
        encoded = self.tokenizer.encode(text, add_special_tokens=False)
        scored = [False] * len(encoded)
        for i, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            before = os.path.commonprefix([self._text(messages[:i], True), text])
            if (start := text.find(reply := message["content"].strip(), len(before))) < 0:
                raise ValueError(f"the model's chat template rewrites message {i + 1}")
            inside = [
                j
                for j, (a, b) in enumerate(encoded.offsets)
                if b > start and a < start + len(reply)
            ]
            ending = (
                j for j in range(inside[-1] + 1, len(scored)) if encoded.tokens[j].strip("ĊĠ▁ \n")
            )
            for j in range(inside[0], next(ending, inside[-1]) + 1):
                scored[j] = True
        return encoded.ids, scored

    def _text(self, messages: Messages, opens_reply: bool) -> str:
        with self._rendering():
            return self._template.render(
                messages=messages, add_generation_prompt=opens_reply, **self.special
            )

    @contextlib.contextmanager
    def _rendering(self) -> Iterator[None]:
        try:
            yield
        except self._error as error:
            raise ValueError(f"the model's chat template failed: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def add_model_options(parser: argparse.ArgumentParser, dtype: str) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a folder or a Hugging Face name (%(default)s)")
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        default=dtype,
        help="the dtype of the weights (%(default)s)",
    )
    add("--bits", type=int, choices=[4, 8], help="store the matrices as integers of this size")
    add("--seed", type=int, default=0)


def load(options: argparse.Namespace, **others: Any) -> tuple[lj.models.CausalModel, lj.Registry]:
    model, params = lj.models.load(options.model, dtype=options.dtype, bits=options.bits, **others)
    if not isinstance(model, lj.models.CausalModel) or model.task != "generate":
        raise ValueError(f"{options.model} is not a causal language model.")
    return model, params


@contextlib.contextmanager
def without_traceback() -> Iterator[None]:
    """Exits with only the message for errors that the user can fix, such as a missing file."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise SystemExit(str(error)) from None
