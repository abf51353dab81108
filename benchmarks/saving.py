"""How long a checkpoint of 500 MB holds up training, beside how long it takes to write.

python -m benchmarks.saving [folder]
"""

import statistics
import sys
import tempfile
import time
from unittest import mock

import jax
import numpy as np
import optax

import lampjax as lj
from benchmarks.report import number, table
from lampjax import nn
from lampjax.train.checkpoint.saving import CheckpointWriter

SAVES, STEPS_A_SAVE = 6, 12
MODEL = nn.MLP([2048] * 11)  # With Adam's moments, 504 MB.


def timed(seconds, save=CheckpointWriter.save):
    def call(self, *args, **options):
        began = time.perf_counter()
        save(self, *args, **options)
        jax.block_until_ready(jax.numpy.zeros(()) + 1)  # The state's copy is only dispatched.
        seconds.append(time.perf_counter() - began)

    return call


def main(parent=None):
    trainer = lj.Trainer(lambda p, x: lj.mse_loss(MODEL(p, x), x), optax.adam(1e-4))
    state = trainer.init(MODEL.init(jax.random.key(0)), jax.random.key(1))
    batches = [(np.random.default_rng(0).normal(size=(64, 2048)),)] * STEPS_A_SAVE
    trainer.fit(state, batches, progress=False)

    def seconds_an_epoch(**options):
        ends = []

        class Clock(lj.callbacks.Callback):
            def on_epoch(self, run):
                ends.append(time.perf_counter())

        trainer.fit(
            state, batches, epochs=SAVES + 1, callbacks=[Clock()], progress=False, **options
        )
        return statistics.median(np.diff(ends))

    saves = []
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        with mock.patch.object(CheckpointWriter, "save", timed(saves)):
            saving = seconds_an_epoch(checkpoint=f"{folder}/run", checkpoint_every=STEPS_A_SAVE)
        slower = saving - seconds_an_epoch()
    pause, write = statistics.median(saves[1:-1]), saves[-1]  # The last save waits for its write.
    header = ["seconds to write", "seconds that training waits", "share", "seconds lost in all"]
    print(table(header, [[number(write), number(pause), f"{pause / write:.0%}", number(slower)]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
