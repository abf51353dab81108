"""Each library's way to run a workload.

A side is a module with `VERSION`, `device()`, `device_peak_bytes()` and a class `Training`, which
is built from a workload. Its `run(steps)` trains, waits for the result and returns the loss of the
first of those steps. For a workload with dropout, `loss_in_inference()` gives that of the first
batch without it. `data_bytes` is how much of the data it keeps on the device.

A side that takes part in the tasks of `published.py` or `llama.py` has a further class for each
kind of task, which `worker.JOBS` names, with the same `run(steps)`.
"""
