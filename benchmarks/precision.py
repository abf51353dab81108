"""Times a training step with precision="bfloat16" beside the same step in float32."""

import argparse
import time

import jax

import lampjax as lj
from benchmarks import workloads
from benchmarks.report import number, table
from benchmarks.sides import with_lampjax
from benchmarks.sides.jax_common import ADAM


def training_step(workload, precision):
    """A function that takes one step, and waits for it."""
    model = with_lampjax.build(workload.layers)
    params = model.init(jax.random.key(0)).set(with_lampjax.values(workload.layers))
    trainer = lj.Trainer(
        lambda p, x, y: lj.softmax_cross_entropy(model(p, x), y), ADAM, precision=precision
    )
    state, batch = trainer.init(params, jax.random.key(1)), (workload.x[0], workload.y[0])
    return lambda: jax.block_until_ready(trainer.step(state, *batch))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=["mlp-wide", "cnn", "lstm", "transformer"])
    add("--rounds", type=int, default=10, help="the sides take turns, and the fastest step counts")
    add("--cpu-time", action="store_true", help="for a busy machine, under taskset")
    args = parser.parse_args()
    clock, rows = time.process_time if args.cpu_time else time.perf_counter, []
    for name in args.workloads:
        steps = [training_step(workloads.build(name), x) for x in (None, "bfloat16")]
        best = [float("inf")] * 2
        for _ in range(1 + args.rounds):
            for i, step in enumerate(steps):
                start = clock()
                step()
                best[i] = min(best[i], 1000 * (clock() - start))
        rows.append([f"`{name}`", *map(number, best), f"{best[1] / best[0]:.2f}"])
    print(table(["ms a step", "float32", "bfloat16", "ratio"], rows))


if __name__ == "__main__":
    main()
