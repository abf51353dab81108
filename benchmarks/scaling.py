"""How time and memory grow with steps, data, depth and table size. Linux only.

python -m benchmarks.scaling
"""

import multiprocessing
import re
import time
from pathlib import Path

import jax
import numpy as np
import optax

import lampjax as lj
from benchmarks.report import number, table
from lampjax import nn

KEY = jax.random.key(0)


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def seconds(f, rounds=3):
    """The median time of `f`, after one call to compile."""
    times = []
    for _ in range(1 + rounds):
        began = time.perf_counter()
        jax.block_until_ready(f())
        times.append(time.perf_counter() - began)
    return float(np.median(times[1:]))


def classifier(model, optimizer):
    trainer = lj.Trainer(lambda p, x, y: lj.softmax_cross_entropy(model(p, x), y), optimizer)
    return trainer, trainer.init(model.init(KEY), KEY)


def small_problem(batches):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((batches * 32, 64), np.float32), rng.integers(10, size=batches * 32)
    trainer, state = classifier(nn.MLP([64, 64, 64, 10]), optax.adam(1e-3))
    return trainer, state, lj.data.Batches((x, y), size=32, shuffle=True)


def long_run():
    trainer, state, data = small_problem(5000)
    rows = []

    def note(state, history):
        if state.step % 20_000 == 0:
            rows.append([f"{int(state.step):,}", f"{megabytes('VmRSS'):.0f}"])

    trainer.fit(state, data, steps=100_000, on_epoch=note, progress=False)
    return rows


def epoch(batches):
    trainer, state, data = small_problem(batches)
    return [f"{batches:,}", number(seconds(lambda: trainer.fit(state, data, progress=False)[0]))]


def depth(layers):
    def build():
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)))

    model = build()
    times = seconds(build, 9), seconds(lambda: model.init(KEY), 9)
    return [f"{layers:,}", *(number(1000 * t) for t in times)]


def sparse_table(rows):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    trainer, state = classifier(nn.Embedding(rows, 64, sparse=True), optimizer)
    rng = np.random.default_rng(0)
    batches = [(rng.integers(rows, size=1024), rng.integers(64, size=1024)) for _ in range(500)]

    def steps():
        nonlocal state
        for batch in batches:
            state, _ = trainer.step(state, *batch, donate=True)
        return state

    steps()
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = megabytes("VmRSS")
    stepping = seconds(steps) / len(batches)
    extra = megabytes("VmHWM") - before

    def fit(count):
        return seconds(lambda: trainer.fit(state, batches, steps=count, progress=False)[0])

    entry = fit(1)
    fitting = (fit(4001) - entry) / 4000
    return [
        f"{rows:,}",
        number(1000 * fitting),
        number(1000 * stepping),
        f"{extra:.0f}",
        number(entry),
    ]


def main():
    # Each measurement gets a process of its own, so that none inherits another's memory.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print(table(["steps", "resident MB"], pool.apply(long_run)), end="\n\n")
        for header, measure, sizes in (
            (["batches", "seconds an epoch"], epoch, (2000, 20_000)),
            (["layers", "ms to build", "ms to initialise"], depth, (100, 1000)),
            (
                [
                    "rows",
                    "ms a step, fit",
                    "ms a step, donating",
                    "extra MB",
                    "seconds to enter fit",
                ],
                sparse_table,
                (50_000, 500_000, 5_000_000),
            ),
        ):
            print(table(header, pool.map(measure, sizes, chunksize=1)), end="\n\n")


if __name__ == "__main__":
    main()
