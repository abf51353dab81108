"""Settings that are traced, as in a sweep under vmap, and copies of models that hold functions."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax import nn

KEY, X = jax.random.key(0), np.linspace(-1, 2, 24, dtype=np.float32).reshape(2, 3, 4)


class Scale(lj.Module):
    def __init__(self, **start):
        self.gain = lj.Parameter((4, 4), **start)

    def __call__(self, params, x):
        return x @ params[self.gain]


MODELS = {
    "dropout": lambda v: nn.Sequential(nn.Dropout(v), nn.DropPath(v / 2)),
    "attention": lambda v: nn.MultiHeadAttention(4, 2, dropout=v, scale=v + 1),
    "norms": lambda v: nn.Sequential(nn.BatchNorm(4, v + 0.1, v), nn.LayerNorm(4, v + 0.1)),
    "lora": lambda v: nn.LoRA(nn.Linear(4, 4), 2, alpha=v, dropout=v),
    "inits": lambda v: nn.Sequential(
        Scale(init=lj.init.normal(v)),
        Scale(init=lj.init.uniform(-v, v)),
        Scale(init=lj.init.constant(v)),
        Scale(value=v * jnp.eye(4)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_sweep_gives_what_each_setting_gives_alone(name):
    def run(setting):
        model = MODELS[name](setting)
        assert model == copy.copy(model) and hash(model) == hash(copy.copy(model)) and repr(model)
        return lj.apply(model, model.init(KEY), X, key=KEY, training=True)

    settings = [0.0, 0.375]
    swept = jax.jit(jax.vmap(run))(jnp.array(settings))
    alone = jax.jit(lambda: [run(setting) for setting in settings])()
    for i, each in enumerate(alone):
        for got, expected in zip(jax.tree.leaves(swept), jax.tree.leaves(each), strict=True):
            np.testing.assert_allclose(got[i], expected, rtol=1e-4, atol=1e-5)


def test_a_traced_rate_out_of_range_raises():
    def run(rate):
        return lj.apply(nn.Dropout(rate), lj.Registry({}), X, key=KEY)[0]

    with pytest.raises(ValueError, match="rate must be from 0 to 1"):
        lj.jit(jax.vmap(run))(jnp.array([0.5, 1.5]))
    assert jax.jit(run)(1.5).isnan().any()


def copies(model):
    return pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)


def test_a_model_that_holds_any_activation_is_copied():
    theirs = [x for x in vars(jax.nn).values() if callable(x)]
    held = [*theirs, jnp.sin, jnp.maximum, lj.gelu, functools.partial(jax.nn.elu, alpha=0.5)]
    assert jax.nn.relu in held and jax.nn.silu in held

    for new in copies(model := Holder(held)):
        assert new == model and hash(new) == hash(model)
        assert all(a is b for a, b in zip(new.held[:-1], held, strict=False))
        assert new.held[-1](-1.0) == jax.nn.elu(-1.0, 0.5)


class Holder(lj.Module):
    def __init__(self, held):
        self.held = held


def test_a_model_that_holds_any_initializer_is_copied():
    arguments = {"constant": (2.0,), "variance_scaling": (3, "fan_out", "uniform"), "normal": (3,)}
    theirs = jax.nn.initializers
    names = [n for n in dir(theirs) if n.islower() and n[0] != "_" and n not in ("ones", "zeros")]
    methods = [getattr(theirs, name)(*arguments.get(name, ())) for name in names]
    methods += [theirs.ones, theirs.normal(dtype=jnp.float16), lj.init.normal(0.1)]
    model = Holder([[lj.Parameter((3, 3, 3), init=x) for x in methods], methods])

    def program(method):
        return str(jax.make_jaxpr(lambda key: method(key, (3, 3, 3)))(KEY))

    unpickled, *others = copies(model)
    assert all(new == model for new in (unpickled, *others))
    assert [program(x.init) for x in unpickled.held[0]] == [*map(program, methods)]
    assert Holder(theirs.normal(1.0)) != Holder(theirs.normal(2.0))


def test_only_the_padding_row_of_an_embedding_starts_at_zero():
    plain, padded = (nn.Embedding(6, 3, pad_id=pad_id) for pad_id in (None, 2))
    others = plain.init(KEY)
    np.testing.assert_array_equal(padded.init(KEY)["weight"], others["weight"].at[2].set(0))
    assert padded(others, 2).tolist() == others["weight"][2].tolist() != [0, 0, 0]
    assert not padded.reinit(others, KEY, "weight")["weight"][2].any()
