"""A folder knows its run by the program, the settings and the data, not by how a step rounds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.data import Batches, Buckets
from lampjax.train.checkpoint import identity
from tests.train import stored_run
from tests.train.problems import (
    KEY,
    MODEL,
    assert_close,
    assert_identical,
    classes,
    fit,
    one_weight,
    scaled_mean,
)

HERE = Path(__file__).parent


class Loader:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def buckets(x, y):
    return Buckets(([*x], y), size=8, pad=(0, None))


FORMS = {
    "Batches": lambda x, y: Batches((x, y), size=8),
    "Buckets": buckets,
    "list": lambda x, y: list(Batches((x, y), size=8)),
    "loader": lambda x, y: Loader(list(Batches((x, y), size=8))),
}


def call(
    folder,
    epochs=2,
    rate=1e-3,
    decay=0.01,
    dropout=0.1,
    label=0,
    held_out=0,
    form="Batches",
    **more,
):
    model, (x, y), (x2, y2) = nn.MLP([4, 4, 3], dropout=dropout), classes(), classes(16, 1)
    y[-1], y2[-1] = label, held_out
    trainer = lj.Trainer(
        lambda params, x, y, *_: lj.softmax_cross_entropy(model(params, x), y),
        optax.adamw(optax.linear_schedule(0, rate, 50), weight_decay=decay),
        **{"accumulate": 2} | more,
    )
    start = trainer.init(model.init(KEY), KEY)
    options = {"epochs": epochs, "validation": FORMS[form](x2, y2), "checkpoint": folder}
    return fit(trainer, start, FORMS[form](x, y), **options)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    call(folder := tmp_path_factory.mktemp("begun"))
    return folder


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rate": 0.1}, "optimizer .*had 0.001 where this one has 0.1"),
        ({"decay": 0.02}, "optimizer .*had 0.01 where this one has 0.02"),
        ({"dropout": 0.2}, "its loss .*dropout"),
        ({"accumulate": 3}, "accumulate was 2, and this one's is 3"),
    ],
)
def test_other_settings_are_refused_by_name(begun, change, words):
    with pytest.raises(ValueError, match=f"another run: .*{words}.*trainer.restore"):
        call(begun, **change)


@pytest.mark.parametrize("form", FORMS)
def test_one_other_label_is_refused_and_more_epochs_extend_the_run(tmp_path, form):
    call(tmp_path, form=form)
    for change, words in (({"label": 1}, "batches held other"), ({"held_out": 1}, "validation")):
        with pytest.raises(ValueError, match=f"another run: its {words}"):
            call(tmp_path, form=form, **change)
    assert_identical(call(tmp_path, 3, form=form)[0], call(None, 3, form=form)[0])


@pytest.mark.parametrize("other", [{"jax": "9.9"}, {"lampjax": "9.9"}, {"platform": "tpu"}])
def test_elsewhere_it_compares_what_it_can_and_says_so(begun, tmp_path, monkeypatch, other):
    folder, environment = shutil.copytree(begun, tmp_path / "run"), identity.environment()
    monkeypatch.setattr(identity, "environment", lambda: environment | other)
    for change in ({"rate": 0.1}, {"label": 1}):
        with pytest.raises(ValueError, match="another run"):
            call(folder, **change)
    with pytest.warns(UserWarning, match="could not be compared"):
        assert call(folder, 3)[1].epochs == 3


def convolve(folder, epochs):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm(16), lj.relu, lambda x: x.mean((1, 2)), nn.Linear(16, 3)
    )
    x = np.random.default_rng(0).normal(size=(64, 16, 16, 3))
    trainer = lj.Trainer(lambda p, x, y: lj.softmax_cross_entropy(model(p, x), y), optax.adam(0.01))
    start = trainer.init(model.init(KEY), KEY)
    return fit(trainer, start, [(x, np.arange(64) % 3)], epochs=epochs, checkpoint=folder)[1]


@pytest.mark.cpu
@pytest.mark.long
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_a_run_that_began_on_one_core_with_other_instructions_resumes(tmp_path):
    code = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import conftest, sys;"
        "from tests.train.test_identity import convolve; convolve(sys.argv[1], 2)"
    )
    other = {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    command = [sys.executable, "-c", code, tmp_path]
    subprocess.run(command, cwd=HERE.parents[1], env=os.environ | other, check=True, timeout=300)
    assert convolve(tmp_path, 4)["loss"] == pytest.approx(convolve(None, 4)["loss"], rel=1e-3)


def test_starting_weights_may_differ_by_rounding_and_no_more(tmp_path):
    trainer = lj.Trainer(lambda params: (params["w"] ** 2).sum(), optax.sgd(0.1))
    w = np.random.default_rng(0).normal(size=1000).astype(np.float32)

    def run(w, epochs):
        start = trainer.init(lj.Registry({"w": w}), KEY)
        return fit(trainer, start, [()], epochs=epochs, checkpoint=tmp_path)[1]

    first = run(w, 1)
    assert run(np.nextafter(w, np.float32(9)), 2)["loss"][0] == first["loss"][0]
    for other in (w * 1.01, w[::-1]):
        with pytest.raises(ValueError, match="another run"):
            run(other, 3)


@pytest.mark.filterwarnings("ignore:the checkpoint (is of format 1|was written with)")
@pytest.mark.parametrize(
    ("version", "bias"),
    [(1, [0.33502766, -0.24678442]), *((n, [0.32732537, -0.19571933]) for n in (2, 3))],
)
def test_a_stored_unfinished_run_restores_whole_and_goes_on(tmp_path, version, bias):
    """The bias is what each release had after 13 steps. They differ in how they unfreeze."""
    folder = shutil.copytree(HERE / f"format_{version}_unfinished", tmp_path / "run")
    trainer, start = stored_run.start()
    saved = trainer.restore(folder, like=start)
    assert (saved.step, saved.position, saved.pending.batches) == (18, (3, 5), 1)
    np.testing.assert_allclose(saved.params["b"], bias, rtol=1e-6)
    assert jax.tree.leaves(saved.late) == [3]
    state, history = stored_run.train(trainer, start, folder)
    expected, rest = fit(trainer, saved, stored_run.BATCHES, steps=7)
    assert_identical(state, expected)
    assert history.at("val_loss") == [10, 15, 20, 25]
    assert_close(history["loss"], history.steps["loss"].reshape(4, 5).mean(1).tolist())
    assert_identical(history.steps["loss"][13:], rest.steps["loss"])


@pytest.mark.filterwarnings("ignore:the checkpoint was written with")
@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_run_refuses_other_data(tmp_path, version, monkeypatch):
    folder = shutil.copytree(HERE / f"format_{version}_unfinished", tmp_path / "run")
    (trainer, start), x = stored_run.start(), stored_run.X
    monkeypatch.setattr(stored_run, "BATCHES", Batches((x, x[:, :2] * 3), size=4, shuffle=True))
    with pytest.raises(ValueError, match="another run: its batches held other data"):
        stored_run.train(trainer, start, folder)


METRICS = {
    "none": lambda logits, y: {},
    "scalar": lambda logits, y: {"m": jax.nn.softmax(logits.value * 3.5).max()},
    "metric": lambda logits, y: {"m": lj.metrics.accuracy(logits, y), "weight": len(y)},
    "other sums": lambda logits, y: {"m": lj.metrics.f1(logits, y, "macro")},
}


@pytest.mark.parametrize("wrap", [lambda f: f, lj.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    ("before", "after"), [("none", "scalar"), ("scalar", "none"), ("metric", "other sums")]
)
def test_a_run_resumes_with_other_metrics(tmp_path, wrap, before, after):
    def run(metrics, folder, fails_at=None):
        def loss(params, x, y):
            logits = MODEL(params, x)
            return lj.softmax_cross_entropy(logits, y), METRICS[metrics](logits, y)

        trainer, data = lj.Trainer(wrap(loss), optax.adam(0.1)), Batches(classes(), size=8)
        options = {"epochs": 3, "validation": data, "checkpoint": folder}
        fails = [lj.callbacks.Every(fails_at, lambda *_: 1 / 0)] if fails_at else []
        return fit(trainer, trainer.init(MODEL.init(KEY), KEY), data, callbacks=fails, **options)

    with pytest.raises(ZeroDivisionError):
        run(before, tmp_path, fails_at=7)
    (state, history), (expected, whole) = run(after, tmp_path), run(after, None)
    assert_close(state, expected)
    assert_close(history["val_loss"], whole["val_loss"])
    if after != "none":
        assert history.at("m")[-2:] == [10, 15]
        assert_close(
            [history["m"][-1], *history["val_m"][-2:]], [whole["m"][-1], *whole["val_m"][1:]]
        )
    if "scalar" in (before, after):
        assert np.isnan(history.steps["m"]).tolist() == [
            (i < 7) == (before == "none") for i in range(15)
        ]


def test_only_a_sample_of_a_large_data_set_is_read(tmp_path):
    """These windows over 4 MB would come to 400 GB."""
    trainer = lj.Trainer(scaled_mean, optax.sgd(0.1))

    def run(scale, steps):
        series = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (10**6,))
        series[:] = scale * np.cos(np.arange(10**6))
        windows = Batches(np.lib.stride_tricks.sliding_window_view(series, 10**5), size=2)
        return fit(trainer, one_weight(trainer), windows, steps=steps, checkpoint=tmp_path / "run")

    run(1, 2)
    with pytest.raises(ValueError, match="held other data"):
        run(2, 3)
    assert run(1, 3)[0].step == 3


def test_a_stored_run_that_began_with_a_random_padding_row_goes_on(tmp_path):
    folder = shutil.copytree(HERE / "format_2_table", tmp_path / "run")
    with pytest.warns(UserWarning, match="written with lampjax 0.3.0"):
        state, history = stored_run.train_a_table(folder, 3)
    assert state.params["weight"][0].value.all()
    assert_close(history["loss"], stored_run.train_a_table(None, 3)[1]["loss"])
