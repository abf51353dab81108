"""Times lampjax beside JAX with Flax Linen, Flax NNX, Equinox and PyTorch.

The peers come with `pip install -e ".[bench]"`. Each side uses a GPU if its library finds one.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import published, report, structured, workloads
from benchmarks.race import SIDES, modules_for, race

GROUPS = {
    "main": workloads.MAIN,
    "shapes": workloads.OTHER_SHAPES,
    "structured": structured.TASKS,
    "published": published.TASKS,
    "gpu": workloads.GPU,
    "gpu-tiny": workloads.GPU_TINY,
}


def arguments():
    names = [name for group in GROUPS.values() for name in group]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=["main"], help=f"any of {', '.join([*GROUPS, *names])}")
    add("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    add("--rounds", type=int, default=5, help="the median of this many runs is shown")
    add("--seconds", type=float, default=1.0, help="the length of one run")
    add("--torch-python", default=sys.executable, help="the interpreter that has PyTorch")
    add("--out", type=Path, default=Path("build/benchmarks"), help="gets the JSON and the chart")
    args = parser.parse_args()
    args.workloads = [name for given in args.workloads for name in GROUPS.get(given, [given])]
    if unknown := set(args.workloads) - set(names):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {[*GROUPS, *names]}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main():
    args = arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in args.workloads:
        pythons = {
            side: args.torch_python if side.startswith("torch") else sys.executable
            for side in args.sides
            if side in modules_for(name)
        }
        results[name] = race(name, pythons, args.rounds, args.seconds)
        times = (f"{side} {report.number(row['ms'])} ms" for side, row in results[name].items())
        print(f"{name}: {', '.join(times)}", file=sys.stderr)
        (args.out / "results.json").write_text(json.dumps(results, indent=1))
    print(report.tables(results))
    report.chart(results, args.out / "chart.png")
    print(f"\nWrote results.json and chart.png in {args.out}")


if __name__ == "__main__":
    main()
