"""Checks that both libraries compute the same thing for a case, and then times them."""

import ctypes
import math
import platform
import time

import numpy as np

from benchmarks.sweep import sides

#: The error that is allowed, relative to the norm of a result.
TOLERANCES = {"float32": 1e-3, "bfloat16": 3e-2}
#: Each side has this many turns. A turn is one call, or as many as fit in these seconds.
TURNS, TURN_SECONDS = 3, 0.015
#: A side whose calls have taken this many seconds in all gets no further turn.
PATIENCE = 1.0
#: Calls of under so many seconds are made in bursts with one wait, as a loop would make them.
SHORT, BURST = 3e-4, 8


def keep_freed_memory():
    """Has glibc reuse memory for both libraries. Call it before either has started its threads.

    Otherwise the history of the heap decides whether a side's results land on new pages, whose
    faults cost several times the arithmetic of a light op.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings, most_arenas = -1, -4, -8
        for option, value in {trim_threshold: 2**31 - 1, most_mappings: 0, most_arenas: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)
        np.ones(2**29, np.uint8)  # The heap keeps these pages.


def check(case, found, expected, tolerance):
    if found.keys() != expected.keys():
        raise SystemExit(f"{case.label} gives {[*found]}, and PyTorch {[*expected]}.")
    # A gradient that is zero in theory holds only rounding errors, so the others give its scale.
    floor = 0.1 * np.median([np.sqrt(np.mean(x**2)) for x in expected.values()])
    for name, answer in expected.items():
        if found[name].shape != answer.shape:
            raise SystemExit(f"{case.label}: {name} is {found[name].shape}, not {answer.shape}.")
        size = np.linalg.norm(answer)
        if case.is_random:
            error, allowed = abs(np.linalg.norm(found[name]) - size), 0.1 * size
        else:
            error = np.linalg.norm(found[name] - answer)
            allowed = tolerance * max(size, floor * math.sqrt(answer.size))
        if not error <= allowed:
            raise SystemExit(f"{case.label}: {name} differs from PyTorch's by {error / size:.2g}.")


def least_seconds(contenders, clock):
    """The shortest time of a call for each Side. They take turns, so drift affects them alike."""
    times = [[] for _ in contenders]
    for _ in range(TURNS):
        for side, seen in zip(contenders, times, strict=True):
            if sum(seen) > PATIENCE:
                continue
            time.sleep(0.005)  # The other library's threads spin for a while after its last call.
            end = time.perf_counter() + TURN_SECONDS
            while time.perf_counter() < end:
                calls, start = BURST if seen and min(seen) < SHORT else 1, clock()
                for _ in range(calls - 1):
                    side.run()
                side.wait(side.run())
                seen.append((clock() - start) / calls)
    return [min(seen) for seen in times]


def measure(case, dtype, training, clock):
    """Seconds a call, for lampjax and for PyTorch."""
    values = sides.values_of(case, dtype, training)
    ours = sides.with_lampjax(case, values)
    # The answer is in float32 for either dtype, since PyTorch makes some long sums in bfloat16.
    exact = sides.with_torch(case, values, "float32")
    check(case, ours.read(ours.run()), exact.read(exact.run()), TOLERANCES[dtype])
    formats = (True, False) if case.channels_second else (True,)
    peers = [sides.with_torch(case, values, dtype, channels_last) for channels_last in formats]
    seconds, *others = least_seconds([ours, *peers], clock)
    return seconds, min(others)
