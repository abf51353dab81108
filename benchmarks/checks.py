"""What the Trainer's checks cost: `fit` beside the same loop with every check compiled out.

python -m benchmarks.checks [workload ...]
"""

import sys
import time

import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.report import number, table
from benchmarks.sides.with_lampjax import Training
from lampjax.train.loop import Loop


def unchecked(workload):
    training = Training(workload)
    engine = training.trainer._engine

    def step(*args):
        moving, measures, _ = engine.step(*args, guarded=False)
        return moving, measures, jnp.asarray(True)

    loop = Loop(step, engine.placement)
    engine.loop = lambda *_: loop
    return training


def seconds(training, steps):
    began = time.perf_counter()
    training.trainer.fit(training.state, training.batches, steps=steps, progress=False)
    return time.perf_counter() - began


def row(name, rounds=9):
    workload = workloads.build(name)
    sides = [Training(workload), unchecked(workload)]
    steps = 2
    while min([seconds(side, steps) for side in sides]) < 0.5 or steps == 2:
        steps *= 2
    times = np.array([[seconds(side, steps) for side in sides] for _ in range(rounds)])
    cost = np.median(times[:, 0] / times[:, 1]) - 1
    return [f"`{name}`", *map(number, 1000 * np.median(times, 0) / steps), f"{cost:+.0%}"]


if __name__ == "__main__":
    rows = [row(name) for name in sys.argv[1:] or workloads.MAIN]
    print(table(["", "ms a step", "without checks", "cost"], rows))
