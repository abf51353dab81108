import jax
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
    classes,
    classifier_loss,
    compiled_loop,
    fit,
)
from tests.train.worker import data, problem

# 8, 8 and 6 examples: the last batch does not divide among 4 devices.
BATCHES = Batches(data(), size=8, shuffle=True)


def mesh_of(*shape):
    devices = jax.devices()[: np.prod(shape)]
    if len(devices) < np.prod(shape):
        pytest.skip("needs more devices")
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], devices=devices)


@pytest.fixture(scope="module")
def alone():
    model, trainer, state = problem()
    return model, trainer, state, *fit(trainer, state, BATCHES, epochs=2)


@pytest.mark.parametrize(("shape", "shard_params"), [((4,), False), ((2, 2), True)])
def test_a_mesh_gives_what_one_device_gives(alone, shape, shard_params):
    model, single, start, expected, expected_history = alone
    trainer = problem(mesh_of(*shape), shard_params=shard_params)[1]
    state, history = fit(trainer, trainer.init(start.params, KEY), BATCHES, epochs=2)
    assert_close(state, expected, 1e-4)
    assert_close(dict(history), dict(expected_history))
    table, moment = state.params["0.weight"].value, state.opt_state[0].nu["0.weight"].value
    for x in (table, moment):
        assert [s.data.shape[0] for s in x.addressable_shards] == [8 if shard_params else 32] * 4
    batch = data(8)
    assert_close(trainer.step(state, *batch), single.step(expected, *batch), 1e-4)
    assert_close(trainer.evaluate(state.params, [batch]), single.evaluate(expected.params, [batch]))
    outputs = [lj.predict(model, s.params, data()[0], batch_size=8) for s in (state, expected)]
    assert_close(*outputs, 1e-4)


def test_a_model_starts_in_its_shards():
    layer = nn.Linear(6, 8)
    params = layer.init(KEY, mesh=mesh_of(4))
    assert {s.data.shape for s in params["weight"].value.addressable_shards} == {(6, 2)}
    assert params == layer.init(KEY)


def test_a_checkpoint_from_one_device_goes_on_over_two(alone, tmp_path):
    _, single, start, expected, _ = alone
    fit(single, start, BATCHES, steps=2, checkpoint=tmp_path)
    _, trainer, like = problem(mesh_of(2), shard_params=True)
    state, _ = fit(trainer, like, BATCHES, steps=6, checkpoint=tmp_path)
    assert_close(state, expected, 1e-4)
    assert_close(single.restore(tmp_path, like=start), state, 0)


def test_a_bad_step_on_a_mesh_is_explained():
    _, trainer, state = problem(mesh_of(4), shard_params=True)
    with pytest.raises(IndexError, match="step 0.*id 32"):
        trainer.step(state, np.full(4, 32), np.zeros(4, int))


def test_a_mesh_of_foreign_devices_is_refused():
    class Foreign:
        platform = device_kind = "other"
        id = process_index = 99

    mesh = jax.sharding.Mesh(np.array([Foreign()]), ("data",))
    with pytest.raises(ValueError, match="no device of this process"):
        lj.Trainer(classifier_loss, optax.sgd(0.1), mesh=mesh)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_whole_step_lowers_for_accelerators(platform):
    dense = lj.Trainer(classifier_loss, optax.adamw(0.1), precision="float16", ema=0.9)
    _, sparse, sparse_state = problem(precision="bfloat16")
    for trainer, state, batch in (
        (dense, dense.init(MODEL.init(KEY), KEY), classes(8)),
        (sparse, sparse_state, data(8)),
    ):
        exported = jax.export.export(jax.jit(trainer.step), platforms=[platform])(state, *batch)
        assert exported.platforms == (platform,) and "dot_general" in exported.mlir_module()
        loop, arguments = compiled_loop(trainer, state, batch)
        fused = jax.export.export(loop, platforms=[platform])(*arguments)
        assert "stablehlo.while" in fused.mlir_module()
