"""Each device, and each way of tracing, gets a form that suits it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import lampjax as lj
from lampjax.core import context
from lampjax.core.tracing import jaxprs
from tests.kernels.compare import assert_close, normal, quickly

W, X = normal(0, (3, 3, 8, 8), (4, 6, 6, 8))


def model(w, x):
    x = lj.max_pool2d(lj.conv2d(x, w / 8, padding="same"), 2)
    return lj.linear(lj.attention(x, x, x, causal=True), w[0, 0]).value


def gradient(w, x):
    return jax.grad(lambda w, x: jnp.sin(model(w, x)).sum(), (0, 1))(w, x)


@pytest.fixture(scope="module")
def expected():
    return quickly(gradient)(W, X)


def operations(platform):
    text = export.export(jax.jit(gradient), platforms=[platform])(W, X).mlir_module()
    return text, set(re.findall(r"stablehlo\.(\w+)", text))


def test_a_gpu_gets_its_own_convolution_and_no_scatter():
    with context.changed(gpu=context.Gpu(9, is_present=False)):
        _, names = operations("cuda")
    assert "convolution" in names
    assert not {"while", "select_and_scatter"} & names


def test_a_tpu_gets_its_own_convolution_and_pooling():
    text, names = operations("tpu")
    assert {"reduce_window", "select_and_scatter"} <= names
    assert not {"while", "optimization_barrier"} & names
    assert "[f, 0, 1, b]x[i, 0, 1, o]->[0, 1, b, f]" in text


def test_a_cpu_gets_no_select_and_scatter():
    assert "select_and_scatter" not in operations("cpu")[1]


def test_portable_forms_use_only_ordinary_primitives(expected):
    with context.changed(portable=True):
        program = jax.make_jaxpr(model)(W, X)
        assert_close(quickly(gradient)(W, X), expected)
    names = " ".join(eqn.primitive.name for eqn in jaxprs.equations(program))
    assert not re.search("lampjax|platform_index|cond|scan|reduce_window", names)


def test_a_symbolic_batch(expected):
    x = jax.ShapeDtypeStruct(export.symbolic_shape("n, 6, 6, 8"), np.float32)
    assert_close(quickly(export.export(jax.jit(gradient))(W, x).call)(W, X), expected)


def test_a_sharded_batch_is_never_gathered(expected):
    x = jax.device_put(X, NamedSharding(Mesh(jax.devices(), "data"), P("data")))
    compiled = quickly(gradient).lower(W, x).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert_close(compiled(W, x), expected)


def test_inside_shard_map(expected):
    specs = (P(), P("data"))
    split = jax.shard_map(
        gradient, mesh=Mesh(jax.devices(), "data"), in_specs=specs, out_specs=specs
    )
    assert_close(quickly(split)(W, X), expected)


def test_on_an_explicit_mesh(expected):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        assert_close(quickly(gradient)(W, jax.device_put(X, P("data"))), expected)


@pytest.mark.parametrize("manual", [False, True])
def test_attention_holds_no_scores_where_types_have_the_sharding(manual):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Explicit,))
    shape = (mesh.size, 16384, 1, 8)
    x = jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, P("data")))
    f = jax.grad(lambda x: lj.attention(x, x, x).value.sum())
    f = jax.shard_map(f, mesh=mesh, out_specs=P("data")) if manual else f
    with jax.set_mesh(mesh):
        assert "16384x16384" not in jax.jit(f).lower(x).as_text()


def test_half_precision_keeps_its_dtype_and_stays_close():
    half = quickly(model)(W.astype(jnp.bfloat16), X.astype(jnp.bfloat16))
    assert half.dtype == jnp.bfloat16
    assert_close(np.asarray(half, np.float32), quickly(model)(W, X), tolerance=0.2)
