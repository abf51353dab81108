"""Each call sees the code as it is now, and a loss that cannot train says so."""

import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.train import health, programs
from tests.train.problems import KEY, fit, one_weight, scaled_mean

SGD = optax.sgd(1.0)


def test_a_changed_global_is_seen_and_only_that_compiles(compilations):
    settings, table = {"scale": 1.0, "rate": 1.0}, np.ones(3, np.float32)

    def f(params, x):
        return params["w"] * x * settings["scale"] * table.sum() / 3 * table[:1]

    trainer = lj.Trainer(lambda p, x: f(p, x).mean(), optax.sgd(lambda _: settings["rate"]))
    state, one = one_weight(trainer), np.ones(1)

    def results():
        return [
            1 - fit(trainer, state, [(one,)])[0].params["w"].item(),
            trainer.evaluate(state.params, [(one,)])["loss"],
            lj.predict(f, state.params, one).item(),
            trainer.step(state, one)[1].item(),
        ]

    assert results() == [1] * 4
    settings["scale"] = 2.0
    assert results() == [2] * 4
    compilations.clear()
    settings["scale"] = 1.0
    assert (results(), compilations) == ([1] * 4, [])
    table[:] = 3
    assert results() == [9] * 4
    settings["rate"] = 2.0
    assert results() == [18, 9, 9, 9]


def test_a_reloaded_module_and_a_changed_derivative_rule_are_seen():
    class Model(lj.Module):
        def __call__(self, params, x):
            return lj.Variable(x)

    model, params = Model(), lj.Registry({})
    assert lj.predict(model, params, np.ones(1)) == 1
    Model.__call__ = lambda self, params, x: lj.Variable(2 * x)
    assert lj.predict(model, params, np.ones(1)) == 2

    settings = {}
    reverse = jax.custom_vjp(lambda x: jnp.sign(x) * (x > 0))
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-settings["strength"] * g,))
    for loss in (
        lambda p: reverse(p["w"].value),
        lambda p: lj.zip_backward(p["w"], lambda g: -settings["strength"] * g),
    ):
        trainer = lj.Trainer(loss, SGD)
        for strength in (1.0, 5.0):
            settings["strength"] = strength
            assert fit(trainer, one_weight(trainer), [()])[0].params["w"].item() == 1 + strength


def test_a_callback_in_the_loss_compiles_again_only_if_it_changed(compilations):
    def loss(params):
        offset, like = settings["offset"], jax.ShapeDtypeStruct((), np.float32)
        return params["w"] + jax.pure_callback(lambda: np.float32(offset), like)

    trainer, params = lj.Trainer(loss, SGD), lj.Registry({"w": 0.0})
    for offset, compiles in ((1.0, True), (1.0, False), (2.0, True)):
        settings = {"offset": offset}
        compilations.clear()
        assert (trainer.evaluate(params, [()])["loss"], bool(compilations)) == (offset, compiles)


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        np.random.rand,
        lambda: np.random.rand(3).sum(),
        GENERATOR.random,
        lambda: 1 + (random.random() < 0.5),
    ],
)
def test_a_draw_that_would_be_frozen_raises(draw):
    random.seed(0)
    trainer = lj.Trainer(lambda p: p["w"] * draw(), SGD)
    with pytest.raises(ValueError, match=r"params.next_key\(\)"):
        fit(trainer, one_weight(trainer), [()])


def test_a_draw_that_is_always_the_same_and_a_random_loader_keep_running():
    def loss(params, x):
        np.random.rand()
        return (params["w"] * x * np.random.default_rng(0).random(2)).mean()

    trainer = lj.Trainer(loss, SGD)
    assert fit(trainer, one_weight(trainer), ((np.random.rand(2),) for _ in range(9)))[0].step == 9


OUTER = lj.Registry({"w": 1.0})


@pytest.mark.parametrize(
    "loss", [lambda p: OUTER["w"] * 2, lambda p: p["w"].detached(), lambda p: (p["w"] > 0) * 1.0]
)
def test_a_loss_with_no_gradient_raises(loss):
    trainer = lj.Trainer(loss, SGD)
    for call in (lambda s: fit(trainer, s, [()]), trainer.step):
        with pytest.raises(ValueError, match="no gradient.*outer `params`"):
            call(one_weight(trainer))
    assert trainer.evaluate(OUTER, [()])["loss"] >= 1


def test_unused_entries_are_reported_once_unless_another_kind_of_batch_uses_them():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    trainer = lj.Trainer(lambda p, x: model[len(x) - 1](p, x).mean(), SGD)
    start, batches = trainer.init(model.init(KEY), KEY), [(np.ones((n, 1)),) for n in (1, 2)]
    fit(trainer, start, batches)
    with pytest.warns(UserWarning, match="no gradient reaches 1.weight") as caught:
        for _ in range(2):
            fit(trainer, start, batches[:1], epochs=2)
    assert len(caught) == 1


@pytest.mark.parametrize("on_host", [True, False])
def test_an_epoch_that_moves_no_weight_is_reported_once_but_not_a_warm_up(on_host, monkeypatch):
    if not on_host:
        monkeypatch.setattr(health, "_is_in_host_memory", lambda x: False)
    batches = [(np.ones(1),)] * 2
    trainer = lj.Trainer(scaled_mean, optax.sgd(optax.linear_schedule(1.0, 0.0, 4)))
    with pytest.warns(UserWarning, match="no weight moved from step 4 to 6") as caught:
        fit(trainer, one_weight(trainer), batches, epochs=5)
    assert len(caught) == 1
    trainer = lj.Trainer(scaled_mean, optax.sgd(optax.linear_schedule(0.0, 1.0, 4)))
    assert fit(trainer, one_weight(trainer), batches[:1], epochs=3)[0].params["w"].item() == 0.25
    trainer = lj.Trainer(lambda p: p["w"][1], SGD)
    assert fit(trainer, one_weight(trainer, np.ones(99_999)), [()] * 2, epochs=2)[0].step == 4


def test_many_shapes_are_reported_early_and_their_programs_are_bounded(monkeypatch):
    monkeypatch.setattr(programs, "_MANY_SHAPES", 3)
    monkeypatch.setattr(programs, "_MOST_PROGRAMS", 4)
    trainer = lj.Trainer(scaled_mean, SGD)
    with warnings.catch_warnings(record=True, action="always") as caught:
        state, _ = fit(trainer, one_weight(trainer), [(np.ones(1 + n % 6),) for n in range(8)])
    assert ["lj.data.Buckets" in str(warning.message) for warning in caught] == [True]
    assert (state.params["w"].item(), len(trainer._memory.programs._kept)) == (pytest.approx(-7), 4)


@pytest.mark.parametrize("reader", ["loss", "optimizer"])
@pytest.mark.parametrize("has_time", [True, False])
def test_a_callback_that_changes_what_the_steps_read_raises(reader, has_time, monkeypatch):
    monkeypatch.setattr(health, "_TRACING_SECONDS", 1e9 if has_time else -1e9)
    beta = {"loss": 1.0, "optimizer": 1.0}
    trainer = lj.Trainer(lambda p: p["w"] * beta["loss"], optax.sgd(lambda _: beta["optimizer"]))

    def on_epoch(state, _):
        beta[reader] += state.epoch == 2

    with pytest.raises(ValueError, match="callback changed.*params.step") as caught:
        fit(trainer, one_weight(trainer), [()], epochs=4, on_epoch=on_epoch)
    assert caught.value.state.step == (2 if has_time else 4)


def test_a_callback_may_change_the_loss_before_the_first_step_and_after_the_last():
    settings = {"beta": 1.0}

    class Changes(lj.callbacks.Callback):
        def on_start(self, run):
            settings["beta"] = 2.0

        def on_epoch(self, run):
            settings["beta"] += run.step == 3

    trainer = lj.Trainer(lambda p: p["w"] * settings["beta"], SGD)
    for callbacks, beta in (([], 1), ([Changes()], 2), ([], 3)):
        state, _ = fit(trainer, one_weight(trainer, 0.0), [()], epochs=3, callbacks=callbacks)
        assert state.params["w"].item() == -3 * beta
