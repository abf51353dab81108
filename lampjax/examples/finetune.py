"""Tunes a chat model with LoRA: python -m lampjax.examples.finetune FILE

Each line of FILE is a conversation, of which the assistant's replies are learnt:

{"messages": [{"role": "user", "content": "Hi!"}, {"role": "assistant", "content": "Hello."}]}

A reply with "weight": 0 is read but not learnt.
"""

import argparse
import json
import math
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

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
#: A step's tokens are cut into rows of about this length, unless a conversation is longer.
ROW_LENGTH = 2048

#: A conversation's token ids, and for each whether to train on it.
Example = tuple[list[int], list[bool]]
Item = TypeVar("Item")
Result = TypeVar("Result")


def conversation(line: bytes) -> Messages:
    """Parses and checks one line of the file."""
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
        if message["role"] == "assistant" and message.get("weight") not in (None, 0, 1):
            raise ValueError(f'message {number} needs a "weight" of 0 or 1, or none')
        content.encode()  # Raises for a lone surrogate, which no tokenizer accepts.
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("it has no reply of the assistant to learn from")
    return messages


def for_each_line(
    path: Path, items: dict[int, Item], convert: Callable[[Item], Result]
) -> dict[int, Result]:
    """Converts each line's item, and adds the line's number to any error."""
    converted = {}
    for number, item in items.items():
        try:
            converted[number] = convert(item)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {error}.") from None
    return converted


def read(path: Path) -> dict[int, Messages]:
    """The file's conversations, by line number."""
    lines = {i: line for i, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{path} holds no conversation.")
    return for_each_line(path, lines, conversation)


def batches_of(examples: list[Example], conversations: int, seed: int) -> lj.data.Packed:
    """Packs the examples into batches that hold `conversations` of them on average."""
    lengths = [len(ids) for ids, _ in examples]
    tokens = min(conversations, len(lengths)) * statistics.fmean(lengths)
    rows = math.ceil(tokens / max(ROW_LENGTH, 2 * max(lengths)))
    least = max(tokens / rows, max(lengths))
    fields = [[np.asarray(x) for x in field] for field in zip(*examples, strict=True)]
    # With few conversations, or similar lengths, a slightly longer row may waste far less padding.
    choices = sorted({32 * math.ceil(least * slack / 32) for slack in (1, 1.05, 1.1, 1.15)})
    packings = (lj.data.Packed(fields, n, rows, shuffle=True, seed=seed) for n in choices)
    return min(packings, key=lambda batches: len(batches) * batches.length)


def adapted(
    base: lj.models.CausalModel, params: lj.Registry, rank: int, key: jax.Array
) -> tuple[lj.models.CausalModel, lj.Registry]:
    layers = [f"blocks.*.attn.{part}" for part in ("query", "key", "value", "out")]
    return lj.models.add_adapter(base, params, *layers, key=key, rank=rank, alpha=2 * rank)


def trainer_for(model: lj.models.CausalModel, peak_rate: float, steps: int) -> lj.Trainer:
    def loss(
        params: lj.Params, ids: jax.Array, scored: jax.Array, segments: jax.Array
    ) -> lj.Variable:
        return model.loss(params, ids, segments=segments, scored=scored)

    low = peak_rate / 10
    rate = optax.warmup_cosine_decay_schedule(low, peak_rate, steps // 20, steps, low)
    return lj.Trainer(loss, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)))


def fastest_dtype() -> str:
    """bfloat16, except on a CPU without bfloat16 instructions, where float32 is faster."""
    features = Path("/proc/cpuinfo")
    is_known_cpu = jax.default_backend() == "cpu" and features.exists()
    return "float32" if is_known_cpu and b"bf16" not in features.read_bytes() else "bfloat16"


def arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("file", type=Path, help="conversations, as JSON Lines")
    add("--out", type=Path, default=Path("adapter"), help="the adapter's folder (%(default)s)")
    add_model_options(parser, fastest_dtype())
    add("--epochs", type=int, default=3, help="passes over the file (%(default)s)")
    add("--steps", type=int, help="train for this many steps instead of --epochs")
    add("--batch-size", type=int, default=4, help="conversations a step, on average (%(default)s)")
    add("--rank", type=int, default=8, help="the rank of each LoRA (%(default)s)")
    add("--learning-rate", type=float, default=1e-3, help="the peak learning rate (%(default)s)")
    add(
        "--max-length",
        type=int,
        default=2048,
        help="the most tokens in a conversation (%(default)s)",
    )
    add("--remat", action="store_true", help="save memory by computing each block twice")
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
        template = Template(options.model)
        base, pretrained = load(options, remat=options.remat)
        limit = min(options.max_length, base.max_length or math.inf)

        def tokenized(messages: Messages) -> Example:
            ids, scored = template.example(messages)
            if len(ids) > limit:
                set_by = "--max-length" if limit == options.max_length else "the model"
                raise ValueError(f"it has {len(ids):,} tokens, and {set_by} allows {limit:,}")
            return ids, scored

        every = for_each_line(options.file, conversations, tokenized).values()
        if not (examples := [(ids, scored) for ids, scored in every if any(scored)]):
            raise ValueError(f'every reply in {options.file} has "weight": 0, so none is learnt.')
        if (options.out / "adapter_config.json").exists():
            raise FileExistsError(f"{options.out} holds an adapter already. Name another --out.")
        options.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.out).close()  # Find out now if it cannot be written.

    adapter_key, train_key = jax.random.split(jax.random.key(options.seed))
    model, params = adapted(base, pretrained, options.rank, adapter_key)
    print(f"{len(examples):,} conversations, {params.trainable.count:,} values to train")
    batches = batches_of(examples, options.batch_size, options.seed)
    steps = options.steps or options.epochs * len(batches)
    trainer = trainer_for(model, options.learning_rate, steps)
    state = trainer.init(params, train_key)
    state, history = trainer.fit(state, batches, steps=steps, checkpoint=options.checkpoint)
    lj.models.save_adapter(options.out, model, state.params)
    losses = history.steps["loss"]
    print(f"loss {losses[0]:.3f} at the first step and {losses[-1]:.3f} at the last")
    flags = f"--adapter {options.out}" + (f" --bits {options.bits}" if options.bits else "")
    print(f"To try it: python -m lampjax.examples.chat {options.model} {flags}")


if __name__ == "__main__":
    main()
