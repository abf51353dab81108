"""Generation with SmolLM2, beside transformers: python -m benchmarks.completing

`many` completes a list of prompts greedily, with answers of mixed lengths. transformers takes them
in batches as large as lampjax's slots. `chat` times the first token of each turn of a chat.
Each side runs in a process of its own.
"""

import argparse
import time

import numpy as np

from benchmarks.common import in_own_process, log_normal
from benchmarks.memory import peak_bytes
from benchmarks.published import SMOLLM2
from benchmarks.report import number, table


def requests(args):
    """Random prompts, and the length of each answer, which stands in for its end token."""
    rng = np.random.default_rng(args.seed)
    lengths = log_normal(rng, args.prompts, args.prompt_tokens, 0.5)
    limits = log_normal(rng, args.prompts, args.answer_tokens, 0.8)
    return [rng.integers(1000, 30000, n).tolist() for n in lengths], limits.tolist()


def peak_mb():
    return peak_bytes() / 2**20


def many_with_lampjax(args):
    import jax

    import lampjax as lj

    model, params = lj.models.load(SMOLLM2, dtype=args.dtype)
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **details: compiled.append(event.endswith("backend_compile_duration"))
    )
    began = time.perf_counter()
    results = model.complete(params, *requests(args), slots=args.slots, stop_id=[])
    seconds = time.perf_counter() - began
    return [x.tokens.tolist() for x in results], seconds, str(sum(compiled)), peak_mb()


def many_with_transformers(args):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=args.dtype)
    (prompts, limits), answers = requests(args), []
    began = time.perf_counter()
    for first in range(0, len(prompts), args.slots):
        batch, counts = prompts[first : first + args.slots], limits[first : first + args.slots]
        width = max(map(len, batch))
        ids = torch.tensor([[0] * (width - len(x)) + x for x in batch])
        options = {"max_new_tokens": max(counts), "do_sample": False, "eos_token_id": None}
        texts = model.generate(ids, attention_mask=ids > 0, **options)[:, width:].tolist()
        answers += [text[:count] for text, count in zip(texts, counts, strict=True)]
    return answers, time.perf_counter() - began, "", peak_mb()


def chat_waits(first_token, reply):
    """Seconds until the first token of ten turns, each of 30 tokens with a reply of 30."""
    rng, ids, waits = np.random.default_rng(0), [], []
    reply([1, 2, 3], 2)
    for _ in range(10):
        ids += rng.integers(1000, 30000, 30).tolist()
        began = time.perf_counter()
        first_token(ids)
        waits.append(time.perf_counter() - began)
        ids += reply(ids, 30)
    return waits


def chat_with_lampjax(args):
    import lampjax as lj

    model, params = lj.models.load(SMOLLM2, dtype=args.dtype)

    def reply(ids, count):
        return list(model.stream(params, ids, count, stop_id=[]))

    return chat_waits(lambda ids: next(model.stream(params, ids, 30)), reply)


def chat_with_transformers(args):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=args.dtype)

    def reply(ids, count):
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        return model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()

    return chat_waits(lambda ids: reply(ids, 1), reply)


def many(args):
    sides = {"lampjax": many_with_lampjax, "transformers": many_with_transformers}
    rows, first = [], None
    for name in args.sides:
        answers, seconds, compiled, peak = in_own_process(sides[name], args)
        first = first or answers
        same = sum(a == b for a, b in zip(answers, first, strict=True))
        figures = map(number, (seconds, sum(map(len, answers)) / seconds, peak))
        rows.append([name, *figures, compiled, f"{same} of {len(answers)}"])
    header = ["", "seconds", "tokens a second", "peak MB", "compilations", "as the first side's"]
    return table(header, rows)


def chat(args):
    sides = {"lampjax": chat_with_lampjax, "transformers": chat_with_transformers}
    waits = {name: in_own_process(sides[name], args) for name in args.sides}
    rows = [[name, *(number(1000 * x[i]) for i in (0, 4, 9))] for name, x in waits.items()]
    return table(["ms to the first token", "turn 1", "turn 5", "turn 10"], rows)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.completing", description=__doc__)
    add, sides = parser.add_argument, ["lampjax", "transformers"]
    add("task", nargs="?", choices=["many", "chat"], default="many")
    add("--prompts", type=int, default=200)
    add("--prompt-tokens", type=int, default=32, help="the median length of a prompt")
    add("--answer-tokens", type=int, default=32, help="the median length of an answer")
    add("--slots", type=int, default=32)
    add("--seed", type=int, default=0)
    add("--dtype", choices=["bfloat16", "float32"], default="float32")
    add("--sides", nargs="+", choices=sides, default=sides)
    args = parser.parse_args()
    print((many if args.task == "many" else chat)(args))


if __name__ == "__main__":
    main()
