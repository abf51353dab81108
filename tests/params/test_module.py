import copy
import dataclasses
import functools
import inspect
import pickle

import jax
import numpy as np
import pytest

import lampjax as lj
from lampjax import nn

KEY = jax.random.key(0)
X = np.ones((1, 2), np.float32)


class Holder(lj.Module):
    def __init__(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)


@dataclasses.dataclass
class Config:
    width: int


def test_names_reach_into_containers():
    def weight():
        return lj.Parameter((1,))

    model = Holder(blocks=[Holder(w=weight()), (weight(),)], heads={"a": weight()})
    assert list(model.parameters()) == ["blocks.0.w", "blocks.1.0", "heads.a"]


def test_every_call_takes_the_whole_registry():
    layer = nn.Linear(2, 2)
    model = Holder(first=layer, second=nn.Linear(2, 2))
    params = model.init(KEY)
    expected = X @ params["second.weight"].numpy() + params["second.bias"].numpy()
    np.testing.assert_allclose(model.second(params, X), expected, rtol=1e-6)
    with pytest.raises(KeyError, match="names and shapes differ"):
        layer(params, X)
    with pytest.raises(KeyError, match="names and shapes differ"):
        Holder(second=nn.Linear(2, 2)).second(params, X)


def test_ties_hold_at_any_depth_and_deepcopy_breaks_them():
    layer = nn.Linear(2, 2, bias=False)
    model = Holder(a=Holder(x=layer), b=Holder(y=Holder(z=layer)), c=copy.deepcopy(layer))
    assert list(model.parameters()) == ["a.x.weight", "c.weight"]
    assert list(Holder(m=model, n=model.b).parameters()) == ["m.a.x.weight", "m.c.weight"]
    assert list(Holder(m=pickle.loads(pickle.dumps(model))).parameters()) == [
        "m.a.x.weight",
        "m.c.weight",
    ]
    assert copy.deepcopy(model.c) == nn.Linear(2, 2, bias=False)


def test_a_module_is_frozen_all_the_way_down():
    sizes, table, config = [1], np.zeros(2), Config(3)
    model = Holder(sizes=sizes, table=table, config=config, named={"a": 1})
    sizes.append(2)
    table[0] = config.width = 5
    assert (model.sizes, model.table[0], model.config.width) == ([1], 0, 3)
    with pytest.raises(AttributeError, match="frozen"):
        model.sizes = []
    with pytest.raises(TypeError, match="frozen"):
        model.sizes.append(2)
    with pytest.raises(TypeError, match="frozen"):
        model.named["b"] = 2
    with pytest.raises(TypeError, match="field buffer holds a bytearray"):
        Holder(buffer=bytearray())


def test_a_subclass_freezes_after_its_own_init():
    class Wider(nn.Linear):
        def __init__(self, width: int):
            super().__init__(width, width)
            self.gain = lj.Parameter((width,))

    assert list(Wider(2).parameters()) == ["weight", "bias", "gain"]
    assert list(inspect.signature(Wider).parameters) == ["width"]


def test_equality_is_by_structure():
    def make(x=1, table=(0.0,), slope=0.1):
        act = functools.partial(lj.leaky_relu, negative_slope=slope)
        return Holder(x=x, table=np.array(table), act=act, layer=nn.Linear(2, 2), config=Config(1))

    assert make() == make() == pickle.loads(pickle.dumps(make()))
    assert hash(make()) == hash(make())
    assert make() not in [make(x=1.0), make(x=True), make(table=(1.0,)), make(slope=0.2)]


def test_equal_models_never_recompile(compilations):
    def make():
        return nn.MLP([2, 2, 2])

    params = make().init(KEY)
    call = jax.jit(lambda model, params, x: model(params, x))
    first = make()
    call(first, params, X), jax.jit(first)(params, X), lj.jit(first)(params, X)
    compilations.clear()
    params = make().init(jax.random.key(1))
    call(make(), params, X), jax.jit(make())(params, X), lj.jit(make())(params, X)
    assert compilations == []


def test_a_dataclass_module_compares_as_a_module_does():
    @dataclasses.dataclass
    class Scale(lj.Module):
        width: int

        def __post_init__(self):
            self.gain = lj.Parameter((self.width,))

        def __call__(self, params):
            return params[self.gain]

    model = Holder(a=Scale(2), b=Scale(2))
    params = model.init(KEY)
    assert jax.jit(model.a)(params).tolist() == params["a.gain"].tolist()
    assert jax.jit(model.b)(params).tolist() == params["b.gain"].tolist()


def test_a_call_without_params_first_says_so():
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"model\(params, ...\).*got ndarray"):
        layer(X, layer.init(KEY))


def test_a_dict_of_weights_is_told_to_become_a_registry():
    layer, weights = nn.Linear(2, 1), {"weight": [[2.0], [3.0]], "bias": [1.0]}
    with pytest.raises(TypeError, match=r"got dict.*lj.Registry\(weights\)"):
        layer(weights, X)
    assert layer(lj.Registry(weights), X).item() == 6


def test_a_registry_as_a_field_is_told_where_its_values_go():
    with pytest.raises(TypeError, match=r"teachers.0 holds a Registry.*merge\(values, at="):
        Holder(teachers=[nn.Linear(2, 1).init(KEY)])


def test_a_stacked_ensemble_needs_vmap():
    layer = nn.Linear(2, 2)
    stack = jax.vmap(layer.init)(jax.random.split(KEY, 2))
    assert jax.vmap(layer, (0, None))(stack, X).shape == (2, 1, 2)
    with pytest.raises(lj.ShapeError, match="vmap"):
        layer(stack, X)


def test_replace_keeps_ties_and_leaves_the_original():
    shared = nn.Linear(2, 2, bias=False)
    model = Holder(a=Holder(x=shared), b=shared, c=nn.Linear(2, 2, bias=False))
    new = model.replace("b", lambda old: nn.Linear(2, 5, bias=False))
    shapes = {name: declared.shape for name, declared in new.parameters().items()}
    assert shapes == {"a.x.weight": (2, 5), "c.weight": (2, 2)}
    assert model.b.weight.shape == (2, 2)
    for globs in (["a.*", "c"], [["a.*", "c"]]):
        new = model.replace(*globs, lambda old: nn.Linear(2, 5, bias=False))
        assert [declared.shape for declared in new.parameters().values()] == [(2, 5)] * 2
    with pytest.raises(KeyError, match="no sub-module matches 'd'"):
        model.replace("d", lambda old: old)


def test_replace_inside_repeat_stacks_the_new_parameters():
    model = nn.Repeat(nn.Sequential(nn.Linear(2, 2)), 3)
    new = model.replace("layer.0", lambda old: nn.Sequential(old, nn.Linear(2, 2, bias=False)))
    params = new.init(KEY)
    assert params["layer.0.0.weight"].shape == params["layer.0.1.weight"].shape == (3, 2, 2)
    assert new(params, X).shape == (1, 2)


def test_reinit_draws_only_the_matching_entries():
    model = nn.Linear(2, 2)
    params, other = model.init(KEY), jax.random.key(1)
    assert model.reinit(params, other, "bias") == params.merge(model.init(other).select("bias"))
