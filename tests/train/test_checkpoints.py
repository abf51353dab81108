import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax.train.checkpoint import store
from tests.train.problems import KEY, assert_identical, classes, fit, one_weight, scaled_mean
from tests.train.worker import problem, train

of_format_1 = pytest.mark.filterwarnings("ignore:the checkpoint is of format 1")


class Crash(Exception):
    pass


def crash_at(epoch):
    def on_epoch(state, history):
        if state.epoch == epoch:
            raise Crash

    return on_epoch


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved(folder):
    return sorted(folder.glob("checkpoint-*"))


@pytest.fixture(scope="module")
def run():
    return problem(accumulate=2)[1:]


@pytest.fixture(scope="module")
def unbroken(run):
    return train(*run)


@pytest.fixture(scope="module")
def crashed_once(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashed")
    with pytest.raises(Crash):
        train(*run, folder, checkpoint_every=3, on_epoch=crash_at(4))
    return folder


@pytest.fixture
def crashed(crashed_once, tmp_path):
    return shutil.copytree(crashed_once, tmp_path / "données")


def test_the_same_call_goes_on_from_a_failed_callback(run, unbroken, crashed):
    trainer, start = run
    (crashed / "notes.txt").write_text("mine")
    (crashed / "checkpoint-00000000").mkdir()
    assert trainer.restore(crashed, like=start).step == 20
    epochs = []
    state, history = train(*run, crashed, on_epoch=lambda state, _: epochs.append(state.epoch))
    assert epochs == [4, 5, 6]
    assert_identical(state, unbroken[0])
    assert (history, history.steps) == (unbroken[1], unbroken[1].steps)
    assert_identical(trainer.restore(crashed, like=start), state)
    assert (crashed / "notes.txt").exists() and len(saved(crashed)) == 1 + 3
    before = contents(crashed)
    assert_identical(train(*run, crashed)[0], state)
    assert contents(crashed) == before


def test_the_state_that_a_folder_ends_with_trains_further(run, tmp_path):
    trainer, start = run
    options = {"validation": None, "patience": None}
    first, _ = train(trainer, start, tmp_path, epochs=1, **options)
    second, history = train(trainer, first, tmp_path, epochs=2, **options)
    assert len(history["loss"]) == 2
    assert_identical(second, train(trainer, start, epochs=3, **options)[0])
    with pytest.raises(ValueError, match="gone further"):
        train(trainer, first, tmp_path, epochs=1, **options)


def test_a_stream_is_wound_forward_and_ctrl_c_saves(tmp_path):
    def stream(stop=None):
        for i in range(9):
            if i == stop:
                raise KeyboardInterrupt
            yield (np.full(1, 2.0**i),)

    trainer = lj.Trainer(scaled_mean, optax.sgd(1.0))
    start = one_weight(trainer, 0.0)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(trainer, start, stream(stop=7), checkpoint=tmp_path, checkpoint_every=2)
    assert_identical(trainer.restore(tmp_path, like=start), caught.value.state)
    state, _ = fit(trainer, start, stream(), checkpoint=tmp_path)
    assert (state.params["w"].item(), state.step, state.epoch) == (-511, 9, 1)


@pytest.mark.parametrize("again_from", ["the start", "the error's state"])
def test_the_work_before_a_bad_step_is_saved_and_goes_on_with_mended_data(tmp_path, again_from):
    trainer = lj.Trainer(scaled_mean, optax.sgd(1.0))
    start = one_weight(trainer, 0.0)
    batches = [(np.full(1, 2.0**i),) for i in range(9)]
    with pytest.raises(lj.NonFiniteError, match="step 7") as caught:
        fit(trainer, start, [*batches[:7], (np.full(1, np.nan),), batches[8]], checkpoint=tmp_path)
    assert_identical(trainer.restore(tmp_path, like=start), caught.value.state)
    state = start if again_from == "the start" else caught.value.state
    state, _ = fit(trainer, state, batches, checkpoint=tmp_path)
    assert (state.params["w"].item(), state.step, state.epoch) == (-511, 9, 1)


@pytest.mark.parametrize(
    "change",
    [{"w": 2.0}, {"rate": 0.2}, {"x": 3.0}, {"batches": 3}, {"loss": lambda p, x: -p["w"]}],
)
def test_a_folder_from_another_run_is_refused_and_untouched(tmp_path, change):
    def call(w=1.0, rate=0.1, x=1.0, batches=2, loss=scaled_mean):
        trainer = lj.Trainer(loss, optax.sgd(rate))
        fit(trainer, one_weight(trainer, w), [(np.full(1, x),)] * batches, checkpoint=tmp_path)

    call()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="another run"):
        call(**change)
    assert contents(tmp_path) == before


def test_an_optimizer_with_a_key_of_its_own_resumes(tmp_path):
    trainer = lj.Trainer(scaled_mean, optax.noisy_sgd(0.1, key=0))
    start, batches = one_weight(trainer), [(np.ones(1),)]
    fit(trainer, start, batches, epochs=2, checkpoint=tmp_path)
    resumed, _ = fit(trainer, start, batches, epochs=4, checkpoint=tmp_path)
    assert_identical(resumed, fit(trainer, start, batches, epochs=4)[0])


def test_two_runs_cannot_share_a_folder(run, tmp_path):
    with pytest.raises(RuntimeError, match="another run is using"):
        train(*run, tmp_path, on_epoch=lambda *_: train(*run, tmp_path))


def test_random_damage_falls_back_or_does_not_matter(run, unbroken, crashed):
    trainer, start = run
    rng = np.random.default_rng(0)
    whole = trainer.restore(crashed, like=start)
    noticed = 0
    for path, original in contents(saved(crashed)[-1]).items():
        flipped = bytearray(original)
        flipped[rng.integers(len(flipped))] ^= 1 << rng.integers(8)
        path.write_bytes(flipped if rng.random() < 0.7 else original[: len(original) // 2])
        try:
            assert_identical(trainer.restore(crashed, like=start), whole)
        except UserWarning as warning:
            noticed += "is damaged" in str(warning)
        path.write_bytes(original)
    assert noticed >= 3
    shutil.rmtree(saved(crashed)[-1] / "d")
    with pytest.warns(UserWarning, match="is damaged.*Using checkpoint-"):
        assert_identical(train(*run, crashed)[0], unbroken[0])


def test_a_folder_with_no_whole_checkpoint_is_not_started_over(run, crashed):
    for path in saved(crashed):
        (path / "_CHECKPOINT_METADATA").write_text("{}")
    with pytest.raises(ValueError, match="no whole checkpoint"):
        train(*run, crashed)


def test_a_failed_write_loses_nothing(run, crashed):
    resource = pytest.importorskip("resource")
    before, limits = contents(crashed), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="could not be written.*disk full") as caught:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (600, limits[1]))
            train(*run, crashed, checkpoint_every=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(crashed) == before
    assert caught.value.state.step == 22


def test_restore_lists_every_difference(run, crashed, tmp_path):
    trainer, start = run
    like = trainer.init(start.params.freeze("3.bias"), KEY)
    with pytest.raises(ValueError, match=r"(?s)frozen/3.bias: saved nothing.*weights/3.bias"):
        trainer.restore(crashed, like=like)
    with pytest.raises(FileNotFoundError):
        trainer.restore(tmp_path, like=start)


def test_a_newer_format_is_refused(run, crashed):
    path = saved(crashed)[-1] / "_CHECKPOINT_METADATA"
    body = json.loads(path.read_text())["custom_metadata"]["body"]
    digest = store._sha256(4, body)
    manifest = {"lampjax_format": 4, "sha256": digest, "body": body}
    path.write_text(json.dumps({"custom_metadata": manifest}))
    with pytest.raises(ValueError, match="format version 4"):
        run[0].restore(crashed, like=run[1])


@of_format_1
def test_a_stored_checkpoint_of_format_1_opens_and_resumes(tmp_path):
    """It holds two epochs of this same call."""
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    trainer = lj.Trainer(scaled_mean, optax.sgd(0.5, momentum=0.5))
    start = one_weight(trainer)
    assert trainer.restore(folder, like=start).params["w"].item() == -0.25
    state, history = fit(trainer, start, [(np.ones(2),)], epochs=3, checkpoint=folder)
    assert (history["loss"], state.params["w"].item()) == ([1, 0.5, -0.25], -1.125)


def batch_norm_run(folder, epochs):
    model = lj.nn.Sequential(lj.nn.Linear(4, 3), lj.nn.BatchNorm(3))
    values = {"0.weight": np.cos(np.arange(12.0)).reshape(4, 3), "0.bias": [0.3, -0.7, 0.1]}
    trainer = lj.Trainer(lambda p, x, y: lj.softmax_cross_entropy(model(p, x), y), optax.adam(0.01))
    start = trainer.init(model.init(KEY).set(values), KEY)
    return fit(trainer, start, [classes()], epochs=epochs, checkpoint=folder)[1]


@of_format_1
def test_a_run_that_a_release_with_other_rounding_began_resumes(tmp_path):
    """Release 0.1.0 stored one epoch. The first bias has a gradient of rounding errors alone."""
    folder = shutil.copytree(Path(__file__).with_name("format_1_batch_norm"), tmp_path / "run")
    assert batch_norm_run(folder, 3)["loss"] == pytest.approx(batch_norm_run(None, 3)["loss"])


def attention_run(folder, epochs):
    layer, x = (
        lj.nn.MultiHeadAttention(4, 1, dropout=0.1, bias=False),
        classes(32)[0].reshape(4, 8, 4),
    )
    trainer = lj.Trainer(lambda p, x: lj.mse_loss(layer(p, x), x), optax.adam(0.01))
    params = layer.init(KEY)
    params = params.set(dict(zip(params, classes(16, 1)[0].reshape(4, 4, 4) / 2, strict=True)))
    return fit(trainer, trainer.init(params, KEY), [(x,)], epochs=epochs, checkpoint=folder)


@of_format_1
def test_a_run_that_a_release_with_other_attention_dropout_began_resumes(tmp_path):
    """Release 0.2.0 stored one epoch."""
    folder = shutil.copytree(Path(__file__).with_name("format_1_attention"), tmp_path / "run")
    state, history = attention_run(folder, 3)
    assert state.step == 3
    assert history["loss"][0] == pytest.approx(1.0086186)
