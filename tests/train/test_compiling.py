"""How often the Trainer traces and compiles."""

import functools
import itertools
import time

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax.train.purity import is_plainly_pure
from tests.train.problems import KEY, MODEL, classes, classifier_loss, fit, one_weight, scaled_mean


def test_each_call_traces_the_loss_once():
    calls = []

    def loss(params, x, y):
        calls.append(None)
        return classifier_loss(params, x, y)

    trainer, batches = lj.Trainer(loss, optax.adam(0.1)), lj.data.Batches(classes(), size=8)
    state = trainer.init(MODEL.init(KEY), KEY)
    for count in (1, 2):
        fit(trainer, state, batches, epochs=2)
        assert len(calls) == count
    trainer.evaluate(state.params, batches)
    assert len(calls) == 3
    lj.predict(lambda params, x: calls.append(None) or MODEL(params, x), state.params, classes()[0])
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("make", "accumulate"),
    [
        (optax.sgd, 1),
        (lambda rate: optax.adamw(rate, weight_decay=rate / 7), 2),
        (lambda rate: optax.adam(optax.warmup_cosine_decay_schedule(0, rate, 1, 5)), 1),
    ],
)
def test_another_learning_rate_compiles_nothing_and_is_used(make, accumulate, compilations):
    gradients, found = [2.0] * 3, {}
    for rate in (0.3, 0.02, 0.3):
        compilations.clear()
        trainer = lj.Trainer(scaled_mean, make(rate), accumulate=accumulate)
        state, _ = fit(trainer, one_weight(trainer), [(np.float32([g]),) for g in gradients])
        assert bool(compilations) == (not found)
        found[rate] = state.params["w"].item()
    for rate, ours in found.items():
        optimizer, weight = make(rate), jnp.float32(1)
        moments = optimizer.init(weight)
        for g in gradients[::accumulate]:
            update, moments = optimizer.update(jnp.float32(g), moments, weight)
            weight += update
        assert ours == pytest.approx(float(weight), rel=1e-5)


def test_trainers_with_other_settings_do_not_share_a_program():
    for ema, expected in ((0.5, 0.5), (0.75, 0.75)):
        trainer = lj.Trainer(lambda p: p["w"] * 1, optax.sgd(1.0), ema=ema)
        assert fit(trainer, one_weight(trainer), [()])[0].ema["w"].item() == expected


def test_losses_that_differ_only_in_the_buffer_that_they_write_do_not_share_a_program():
    class Model(lj.Module):
        def __init__(self):
            self.w, self.a, self.b = lj.Parameter((), init=lj.init.ones), *map(lj.Buffer, [(), ()])

    def loss(name, params, x):
        params.update(name, x)
        return params["w"] * x

    for name, expected in (("a", [3, 0]), ("b", [0, 3])):
        trainer = lj.Trainer(functools.partial(loss, name), optax.sgd(0.1))
        state, _ = trainer.step(trainer.init(Model().init(KEY), KEY), np.float32(3))
        assert [state.params[x].item() for x in "ab"] == expected


def test_phases_that_swap_the_names_of_their_metrics_do_not_share_a_program():
    def phase(name, metric, value):
        return lj.Phase(name, lambda params: (params["w"], {metric: value}), optax.sgd(0.1))

    for first, second in ("ab", "ba"):
        trainer = lj.Trainer([phase("one", first, 3.0), phase("two", second, 5.0)])
        found = trainer.evaluate(lj.Registry({"w": 1.0}), [()])
        assert (found[first], found[second]) == (3, 5)


COUNT, SEEN, TICKS, GENERATOR = 0, [], itertools.count(1), np.random.default_rng(0)


def by_a_global():
    global COUNT
    COUNT += 1
    return COUNT


def by_a_list():
    SEEN.append(None)
    return len(SEEN)


def by_an_attribute():
    by_an_attribute.count = getattr(by_an_attribute, "count", 0) + 1
    return by_an_attribute.count


class Counter:
    count = 0

    def __call__(self):
        self.count += 1
        return self.count


class Noisy(lj.Module):
    def __call__(self):
        return GENERATOR.random()


@pytest.mark.parametrize(
    "varying",
    [
        *(by_a_global, by_a_list, by_an_attribute, Counter(), Noisy(), time.perf_counter_ns),
        functools.partial(lambda seen: seen.append(None) or len(seen), []),
        lambda: next(TICKS),
        lambda: np.random.default_rng().random(),
        lambda seen=[]: seen.append(None) or len(seen),
    ],
)
def test_a_value_that_changes_at_each_trace_raises(varying):
    def loss(params):
        return params["w"] * (varying() % 1009)

    with pytest.raises(ValueError, match="something else each time"):
        fit(trainer := lj.Trainer(loss, optax.sgd(0.1)), one_weight(trainer), [()])


def test_the_search_for_such_values_goes_through_wrappers_and_optimizers():
    assert is_plainly_pure([lj.jit(classifier_loss), optax.adam(lambda step: 0.1 * step)])
    assert not is_plainly_pure(lj.jit(by_a_global))
    assert not is_plainly_pure(optax.adam(lambda step: GENERATOR.random()))
