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
from lampjax.train.checkpoint.saving import Checkpoints

SAVES, STEPS_A_SAVE = 6, 12
MODEL = nn.MLP([2048] * 11)  # With Adam's moments, 504 MB.


def timed(method, seconds):
    def call(self, *args, **options):
        began = time.perf_counter()
        method(self, *args, **options)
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

    held, written = [], []
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        with (
            mock.patch.object(Checkpoints, "on_pause", timed(paused, held)),
            mock.patch.object(Checkpoints, "on_end", timed(Checkpoints.on_end, written)),
        ):
            saving = seconds_an_epoch(checkpoint=f"{folder}/run", checkpoint_every=STEPS_A_SAVE)
        slower = saving - seconds_an_epoch()
    pause, write = statistics.median(held[1 : SAVES + 1]), written[0]
    header = ["seconds to write", "seconds that training waits", "share", "seconds lost in all"]
    print(table(header, [[number(write), number(pause), f"{pause / write:.0%}", number(slower)]]))


def paused(self, run, on_pause=Checkpoints.on_pause):
    """Also waits for the copy of the state, which is only dispatched."""
    on_pause(self, run)
    jax.block_until_ready(jax.numpy.zeros(()) + self._training.state.step)


if __name__ == "__main__":
    main(*sys.argv[1:])
