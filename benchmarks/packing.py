"""The finetune example's training, beside PEFT on padded batches: python -m benchmarks.packing

Both sides put LoRAs of rank 8 on all of SmolLM2's attention, and pass once over the same
conversations, four to a step. Each side runs in a process of its own, after a step to warm up.
"""

import argparse
import time

import numpy as np

from benchmarks.common import in_own_process, log_normal
from benchmarks.published import SMOLLM2
from benchmarks.report import number, table

BATCH, RANK = 4, 8


def conversations(count, median):
    """Random tokens, of which the last two thirds are the reply. The lengths are log-normal."""
    rng = np.random.default_rng(0)
    lengths = log_normal(rng, count, median, 0.8, least=8, most=2048)
    return [(rng.integers(1000, 30000, n), np.arange(n) >= n // 3) for n in lengths]


def timed(run, rounds):
    """The least seconds on the clock, and on the processors."""
    times = []
    for _ in range(rounds):
        began = np.array([time.perf_counter(), time.process_time()])
        run()
        times.append([time.perf_counter(), time.process_time()] - began)
    return np.min(times, 0)


def with_lampjax(examples, dtype, rounds):
    import jax

    import lampjax as lj
    from lampjax.examples import finetune

    key, batches = jax.random.key(0), finetune.batches_of(examples, BATCH, seed=0)
    model, params = finetune.adapted(*lj.models.load(SMOLLM2, dtype=dtype), RANK, key)
    trainer = finetune.trainer_for(model, 1e-3, steps=100)
    state = trainer.init(params, key)
    trainer.fit(state, batches, steps=1, progress=False)
    seconds = timed(lambda: trainer.fit(state, batches, progress=False), rounds)
    return len(batches) * batches.size * batches.length, seconds


def with_peft(examples, dtype, rounds):
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)
    layers = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=layers)
    model = peft.get_peft_model(base, config).train()
    weights = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-3, fused=True)

    def padded(rows, value):
        tensors = [*map(torch.from_numpy, rows)]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    # Each batch is as wide as its longest conversation. Padding at the end needs no mask.
    batches = [
        (padded([x for x, _ in part], 0), padded([np.where(on, x, -100) for x, on in part], -100))
        for part in (examples[i : i + BATCH] for i in range(0, len(examples), BATCH))
    ]

    def run(batches):
        for ids, labels in batches:
            model(ids, labels=labels, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    run(batches[:1])
    return sum(ids.numel() for ids, _ in batches), timed(lambda: run(batches), rounds)


SIDES = {"lampjax": with_lampjax, "peft": with_peft}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.packing", description=__doc__)
    parser.add_argument("--conversations", type=int, default=32)
    parser.add_argument("--median", type=int, default=128, help="tokens in a conversation")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="float32")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=[*SIDES])
    args = parser.parse_args()
    examples = conversations(args.conversations, args.median)
    tokens, rows = sum(len(ids) for ids, _ in examples), []
    for name in args.sides:
        room, seconds = in_own_process(SIDES[name], examples, args.dtype, args.rounds)
        rows.append([name, f"{1 - tokens / room:.0%}", *map(number, tokens / seconds)])
    print(table(["", "padding", "real tokens a second", "a second of one core"], rows))


if __name__ == "__main__":
    main()
