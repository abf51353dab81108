"""Trains a small character model on a text file: python -m lampjax.examples.text FILE"""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
import numpy.typing as npt
import optax

import lampjax as lj

CONTEXT, BATCH, FEWEST_CHARACTERS = 64, 16, 100


def read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SystemExit(
            f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise SystemExit(f"{path} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if len(text) < FEWEST_CHARACTERS:
        found = f"is too short, at {len(text)} characters" if text else "is empty"
        raise SystemExit(f"{path} {found}. Training needs at least {FEWEST_CHARACTERS} characters.")
    return text


def windows(
    ids: npt.NDArray[np.int32], length: int, limit: int, seed: int
) -> npt.NDArray[np.int32]:
    """At most `limit` windows of `length` consecutive ids, from different random positions."""
    every = np.lib.stride_tricks.sliding_window_view(ids, length)
    return every[np.random.default_rng(seed).choice(len(every), min(limit, len(every)), False)]


def sample(
    model: lj.models.GPT2, params: lj.Params, prompt: list[int], count: int, key: jax.Array
) -> list[int]:
    """The prompt and `count` new ids, generated half a context at a time so that they fit."""
    ids, half = list(prompt), len(prompt)
    for part in jax.random.split(key, -(-count // half)):
        ids += model.generate(params, ids[-half:], half, key=part, temperature=0.8).tolist()[half:]
    return ids[: half + count]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a character model and print a sample.")
    parser.add_argument("file", type=Path, help="UTF-8 text; its last tenth is held out")
    parser.add_argument("--steps", type=int, default=600, help="training steps (%(default)s)")
    parser.add_argument("--width", type=int, default=64, help="a multiple of 4 (%(default)s)")
    parser.add_argument("--layers", type=int, default=2, help="transformer blocks (%(default)s)")
    parser.add_argument("--length", type=int, default=400, help="characters to write (%(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if min(options.steps, options.width, options.layers, options.length) < 1 or options.width % 4:
        parser.error("sizes must be at least 1, and --width a multiple of 4")
    if not 0 <= options.seed < 2**31:
        parser.error("--seed must be from 0 to 2147483647")

    text = read(options.file)
    alphabet = np.array(sorted(map(ord, set(text))))
    ids = alphabet.searchsorted(np.frombuffer(text.encode("utf-32-le"), "<u4")).astype(np.int32)
    held_out = len(ids) // 10
    context = min(CONTEXT, held_out - 1)
    train = windows(ids[:-held_out], context + 1, options.steps * BATCH, options.seed)
    test = windows(ids[-held_out:], context + 1, 16 * BATCH, options.seed)

    model = lj.models.GPT2(len(alphabet), context, options.width, options.layers, heads=4)
    init_key, train_key, sample_key = jax.random.split(jax.random.key(options.seed), 3)
    params = model.init(init_key)
    print(f"{len(ids):,} characters of {len(alphabet)} kinds, {params.count:,} parameters")

    def loss(params: lj.Params, ids: jax.Array) -> lj.Variable:
        return lj.softmax_cross_entropy(model(params, ids[:, :-1]), ids[:, 1:])

    warmup = options.steps // 20
    rate = optax.warmup_cosine_decay_schedule(1e-3, 8e-3, warmup, options.steps, 5e-4)
    trainer = lj.Trainer(loss, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)))
    batches = lj.data.Batches((train,), size=BATCH, shuffle=True, seed=options.seed, drop_last=True)
    state, _ = trainer.fit(trainer.init(params, train_key), batches, steps=options.steps)
    score = trainer.evaluate(state.params, [(test,)])["loss"]
    print(f"held-out loss {score:.3f} (guessing gives {np.log(len(alphabet)):.3f})\n")

    written = sample(model, state.params, ids[: context // 2].tolist(), options.length, sample_key)
    print("".join(map(chr, alphabet[written])))


if __name__ == "__main__":
    # Print the sample even if the console cannot encode one of the file's characters.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    main()
