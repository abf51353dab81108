"""Runs the sides of a workload in turn, round after round, so that drift falls on all alike."""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import llama, published, structured, workloads

SIDES = {
    "lampjax": "with_lampjax",
    "jax": "with_linen",
    "nnx": "with_nnx",
    "equinox": "with_equinox",
    "torch": "with_torch",
    "torch.compile": "with_torch_compile",
    "dynet": "with_dynet",
}


MIXED = workloads.GPU | workloads.GPU_TINY


def modules_for(workload):
    """The sides that take part in a workload, each with its module."""
    if workload in structured.TASKS:
        sides = ("lampjax", "torch", "dynet")[: 3 if workload == "trees" else 2]
        return {side: f"structured.{SIDES[side]}" for side in sides}
    if workload in llama.TASKS | llama.TINY_TASKS:
        return {side: SIDES[side] for side in ("lampjax", "torch", "torch.compile")}
    if workload in MIXED:
        sides = ("lampjax", "jax", "torch", "torch.compile")
        return {side: SIDES[side] for side in sides} | {"jax": "with_jax"}
    if workload in published.TASKS or workload == "dropout-4096":
        return {side: SIDES[side] for side in ("lampjax", "torch")}
    if workload in ("u-net", "convnext"):
        return {side: SIDES[side] for side in ("lampjax", "jax", "torch", "torch.compile")}
    return {side: module for side, module in SIDES.items() if side != "dynet"}


class Unavailable(Exception):
    """A side is not installed, or cannot run a workload."""


class Worker:
    def __init__(self, side, workload, python):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115  (see `close`)
        self.process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", modules_for(workload)[side], workload],
            cwd=Path(__file__).parent.parent,
            # Several workers share a GPU.
            env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )

    def run(self, steps):
        with contextlib.suppress(BrokenPipeError):
            print(steps, file=self.process.stdin, flush=True)
        return self.answer()

    def answer(self):
        if answer := self.process.stdout.readline():
            return json.loads(answer)
        self.log.seek(0)
        raise Unavailable(self.log.read().strip() or f"exit status {self.process.wait()}")

    def steps_for(self, seconds):
        """How many steps take about that long. Finding out also warms the side up.

        A side that pays a cost for each run, as `fit` does to copy its state, gets up to five times
        as long, so that this is about a tenth of its time.
        """
        once, steps, settled = self.run(1)["seconds"], 2, 0
        while settled < 2:  # One long run may have met a new shape, and compiled.
            took = self.run(steps)["seconds"]
            if steps > 1:  # One step says nothing of how the time divides.
                each = (took - once) / (steps - 1)
                goal = min(max(seconds, 10 * (once - each)), 5 * seconds)
            steps = math.ceil(steps * min(goal / took, 30))
            settled = settled + 1 if took >= 0.7 * goal else 0
        return steps

    def close(self):
        self.process.kill()
        self.process.communicate()
        self.log.close()


def check_agreement(workload, results):
    """Raises unless all sides got one result from the same weights."""
    (name, first), *others = results.items()
    # A GPU multiplies float32 matrices with ten bits of mantissa.
    tolerance = 2e-5 if first["device"] == "cpu" else 2e-3
    if workload in MIXED or workload.endswith("bfloat16"):
        tolerance = 2**-7  # One rounding.
    if np.asarray(first["result"]).dtype.kind == "i":
        tolerance = 0  # Tokens with neighbouring ids are not alike.
    for side, other in others:
        if not np.allclose(other["result"], first["result"], rtol=tolerance, atol=tolerance):
            raise SystemExit(
                f"{workload}: {name} computed {first['result']} but {side} {other['result']}."
            )


def _ask_each(workload, workers, ask):
    """Each worker's answer. A peer that fails is reported, and dropped from `workers`."""
    answers = {}
    for side in list(workers):
        try:
            answers[side] = ask(workers[side])
        except Unavailable as error:
            if side == "lampjax":
                raise
            reason = [line for line in str(error).splitlines() if "Error" in line] or [error]
            print(f"{workload}: {side} did not run: {reason[-1]}", file=sys.stderr)
            del workers[side]
    return answers


def race(workload, pythons, rounds, seconds):
    """The figures of each side of `pythons` (a side's name to its interpreter) that can run."""
    with contextlib.ExitStack() as stack:
        workers = {
            side: stack.enter_context(contextlib.closing(Worker(side, workload, python)))
            for side, python in pythons.items()
        }
        _ask_each(workload, workers, Worker.answer)  # They load together, and compile one by one.
        first = _ask_each(workload, workers, lambda worker: worker.run(1))
        if first:
            check_agreement(workload, first)
        steps = {side: worker.steps_for(seconds) for side, worker in workers.items()}
        runs = [{side: workers[side].run(n) for side, n in steps.items()} for _ in range(rounds)]
    figures = {}
    for side, count in steps.items():
        parts = first[side]["parts"]  # A step of decoding is reported for each of its tokens.
        times = [1000 * run[side]["seconds"] / (count * parts) for run in runs]
        median = statistics.median(times)
        figures[side] = {
            "ms": median,
            "rounds_ms": times,
            "steps": count,
            "compile_s": max(first[side]["seconds"] - parts * median / 1000, 0),
            "peak_mb": runs[-1][side]["peak_bytes"] / 1e6,
            "working_mb": (runs[-1][side]["working_bytes"] or 0) / 1e6,
            "compilations": runs[-1][side]["compilations"],
            "version": first[side]["version"],
            "device": first[side]["device"],
        }
    return figures
