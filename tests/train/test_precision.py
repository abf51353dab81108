import jax
import numpy as np
import optax
import pytest

import lampjax as lj
from tests.train.problems import KEY, MODEL, classes, fit, one_weight, scaled_mean


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_the_model_computes_in_half_precision_over_float32_state(precision):
    def loss(params, x, y):
        logits = MODEL(params, x)
        assert logits.dtype == precision
        return lj.softmax_cross_entropy(logits, y)

    trainer = lj.Trainer(loss, optax.adam(0.05), precision=precision)
    state, history = fit(trainer, trainer.init(MODEL.init(KEY), KEY), [classes()], epochs=60)
    dtypes = {x.dtype.name for x in jax.tree.leaves((state.params, state.opt_state))}
    assert dtypes == {"float32", "int32"}
    assert history["loss"][-1] < history["loss"][0] / 3


def test_a_loss_in_bfloat16_shows_a_small_improvement():
    def loss(params, labels):
        return lj.softmax_cross_entropy(params["w"] * np.eye(10, dtype=bool)[:1], labels)

    trainer = lj.Trainer(loss, optax.sgd(1e-3), precision="bfloat16")
    _, history = fit(trainer, one_weight(trainer, 0.0), [(np.zeros(1, int),)], epochs=4)
    assert history["loss"] == pytest.approx(np.log(10) - 0.81e-3 * np.arange(4), abs=1e-4)


def test_updates_too_small_for_bfloat16_still_add_up():
    trainer = lj.Trainer(lambda p: p["w"], optax.sgd(0.001), precision="bfloat16")
    state, _ = fit(trainer, one_weight(trainer), [()], steps=100)
    assert state.params["w"].item() == pytest.approx(0.9, abs=1e-4)


def test_the_loss_scale_saves_small_gradients_and_an_overflow_skips_the_step():
    trainer = lj.Trainer(scaled_mean, optax.sgd(1.0), precision="float16")
    start = one_weight(trainer, 0.0)
    state, _ = fit(trainer, start, [(np.full(1, 1e-9),)])
    assert state.params["w"].item() == pytest.approx(-1e-9, rel=2e-3)
    # 8 times the scale fits float16 once the scale has halved three times.
    with pytest.warns(UserWarning, match="no weight moved.*2 steps overflowed float16"):
        state, _ = fit(trainer, start, [(np.full(1, 8.0),)], steps=4)
    assert (state.step, state.loss_scale.skipped, state.params["w"].item()) == (4, 3, -8)
    state, _ = fit(trainer, state, [(np.full(1, 1e-3),)] * 2000)
    assert state.loss_scale.scale == 2**13
    with pytest.raises(lj.NonFiniteError, match="step 0.*input 0"):
        fit(trainer, start, [(np.full(1, np.nan),)])


def test_one_nan_gradient_is_not_skipped_as_an_overflow():
    def loss(params, x):
        return lj.where(x > 0, (params["w"] * x).sqrt(), 0).mean()

    trainer = lj.Trainer(loss, optax.sgd(0.01), precision="float16")
    good = [(np.ones(2),)] * 3
    expected, _ = fit(trainer, one_weight(trainer), good)
    with pytest.raises(lj.NonFiniteError, match="step 3.*sqrt.*backward") as caught:
        fit(trainer, one_weight(trainer), [*good, (-np.ones(2),), *good])
    assert caught.value.state.params["w"].item() == expected.params["w"].item() < 1
    assert caught.value.state.loss_scale == expected.loss_scale


def test_a_weight_read_outside_a_loop_gets_the_whole_sum_of_its_gradients():
    def loss(params, x):
        w = params["w"]
        return lj.scan(lambda _, carry, x: (carry, w * x), params, 0.0, x)[1].sum()

    trainer = lj.Trainer(loss, optax.sgd(1.0), precision="bfloat16")
    state, _ = trainer.step(one_weight(trainer, 0.0), np.ones(1000, int))
    assert state.params["w"].item() == -1000


def test_a_gradient_that_no_scale_can_save_raises():
    trainer = lj.Trainer(lambda p: p["w"].sqrt(), optax.sgd(1.0), precision="float16")
    with pytest.raises(lj.NonFiniteError, match="sqrt"):
        fit(trainer, one_weight(trainer, 0.0), [()], steps=100)
