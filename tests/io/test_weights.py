from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import lampjax as lj
from lampjax import nn
from lampjax.core.sharding import checked_mesh, split_weight
from lampjax.params.spec import Entry

HERE = Path(__file__).parent
DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "int8", "int16", "int32", "complex64"),
    *("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz"),
]
NAMES = ["w", "a.10", "a.2", "", "__metadata__", "___metadata__", "<b>x</b>", '"\\\n\0', "重み🙂"]


class Net(lj.Module):
    def __init__(self, width=4, sparse=True, extra="gain"):
        self.table = (lj.LookupParameter if sparse else lj.Parameter)(value=np.ones((8, width)))
        self.fixed = lj.Parameter(value=np.arange(width) / 2, trainable=False)
        self.count = lj.Buffer(value=3)
        self.more = {extra: lj.Parameter(value=2.0)}

    def __call__(self, params):
        return params[self.table] * params[self.more["gain"]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.safetensors"


@pytest.fixture
def params():
    return Net().init(jax.random.key(0))


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()


def random_entry(rng, name):
    dtype, shape = (
        jnp.dtype(rng.choice(DTYPES)),
        tuple(rng.integers(0, 4, rng.integers(4)).tolist()),
    )
    size = int(np.prod(shape)) * dtype.itemsize
    bits = rng.integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    kind = str(rng.choice(["parameter", "buffer", "lookup"]))
    entry = Entry(name, shape, dtype.name, kind, bool(rng.integers(2)))
    return entry, jax.device_put(bits.view(dtype).reshape(shape))


def test_random_registries_come_back_bit_for_bit(path):
    rng = np.random.default_rng(0)
    for count in [0, *rng.integers(1, len(NAMES) + 1, 40)]:
        names = [NAMES[i] for i in rng.permutation(len(NAMES))[:count]]
        params = lj.Registry.from_entries(random_entry(rng, name) for name in names)
        lj.io.save(path, params)
        assert_identical(lj.io.load(path), params)
        assert_identical(lj.io.load(path, like=params), params)


def test_parts_and_ensembles_keep_their_structure(path, params):
    stacked = jax.tree.map(lambda x: jax.device_put(np.stack([x, x])), params)
    for saved in params.trainable, params.under("more"), params.freeze("count"), stacked:
        lj.io.save(path, saved)
        assert_identical(lj.io.load(path), saved)
        assert_identical(lj.io.load(path, like=jax.eval_shape(lambda p: p, saved)), saved)
    with pytest.raises(lj.ShapeError, match=r"table has shape \(2, 8, 4\)"):
        lj.io.load(path, like=Net())


def test_non_contiguous_numpy_leaves(path):
    x = np.arange(12.0).reshape(3, 4)
    params = lj.Registry({"w": x.T[::-1]})
    lj.io.save(path, params.with_arrays({"w": x.T[::-1]}))
    assert_identical(lj.io.load(path), params)


def test_loaded_values_do_not_follow_the_file(path):
    lj.io.save(path, {"w": np.ones(2**16, "float32")})
    loaded = lj.io.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert loaded["w"].numpy().all()


def test_sharded_both_ways(path, params):
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))
    lj.io.save(path, params)
    loaded = lj.io.load(path, like=Net(), mesh=mesh)
    assert_identical(loaded, params)
    for x in jax.tree.leaves(loaded):
        assert x.sharding == split_weight(checked_mesh(mesh), x.shape)
    assert loaded["table"].value.addressable_shards[0].data.shape == (2, 4)
    lj.io.save(path, loaded)
    assert_identical(lj.io.load(path), params)


def test_flags_come_from_our_file_and_kinds_from_like(path, params):
    lj.io.save(path, params.unfreeze("fixed").freeze("table"))
    loaded = lj.io.load(path, like=Net(sparse=False))
    assert list(loaded.trainable) == ["fixed", "more.gain"]
    assert loaded.entry("table").kind == "parameter"
    assert Net(sparse=False)(loaded).shape == (8, 4)


def test_another_tools_file_takes_its_flags_from_like(path, params):
    arrays = {name: np.asarray(x) for name, x in params.items()} | {"count": np.array(3, "int64")}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    assert_identical(lj.io.load(path, like=Net()), params)
    assert_identical(lj.io.load(path, like=params.freeze("*")), params.freeze("*"))
    assert list(lj.io.load(path).trainable) == ["fixed", "more.gain", "table"]
    safetensors.numpy.save_file({"ids": np.array([2**32 + 1])}, path)
    with pytest.raises(ValueError, match="ids: 4294967297 does not fit"):
        lj.io.load(path)


def test_safetensors_reads_ours(path, params):
    lj.io.save(path, params)
    arrays = safetensors.numpy.load_file(path)
    assert arrays.keys() == params.keys()
    assert all(np.array_equal(x, params[name]) for name, x in arrays.items())


def test_like_lists_every_difference(path, params):
    lj.io.save(path, Net(5, extra="bias").init(jax.random.key(0), "float16"))
    with pytest.raises(lj.ShapeError) as caught:
        lj.io.load(path, like=params)
    for line in (
        "table has shape (8, 5) in the file, but (8, 4)",
        "fixed has shape (5,)",
        "fixed has dtype float16 in the file, but float32",
        "more.gain is missing",
        "more.bias is in the file",
    ):
        assert line in str(caught.value)


def test_a_model_takes_any_float_but_no_other_dtype(path, params):
    lj.io.save(path, params.astype("bfloat16"))
    assert_identical(lj.io.load(path, like=Net()), params.astype("bfloat16"))
    lj.io.save(path, dict(params) | {"more.gain": 2, "count": 3.0})
    with pytest.raises(ValueError, match="(?s)count has dtype float32.*more.gain has dtype int32"):
        lj.io.load(path, like=Net())


def test_stacked_layers_load_like_their_model(path):
    model = nn.Repeat(Net(sparse=False), 2)
    lj.io.save(path, params := model.init(jax.random.key(0)))
    assert_identical(lj.io.load(path, like=model), params)


def test_our_float64_is_exact_or_refused(path):
    with jax.enable_x64():
        lj.io.save(path, params := lj.Registry({"w": np.array([0.1])}))
        assert_identical(lj.io.load(path), params)
    with pytest.raises(ValueError, match="w: dtype float64 needs JAX's x64 mode"):
        lj.io.load(path)


def test_what_cannot_be_saved(path, params):
    with pytest.raises(TypeError, match="Save its Registry"):
        lj.io.save(path, Net())
    with pytest.raises(TypeError, match="w has dtype int4"):
        lj.io.save(path, {"w": np.zeros(2, jnp.int4)})
    with pytest.raises(TypeError, match="more.gain cannot be saved"):
        lj.io.save(path, params.labels({}, default="adam"))
    assert not path.exists()


def test_a_stored_file_of_version_1(params):
    assert_identical(lj.io.load(HERE / "version1.safetensors"), params)


def test_a_stored_file_from_pytorch():
    """It holds torch.arange(6).reshape(2, 3) in each dtype, under the dtype's name."""
    loaded = lj.io.load(HERE / "pytorch.safetensors")
    assert set(loaded) == {"bfloat16", "bool", "float8_e4m3fn", "float16", "float64", "int64"}
    for name, x in loaded.items():
        assert x.dtype == jax.dtypes.canonicalize_dtype(jnp.dtype(name))
        assert np.array_equal(x.numpy(), np.arange(6).reshape(2, 3).astype(x.dtype))


def test_a_stored_lora_that_does_not_say_its_scale_opens():
    """Release 0.2.0 wrote it."""
    model = nn.LoRA(nn.Linear(2, 2), rank=1, alpha=4)
    for like in (model, None):
        params = lj.io.load(HERE / "version1_lora.safetensors", like=like)
        assert model(params, [1.0, 0.0]).tolist() == [6, 6]
