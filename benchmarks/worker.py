"""One side of one workload, in a process of its own, so that threads and memory are its own too.

It says when it is ready, then answers each line of its input, a number of steps, in JSON.
"""

import importlib
import json
import os
import sys
import time

from benchmarks import llama, memory, published, workloads

#: The class that a side has for each kind of task. For any other kind, it is `Training`.
JOBS = {
    published.Generation: "Inference",
    published.Embedding: "Inference",
    published.Tuning: "Tuning",
    llama.Adapting: "Adapting",
    llama.Decoding: "Decoding",
}


def main(module, name):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints stays out of the answers.
    side = importlib.import_module(f"benchmarks.sides.{module}")
    task = published.TASKS[name]() if name in published.TASKS else workloads.build(name)
    gauge = memory.Gauge()
    job = getattr(side, JOBS.get(type(task), "Training"))(task)
    is_training = type(task) not in JOBS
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
            "parts": task.new_tokens if isinstance(task, llama.Decoding) else 1,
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
