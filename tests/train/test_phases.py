import jax
import numpy as np
import optax
import pytest

import lampjax as lj
from tests.train.problems import KEY, assert_close, assert_identical, fit

PARAMS = lj.Registry({"critic.w": [0.5, -1.0], "generator.w": [1.0, 2.0]})
BATCHES = [(np.cos(np.arange(8.0) + i).reshape(4, 2),) for i in range(5)]


def critic(params, x):
    gap = ((x - x * params["generator.w"]) * params["critic.w"]).tanh()
    return gap.mean(), {"gap": lj.metrics.mean(gap)}


def generator(params, x):
    return (x * params["generator.w"] * params["critic.w"]).tanh().mean(), {"x": x.mean()}


def phases(every=2, generator=generator):
    return [
        lj.Phase("critic", critic, optax.adam(0.1), trains="critic.*"),
        lj.Phase("generator", generator, optax.sgd(0.2, 0.5), trains=["generator.*"], every=every),
    ]


@pytest.fixture(scope="module")
def by_hand():
    params, losses = PARAMS, {"critic": [], "generator": []}
    parts = [
        ("critic", critic, optax.adam(0.1), 1),
        ("generator", generator, optax.sgd(0.2, 0.5), 2),
    ]
    states = {name: optimizer.init(params[f"{name}.w"].value) for name, _, optimizer, _ in parts}
    for step, (x,) in enumerate(BATCHES * 2):
        for name, loss, optimizer, every in parts:
            value, grads = lj.backprop(lambda p, loss=loss, x=x: loss(p, x)[0], params)
            losses[name].append(np.nan if step % every else value.item())
            if step % every == 0:
                update, states[name] = optimizer.update(grads[f"{name}.w"].value, states[name])
                params = params.apply_updates({f"{name}.w": update})
    return params, losses


@pytest.mark.parametrize("way", ["fit", "step", "mesh", "float16"])
def test_phases_run_in_order_as_a_loop_by_hand_does(by_hand, way):
    options = {
        "mesh": {"mesh": jax.make_mesh((jax.device_count(),), ("data",))},
        "float16": {"precision": "float16"},
    }.get(way, {})
    trainer, (params, losses) = lj.Trainer(phases(), **options), by_hand
    state, tolerance = trainer.init(PARAMS, KEY), 0.02 if way == "float16" else 1e-4
    if way == "step":
        for i, batch in enumerate(BATCHES * 2):
            state, values = trainer.step(state, *batch)
            assert_close([x.item() for x in values.values()], [x[i] for x in losses.values()], 1e-4)
    else:
        state, history = fit(trainer, state, BATCHES, epochs=2, validation=BATCHES)
        assert list(history)[:4] == ["critic", "generator", "x", "gap"]
        assert_close(
            {name: history.steps[name] for name in losses},
            jax.tree.map(np.array, losses, is_leaf=lambda x: isinstance(x, list)),
            tolerance,
        )
        assert_close(
            history["generator"],
            [*np.nanmean(np.reshape(losses["generator"], (2, 5)), 1)],
            tolerance,
        )
        assert history["val_critic"][-1] == pytest.approx(history["val_gap"][-1], abs=1e-3)
    assert_close(state.params, params, tolerance)


def test_each_phase_accumulates_its_own_batches_and_has_its_own_keys():
    def draw(name):
        return lambda p: (
            p[name] * (p.step + 1),
            {f"{name} drew": jax.random.uniform(p.next_key())},
        )

    trainer = lj.Trainer(
        [lj.Phase(n, draw(n), optax.sgd(1.0), trains=n, every=e) for n, e in (("a", 1), ("b", 2))],
        accumulate=2,
        ema=0.5,
    )
    state, history = fit(trainer, trainer.init(lj.Registry({"a": 0.0, "b": 0.0}), KEY), [()] * 5)
    assert (state.params["a"].item(), state.params["b"].item()) == (-1.5 - 3.5 - 5, -2 - 5)
    assert state.ema["b"].item() == -2 / 4 - 7 / 2
    assert history.steps["a drew"][0] != history.steps["b drew"][0]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_failure_in_a_later_phase_names_it_and_undoes_the_whole_step(accumulate):
    def fails(params, x):
        return generator(params, x)[0] + lj.log(3.0 - params.step)

    trainer = lj.Trainer(phases(1, fails), accumulate=accumulate)
    start = trainer.init(PARAMS, KEY)
    with pytest.raises(lj.NonFiniteError, match="step 3 .*phase 'generator'.*log") as caught:
        fit(trainer, start, BATCHES)
    assert_identical(caught.value.state, fit(trainer, start, BATCHES, steps=3)[0])


def test_carry_and_a_sparse_table_in_one_phase():
    params = lj.Registry.init(
        KEY, table=lj.LookupParameter(value=np.ones((4, 1))), w=lj.Parameter(value=1.0)
    )

    def loss(params):
        return (params.rows("table", [1]) * params["w"]).sum()

    trainer = lj.Trainer(
        [lj.Phase(n, loss, optax.adam(0.1), trains=t) for n, t in (("rows", "*"), ("w", "w"))]
    )
    state, _ = fit(trainer, trainer.init(params.freeze("table"), KEY), [()] * 3)
    state, _ = fit(trainer, trainer.init(state.params.unfreeze("table"), KEY, carry=state), [()])
    np.testing.assert_allclose(state.params["table"].numpy().ravel(), [1, 0.9, 1, 1], rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "params", "words"),
    [
        ({"trains": "generatr.*"}, PARAMS, "phase 'b' trains nothing.*Did you mean 'generator"),
        ({"trains": "generator.*"}, PARAMS.freeze("gen*"), "phase 'b' trains nothing.*frozen"),
        ({"loss": lambda p, x: p["critic.w"].sum()}, PARAMS, "phase 'b' has no gradient"),
        ({"loss": critic}, PARAMS, "two phases give a metric named 'gap'"),
        ({"name": "critic"}, PARAMS, "a name of its own"),
        ({"every": 0}, PARAMS, "at least 1"),
    ],
)
def test_a_bad_phase_is_refused_by_name_before_training(change, params, words):
    options = {"name": "b", "loss": generator, "optimizer": optax.sgd(1), "trains": "gen*"} | change
    with pytest.raises((KeyError, ValueError), match=words):
        trainer = lj.Trainer([phases()[0], lj.Phase(**options)])
        fit(trainer, trainer.init(params, KEY), BATCHES)
