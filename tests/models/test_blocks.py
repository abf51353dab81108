"""The loop over blocks, and gradient checkpointing, change no result."""

import pickle

import jax
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.models.blocks import run_blocks

KEY = jax.random.key(0)
IDS = np.arange(12, dtype=np.int32).reshape(2, 6)
X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def llama(layers=3, **options):
    return lj.models.Llama(vocabulary=20, dim=8, layers=layers, heads=2, hidden=8, **options)


class Deep(lj.Module):
    """Blocks with keys and Buffers: some alike, one of another kind, and one used twice."""

    def __init__(self):
        def block(rate=0.5):
            return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4), nn.Dropout(rate))

        tied = block()
        self.blocks = [block(), tied, block(0.25), tied, block(), lambda params, x: 2 * x]
        self.last = nn.Dropout(0.5)

    def __call__(self, params, x):
        return self.last(params, run_blocks(params, self.blocks, lj.Variable(x)))

    def in_turn(self, params, x):
        for block in self.blocks:
            x = block(params, x)
        return self.last(params, x)


def outcome(f, params):
    """The result, the new Buffers and the gradients of a training pass."""

    def loss(params):
        y, after = lj.apply(f, params, X, key=KEY)
        return (y * y).sum(), (y, after)

    return jax.tree.leaves(jax.jit(lj.value_and_grad(loss, has_aux=True))(params))


@pytest.mark.parametrize("remat", [False, True])
def test_blocks_give_what_a_plain_loop_does(remat):
    model = Deep()
    params = model.init(KEY).freeze("blocks.4.0.*")
    ours = model.replace("blocks.*", lj.remat) if remat else model
    assert ours.init(KEY) == model.init(KEY)
    for a, b in zip(outcome(ours, params), outcome(model.in_turn, params), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def test_each_kind_of_block_is_traced_once(monkeypatch):
    calls, model = [], llama(6, window=[None, 2] * 3)
    monkeypatch.setattr(nn.GatedMLP, "__call__", lambda self, params, x: calls.append(1) or x)
    params = jax.eval_shape(model.init, KEY)
    jax.eval_shape(lj.grad(model.loss), params, IDS)
    assert len(calls) == 2
    jax.eval_shape(model.decode, params, IDS, model.init_cache(2, 8))
    assert len(calls) == 4


class Reader(lj.Module):
    """It reads the first block's weight by its name."""

    def __init__(self):
        self.gain = lj.Parameter((4,), init=lj.init.normal())

    def __call__(self, params, x):
        return x + params[self.gain] * params["0.gain"]


def test_each_block_with_code_of_the_users_is_run():
    readers, gates = nn.Sequential(Reader(), Reader()), iter([2.0, 3.0])
    params = readers.init(KEY)
    found = jax.jit(lambda params: run_blocks(params, list(readers), lj.Variable(X)))(params)
    np.testing.assert_allclose(found, readers(params, X), atol=1e-6)

    def gated(x):
        return x * next(gates)

    blocks = [nn.Sequential(gated), nn.Sequential(gated)]
    found = jax.jit(lambda x: run_blocks(params, blocks, lj.Variable(x)))(X)
    np.testing.assert_allclose(found, 6 * X, rtol=1e-6)


def test_a_model_with_remat_generates_takes_adapters_pickles_and_saves(tmp_path):
    plain = llama(2)
    params = plain.init(KEY)
    lj.models.save(tmp_path, plain.replace("blocks.*", lj.remat), params)
    model, loaded = lj.models.load(tmp_path, remat=True)
    assert loaded == params
    assert isinstance(model.blocks[0], nn.TransformerBlock)
    assert repr(model.blocks[0]) == f"checkpointed {plain.blocks[0]!r}"
    assert model.generate(params, IDS, 1).tolist() == plain.generate(params, IDS, 1).tolist()
    model, params = lj.models.add_adapter(
        pickle.loads(pickle.dumps(model)), params, "*.query", key=KEY
    )
    program = str(jax.make_jaxpr(lj.grad(model.loss))(params, IDS))
    assert "remat" in program or "checkpoint" in program


@pytest.mark.cpu
def test_remat_of_a_whole_model_checkpoints_its_blocks():
    model = lj.models.Llama(vocabulary=8, dim=8, layers=2, heads=2, hidden=8)
    assert lj.remat(model) == model.replace("blocks.*", lj.remat) != model
    outer = nn.Sequential(model).replace("0", lj.remat)
    assert outer == nn.Sequential(model).replace("0.blocks.*", lj.remat)
    with pytest.raises(KeyError, match=r"Did you mean 'blocks\.\*'"):
        model.replace("blocks", lj.remat)


def test_remat_stores_less_also_on_a_cpu():
    def temporary_bytes(model):
        shapes = jax.eval_shape(model.init, KEY), np.zeros((8, 256), np.int32)
        compiled = jax.jit(lj.grad(model.loss)).lower(*shapes).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    model = llama(6)
    assert temporary_bytes(model.replace("blocks.*", lj.remat)) < temporary_bytes(model) / 2


def test_a_bad_index_inside_a_checkpointed_block_raises():
    model = lj.remat(nn.Embedding(3, 2, sparse=False))
    trainer = lj.Trainer(lambda params, ids: model(params, ids).mean(), optax.sgd(0.1))
    with pytest.raises(IndexError, match="id 3 is out of range"):
        trainer.step(trainer.init(model.init(KEY), KEY), np.array([0, 3]))


@pytest.mark.parametrize(
    "wrap",
    [
        jax.checkpoint,
        lj.jit,
        lambda layer: lambda params, x: layer(params, x),
        lambda layer: nn.Sequential(nn.Dropout(0.1), lambda params, x: layer(params, x)),
    ],
)
def test_replace_refuses_to_hide_a_layer_in_a_function(wrap):
    with pytest.raises(TypeError, match=r"would lose blocks\.0\.norm1\.weight"):
        llama(1).replace("blocks.*", wrap)


def test_replace_names_the_weights_that_a_plain_function_drops():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.warns(UserWarning, match=r"drops 1\.weight, 1\.bias"):
        assert list(model.replace("1", lambda _: lj.relu).parameters()) == ["0.weight", "0.bias"]
    assert len(model.replace("1", lambda _: nn.Sequential(lj.relu)).parameters()) == 2


@pytest.mark.parametrize("options", [{}, {"key": KEY}])
def test_nearby_batch_sizes_share_their_programs(options, compilations):
    model = llama(1)
    params, prompts = model.init(KEY), IDS.reshape(4, 3)
    four = model.generate(params, prompts, 5, stop_id=3, **options).numpy()
    compilations.clear()
    three = model.generate(params, prompts[:3], 5, stop_id=3, **options).numpy()
    assert not compilations
    np.testing.assert_array_equal(three, four[:3])
