import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax.data import Batches, Buckets
from lampjax.train.optim.optimizer import Optimizer
from lampjax.train.state import split
from lampjax.train.step.guard import all_finite
from tests.train.problems import (
    KEY,
    MODEL,
    around_each_call,
    assert_identical,
    classes,
    classifier_loss,
    fit,
    one_weight,
    scaled_mean,
)

SGD = optax.sgd(0.1)
ONE = [(np.ones(2),)]


@pytest.fixture(scope="module")
def trainer():
    return lj.Trainer(classifier_loss, optax.adam(0.01))


@pytest.fixture(scope="module")
def state(trainer):
    return trainer.init(MODEL.init(KEY), KEY)


def test_a_nan_in_the_data_is_named_and_the_work_is_kept(trainer, state):
    x, y = classes(96)
    clean, _ = fit(trainer, state, Batches((x, y), size=16), steps=4)
    x[70, 2] = np.nan
    words = r"step 4 .*input 0 \(x\) holds NaN in row 70 of the data"
    with pytest.raises(lj.NonFiniteError, match=words) as caught:
        fit(trainer, state, Batches((x, y), size=16), epochs=3)
    assert_identical(caught.value.state, clean)
    assert len(caught.value.history.steps["loss"]) == 4
    assert trainer.unfinished[0] is caught.value.state
    with pytest.raises(lj.NonFiniteError, match="batch 4 .*row 70"):
        trainer.evaluate(state.params, Batches((x, y), size=16))


def test_a_bad_label_raises_in_a_step_that_changes_nothing(trainer, state):
    x, y = classes(16)
    y[5] = 3
    spare = trainer.init(state.params, KEY)
    with pytest.raises(IndexError, match="step 0.* 3 is out of range for size 3") as caught:
        trainer.step(spare, x, y, donate=True)
    assert_identical(caught.value.state, state)


def test_a_bad_index_raises_even_if_its_nan_is_swallowed():
    def loss(params, ids):
        return params["w"] * lj.where(lj.lookup(np.ones(4), ids) > 0, 1.0, 0.0).mean()

    trainer = lj.Trainer(loss, SGD)
    state, batches = one_weight(trainer), [(np.array([0, 1]),), (np.array([0, 4]),)] * 2
    with pytest.raises(IndexError, match="step 1.*id 4") as caught:
        fit(trainer, state, batches)
    assert caught.value.state.params["w"].item() == pytest.approx(0.9)
    with pytest.raises(IndexError, match="batch 1.*id 4"):
        trainer.evaluate(state.params, batches)


def test_a_nan_gradient_names_the_op_the_direction_and_the_line():
    def loss(params):
        x = params["w"]
        return lj.where(x > 0, x.sqrt(), 0)

    trainer = lj.Trainer(loss, SGD)
    with pytest.raises(lj.NonFiniteError) as caught:
        fit(trainer, one_weight(trainer, -1.0), [()])
    for word in ("step 0", "sqrt", "backward", "test_failures.py"):
        assert word in str(caught.value)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(0.1),
        optax.chain(optax.clip_by_global_norm(1.0), SGD),
        optax.chain(optax.clip(1.0), SGD),
        optax.chain(optax.zero_nans(), optax.sign_sgd(0.1)),
    ],
    ids=["adam", "global norm", "clip", "sign"],
)
def test_an_infinite_gradient_is_caught_whatever_the_optimizer_makes_of_it(optimizer):
    trainer = lj.Trainer(lambda p, x: (p["w"] - p["w"].detached() + x).sqrt(), optimizer)
    state, good = one_weight(trainer), [(1.0,)] * 20
    expected, _ = fit(trainer, state, good)
    with pytest.raises(lj.NonFiniteError, match="step 20") as caught:
        fit(trainer, state, [*good, (0.0,), *good])
    assert_identical(caught.value.state.params, expected.params)


def test_a_nan_from_the_optimizer_is_blamed_on_it():
    trainer = lj.Trainer(scaled_mean, optax.sgd(lambda step: 1 / step))
    state = one_weight(trainer)
    calls = [
        lambda: fit(trainer, state, ONE),
        lambda: trainer.step(state, *ONE[0]),
        lambda: trainer.step(one_weight(trainer), *ONE[0], donate=True),
    ]
    for call in calls:
        with pytest.raises(lj.NonFiniteError, match="step 0.*the optimizer made w") as caught:
            call()
        assert_identical(caught.value.state, state)


@pytest.mark.parametrize(
    "way",
    [
        *("plain", "sparse", "accumulate", "sparse accumulate", "float16", "buckets"),
        *("large", "large sparse", "large accumulate"),
    ],
)
def test_a_schedule_that_runs_out_keeps_the_work_before_it(way, monkeypatch):
    if "large" in way:
        monkeypatch.setattr("lampjax.train.memory._MOST_BYTES_TO_COPY", 0)
    table = lj.nn.Embedding(7, 2, sparse="sparse" in way)
    accumulate = 2 if "accumulate" in way else 1
    trainer = lj.Trainer(
        lambda params, ids, *lengths: table(params, ids).mean() / 4,
        optax.adam(lambda count: 0.1 * (1 - count / 4) ** 0.5),
        accumulate=accumulate,
        precision="float16" if way == "float16" else None,
        ema=None if "sparse" in way else 0.9,
    )
    state, ids = trainer.init(table.init(KEY), KEY), np.arange(80).reshape(40, 2) % 7
    batches = (
        Buckets((list(ids),), size=2, pad=(0,)) if way == "buckets" else Batches((ids,), size=2)
    )
    bad_step = 6 * accumulate - 1
    expected, _ = fit(trainer, state, batches, steps=bad_step)
    with pytest.raises(lj.NonFiniteError, match=f"step {bad_step} .*made weight non") as caught:
        fit(trainer, state, batches)
    assert_identical(caught.value.state, expected)


def test_a_bad_update_from_an_epochs_leftover_gradients_is_caught():
    trainer = lj.Trainer(scaled_mean, optax.sgd(lambda count: 1 / (1 - count)), accumulate=2)
    with pytest.raises(lj.NonFiniteError, match="end of epoch 0.*made w") as caught:
        fit(trainer, one_weight(trainer), ONE * 3)
    assert caught.value.state.params["w"].item() == 0
    assert caught.value.state.pending.batches == 1


@pytest.mark.parametrize(("accumulate", "large"), [(1, False), (2, False), (1, True)])
def test_a_moment_that_overflows_does_not_stop_its_weight_in_silence(
    accumulate, large, monkeypatch
):
    if large:
        monkeypatch.setattr("lampjax.train.memory._MOST_BYTES_TO_COPY", 0)
    trainer = lj.Trainer(scaled_mean, optax.adam(0.1), accumulate=accumulate)
    with pytest.raises(lj.NonFiniteError, match="step 3.*its moments of w") as caught:
        fit(trainer, one_weight(trainer), [*ONE * 3, (np.full(2, 2.0**80, np.float32),), *ONE * 2])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(caught.value.state.opt_state))


@pytest.mark.cpu
def test_the_guard_of_a_large_state_holds_no_second_copy_of_it():
    trainer = lj.Trainer(
        lambda params, x: sum(scaled_mean({"w": w}, x) for w in params.values()), optax.adam(0.1)
    )
    weights = lj.Registry(dict.fromkeys("abcdefgh", np.broadcast_to(np.float32(1), (2048, 1024))))
    state = jax.eval_shape(trainer.init, weights, KEY)
    step = jax.jit(trainer._step.__call__, donate_argnums=0)
    scratch = step.lower(*split(state), (1.0,)).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 1.5 * 4 * weights.count  # The gradients take 1, and a copy would take 3 more.


@pytest.mark.parametrize(
    ("optimizer", "repeated"),
    [(optax.adamw(0.1), True), (optax.contrib.muon(0.1), False), (optax.lbfgs(), False)],
)
def test_only_a_cheap_update_is_computed_twice(optimizer, repeated):
    weights, optimizer = lj.Registry({"w": np.ones((2, 2))}), Optimizer(optimizer)
    state = jax.eval_shape(optimizer.init, weights)
    assert optimizer.traced(weights, state).is_cheap_to_repeat == repeated


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "complex64"])
@pytest.mark.parametrize("shape", [(), (5,), (300, 70), (2, 3, 40, 40)])
def test_one_bad_element_is_found_among_the_largest_numbers(dtype, shape):
    x = np.full(shape, jnp.finfo(dtype).max, jnp.dtype(dtype))
    check, rng = jax.jit(all_finite), np.random.default_rng(0)
    assert check([x, np.arange(3), np.ones((2, 0))])
    for value in (np.nan, np.inf, -np.inf):
        spoiled = x.copy()
        spoiled.flat[rng.integers(x.size)] = value
        assert not check([spoiled, np.arange(3), np.ones((2, 0))])


def test_a_buffer_that_overflows_stops_the_run():
    def loss(params):
        params.update("total", params["total"] * 1e30)
        return params["w"]

    trainer = lj.Trainer(loss, SGD)
    params = lj.Registry.init(KEY, w=lj.Parameter(()), total=lj.Buffer(value=1.0))
    with pytest.raises(lj.NonFiniteError, match="step 1.*Buffer total"):
        fit(trainer, trainer.init(params, KEY), [()], steps=3)


@pytest.mark.parametrize("moment", ["loading", "dispatching"])
def test_ctrl_c_keeps_a_whole_state(moment, monkeypatch, ctrl_c_raises):
    trainer = lj.Trainer(scaled_mean, optax.sgd(1.0))
    calls = []

    def interrupted_call(call):
        results = call()
        calls.append(signal.raise_signal(signal.SIGINT) if len(calls) == 2 else None)
        return results

    def batches():
        for i in range(10**6):
            if moment == "loading" and i == 3000:
                signal.raise_signal(signal.SIGINT)
            yield ONE[0]

    if moment == "dispatching":
        around_each_call(monkeypatch, interrupted_call)
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, one_weight(trainer, 0.0), batches())
    state, history = trainer.unfinished
    assert 0 < state.step == -state.params["w"].item() == len(history.steps["loss"])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_under_vmap_a_bad_step_gives_nan_and_changes_nothing():
    trainer = lj.Trainer(lambda p: lj.where(p["w"] > 0, p["w"].sqrt(), 0), SGD)
    states = jax.vmap(lambda w: one_weight(trainer, w))(np.array([1.0, -1.0], np.float32))
    states, values = jax.vmap(trainer.step)(states)
    np.testing.assert_allclose(values, [1, np.nan])
    np.testing.assert_allclose(states.params["w"], [0.95, -1])


@pytest.mark.parametrize(
    ("loss", "options", "words"),
    [
        (lambda p, x: p["w"] * x, {}, r"scalar.*\(2,\)"),
        (lambda p, x: (p["w"], x), {}, r"\(scalar, {name: scalar}\)"),
        (lambda p, x: (p["w"], {"m": x}), {}, "metric 'm' must be a scalar"),
        (lambda p, x: (p["w"], {"loss": 1}), {}, "name other than"),
        (lambda p, x: (p["w"], {"weight": -1}), {}, "weight -1"),
        (scaled_mean, {"batches": []}, "batches is empty"),
        (scaled_mean, {"batches": iter(ONE), "epochs": 2}, "only once"),
        (scaled_mean, {"validation": iter(ONE), "epochs": 2}, "validation is empty the second"),
        (scaled_mean, {"batches": (np.ones(3), np.ones(3))}, "lj.data.Batches"),
        (scaled_mean, {"batches": [(np.array([2**40]),)]}, "does not fit"),
        (scaled_mean, {"patience": 1}, "needs validation"),
        (scaled_mean, {"patience": 1, "monitor": "los"}, "Did you mean 'loss'"),
        (scaled_mean, {"mode": "lowest"}, "'min' or 'max'"),
        (scaled_mean, {"epochs": 2, "steps": 2}, "not both"),
        (scaled_mean, {"epochs": 1.5}, "integer"),
        (scaled_mean, {"checkpoint_every": 5}, "needs a folder"),
    ],
)
def test_mistakes_in_a_call_name_their_cause(loss, options, words):
    trainer = lj.Trainer(loss, SGD)
    with pytest.raises((ValueError, TypeError, KeyError), match=words):
        fit(trainer, one_weight(trainer), **{"batches": ONE} | options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda t, p: lj.Trainer(scaled_mean, optax.adam), "optax.adam"),
        (lambda t, p: lj.Trainer(scaled_mean, SGD, precision="half"), "bfloat16"),
        (lambda t, p: lj.Trainer(scaled_mean, SGD, accumulate=0), "at least 1"),
        (lambda t, p: lj.Trainer(scaled_mean, SGD, ema=1), "decay"),
        (lambda t, p: lj.Trainer(scaled_mean, SGD, shard_params=True), "needs a mesh"),
        (lambda t, p: lj.Trainer(scaled_mean, SGD, mesh=jax.devices()), "jax.sharding.Mesh"),
        (lambda t, p: t.init(p.astype("bfloat16"), KEY), 'precision="bfloat16"'),
        (lambda t, p: t.init(p.freeze("*"), KEY), "nothing to train"),
        (lambda t, p: lj.Trainer(t.loss, optax.adam(1)).step(t.init(p, KEY)), "another optimizer"),
        (lambda t, p: t.step(p, 1.0), "trainer.init"),
        (lambda t, p: t.evaluate(t.init(p, KEY), ONE), "state.params"),
        (lambda t, p: lj.Trainer(scaled_mean, SGD, ema=0.9).step(t.init(p, KEY)), "another `ema`"),
    ],
)
def test_mistakes_in_the_set_up_name_their_cause(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call(lj.Trainer(scaled_mean, SGD), lj.Registry({"w": 1.0}))
