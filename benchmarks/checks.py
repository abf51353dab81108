"""What the checks cost: the compiled loop of `fit` beside the same loop with no check in it.

python -m benchmarks.checks [workload ...]
"""

import contextlib
import dataclasses
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.report import number, table
from benchmarks.sides.with_lampjax import Training
from lampjax.core import bounds
from lampjax.train.loader import Loader
from lampjax.train.placement import Placement
from lampjax.train.programs import ProgramCache
from lampjax.train.runner import Runner, compile_steps, hyperparams_of
from lampjax.train.signals import Signals
from lampjax.train.state import split

PAIRS = 60
SECONDS_A_CALL = 0.15
LEAST_STEPS_A_CALL = 8


@contextlib.contextmanager
def ops_without_index_checks():
    modules = [module for name, module in sys.modules.items() if name.startswith("lampjax.")]
    stand_ins = {
        "check_index": lambda index, *args, **kwargs: (index, jnp.ones(index.shape, bool)),
        "poison": lambda x, valid: x,
    }
    with contextlib.ExitStack() as stack:
        for module in modules:
            for name, stand_in in stand_ins.items():
                if module is not bounds and hasattr(module, name):
                    stack.enter_context(mock.patch.object(module, name, stand_in))
        stack.callback(jax.clear_caches)
        jax.clear_caches()
        yield


class Unchecked:
    """A step that always counts as ok, so that XLA drops its checks."""

    def __init__(self, step):
        self.step = step

    def with_hyperparams(self, *hyperparams):
        step = self.step.with_hyperparams(*hyperparams)
        return lambda *args: (*step(*args)[:2], jnp.asarray(True))


def row(name):
    training = Training(workloads.build(name))
    step, placement = training.trainer._step, Placement()
    state, frozen = split(training.state)
    loader = Loader(training.batches, "batches", placement, {})
    loader.seek(0)
    chunk = loader.peek(len(training.batches))
    batches, go = tuple(chunk.placed), jnp.asarray(True)
    runner = Runner(step, state, frozen, loader, ProgramCache(), Signals(placement.processes))
    seen = runner.programs.traced(chunk.signature)
    hyperparams = hyperparams_of(seen.updates, placement)
    example = (state, frozen, batches, np.zeros(2, np.uint32), go, hyperparams)

    checked = runner.programs.program(chunk.signature)[False].run.lower(*example).compile()
    with ops_without_index_checks():
        bare = Unchecked(dataclasses.replace(step, guarded=False))
        program = compile_steps(seen._replace(step=bare), placement, False)
        unchecked = program.run.lower(*example).compile()

    carry = placement.copy(state)  # Both sides work in the same memory.

    def seconds_a_step(program, steps):
        nonlocal carry
        began = time.perf_counter()
        if program is checked and runner._is_unguarded:
            placement.copy(carry)
        carry, report = program(
            carry, frozen, batches, np.array([0, steps], np.uint32), go, hyperparams
        )
        assert report.ok
        return (time.perf_counter() - began) / steps

    guess = min(seconds_a_step(side, min(8, chunk.count)) for side in (checked, unchecked) * 2)
    steps = min(chunk.count, max(LEAST_STEPS_A_CALL, int(SECONDS_A_CALL / guess)))
    times = np.empty((PAIRS, 2))
    for pair in range(PAIRS):
        for side in (0, 1) if pair % 2 else (1, 0):
            times[pair, side] = seconds_a_step((checked, unchecked)[side], steps)
    costs = times[:, 0] / times[:, 1] - 1
    medians = np.median(np.random.default_rng(0).choice(costs, (2000, PAIRS)), 1)
    low, high = np.percentile(medians, [2.5, 97.5])
    figures = map(number, 1000 * np.median(times, 0))
    return [f"`{name}`", *figures, f"{np.median(costs):+.1%}", f"{low:+.1%} to {high:+.1%}"]


if __name__ == "__main__":
    rows = [row(name) for name in sys.argv[1:] or workloads.MAIN]
    print(table(["", "ms a step", "without checks", "cost", "95% interval"], rows))
