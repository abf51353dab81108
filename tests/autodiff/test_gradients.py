import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax import nn

KEY = jax.random.key(0)


def test_a_model_matches_finite_differences_to_second_order():
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), lj.tanh)
    x = np.random.default_rng(0).normal(size=(2, 3))
    loss = lj.jit(lambda params, x: lj.softmax_cross_entropy(model(params, x), np.array([0, 2])))
    assert lj.check_grad(loss, model.init(KEY), x, order=2)


def test_check_grad_finds_a_wrong_derivative():
    with pytest.raises(AssertionError, match=r"input 0\['w'\]"):
        lj.check_grad(lambda p: lj.flip_gradient(p["w"]) ** 2, lj.Registry({"w": 1.0}))


@pytest.mark.parametrize("order", [*itertools.permutations(["jit", "vmap", "grad"])], ids="-".join)
@pytest.mark.parametrize("library", [lj, jax], ids=["lj", "jax"])
def test_jit_vmap_and_grad_compose_in_any_order(order, library):
    def f(x):
        return x.sin() * x

    for name in order:
        f = lj.grad(lambda x, f=f: f(x).sum()) if name == "grad" else getattr(library, name)(f)
    x = np.array([0.5, 2.0], np.float32)
    np.testing.assert_allclose(f(lj.Variable(x)), np.cos(x) * x + np.sin(x), rtol=1e-5)


def test_grad_nests_and_works_with_jvp_and_plain_jax_grad():
    x = lj.Variable(2.0)
    cube = lambda x: x * x * x  # noqa: E731
    assert lj.grad(lj.grad(cube))(x).item() == 12
    assert jax.jvp(lj.grad(cube), (x,), (lj.Variable(1.0),))[1].item() == 12
    assert jax.grad(lambda x: cube(x).value)(x).item() == 12


def test_the_gradient_has_the_structure_of_the_argument():
    params = lj.Registry({"w": 2.0, "frozen": 3.0}).freeze("frozen")
    tree = {"params": params, "c": lj.Constant(5.0), "n": 7, "array": jnp.float32(11)}
    grads, aux = lj.grad(
        lambda t: (
            t["params"]["w"] * t["params"]["frozen"] * t["c"] * t["n"] * t["array"],
            "a" > "",
        ),
        has_aux=True,
    )(tree)
    assert aux
    assert grads["params"] == params.trainable.set({"w": 3.0 * 5 * 7 * 11})
    assert (grads["c"], grads["n"], grads["array"]) == (None, None, 2 * 3 * 5 * 7)
    assert jax.tree.structure(lj.zero_grad(tree)) == jax.tree.structure(grads)
    assert lj.grad(lambda a, b: a * b, argnums=(1, 0))(2.0, 3.0) == (2, 3)


@pytest.mark.parametrize(
    ("f", "x", "error", "words"),
    [
        (lambda x: x, lj.Variable([1.0, 2.0]), lj.ShapeError, r"scalar.*\(2,\)"),
        (lambda x: (x, x), 1.0, TypeError, "has_aux"),
        (lambda x: x > 0, 1.0, TypeError, "float"),
        (lambda x: x, lj.Constant(1.0), TypeError, "nothing to differentiate"),
        (lambda x: x * 1.0, 1, TypeError, "nothing to differentiate"),
        (lambda p: p["w"], lj.Registry({"w": 1.0}).freeze("w"), TypeError, "unfreeze"),
    ],
)
def test_mistakes_name_their_cause(f, x, error, words):
    with pytest.raises(error, match=words):
        lj.grad(f)(x)


def test_vjp_gives_one_gradient_per_argument():
    y, pullback = lj.vjp(lambda a, b, n: a * b * n, lj.Variable([1.0, 2.0]), lj.Constant(3.0), 2)
    assert y.tolist() == [6, 12]
    assert pullback()[0].tolist() == [6, 6]
    assert pullback(lj.Variable([1.0, 0.0]))[1:] == (None, None)
    with pytest.raises(lj.ShapeError, match=r"\(2,\)"):
        pullback(1.0)


def test_jacobian_and_hessian_are_plain_variables():
    a = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)
    x = lj.Variable([1.0, -1.0])
    np.testing.assert_array_equal(lj.jacobian(lambda x: a @ x)(x).value, a)
    np.testing.assert_array_equal(lj.hessian(lambda x: x @ a @ x)(x).value, a + a.T)
    second = lj.hessian(lambda p: p["a"] ** 2 * p["b"])(lj.Registry({"a": 3.0, "b": 5.0}))
    assert [second[i][j].item() for i in "ab" for j in "ab"] == [10, 6, 6, 0]
