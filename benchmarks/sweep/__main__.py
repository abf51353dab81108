"""Times each layer and heavy op beside PyTorch, on seeded random shapes from real networks.

A ratio is lampjax's time over PyTorch's, so lower is better. In bfloat16, both libraries have their
weights and inputs in that dtype.
"""

import argparse
import importlib
import itertools
import os
import time
import zlib
from statistics import geometric_mean
from typing import NamedTuple

import jax
import numpy as np
import torch

import lampjax as lj
from benchmarks.report import machine, number, table
from benchmarks.sweep import FAMILIES
from benchmarks.sweep.measure import TOLERANCES, keep_freed_memory, measure

DTYPES, MODES = tuple(TOLERANCES), ("inference", "training")


class Result(NamedTuple):
    family: str
    label: str
    dtype: str
    mode: str
    ours: float
    theirs: float

    @property
    def ratio(self):
        return self.ours / self.theirs

    def __str__(self):
        ours, theirs = number(1000 * self.ours), number(1000 * self.theirs)
        return f"{self.ratio:6.2f} {ours:>8} {theirs:>8}  {self.dtype:8} {self.mode:9} {self.label}"


def arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help=f"by default all: {', '.join(FAMILIES)}")
    add("--seed", type=int, default=0)
    add("--shapes", type=int, default=1, help="how many to draw for each kind of case")
    add("--dtype", choices=DTYPES, help="by default both")
    add("--mode", choices=MODES, help="by default both")
    add("--only", default="", metavar="TEXT", help="the cases whose label has this text")
    add("--cpu-time", action="store_true", help="for a busy machine, under taskset")
    args = parser.parse_args()
    if unknown := set(args.families) - set(FAMILIES):
        parser.error(f"the families are {', '.join(FAMILIES)}, but got {', '.join(unknown)}")
    return args


def cases(args):
    """Each case has a generator of its own, so its shape does not depend on which others run."""
    for family in args.families or FAMILIES:
        draws = importlib.import_module(f"benchmarks.sweep.{family}").CASES
        for draw, i in itertools.product(draws, range(args.shapes)):
            case = draw(np.random.default_rng([args.seed, zlib.crc32(draw.__name__.encode()), i]))
            if args.only in case.label:
                yield family, case


def means(results):
    """The geometric mean of the ratios, by family and for all, in each dtype and mode."""
    columns = dict.fromkeys((x.dtype, x.mode) for x in results)
    groups = {x.family: [y for y in results if y.family == x.family] for x in results}
    rows = []
    for name, group in (groups | {"all": results}).items():
        cells = [[x for x in group if (x.dtype, x.mode) == column] for column in columns] + [group]
        rows.append([name, *(f"{geometric_mean(x.ratio for x in cell):.2f}" for cell in cells)])
    return table(["", *map(", ".join, columns), "all"], rows)


def main():
    args, results = arguments(), []
    keep_freed_memory()
    if hasattr(os, "sched_getaffinity"):  # PyTorch's own count ignores taskset.
        torch.set_num_threads(len(os.sched_getaffinity(0)))
    clock = time.process_time if args.cpu_time else time.perf_counter
    dtypes, modes = [args.dtype] if args.dtype else DTYPES, [args.mode] if args.mode else MODES
    print(f"{machine()}; jax {jax.__version__}; torch {torch.__version__}")
    print(str(lj.kernel_report()).splitlines()[0], end="\n\n")
    print(" ratio  lampjax  PyTorch  (milliseconds)")
    for family, case in cases(args):
        for mode, dtype in itertools.product(modes, dtypes):
            seconds = measure(case, dtype, mode == "training", clock)
            results.append(Result(family, case.label, dtype, mode, *seconds))
            print(results[-1], flush=True)
    if not results:
        raise SystemExit(f"No case has {args.only!r} in its label.")
    print("\nThe worst:", *sorted(results, key=lambda x: -x.ratio)[:5], sep="\n")
    print("\nGeometric means:\n", means(results), sep="\n")


if __name__ == "__main__":
    main()
