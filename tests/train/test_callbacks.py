"""Rounds, callbacks and the best state."""

import itertools

import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax.callbacks import STOP, Callback, Every
from tests.train.problems import KEY, fit


def loss(params, goal):
    """The weight is the step's number, as long as the goal is beyond it."""
    distance = abs(params["w"] - goal)
    hit = lj.metrics.accuracy(0.5 - distance, np.ones(1, int))
    return distance.mean(), {"closeness": -distance.mean(), "hit": hit}


TRAINER = lj.Trainer(loss, optax.sgd(1.0))
FAR, AT_SIX = [(np.full(1, 99.0),)], [(np.full(1, 6.0),)]


def run(batches=FAR * 3, state=None, **options):
    return fit(TRAINER, state or TRAINER.init(lj.Registry({"w": 0.0}), KEY), batches, **options)


def test_rounds_go_by_validate_every_and_on_epoch_by_epoch():
    seen = []
    options = {"validation": AT_SIX, "on_epoch": lambda state, _: seen.append(state.step)}
    _, history = run(steps=10, validate_every=4, **options)
    assert (history["val_loss"], history.at("val_loss"), seen) == (
        [2, 2, 4],
        [4, 8, 10],
        [3, 6, 9, 10],
    )
    assert history["loss"] == [97.5, 93.5, 90.5]
    assert repr(history).startswith("History(3 rounds, 10 steps")


def test_patience_counts_rounds_and_takes_no_more_from_a_stream_than_it_trains_on():
    taken = itertools.count()
    stream = (FAR[0] for _ in taken)
    state, history = run(stream, steps=99, validation=AT_SIX, validate_every=2, patience=2)
    assert (state.step, history["val_loss"], next(taken)) == (6, [4, 2, 0, 2, 4], 10)


@pytest.mark.parametrize(
    "watch",
    [{"monitor": "val_hit"}, {"monitor": "val_closeness", "mode": "max"}, {"monitor": "val_loss"}],
)
def test_monitor_alone_returns_the_best_state(watch):
    state, history = run(epochs=4, validation=AT_SIX, **watch)
    assert (state.step, history.epochs) == (6, 4)
    assert run(epochs=4, validation=AT_SIX)[0].step == 12


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"monitor": "val_closeness", "patience": 5}, 'mode="max"'),
        ({"monitor": "nonsense"}, "'nonsense', but the metrics"),
        ({"monitor": "val_hti"}, "Did you mean 'val_hit'"),
        ({"validation": [AT_SIX[0], (np.ones(1), np.ones(1))]}, "positional argument"),
        ({"validation": (np.ones(3), np.ones(3))}, "lj.data.Batches"),
        ({"validation": iter([])}, "validation is empty"),
        ({"callbacks": [print]}, "Every"),
        ({"validate_every": 0}, "at least 1"),
    ],
)
def test_a_bad_setting_is_refused_before_the_first_step(options, words):
    with pytest.raises((KeyError, TypeError, ValueError), match=words) as caught:
        run(**{"validation": AT_SIX} | options)
    assert not hasattr(caught.value, "state") or caught.value.state.step == 0


def test_a_callbacks_measure_is_watched_each_time_that_it_is_returned():
    def score(state, history):
        return None if state.step == 6 else {"bleu": -abs(state.params["w"] - 4)}

    options = {"callbacks": [Every(2, score)], "mode": "max", "patience": 2, "epochs": 9}
    state, history = run(monitor="bleu", **options)
    assert (state.step, history["bleu"], history.at("bleu")) == (4, [-2, 0, -4, -6], [2, 4, 8, 10])
    with pytest.raises(KeyError, match="Did you mean 'bleu'") as caught:
        run(monitor="blue", **options)
    assert caught.value.state.step == 2
    with pytest.raises(KeyError, match="bleu"):
        run(monitor="bleu", mode="max", callbacks=[Every(50, score)])
    with pytest.raises(ValueError, match="the History's own"):
        run(on_epoch=lambda *_: {"loss": 1})


def test_stop_ends_the_run_in_good_order_and_a_rerun_asks_again(tmp_path):
    def until(last):
        stop = Every(2, lambda state, _: STOP if state.step >= last else None)
        return run(epochs=9, validation=AT_SIX, callbacks=[stop], checkpoint=tmp_path)

    for _ in range(2):
        state, history = until(4)
        assert (state.step, history["val_loss"]) == (4, [3, 2])
    assert until(8)[1].at("loss") == [3, 4, 6, 8]


def test_a_callback_of_ones_own_sees_each_event():
    class Notes(Callback):
        every, seen = 2, []

        def on_start(self, run):
            self.seen.append("start")

        def on_steps(self, run):
            self.seen.append(run.state.params["w"].item())

        def on_epoch(self, run):
            self.seen.append(run.history["loss"][-1])

        def on_end(self, run, error):
            self.seen.append(error)

    run(steps=4, callbacks=[Notes()])
    assert Notes.seen == ["start", 2, 98, 4, 96, None]
