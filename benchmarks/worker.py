"""One side of one workload, in a process of its own, so that threads and memory are its own too.

It says when it is ready, then answers each line of its input, a number of steps, in JSON.
"""

import importlib
import json
import os
import sys
import time

from benchmarks import memory, published, workloads


def main(module, name):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints stays out of the answers.
    side = importlib.import_module(f"benchmarks.sides.{module}")
    if name in published.TASKS:
        task = published.TASKS[name]()
        start = side.Tuning if isinstance(task, published.Tuning) else side.Inference
    else:
        start, task = side.Training, workloads.build(name)
    gauge = memory.Gauge()
    job = start(task)
    is_training = name not in published.TASKS
    # Each side draws its own masks, so with dropout they are compared on a loss without.
    agreed = job.loss_in_inference() if is_training and task.has_dropout else None
    print("{}", file=answers)
    for line in sys.stdin:
        steps = int(line)
        if steps >= 5:  # After a pause, threads take a moment to spread over the cores.
            job.run(steps // 5)
        began = time.perf_counter()
        result = job.run(steps)
        seconds, on_device = time.perf_counter() - began, side.device_peak_bytes()
        data_bytes = job.data_bytes if is_training else 0
        answer = {
            "seconds": seconds,
            "result": result if agreed is None else agreed,
            "peak_bytes": on_device - data_bytes if on_device else gauge.peak(),
            "working_bytes": None if on_device else gauge.working(),
            "compilations": getattr(job, "compilations", None),
            "version": side.VERSION,
            "device": side.device(),
        }
        gauge.settle()
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
