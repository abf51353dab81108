"""Compiles the GPU workloads for an H100, and estimates one step of each. It needs no GPU.

It needs `pip install "jax[cuda13]==0.11.2"`, on Python 3.12.
"""

import argparse
import sys

import jax

from benchmarks import workloads
from benchmarks.estimate import check, estimate, h100s, steps
from benchmarks.report import number, table


def arguments():
    names = [*workloads.GPU, *steps.ESTIMATE_ONLY]
    parser = argparse.ArgumentParser("python -m benchmarks.estimate", description=__doc__)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        help=f"any of {', '.join(names)}; by default, all but the last three",
    )
    add("--largest", type=int, default=0, metavar="N", help="list the N costliest kernels of each")
    add(
        "--check",
        action="store_true",
        help="compile small models instead, and fail if one waits on the host or misses cuDNN's "
        f"attention; they are {', '.join(check.CASES)}",
    )
    args = parser.parse_args()
    names = list(check.CASES) if args.check else names
    if unknown := set(args.workloads) - set(names):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {names}")
    args.workloads = args.workloads or list(check.CASES if args.check else workloads.GPU)
    return args


def overview(estimates):
    header = [
        "",
        "estimated ms",
        "kernels",
        "waits on the host",
        "cuDNN attention calls",
        "peak GB",
    ]
    rows = []
    for name, x in estimates.items():
        counts = map(str, (x.kernels, x.waits, x.attention_calls))
        rows.append([f"`{name}`", number(x.ms), *counts, number(x.peak_gb)])
    return table(header, rows)


def largest_kernels(name, result, count):
    kinds = ", ".join(f"{kind} {number(ms)}" for kind, ms in sorted(result.ms_by_kind.items()))
    rows = [[f"`{kernel}`", str(n), f"{ms:.3f}"] for ms, n, kernel in result.largest(count)]
    return f"`{name}`, in ms: {kinds}.\n\n{table(['kernel', 'launches', 'ms'], rows)}"


def main():
    args = arguments()
    jax.config.update("jax_platforms", "cpu")
    try:
        h100s()
    except ModuleNotFoundError as error:
        raise SystemExit(error) from None
    estimates, faults = {}, []
    for name in args.workloads:
        lowered = check.CASES[name].lower() if args.check else steps.lowered_workload(name)
        result = estimates[name] = estimate(lowered)
        print(f"{name}: {result}", file=sys.stderr)
        if args.check:
            faults += [f"{name} {fault}." for fault in check.CASES[name].faults(result)]
    print(overview(estimates))
    if args.largest:
        for name, result in estimates.items():
            print(f"\n{largest_kernels(name, result, args.largest)}")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
