"""Tunes a chat model with LoRA: python -m lampjax.examples.finetune FILE

Each line of FILE is a conversation, of which the assistant's replies are learnt:

{"messages": [{"role": "user", "content": "Hi!"}, {"role": "assistant", "content": "Hello."}]}
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import lampjax as lj
from lampjax.examples.conversation import (
    Messages,
    Template,
    add_model_options,
    load,
    without_traceback,
)

ROLES = ("system", "user", "assistant")
# Each width of a batch is a compilation, which only a longer run earns back.
STEPS_FOR_BUCKETS = 500

Example = tuple[list[int], list[bool]]


def conversation(line: bytes) -> Messages:
    try:
        value = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not one JSON value ({error.msg} at column {error.colno})"
        ) from None
    messages = value.get("messages") if isinstance(value, dict) else value
    if not isinstance(messages, list):
        raise ValueError('it must be {"messages": [{"role": ..., "content": ...}, ...]}')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise ValueError(f'message {number} needs a "role" out of {", ".join(ROLES)}')
        if not isinstance(content := message.get("content"), str):
            raise ValueError(f'message {number} needs text as its "content"')
        if message["role"] == "assistant" and not (content.strip() and number > 1):
            raise ValueError(f"message {number} is a reply that is empty, or that answers nothing")
        content.encode()  # JSON can spell half a character, which no tokenizer takes.
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("it has no reply of the assistant to learn from")
    return messages


def for_each_line(path: Path, items: dict[int, Any], convert: Any) -> dict[int, Any]:
    converted = {}
    for number, item in items.items():
        try:
            converted[number] = convert(item)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {error}.") from None
    return converted


def read(path: Path) -> dict[int, Messages]:
    """The conversations, by the numbers of their lines."""
    lines = {i: line for i, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{path} holds no conversation.")
    return for_each_line(path, lines, conversation)


def batches_of(examples: list[Example], size: int, epochs: int, seed: int) -> Any:
    """Padding follows the text and is not scored, so it needs no mask."""
    if epochs * len(examples) / size >= STEPS_FOR_BUCKETS:
        fields = [*zip(*examples, strict=True)]
        return lj.data.Buckets(fields, size, pad=(0, False), shuffle=True, seed=seed)
    size = min(size, len(examples))
    shape = (-(-len(examples) // size) * size, max(len(ids) for ids, _ in examples))
    ids, scored = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for row, (tokens, flags) in enumerate(examples):
        ids[row, : len(tokens)], scored[row, : len(tokens)] = tokens, flags
    return lj.data.Batches((ids, scored), size, shuffle=True, seed=seed)


def arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("file", type=Path, help="conversations, as JSON Lines")
    add("--out", type=Path, default=Path("adapter"), help="the adapter's folder (%(default)s)")
    add_model_options(parser, "bfloat16")
    add("--epochs", type=int, default=3, help="passes over the file (%(default)s)")
    add("--steps", type=int, help="stop after so many batches, instead")
    add("--batch-size", type=int, default=4, help="conversations a step (%(default)s)")
    add("--rank", type=int, default=8, help="that of the LoRAs on attention (%(default)s)")
    add("--learning-rate", type=float, default=1e-3, help="at its highest (%(default)s)")
    add("--max-length", type=int, default=2048, help="more tokens are refused (%(default)s)")
    add("--checkpoint", type=Path, help="a folder from which the same command resumes")
    options = parser.parse_args(argv)
    sizes = (options.epochs, options.batch_size, options.rank, options.max_length, options.steps)
    if any(x is not None and x < 1 for x in sizes) or not 0 < options.learning_rate < math.inf:
        parser.error("sizes must be at least 1, and --learning-rate above 0")
    return options


def main(argv: list[str] | None = None) -> None:
    options = arguments(argv)
    with without_traceback():
        conversations = read(options.file)
        template, (base, pretrained) = Template(options.model), load(options)
        most = min(options.max_length, base.max_length or math.inf)

        def tokenized(messages: Messages) -> Example:
            ids, scored = template.example(messages)
            if len(ids) > most:
                limit = "--max-length" if most == options.max_length else "the model"
                raise ValueError(f"it has {len(ids):,} tokens, and {limit} allows {most:,}")
            return ids, scored

        examples = list(for_each_line(options.file, conversations, tokenized).values())
        if (options.out / "adapter_config.json").exists():
            raise FileExistsError(f"{options.out} holds an adapter already. Name another --out.")
        options.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.out).close()  # Find out now if it cannot be written.

    adapter_key, train_key = jax.random.split(jax.random.key(options.seed))
    layers = [f"blocks.*.attn.{part}" for part in ("query", "key", "value", "out")]
    model, params = lj.models.add_adapter(
        base, pretrained, *layers, key=adapter_key, rank=options.rank, alpha=2 * options.rank
    )
    print(f"{len(examples):,} conversations, {params.trainable.count:,} values to train")

    def loss(
        params: lj.Params, ids: jax.Array, scored: jax.Array, *lengths: jax.Array
    ) -> lj.Variable:
        return model.loss(params, ids, scored=scored)

    batches = batches_of(examples, options.batch_size, options.epochs, options.seed)
    steps = options.steps or options.epochs * len(batches)
    peak = options.learning_rate
    rate = optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 20, steps, peak / 10)
    trainer = lj.Trainer(loss, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)))
    state = trainer.init(params, train_key)
    state, history = trainer.fit(state, batches, steps=steps, checkpoint=options.checkpoint)
    lj.models.save_adapter(options.out, model, state.params)
    losses = history.steps["loss"]
    print(f"loss {losses[0]:.3f} at the first step and {losses[-1]:.3f} at the last")
    print(f"To try it: python -m lampjax.examples.chat {options.model} --adapter {options.out}")


if __name__ == "__main__":
    main()
