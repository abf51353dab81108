"""How long a resume takes as the run grows, and what `checkpoint=` adds as the data set grows.

python -m benchmarks.resuming [folder]
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax

import lampjax as lj
from benchmarks.report import number, table
from lampjax import nn

ROUNDS = 7
FEATURES = 256
MODEL, KEY = nn.Linear(FEATURES, 1), jax.random.key(0)
TRAINER = lj.Trainer(lambda p, x: (MODEL(p, x) ** 2).mean(), optax.adam(1e-3))
X = np.random.default_rng(0).normal(size=(4000, FEATURES)).astype(np.float32)


class Stream:
    """Endless batches, from a source that knows where it stands."""

    def __init__(self):
        self.row = 0

    def __iter__(self):
        while True:
            self.row += 4
            yield (X[self.row % len(X) :][:4],)

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


SOURCES = {
    "`Batches`": lambda: lj.data.Batches(X, size=4, shuffle=True),
    "a stream with `state_dict`": Stream,
}


def seconds_of_fit(start, batches, **options):
    began = time.perf_counter()
    TRAINER.fit(start, batches, progress=False, **options)
    return time.perf_counter() - began


def resume_seconds(start, source, steps, folder):
    """A whole call that resumes after so many steps, takes ten more, and saves."""
    seconds_of_fit(start, source(), steps=steps, checkpoint=folder / "saved")

    def once():
        copy = shutil.copytree(folder / "saved", folder / "copy")
        seconds = seconds_of_fit(start, source(), steps=steps + 10, checkpoint=copy)
        shutil.rmtree(copy)
        return seconds

    seconds = min(once() for _ in range(ROUNDS))
    shutil.rmtree(folder / "saved")
    return seconds


def added_seconds(start, batches, folder):
    """What `checkpoint=` adds to a call of ten steps, its one save included."""

    def with_folder():
        seconds = seconds_of_fit(start, batches, steps=10, checkpoint=folder / "run")
        shutil.rmtree(folder / "run")
        return seconds

    without = min(seconds_of_fit(start, batches, steps=10) for _ in range(ROUNDS))
    return min(with_folder() for _ in range(ROUNDS)) - without


def windows(count, folder):
    """Overlapping windows of a mapped file, each of 1 KB."""
    series = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (count + FEATURES - 1,))
    series[:] = np.cos(np.arange(len(series)))
    return lj.data.Batches(np.lib.stride_tricks.sliding_window_view(series, FEATURES), size=4)


def main(parent=None):
    start = TRAINER.init(MODEL.init(KEY), KEY)
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder = Path(name)
        rows = [
            [label, *(number(resume_seconds(start, source, n, folder)) for n in (100, 10**6))]
            for label, source in SOURCES.items()
        ]
        print(table(["seconds to resume", "after 100 steps", "after 1,000,000"], rows), end="\n\n")
        added = [
            number(added_seconds(start, windows(n, folder), folder)) for n in (8000, 8 * 10**6)
        ]
        print(table(["", "8 MB of data", "8 GB"], [["seconds that `checkpoint=` adds", *added]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
