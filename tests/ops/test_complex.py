"""Every op is right on complex numbers, or refuses them."""

import operator

import jax
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn
from tests.ops.table import KEY, TABLE, quick_jit
from tests.train.problems import fit


def square(z):
    return np.abs(z) ** 2


def hermitian(z):
    return (z + z.conj().T) / 2


#: The ops that take complex numbers and are no analytic functions of them.
FORMULAS = {
    "abs": np.abs,
    "sign": lambda z: z / np.abs(z),
    "round": np.round,
    "isnan": np.isnan,
    "isfinite": np.isfinite,
    "make_boolean_mask": lambda z: z == 2,
    "l2_norm": lambda z: np.linalg.norm(z, axis=1),
    "squared_norm": lambda z: square(z).sum(1),
    "squared_frobenius": lambda z: square(z).sum(),
    "var": lambda z: z.var(1),
    "variance": lambda z: z.var(1, ddof=1),
    "std": lambda z: z.std(1),
    "mse_loss": lambda a, b: square(a - b),
    "l1_loss": lambda a, b: np.abs(a - b),
    "l1_distance": lambda a, b: np.abs(a - b).sum(1),
    "squared_distance": lambda a, b: square(a - b).sum(1),
    "euclidean_distance": lambda a, b: np.linalg.norm(a - b, axis=1),
    "pinv": np.linalg.pinv,
    "cholesky": lambda z: np.linalg.cholesky(hermitian(z)),
}


@pytest.mark.parametrize("sample", [s for s in TABLE if s.floats], ids=operator.attrgetter("name"))
def test_an_op_is_right_or_refuses(sample):
    """An analytic op at x + iv equals the Taylor series, in v, of the real op at x."""
    rng = np.random.default_rng(0)
    start = [sample.tensors[i].astype(np.float64) for i in sample.floats]
    direction = [rng.uniform(-1, 1, x.shape) for x in start]

    def along(t):
        return sample.on_floats(*(x + t * v for x, v in zip(start, direction, strict=True)))

    def slope(f):
        return lambda t: jax.jvp(f, (t,), (1.0,))[1]

    with jax.enable_x64():
        try:
            jax.eval_shape(along, 1j)
        except TypeError as error:
            assert f"{sample.name}: " in str(error)
            assert "is complex" in str(error) or "imaginary part" in str(error)
            return
        if sample.name in FORMULAS:
            points = (x + 0.5j * v for x, v in zip(start, direction, strict=True))
            got, want = quick_jit(along)(0.5j), FORMULAS[sample.name](*points)
            assert got.dtype == want.dtype
            np.testing.assert_allclose(got, want, atol=1e-12)
            return
        h = 1e-4
        got, value, first = quick_jit(lambda: (along(1j * h), along(0.0), slope(along)(0.0)))()
    assert got.dtype == np.complex128
    np.testing.assert_allclose(got.real, value, rtol=1e-4, atol=1e-4)
    if sample.true_gradient:
        np.testing.assert_allclose(np.asarray(got.imag) / h, first, rtol=1e-4, atol=1e-4)


def test_a_gradient_points_uphill():
    z = lj.Variable([1 + 2j, -3j])
    for f in (lj.squared_norm, lambda z: (z.conj() * z).real.sum(), lambda z: lj.l2_norm(z) ** 2):
        for gradient in (lj.grad(f)(z), lj.jacobian(f)(z), lj.vjp(f, z)[1]()[0]):
            np.testing.assert_allclose(gradient, [2 + 4j, -6j], rtol=1e-6)
    assert lj.vjp(lambda z: 1j * z, z)[1](np.full(2, 1j))[0].tolist() == [1, 1]
    assert lj.grad(lj.l2_norm)(0 * z).tolist() == [0, 0]
    assert lj.check_grad(lambda z: z.exp() * z.imag, z, order=2)
    with pytest.raises(AssertionError):
        lj.check_grad(lambda z: z.real + z.imag.detached(), z)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"precision": "float16", "ema": 0.5}])
def test_complex_weights_descend_and_are_stored(options, tmp_path):
    trainer = lj.Trainer(lambda params: abs(params["w"]) ** 2, optax.sgd(0.25), **options)
    start = trainer.init(lj.Registry({"w": 1 + 1j}), KEY)
    state, _ = fit(trainer, start, [()] * 2 * options.get("accumulate", 1), checkpoint=tmp_path)
    assert state.params["w"].item() == pytest.approx(0.25 + 0.25j)
    lj.io.save(tmp_path / "w", trainer.restore(tmp_path, like=start).params)
    assert lj.io.load(tmp_path / "w") == state.params


def test_a_complex_start_keeps_its_imaginary_part():
    params = lj.Registry.init(
        KEY,
        a=lj.Parameter((2,), init=lambda key, shape, dtype: np.full(shape, 1 + 2j)),
        b=lj.Parameter((2,), init=lj.init.constant(1 + 2j)),
        c=lj.Parameter(value=[1 + 2j] * 2),
        d=lj.Parameter((99,), dtype="complex64"),
    )
    assert [params[name].tolist() for name in "abc"] == [[1 + 2j] * 2] * 3
    assert params["d"].imag.std().item() == pytest.approx(0.1 / 12**0.5, rel=0.2)
    layer, x = nn.Linear(2, 3), np.array([1j, 2])
    params = layer.init(KEY, "complex64")
    np.testing.assert_allclose(
        layer(params, x), x @ params["weight"].numpy() + params["bias"], 1e-5
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda z: lj.Variable(z, "float32"),
        lambda z: lj.Variable(z).astype("float32"),
        lambda z: lj.Variable(z) < 1,
        lambda z: lj.Parameter(value=z, dtype="float32"),
        lambda z: lj.Registry({"w": [0.0]}).set({"w": z}),
        lambda z: lj.Registry({"w": [0.0]}).apply_updates({"w": z}),
        lambda z: lj.apply(norm := nn.BatchNorm(1), norm.init(KEY), [z, z]),
        lambda z: (rnn := nn.GRU(1, 1))(rnn.init(KEY), [[z]]),
        lambda z: lj.metrics.accuracy([z], [0]),
    ],
)
def test_no_way_in_drops_an_imaginary_part(call):
    with pytest.raises(TypeError, match="complex|imaginary"):
        call(np.array([1 + 2j]))
