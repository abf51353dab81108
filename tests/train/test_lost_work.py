"""However `fit` ends, its work is in the folder and in `trainer.unfinished`."""

import errno
import fcntl
import itertools
import signal
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax.callbacks import Every
from lampjax.train.checkpoint import store
from tests.train.problems import around_each_call, assert_identical, fit, one_weight, scaled_mean

ONE = (np.ones(1),)


@pytest.fixture
def trainer():
    """From `start`, each batch of ones takes 1 from the weight."""
    return lj.Trainer(scaled_mean, optax.sgd(1.0))


@pytest.fixture
def start(trainer):
    return one_weight(trainer, 0.0)


def weight(state):
    return state.params["w"].item()


def at_step(step, action):
    return [Every(1, lambda state, _: action() if state.step == step else None)]


def interrupt():
    raise KeyboardInterrupt


def test_a_loaders_error_saves_every_step_before_it(trainer, start, tmp_path):
    def batches():
        yield from [ONE] * 7000
        raise OSError("the disk went away")

    with pytest.raises(OSError, match="went away"):
        fit(trainer, start, batches(), checkpoint=tmp_path)
    assert weight(trainer.restore(tmp_path, like=start)) == -7000


def test_sigterm_saves_before_the_programs_own_handler_runs(trainer, start, tmp_path):
    saved = []

    def handler(*_):
        saved.append(weight(trainer.restore(tmp_path, like=start)))

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        callbacks = at_step(3, lambda: signal.raise_signal(signal.SIGTERM))
        state, _ = fit(trainer, start, [ONE] * 9, checkpoint=tmp_path, callbacks=callbacks)
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (saved, weight(state)) == ([-3], -9)


def out_of_memory_on(width):
    """A loss whose compiled call fails on batches of that width, after it has taken the state."""

    def allocate(x):
        if x.size == width:
            raise MemoryError("RESOURCE_EXHAUSTED")
        return x

    def loss(params, x):
        return scaled_mean(params, jax.pure_callback(allocate, jax.typeof(x), x))

    return lj.Trainer(loss, optax.sgd(1.0))


def test_out_of_memory_leaves_the_state_readable_and_saved(tmp_path):
    trainer = out_of_memory_on(64)
    start = one_weight(trainer, 0.0)
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        fit(trainer, start, [ONE] * 500 + [(np.ones(64),)], checkpoint=tmp_path)
    assert weight(trainer.unfinished[0]) == weight(trainer.restore(tmp_path, like=start)) == -500


def test_a_large_state_that_is_lost_is_said_to_be_and_its_checkpoint_stands(tmp_path, monkeypatch):
    monkeypatch.setattr("lampjax.train.memory._MOST_BYTES_TO_COPY", 0)
    monkeypatch.setattr("lampjax.train.runner._CHEAP_BACKUP_BYTES", -(2**30))
    trainer = out_of_memory_on(64)
    start, batches = one_weight(trainer, 0.0), [ONE] * 5 + [(np.ones(64),)]
    with pytest.raises(Exception, match="checkpoint of step 4 stands") as caught:
        fit(trainer, start, batches, checkpoint=tmp_path, checkpoint_every=4)
    assert caught.value.state is None and trainer.unfinished is None
    assert weight(trainer.restore(tmp_path, like=start)) == -4


@pytest.mark.parametrize("name", ["mlp[64, 64]", "a[1]/run", "*?/{a} %s#é"])
def test_any_name_of_a_folder_works(trainer, start, tmp_path, name):
    fit(trainer, start, [ONE], epochs=2, checkpoint=tmp_path / name)
    assert weight(trainer.restore(tmp_path / name, like=start)) == -2
    assert fit(trainer, start, [ONE], epochs=3, checkpoint=tmp_path / name)[1]["loss"] == [
        0,
        -1,
        -2,
    ]
    assert [path.name for path in tmp_path.iterdir()] == [name.split("/")[0]]


def test_a_backslash_is_refused_before_training(trainer, start, tmp_path):
    with pytest.raises(ValueError, match="backslash"):
        fit(trainer, start, [ONE], checkpoint=tmp_path / "back\\slash" / "run")
    assert not list(tmp_path.iterdir())


def test_a_first_save_that_does_not_read_back_raises(trainer, start, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "checksum", lambda x: -1)
    with pytest.raises(OSError, match="does not match its checksum") as caught:
        fit(trainer, start, [ONE], checkpoint=tmp_path)
    assert weight(caught.value.state) == -1


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
def test_a_url_is_refused(trainer, start, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: fit(trainer, start, [ONE], checkpoint=url),
        lambda: trainer.restore(url, like=start),
        lambda: lj.io.save(url, start.params),
        lambda: lj.io.load(url),
        lambda: lj.callbacks.CSV(url),
    ):
        with pytest.raises(ValueError, match="Mount the bucket"):
            call()
    assert not list(tmp_path.iterdir())


def test_without_locks_it_trains_and_a_second_run_is_still_noticed(
    trainer, start, tmp_path, monkeypatch
):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    second = at_step(1, lambda: fit(trainer, start, [ONE] * 2, checkpoint=tmp_path) and None)
    with pytest.warns(UserWarning, match="no locks"), pytest.raises(RuntimeError, match="another"):
        fit(trainer, start, [ONE] * 2, checkpoint=tmp_path, callbacks=second)
    assert weight(trainer.restore(tmp_path, like=start)) == -2


def test_a_read_error_is_not_called_damage(trainer, start, tmp_path, monkeypatch):
    fit(trainer, start, [ONE], epochs=2, checkpoint=tmp_path, checkpoint_every=1)
    read, failures = Path.read_bytes, [1]

    def flaky(path):
        if failures and failures.pop():
            raise OSError(errno.EIO, "Input/output error")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", flaky)
    assert weight(trainer.restore(tmp_path, like=start)) == -2
    failures += [1] * 9
    with pytest.raises(OSError, match="may well be whole"):
        trainer.restore(tmp_path, like=start)


def test_it_goes_on_from_unfinished_in_the_same_folder(trainer, start, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, start, [ONE] * 5, checkpoint=tmp_path, callbacks=at_step(2, interrupt))
    state, history = fit(trainer, trainer.unfinished[0], [ONE] * 5, checkpoint=tmp_path)
    assert (weight(state), len(history.steps["loss"]), trainer.unfinished) == (-5, 3, None)


@pytest.mark.parametrize("fails_at", [2, 7, None])
def test_a_script_that_calls_fit_twice_on_one_folder_runs_again(trainer, start, tmp_path, fails_at):
    def script(fails_at=None):
        seen = []
        watch = [*at_step(fails_at, interrupt), Every(1, lambda s, _: seen.append(int(s.step)))]
        options = {"checkpoint": tmp_path, "checkpoint_every": 1, "callbacks": watch}
        first, _ = fit(trainer, start, [ONE] * 4, **options)
        other = lj.Trainer(scaled_mean, optax.sgd(0.5))
        second = other.init(first.params, first.key, carry=first)
        return weight(fit(other, second, [ONE] * 6, **options)[0]), seen

    if fails_at is None:
        script()
    else:
        with pytest.raises(KeyboardInterrupt):
            script(fails_at)
    assert script() == (-7, [*range(fails_at or 11, 11)])


def test_a_call_whose_checkpoints_were_pruned_trains_again(trainer, start, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_KEPT_CALLS", 1)

    def script():
        state = start
        for _ in range(5):
            state, _ = fit(trainer, state, [ONE], checkpoint=tmp_path)
        return weight(state)

    script()
    with pytest.warns(UserWarning, match="trains again, without saving"):
        assert script() == weight(trainer.restore(tmp_path, like=start)) == -5


def test_ctrl_c_keeps_the_best_state_also_for_the_call_that_goes_on():
    trainer = lj.Trainer(lambda params, goal: abs(params["w"] - goal), optax.sgd(1.0))
    options = {"validation": [(2.0,)], "patience": 4, "epochs": 9}
    with pytest.raises(KeyboardInterrupt) as caught:
        stop = at_step(4, interrupt)
        fit(trainer, one_weight(trainer, 0.0), [(99.0,)], callbacks=stop, **options)
    state, _ = trainer.unfinished
    assert (weight(state), weight(trainer.unfinished.best), weight(caught.value.best)) == (4, 2, 2)
    assert weight(fit(trainer, state, [(99.0,)], **options)[0]) == 2


def test_a_retry_that_fails_at_once_leaves_unfinished_as_it_was(trainer, start):
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, start, [ONE] * 5, callbacks=at_step(3, interrupt))
    kept = trainer.unfinished
    for batches in ([(np.full(1, np.nan),)], [np.ones(1)], []):
        with pytest.raises((lj.NonFiniteError, TypeError, ValueError)):
            fit(trainer, start, batches)
        assert trainer.unfinished is kept
    assert_identical(kept[0].params["w"].value, np.float32(-3))


@pytest.mark.parametrize("call", [1, 2, 4])
def test_ctrl_c_loses_no_batch_of_a_generator(trainer, start, call, monkeypatch, ctrl_c_raises):
    calls = itertools.count(1)

    def interrupted(run):
        if next(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return run()

    around_each_call(monkeypatch, interrupted)
    stream = (ONE for _ in range(9000))
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, start, stream)
    state, _ = trainer.unfinished
    assert weight(state) == sum(1 for _ in stream) - 9000
