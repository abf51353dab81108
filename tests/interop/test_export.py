import importlib.util
import logging
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lampjax as lj
from lampjax import nn
from lampjax.interop import export, onnx

KEY = jax.random.key(0)
NOTHING = lj.Registry({})
needs_onnx = pytest.mark.skipif(
    not importlib.util.find_spec("jax2onnx"), reason="needs the extra lampjax[onnx]"
)


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def run_onnx(path, *inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, {x.name: y for x, y in zip(session.get_inputs(), inputs, strict=True)})


def with_random_weights(model):
    """Quicker than `init`, which compiles, and no bias or gain is left at a neutral value."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, KEY)
    return jax.tree.map(lambda x: jnp.asarray(rng.uniform(-0.3, 0.3, x.shape).astype("f4")), shapes)


class Transformer(lj.Module):
    def __init__(self):
        self.tokens = nn.Embedding(11, 8)
        self.positions = lj.Parameter((5, 8))
        self.blocks = nn.Repeat(nn.TransformerBlock(8, 2), 2, remat=True)

    def __call__(self, params, ids):
        x = self.tokens(params, ids) + params[self.positions]
        return self.tokens.attend(params, self.blocks(params, x, causal=True))


def cnn():
    def pool(x):
        return lj.max_pool2d(x.relu(), 2)

    first, second = nn.Conv2d(1, 4, 3, padding="same"), nn.Conv2d(4, 4, 3, padding="same")
    return nn.Sequential(
        first, pool, second, pool, lambda x: x.reshape(x.shape[0], -1), nn.Linear(16, 3)
    )


MODELS = {
    "mlp": (lambda: nn.MLP([4, 6, 3], dropout=0.5), floats(3, 4)),
    "cnn": (cnn, floats(3, 8, 8, 1)),
    "transformer": (Transformer, np.arange(15, dtype="int32").reshape(3, 5) % 11),
}


@needs_onnx
@pytest.mark.parametrize("name", MODELS)
def test_onnxruntime_matches_at_two_batch_sizes(tmp_path, name):
    model, x = MODELS[name][0](), MODELS[name][1]
    params, cumsum, handlers = with_random_weights(model), jnp.cumsum, logging.root.handlers[:]
    export(model, params, x[:1], path=tmp_path / "m.onnx")
    expected = jax.jit(model)(params, x).numpy()
    for size in 2, 3:
        (y,) = run_onnx(tmp_path / "m.onnx", x[:size])
        np.testing.assert_allclose(y, expected[:size], rtol=0, atol=1e-4)
    assert os.listdir(tmp_path) == ["m.onnx"]
    assert jnp.cumsum is cumsum and logging.root.handlers == handlers


@needs_onnx
def test_what_the_converter_lacks_is_rewritten(tmp_path):
    kernel = floats(3, 3, 2, 2)

    def f(params, x):
        jax.random.split(jax.random.key(0))  # Has no ONNX form, but nothing depends on it.
        window = (1, 3, 2, 1), (1, 2, 1, 1), "SAME"
        return (
            lax.reduce_window(x, -np.inf, lax.max, *window),
            lax.reduce_window(x, 0.0, lax.add, *window, window_dilation=(1, 1, 2, 1)),
            lax.conv_transpose(x, kernel, (2, 3), ((1, -1), (2, 2))),
            *lax.scan(lambda h, x: (h / 2 + x, h), x[:, 0], x.swapaxes(0, 1), reverse=True),
            lax.cond(x[0, 0, 0, 0] > 0, jnp.sin, jnp.cos, x),
            lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * 2), (0, x))[1],
            jnp.tile(jnp.stack(jnp.unstack(x, axis=3), 1), (1, 1, 2, 1)),
        )

    x = floats(3, 4, 4, 2)
    export(f, NOTHING, x[1:], path=tmp_path / "f.onnx")
    for got, want in zip(run_onnx(tmp_path / "f.onnx", x), jax.jit(f)(NOTHING, x), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


@needs_onnx
@pytest.mark.parametrize(("weights", "data"), [("bfloat16", "float32"), ("float64", "float64")])
def test_onnx_in_other_precisions(tmp_path, weights, data):
    x = floats(3, 2).astype(data)
    with jax.enable_x64():
        params = lj.Registry({"w": np.eye(2) * 2}).astype(weights)
        export(lambda p, x: x @ p["w"], params, x[:1], path=tmp_path / "f.onnx")
    np.testing.assert_array_equal(run_onnx(tmp_path / "f.onnx", x)[0], 2 * x, strict=True)
    assert jax.dtypes.canonicalize_dtype(float) == "float32", "x64 mode was left on"


def test_stablehlo_with_sharded_weights_and_several_inputs(tmp_path):
    def f(params, batch, shift):
        return {"y": params.rows("table", batch["ids"]) * batch["scale"] + shift}

    table, path = floats(4, 3), tmp_path / "f.stablehlo"
    lj.io.save(path, {"table": table})
    params = lj.io.load(path, mesh=jax.make_mesh((4,), ("data",), devices=jax.devices("cpu")))
    export(f, params, {"ids": [0, 1], "scale": 2.0}, lj.Variable(floats(3)), path=str(path))
    batch = {"ids": np.array([3, 2, 1, 0, 4], "int32"), "scale": np.float32(3)}
    y = jax.export.deserialize(path.read_bytes()).call(batch, floats(3))["y"]
    np.testing.assert_allclose(y[:4], table[::-1] * 3 + floats(3), atol=1e-6)
    assert np.isnan(y[4]).all(), "an id out of range gives NaN"
    with pytest.raises(IndexError, match="out of range"):
        export(f, params, {"ids": [0, 4], "scale": 2.0}, floats(3), path=path)


@pytest.mark.parametrize("suffix", ["stablehlo", pytest.param("onnx", marks=needs_onnx)])
def test_refusals_name_the_cause_and_keep_the_old_file(tmp_path, suffix):
    def calls_python(params, x):
        return jax.pure_callback(np.sin, x, x)

    def counts(params, x):
        return x * len(x)

    path, x = tmp_path / f"f.{suffix}", floats(2, 3)
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="calls_python cannot be exported.*callback"):
        export(calls_python, NOTHING, x, path=path)
    with pytest.raises(ValueError, match="counts cannot be exported.*fixed_batch=True"):
        export(counts, NOTHING, x, path=path)
    with pytest.raises(TypeError, match="0 inputs"):
        export(counts, NOTHING, path=path)
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == [path.name]
    export(counts, NOTHING, x, path=path, fixed_batch=True)
    assert path.read_bytes() != b"old"


@needs_onnx
def test_a_conversion_that_is_wrong_at_another_batch_size_is_refused(tmp_path, monkeypatch):
    convert = onnx.convert
    monkeypatch.setattr(onnx, "convert", lambda _, xs: convert(lambda x: x.sum(0) / 2, xs))
    with pytest.raises(ValueError, match="output 0 comes out wrong"):
        export(lambda p, x: x.mean(0), NOTHING, floats(2, 3), path=tmp_path / "f.onnx")
    assert not os.listdir(tmp_path)


def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"lampjax\[onnx\]"):
        export(lambda p, x: x, NOTHING, floats(2), path=tmp_path / "f.onnx")
