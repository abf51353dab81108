import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn

KEY = jax.random.key(0)


class Net(lj.Module):
    def __init__(self):
        self.encoder = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm(2))
        self.out = nn.Linear(2, 2)


@pytest.fixture(scope="module")
def params():
    return Net().init(KEY)


def test_it_is_a_pytree_of_bare_arrays_with_names_as_paths(params):
    paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
    assert [path[0].key for path in paths] == list(params)
    assert all(isinstance(leaf, jax.Array) for leaf in leaves)
    assert pickle.loads(pickle.dumps(params)) == params
    assert params.count == 6 + 8 + 6


def test_structure_is_names_shapes_dtypes_and_flags():
    def make(init=lambda k, s, d: jnp.ones(s, d), shape=(2,), **options):
        return lj.Registry.init(KEY, w=lj.Parameter(shape, init=init, **options))

    structure = jax.tree.structure(make())
    assert jax.tree.structure(make(lambda k, s, d: jnp.zeros(s, d))) == structure
    for other in (make(shape=(3,)), make(trainable=False), make(dtype="float16")):
        assert jax.tree.structure(other) != structure


def test_frozen_entries_and_buffers_are_constants(params):
    frozen = params.freeze("out.*")
    assert type(params["out.weight"]) is lj.Variable
    assert type(frozen["out.weight"]) is type(params["encoder.1.running_var"]) is lj.Constant
    assert "out.bias" not in frozen.trainable
    assert frozen.unfreeze("*") == params
    assert "encoder.1.running_mean" not in params.unfreeze("*").trainable


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda p: p.freeze("encodr.*"), KeyError, r"Did you mean 'encoder\.\*'"),
        (lambda p: p.select("encoder"), KeyError, r"Did you mean 'encoder\.\*'"),
        (lambda p: p.mask("*.wieght"), KeyError, r"Did you mean '\*\.weight'"),
        (lambda p: p.freeze(), TypeError, "at least one"),
        (lambda p: p["out.wieght"], KeyError, "Did you mean 'out.weight'"),
        (lambda p: p.under("encodr"), KeyError, "Did you mean 'encoder'"),
        (lambda p: p.set({"out.bias": np.ones(3)}), lj.ShapeError, r"\(2,\).*\(3,\)\.$"),
        (lambda p: p.apply_updates({"out.bias": np.ones((2, 2))}), lj.ShapeError, r"mean\(0\)"),
        (lambda p: p.set({"out.bias": np.full(2, 1e300)}), ValueError, "float32"),
        (lambda p: p.merge(p, at="out"), KeyError, "out.encoder"),
        (lambda p: p.labels({"out.*": "a"}), KeyError, "encoder.0.bias"),
        (lambda p: p.freeze("out.*").apply_updates(p.trainable), ValueError, "not trainable"),
        (lambda p: p.astype("float64"), ValueError, "x64"),
        (lambda p: p.next_key(), ValueError, "lj.apply"),
        (lambda p: p.update("encoder.1.running_mean", 0), ValueError, "lj.apply"),
        (lambda p: p[lj.Parameter((2,))], KeyError, "belongs to no model"),
        (lambda p: Net().init(0), TypeError, "jax.random.key"),
    ],
)
def test_mistakes_name_their_cause(params, call, error, words):
    with pytest.raises(error, match=words):
        call(params)


def test_under_and_merge_move_a_sub_model_out_and_in(params):
    alone = nn.Linear(2, 2)
    part = params.under("out")
    x = np.ones((1, 2), np.float32)
    np.testing.assert_array_equal(alone(part, x), Net().out(params, x))
    merged = params.freeze("out.*").merge(part.set({"bias": [7, 8]}), at="out")
    assert merged["out.bias"].tolist() == [7, 8]
    assert merged.is_frozen("out.bias")


def test_labels_and_masks_drive_optax():
    params = lj.Registry({"a.weight": 1.0, "a.bias": 1.0, "b.weight": 1.0, "c": 1.0}).freeze("c")
    rates = {"slow": optax.sgd(0.1), "fast": optax.sgd(0.5)}
    optimizer = optax.chain(
        optax.add_decayed_weights(1.0, mask=params.mask("*.weight")),
        optax.partition(rates, params.labels({"a.*": "slow"}, default="fast")),
    )
    _, grads = lj.backprop(lambda p: sum(p.values()), params)
    updates, _ = optimizer.update(grads, optimizer.init(params.trainable), params.trainable)
    new = {name: x.item() for name, x in params.apply_updates(updates).items()}
    assert new == pytest.approx({"a.weight": 0.8, "a.bias": 0.9, "b.weight": 0.0, "c": 1.0})


def test_a_value_depends_on_its_name_alone():
    one = lj.Registry.init(KEY, b=lj.Parameter((2,)))
    two = lj.Registry.init(KEY, a=lj.Parameter((2,)), b=lj.Parameter((2,)))
    assert one["b"].tolist() == two["b"].tolist() != two["a"].tolist()


@pytest.mark.parametrize(
    ("init", "std"),
    [
        (lj.init.normal(0.3), 0.3),
        (lj.init.uniform(-3, 3), 3**0.5),
        (lj.init.truncated_normal(1.0), 0.8796),
        (lj.init.glorot_uniform(), (2 / 250) ** 0.5),
        (lj.init.glorot_normal(), (2 / 250) ** 0.5),
        (lj.init.he_uniform(), (2 / 200) ** 0.5),
        (lj.init.he_normal(), (2 / 200) ** 0.5),
        (lj.init.lecun_normal(), (1 / 200) ** 0.5),
        (lj.init.orthogonal(), (1 / 200) ** 0.5),
    ],
    ids=repr,
)
def test_init_methods_have_their_spread(init, std):
    assert pickle.loads(pickle.dumps(init)) == init
    values = lj.Registry.init(KEY, w=lj.Parameter((200, 50), init=init))["w"].numpy()
    assert values.std() == pytest.approx(std, rel=0.03)


def test_a_starting_value_is_copied_and_sets_the_shape():
    value = np.array([1, 2])
    declared = lj.Parameter(value=value)
    value[0] = 9
    params = lj.Registry.init(KEY, w=declared, count=lj.Buffer(value=0))
    assert (params["w"].tolist(), params["w"].dtype) == ([1, 2], np.float32)
    assert params["count"].dtype == np.int32
    with pytest.raises(lj.ShapeError, match=r"\(3,\).*\(2,\)"):
        lj.Parameter((3,), value=value)
