"""Any pytree in a file."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import lampjax as lj
from tests.train.problems import KEY, MODEL, assert_identical, classifier_loss


def tree(seed):
    params = MODEL.init(jax.random.key(seed)).freeze("4.bias")
    return {
        "params": params,
        "opt": optax.masked(optax.adam(0.1), params.trainable.mask("0.*")).init(params.trainable),
        "keys": jax.random.split(jax.random.key(seed, impl="rbg"), 2),
        "rest": (seed, seed / 3, bool(seed), None, np.full(2, seed + 2**40)),
        "variable": lj.Variable(jnp.full(2, seed, jnp.bfloat16)),
    }


def test_it_comes_back_with_its_types(tmp_path):
    lj.io.save(path := tmp_path / "loop.safetensors", saved := tree(1))
    loaded = lj.io.load(path, like=tree(0))
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    assert [*map(type, jax.tree.leaves(loaded))] == [*map(type, jax.tree.leaves(saved))]
    assert loaded["keys"].dtype == saved["keys"].dtype and loaded["rest"][:4] == saved["rest"][:4]
    assert_identical(loaded, saved)
    with safetensors.safe_open(path, "numpy") as file:
        assert {"params/0.weight", "opt/inner_state/0/mu/0.weight", "rest/4"} <= {*file.keys()}


def test_a_train_state_loads_like_its_shapes(tmp_path):
    trainer = lj.Trainer(classifier_loss, optax.adam(0.1), ema=0.9)
    lj.io.save(tmp_path / "state", state := trainer.init(MODEL.init(KEY), KEY))
    assert_identical(lj.io.load(tmp_path / "state", like=jax.eval_shape(lambda: state)), state)


def test_a_difference_or_a_leaf_that_is_no_array_is_named(tmp_path):
    lj.io.save(path := tmp_path / "tree", {"a": np.ones(2), "b": (1, 2)})
    with pytest.raises(ValueError, match=r"(?s)(?=.*b/1)(?=.*\bc\b)(?=.*\(3,\))"):
        lj.io.load(path, like={"a": np.ones(3), "b": (1,), "c": 0})
    with pytest.raises(TypeError, match="name"):
        lj.io.save(path, {"name": "text"})
    with pytest.raises(ValueError, match="'a/b'"):
        lj.io.save(path, {"a/b": 1, "a": {"b": 2}})
    assert lj.io.load(path, like={"a": np.zeros(2), "b": (0, 0)})["b"] == (1, 2)
