"""Batches are read on another thread, ahead of the device."""

import contextlib
import itertools
import sqlite3
import threading

import jax
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax.train import background
from tests.train.problems import around_each_call, fit, one_weight, scaled_mean

TRAINER = lj.Trainer(scaled_mean, optax.sgd(1.0))


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "lampjax-reader"]


def test_the_next_batch_is_read_while_a_call_holds_the_calling_thread(monkeypatch):
    trainer, second_is_read = lj.Trainer(scaled_mean, optax.sgd(1.0)), threading.Event()

    def blocking_call(call):
        assert second_is_read.wait(60)
        return call()

    def batches():
        yield (np.ones(1),)
        second_is_read.set()
        yield (np.ones(2),)

    around_each_call(monkeypatch, blocking_call)
    assert fit(trainer, one_weight(trainer), batches())[0].step == 2


def test_nothing_is_read_beyond_the_last_step():
    stream = ((np.float32(i),) for i in itertools.count())
    state, _ = fit(TRAINER, one_weight(TRAINER, 0.0), stream, steps=1500)
    assert next(stream) == (1500,)
    assert state.params["w"].item() == -sum(range(1500))
    assert not readers()


def test_one_thread_reads_every_epoch():
    class Loader:
        threads = set()

        def __iter__(self):
            self.threads.add(threading.current_thread())
            return iter([(1.0,)])

    fit(TRAINER, one_weight(TRAINER), Loader(), epochs=3)
    assert len(Loader.threads) == 1 and threading.current_thread() not in Loader.threads


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_loaders_error_reaches_the_caller_with_the_work_so_far(error):
    def batches():
        yield from [(np.ones(1),), (np.ones(2),)]
        raise error("the disk went away")

    with pytest.raises(error, match="went away") as caught:
        fit(TRAINER, one_weight(TRAINER, 0.0), batches())
    assert 0 < caught.value.state.step == -caught.value.state.params["w"].item()
    with pytest.raises(error, match="went away"):
        TRAINER.evaluate(caught.value.state.params, batches())
    assert not readers()


def test_a_loader_that_is_stuck_does_not_hold_back_an_error(monkeypatch):
    monkeypatch.setattr(background, "_JOIN_SECONDS", 0.01)
    trainer, released = lj.Trainer(scaled_mean, optax.sgd(1.0)), threading.Event()
    is_stuck = threading.Event()
    around_each_call(monkeypatch, lambda call: is_stuck.wait(60) and call())

    def batches():
        yield (np.full(2, np.nan),)
        is_stuck.set()
        released.wait(60)

    with pytest.raises(lj.NonFiniteError):
        fit(trainer, one_weight(trainer), batches())
    (stuck,) = readers()
    released.set()
    stuck.join()


def test_a_connection_that_is_bound_to_a_thread():
    def rows(database=None):
        with contextlib.closing(sqlite3.connect(":memory:")) as own:
            yield from (database or own).execute("select 2.0")

    assert fit(TRAINER, one_weight(TRAINER), rows())[0].params["w"].item() == -1
    with (
        contextlib.closing(sqlite3.connect(":memory:")) as database,
        pytest.raises(sqlite3.ProgrammingError, match="inside the loader's __iter__"),
    ):
        fit(TRAINER, one_weight(TRAINER), rows(database))


def test_the_callers_x64_mode_holds_for_its_batches():
    with jax.enable_x64():
        trainer = lj.Trainer(lambda params, x: (x - 1e9).mean(), optax.sgd(1.0))
        assert trainer.evaluate(lj.Registry({}), [(np.array([1e9 + 1]),)]) == {"loss": 1}
