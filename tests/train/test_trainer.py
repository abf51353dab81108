import collections
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.data import Batches
from tests.train.problems import (
    KEY,
    MODEL,
    assert_close,
    assert_identical,
    classes,
    classifier_loss,
    fit,
    one_weight,
    scaled_mean,
)

UNEVEN = [(np.zeros(4),), (np.array([10.0]),)]


@pytest.fixture(scope="module")
def trainer():
    return lj.Trainer(classifier_loss, optax.adamw(0.02), ema=0.9)


@pytest.fixture(scope="module")
def state(trainer):
    return trainer.init(MODEL.init(KEY), KEY)


def test_fit_equals_repeated_step(trainer, state):
    batches = Batches(classes(), size=16, shuffle=True)
    fitted, history = fit(trainer, state, batches, epochs=2)
    stepped, losses = state, []
    for batch in [*batches.epoch(0), *batches.epoch(1)]:
        stepped, value = trainer.step(stepped, *batch)
        losses.append(value.item())
    assert_close(fitted, stepped.replace(epoch=2), 1e-4)
    np.testing.assert_allclose(history.steps["loss"], losses, rtol=1e-5)
    means = np.average(np.reshape(losses, (2, 3)), axis=1, weights=[16, 16, 8])
    np.testing.assert_allclose(history["loss"], means, rtol=1e-5)
    assert (fitted.step, list(history)) == (6, ["loss", "accuracy"])


def test_the_result_is_the_same_however_the_steps_are_split_or_fed(trainer, state):
    batches = Batches(classes(), size=16, shuffle=True)
    whole, _ = fit(trainer, state, batches, epochs=3)
    part, history = fit(trainer, state, batches, steps=4)
    assert (part.epoch, len(history["loss"]), len(history.steps["loss"])) == (1, 2, 4)
    assert_identical(fit(trainer, part, batches, steps=5)[0], whole)
    assert_identical(fit(trainer, part, batches, epochs=2)[0], whole)
    stream = (list(map(jnp.asarray, batch)) for epoch in range(3) for batch in batches.epoch(epoch))
    assert_identical(fit(trainer, state, stream)[0].params, whole.params)


def test_a_second_fit_compiles_nothing(trainer, state, compilations):
    def run(state, rows):
        data = Batches(classes(rows), size=16, shuffle=True)
        return fit(trainer, state, data, epochs=2, validation=[classes(16)], patience=5)[0]

    trained = run(state, 40)
    compilations.clear()
    run(trained, 200)
    assert compilations == []


def test_only_a_donating_step_invalidates_its_state(trainer, state):
    params = MODEL.init(KEY)
    first = trainer.init(params, KEY)
    second, _ = trainer.step(first, *classes(16))
    third, _ = trainer.step(second, *classes(16), donate=True)
    assert second.params["0.weight"].value.is_deleted()
    assert_identical(first, state)
    assert params == state.params != third.params


def test_a_step_matches_optax_by_hand():
    model, optimizer = nn.Linear(4, 3), optax.adamw(0.1, weight_decay=0.1)

    def loss(params, x, y):
        return lj.softmax_cross_entropy(model(params, x), y)

    params = model.init(KEY).freeze("bias")
    trainer = lj.Trainer(loss, optimizer)
    state, _ = trainer.step(trainer.init(params, KEY), *classes())
    _, grads = lj.backprop(lj.jit(loss), params, *classes())
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(grads), params.trainable)
    assert_close(state.params, params.apply_updates(updates))
    assert_identical(state.params["bias"], params["bias"])
    assert "bias" not in state.opt_state[0].mu


def test_a_tied_weight_gets_one_update():
    layer = nn.Linear(1, 1, bias=False)
    model = nn.Sequential(layer, layer)
    trainer = lj.Trainer(lambda p: model(p, np.ones(1)), optax.sgd(0.1))
    state, _ = trainer.step(trainer.init(model.init(KEY).set({"0.weight": [[1.0]]}), KEY))
    assert {name: x.item() for name, x in state.params.items()} == {"0.weight": pytest.approx(0.8)}


def test_each_step_has_a_new_dropout_mask():
    drop = nn.Dropout(0.5)
    trainer = lj.Trainer(lambda p, x: drop(p, p["w"] * x).sum(), optax.sgd(0.0))
    x = 2.0 ** np.arange(20)
    state, first = trainer.step(one_weight(trainer), x)
    assert trainer.step(state, x)[1].item() != first.item()


def test_means_are_weighted_by_examples_or_by_the_given_weight():
    trainer = lj.Trainer(scaled_mean, optax.sgd(0.1))
    params = lj.Registry({"w": 1.0})
    assert trainer.evaluate(params, UNEVEN) == {"loss": 2}

    def per_token(p, x):
        count = (x > 0).sum()
        return (p["w"] * x).sum() / lj.maximum(count, 1), {"weight": count, "m": x.sum() / count}

    batches = [(np.array(x),) for x in ([1.0, 1.0], [4.0, 0.0], [0.0, 0.0])]
    assert lj.Trainer(per_token, optax.sgd(0.1)).evaluate(params, batches) == {"loss": 2, "m": 2}


def test_accumulation_equals_one_large_batch():
    trainer = lj.Trainer(scaled_mean, optax.sgd(0.1), accumulate=2)
    state = one_weight(trainer)
    assert fit(trainer, state, UNEVEN)[0].params["w"].item() == pytest.approx(0.8)
    half, _ = trainer.step(state, *UNEVEN[0])
    assert half.params["w"].item() == 1
    assert trainer.step(half, *UNEVEN[1])[0].params["w"].item() == pytest.approx(0.8)
    # The batch left over at the end of an epoch makes an update of its own.
    leftover, _ = fit(trainer, state, [*UNEVEN, (np.ones(1),)])
    assert leftover.params["w"].item() == pytest.approx(0.7)


def test_the_moving_average_and_the_step_number():
    trainer = lj.Trainer(lambda p: p["w"] * p.step, optax.sgd(1.0), ema=0.5)
    state, _ = fit(trainer, one_weight(trainer, 0.0), [()], steps=3)
    assert state.params["w"].item() == -3
    assert state.ema["w"].item() == 0.5 * (0.5 * -1) + 0.5 * -3


def test_early_stopping_returns_the_best_epoch():
    trainer = lj.Trainer(lambda p, goal: abs(p["w"] - goal).mean(), optax.sgd(1.0))
    seen = []
    state, history = fit(
        trainer,
        one_weight(trainer, 0.0),
        [(np.full(1, 99.0),)],
        epochs=20,
        validation=[(np.full(1, 3.0),)],
        patience=2,
        on_epoch=lambda state, history: seen.append(state),
    )
    assert history["val_loss"] == [2, 1, 0, 1, 2]
    assert (state.params["w"].item(), state.epoch) == (3, 3)
    assert [each.params["w"].item() for each in seen] == [1, 2, 3, 4, 5]
    options = {"epochs": 20, "patience": 1, "monitor": "loss", "mode": "max"}
    assert fit(trainer, state, [(np.full(1, 99.0),)], **options)[1]["loss"] == [96, 95]


def test_carry_keeps_the_optimizer_and_starts_new_entries_at_a_normal_size():
    trainer = lj.Trainer(lambda p: p["old"] + p["new"], optax.adam(0.01))
    params = lj.Registry({"old": 0.0, "new": 0.0})
    before, _ = fit(trainer, trainer.init(params.freeze("new"), KEY), [()] * 3000)
    state = trainer.init(before.params.unfreeze("new"), KEY, carry=before)
    assert (state.step, state.epoch) == (3000, 1)
    assert_identical(state.opt_state[0].nu["old"], before.opt_state[0].nu["old"])
    for steps in (1, 20):
        after, _ = fit(trainer, state, [()] * steps)
        assert after.params["new"].item() == pytest.approx(-0.01 * steps, rel=1e-3)
    with pytest.raises(ValueError, match="another optimizer"):
        lj.Trainer(lambda p: p["old"], optax.sgd(0.1)).init(params, KEY, carry=before)


def test_an_optimizer_gets_the_value_of_the_loss():
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1)
    trainer = lj.Trainer(lambda p: p["w"] - p["w"].detached(), optax.chain(optax.sgd(1), plateau))
    assert fit(trainer, one_weight(trainer, 0.0), [()], steps=3)[0].params["w"].item() == -1.75


def test_predict_keeps_the_order_and_the_structure(state):
    x, y = classes(21)
    out = lj.predict(lambda p, x, y: {"z": MODEL(p, x), "y": y}, state.params, (x, y), batch_size=8)
    np.testing.assert_allclose(out["z"], jax.jit(MODEL)(state.params, x), rtol=1e-5, atol=1e-6)
    assert type(out["y"]) is np.ndarray and out["y"].tolist() == y.tolist()
    with pytest.raises(lj.ShapeError, match="each example"):
        lj.predict(lambda p, x: x.sum(), state.params, x)
    with pytest.raises(IndexError, match="out of range"):
        lj.predict(lambda p, y: lj.one_hot(y, 2), state.params, y)


def test_progress_in_a_log_is_plain_lines(capsys):
    trainer = lj.Trainer(scaled_mean, optax.sgd(0.1))
    _, history = trainer.fit(one_weight(trainer), UNEVEN[1:], epochs=50)
    text = capsys.readouterr().err
    assert "\r" not in text and "\x1b" not in text
    assert "50/50" in text.splitlines()[-1] and "loss=-480" in text
    assert repr(history) == "History(50 epochs, 50 steps, loss=-480)"
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        history["los"]


def test_progress_in_a_terminal_is_one_bar_redrawn(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    trainer = lj.Trainer(scaled_mean, optax.sgd(0.1))
    trainer.fit(one_weight(trainer), UNEVEN[1:], epochs=5)
    text = terminal.getvalue()
    assert text.count("\n") == 1 and "epoch 5/5: 100%" in text.split("\r")[-1]


def test_history_plots_itself():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    history = lj.History()
    for loss in (2.0, 1.0):
        history.add_epoch({"loss": loss, "val_loss": loss + 1})
    figure = history.plot()
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[2, 1], [3, 2]]
    pyplot.close(figure)


def test_predict_takes_what_fit_takes_and_any_mapping():
    x, none = np.arange(10.0), lj.Registry({})
    shuffled = lj.data.Batches((x, 2 * x), size=4, shuffle=True)
    for batches in (shuffled, [(x[:3], 2 * x[:3]), (x[3:], 2 * x[3:])], iter([(x, 2 * x)])):
        assert_identical(lj.predict(lambda _, a, b: a + b, none, batches), np.float32(3 * x))
    buckets = lj.data.Buckets(([[1, 2, 3], [4], [5, 6]],), size=2, pad=(0,), shuffle=True)
    assert lj.predict(lambda _, ids, lengths: ids.sum(1), none, buckets).tolist() == [6, 4, 11]
    encoding = collections.UserDict(ids=x, mask=x > 4)
    for given in (encoding, [encoding]):
        assert lj.predict(lambda _, e: e["ids"] * e["mask"], none, given, batch_size=3).sum() == 35


def test_a_layers_column_may_meet_as_many_bins_as_the_batch_has_rows():
    layer, bins = nn.Linear(1, 1), np.arange(4.0)

    def nearest(params, x):
        return jax.nn.softmax(-abs(layer(params, x) - bins)) @ bins

    trainer, x = (
        lj.Trainer(lambda params, x: nearest(params, x).mean(), optax.sgd(0.1)),
        np.ones((4, 1)),
    )
    start = trainer.init(layer.init(KEY).set({"weight": [[1.5]]}), KEY)
    state, history = fit(trainer, start, [(x,)], validation=[(x,)])
    assert lj.predict(nearest, state.params, x).mean() == pytest.approx(history["val_loss"][0])
