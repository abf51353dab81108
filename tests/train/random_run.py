"""A random set-up from a seed, and one failure at a given moment of it.

python -m tests.train.random_run SEED FOLDER FAILURE MOMENT
"""

import contextlib
import os
import re
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import optax

import conftest  # noqa: F401  (a process of its own must compute as the tests do)
import lampjax as lj
from lampjax.callbacks import CSV, Every, TensorBoard
from tests.train.problems import KEY, MODEL, classes, classifier_loss, fit

SIGNALS = {"kill": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "Ctrl-C": signal.SIGINT}
FAILURES = [*SIGNALS, "loader", "full disk"]
WATCHED = re.compile(r"lampjax/(callbacks|train/(fit|runner|record|checkpoint/(saving|store)))")


def with_f1(params, x, y):
    logits = MODEL(params, x)
    return lj.softmax_cross_entropy(logits, y), {"f1": lj.metrics.f1(logits, y, "macro")}


class Loader:
    """It is told its epoch, and calls `read` for each batch."""

    def __init__(self, batches, read):
        self.batches, self.read, self.epoch = batches, read, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for batch in self.batches.epoch(self.epoch):
            self.read()
            yield batch


class RandomRun:
    def __init__(self, seed, failure):
        rng, self.failure = np.random.default_rng(seed), failure

        def one_of(*choices):
            return choices[rng.integers(len(choices))]

        phases = [
            lj.Phase("body", classifier_loss, optax.adam(0.05), trains=["0.*", "1.*"], every=2),
            lj.Phase("head", with_f1, optax.sgd(0.1, momentum=0.5), trains="4.*"),
        ]
        self.trainer = lj.Trainer(
            *((phases,) if seed % 2 else (with_f1, optax.adam(0.05))),
            accumulate=one_of(1, 1, 3),
            ema=one_of(None, 0.9),
        )
        self.start = self.trainer.init(MODEL.init(KEY), KEY)
        self.data = one_of("loader", "batches", "stream") if failure != "loader" else "loader"
        self.moments, self.moment = 0, None
        self.every = one_of(2, 3, 7)
        self.options = {
            "validation": [classes(8, seed=1)],
            "validate_every": one_of(None, 4),
            "checkpoint_every": one_of(None, 3, 5),
            **({"steps": 18} if self.data == "stream" else one_of({"steps": 18}, {"epochs": 4})),
            **one_of({}, {"monitor": "val_f1"}, {"monitor": "size", "mode": "min", "patience": 4}),
        }

    def train(self, folder):
        batches = lj.data.Batches(classes(), size=8, shuffle=True)
        stream = (batch for epoch in range(9) for batch in batches.epoch(epoch))
        callbacks = [
            Every(self.every, lambda state, _: {"size": abs(state.params["4.weight"]).sum()}),
            CSV(folder / "log.csv"),
            TensorBoard(folder / "board"),
        ]
        loader = Loader(batches, self._read)
        data = {"loader": loader, "batches": batches, "stream": stream}[self.data]
        options = self.options | {"callbacks": callbacks, "checkpoint": folder / "run"}
        return fit(self.trainer, self.start, data, **options)

    def _read(self):
        if self.failure == "loader":
            self.moments += 1
            if self.moments == self.moment:
                raise OSError("the disk went away")

    def _call(self, frame, event, _):
        if event != "call" or self.moment == 0 or not WATCHED.search(frame.f_code.co_filename):
            return
        self.moments += 1
        # The calls depend a little on timing, so the run may end before the moment comes.
        if self.moment and (self.moments == self.moment or frame.f_code.co_qualname == "Fit._end"):
            self.moment = 0
            if self.failure in SIGNALS:
                os.kill(os.getpid(), SIGNALS[self.failure])
            else:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, self._limits[1]))

    @contextlib.contextmanager
    def failing_at(self, moment):
        """The `moments` are the loader's batches, or else the loop's calls of its functions."""
        self._limits, self.moments, self.moment = (
            resource.getrlimit(resource.RLIMIT_FSIZE),
            0,
            moment,
        )
        sys.setprofile(None if self.failure == "loader" else self._call)
        try:
            yield
        finally:
            sys.setprofile(None)
            resource.setrlimit(resource.RLIMIT_FSIZE, self._limits)
            self.moment = None


if __name__ == "__main__":
    seed, folder, failure, moment = sys.argv[1:]
    run = RandomRun(int(seed), failure)
    with run.failing_at(int(moment)):
        run.train(Path(folder))
