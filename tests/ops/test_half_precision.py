"""Sums in half precision, forward and backward, accumulate in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax.core import context

N = 1024  # Adding ones in bfloat16 stalls at 256.
IDS, ONES = np.zeros(N, np.int32), np.ones(N, jnp.bfloat16)

# Each gives N for a vector of N ones.
SUMS = {
    "sum": lj.sum,
    "mean": lambda x: lj.mean(x) * N,
    "cumsum": lambda x: lj.cumsum(x)[-1],
    "row_sum": lj.row_sum,
    "col_sum": lambda x: lj.col_sum(x[:, None]),
    "moment": lambda x: lj.moment(x, 2, n=1),
    "var": lambda x: lj.var(lj.cat(x, -x)) * N,
    "squared_norm": lj.squared_norm,
    "squared_frobenius": lj.squared_frobenius,
    "softmax": lambda x: 1 / lj.softmax(x)[0],
    "mse_loss": lambda x: lj.mse_loss(x, 0 * x, "sum"),
    "cross_entropy": lambda x: lj.cross_entropy(-x, x),
    "hinge": lambda x: lj.hinge(lj.cat(x, x[:1]), 0),
    "l1_distance": lambda x: lj.l1_distance(x, 0),
    "dot_product": lambda x: lj.dot_product(x, x),
    "matmul": lambda x: lj.matmul(x, x),
    "mm": lambda x: lj.mm(x[None], x[:, None]),
    "einsum": lambda x: lj.einsum("i->", x),
    "index_add": lambda x: lj.index_add(x, IDS, 0, 1),
    "scatter_add": lambda x: lj.scatter_add(x, IDS, 0, 1),
    "kmh_ngram": lambda x: lj.kmh_ngram(x, N, 0),
    "fold_rows": lambda x: lj.fold_rows(x, N, 0),
    "filter1d_narrow": lambda x: lj.filter1d_narrow(x[:, None], x[:, None]),
}

# Each uses the one entry of its argument N times.
COPIES = {
    "add": lambda x: x + ONES,
    "divide": lambda x: x / ONES,
    "pow": lambda x: lj.pow(x, ONES),
    "maximum": lambda x: lj.maximum(x, 0 * ONES),
    "where": lambda x: lj.where(IDS == 0, x, ONES),
    "mask_fill": lambda x: lj.mask_fill(x, IDS == 1, 0),
    "map2": lambda x: lj.map2(x, ONES, lambda a, b: a * b),
    "average": lambda x: lj.average([x, ONES]) * 2,
    "expand": lambda x: lj.expand(x, N),
    "expand_as": lambda x: lj.expand_as(x, IDS),
    "replicate": lambda x: lj.replicate(x, 0, N),
    "repeat_interleave": lambda x: lj.repeat_interleave(x, N),
    "as_strided": lambda x: lj.as_strided(x, (N,), (0,)),
    "lookup": lambda x: lj.lookup(x, IDS),
    "index_select": lambda x: lj.index_select(x, 0, IDS),
    "getitem": lambda x: x[IDS],
    "matmul": lambda x: lj.matmul(ONES[:, None, None], x[:, None]),
    "colwise_add": lambda x: lj.colwise_add(ONES[None], x),
    "full": lambda x: lj.full((N,), x[0], "bfloat16"),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_do_not_stall(name):
    result = jax.jit(SUMS[name])(lj.Variable(ONES))
    is_loss = name.endswith(("loss", "entropy", "hinge"))
    assert (result.dtype, result.item()) == (jnp.float32 if is_loss else jnp.bfloat16, N)


@pytest.mark.parametrize("name", COPIES)
def test_gradients_do_not_stall(name):
    gradient = jax.jit(jax.grad(lambda x: COPIES[name](lj.Variable(x)).sum().value))(ONES[:1])
    assert (gradient.dtype, gradient.item()) == (jnp.bfloat16, N)


def test_float16_squares_do_not_overflow():
    x = np.full(9, 100, np.float16)
    assert lj.l2_norm(x).item() == lj.euclidean_distance(x, 0).item() == 300
    assert lj.std(np.float16([-300, 300])).item() == 300


def test_lookup_does_not_widen_the_table():
    table = jax.ShapeDtypeStruct((5000, 8), jnp.bfloat16)
    program = jax.jit(lambda table: lj.lookup(table, IDS)).lower(table).as_text()
    assert "5000x8xbf16" in program
    assert "5000x8xf32" not in program


@pytest.mark.parametrize("width", [7, 96, 768])
def test_on_a_gpu_the_norms_of_equal_values_are_zero(width):
    x = jnp.tile(jnp.array([[3.0], [1234.0], [-7e5]], jnp.bfloat16), (1, width))
    layer = lj.nn.BatchNorm(3, affine=False)
    with context.changed(gpu=context.Gpu(0)):
        assert not lj.layer_norm(x, eps=1e-12).any()
        assert not lj.apply(layer, layer.init(jax.random.key(0)), x.T, training=True)[0].any()
