"""Tensor parallelism, by rules and by hand, and meshes as users have them."""

import jax
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import Mesh, NamedSharding

import lampjax as lj
from lampjax import nn
from tests.train.problems import KEY, assert_close, assert_identical, fit

MODEL = nn.Sequential(
    nn.Embedding(12, 8), nn.TransformerBlock(8, 2, 16, dropout=0.1), nn.Linear(8, 12)
)
IDS = np.random.default_rng(0).integers(0, 12, (12, 6))
BATCHES = lj.data.Batches((IDS, np.roll(IDS, 1, 1)), size=4, shuffle=True)
RULES = {
    "*.attn.out.weight": P("model"),
    "*.attn.*.weight": P(None, "model"),
    "*.mlp.layers.0.weight": P(None, "model"),
    "*.mlp.layers.1.weight": P("model"),
}
SPLIT = MODEL.init(KEY).select(*RULES)
pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs more devices")


def mesh_of(data, model):
    return jax.make_mesh((data, model), ("data", "model"), devices=jax.devices()[: data * model])


def loss(params, x, y):
    logits = MODEL(params, x)
    return lj.softmax_cross_entropy(logits, y), {"accuracy": lj.metrics.accuracy(logits, y)}


def started(mesh=None, params=None, **options):
    trainer = lj.Trainer(loss, optax.sgd(0.1, momentum=0.9), ema=0.5, mesh=mesh, **options)
    return trainer, trainer.init(MODEL.init(KEY) if params is None else params, jax.random.key(0))


def shares(params):
    """How much of each entry one device holds."""
    return {name: x.addressable_data(0).size / x.size for name, x in params.arrays().items()}


def split_in(parts, params):
    return {name: 1 / parts if name in SPLIT else 1 for name in params}


@pytest.fixture(scope="module")
def alone():
    return fit(*started(), BATCHES, epochs=2, validation=BATCHES)


def test_a_transformer_on_two_by_two_devices_equals_one_and_moves_to_another_mesh(alone, tmp_path):
    options = {"validation": BATCHES, "checkpoint": tmp_path}
    state, _ = fit(*started(lj.Sharding(mesh_of(2, 2), RULES)), BATCHES, steps=4, **options)
    for params in (state.params, state.opt_state[0].trace, state.ema):
        assert shares(params) == split_in(2, params)
    assert state.params["1.attn.out.weight"].value.addressable_data(0).shape == (4, 8)

    trainer, like = started(lj.Sharding(mesh_of(1, 4), RULES))
    restored = trainer.restore(tmp_path, like=like)
    assert_identical(restored, state)
    assert shares(restored.params) == split_in(4, state.params)
    state, history = fit(trainer, like, BATCHES, steps=6, **options)
    assert_close(state, alone[0], 1e-4)
    assert_close(dict(history.steps), dict(alone[1].steps))
    assert history["val_accuracy"][-1] == alone[1]["val_accuracy"][-1]
    assert_close(*(lj.predict(MODEL, s.params, IDS) for s in (state, alone[0])), 1e-4)


def test_the_rest_is_as_shard_params_says_and_files_and_init_take_rules(tmp_path):
    sharding = lj.Sharding(mesh_of(2, 2), RULES)
    found = shares(started(sharding, shard_params=True)[1].params)
    assert found == {name: 1 / 2 if name in SPLIT else 1 / 4 for name in found}
    params = MODEL.init(KEY, mesh=sharding)
    lj.io.save(tmp_path / "w", params)
    for each in (params, lj.io.load(tmp_path / "w", mesh=sharding)):
        assert shares(each) == split_in(2, params) and each == MODEL.init(KEY)


def test_weights_that_were_split_by_hand_are_kept_or_refused(alone):
    mesh, params = mesh_of(2, 2), MODEL.init(KEY)
    by_hand = params.with_arrays(jax.device_put(SPLIT.arrays(), NamedSharding(mesh, P("model"))))
    state, _ = fit(*started(mesh, by_hand), BATCHES, epochs=2)
    assert shares(state.params) == split_in(2, params)
    assert_close(state, alone[0], 1e-4)
    with pytest.raises(ValueError, match="key.weight is split as .*Give it a rule"):
        started(jax.make_mesh((4,), ("data",), devices=jax.devices()[:4]), by_hand)


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"*.atn.*": P("model")}, r"matches '\*.atn.\*'"),
        ({"1.attn.*": P(None, "model")}, r"'1.attn.\*'.* does not divide 1.attn.key.bias"),
        ({"0.weight": P("modle")}, "'0.weight' names .'modle'."),
        ({"0.weight": "model"}, "'0.weight' must be such as"),
    ],
)
def test_a_bad_rule_is_refused_by_name(rules, words):
    with pytest.raises((KeyError, TypeError, ValueError), match=words):
        started(lj.Sharding(mesh_of(2, 2), rules))


@pytest.mark.parametrize("rules", [None, RULES])
def test_it_works_under_set_mesh_with_devices_in_any_order(alone, tmp_path, rules):
    devices = np.array(jax.devices())[[[2, 0], [3, 1]]]
    mesh = Mesh(devices, ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
    given = lj.Sharding(mesh, rules) if rules else mesh
    with jax.set_mesh(mesh):
        trainer, start = started(given, MODEL.init(jax.random.key(0), mesh=rules and given))
        state, _ = fit(trainer, start, BATCHES, epochs=2, validation=BATCHES, checkpoint=tmp_path)
        assert_identical(trainer.restore(tmp_path, like=start), state)
        outputs = lj.predict(MODEL, state.params, IDS, batch_size=4)
        assert_close(trainer.evaluate(state.params, BATCHES)["loss"], alone[1]["val_loss"][-1])
        if not rules:
            assert_close(MODEL(state.params, IDS).value, outputs, 1e-4)
        assert trainer.step(state, *next(iter(BATCHES)))[0].step == 7
    assert_close(state, alone[0], 1e-4)
    assert_close(outputs, lj.predict(MODEL, alone[0].params, IDS), 1e-4)
