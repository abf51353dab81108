"""Variables in other libraries, and Registries in plain JAX."""

import operator
import re

import einops
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

import lampjax as lj
from lampjax import nn
from lampjax.variable import jax_interop

KEY = jax.random.key(0)
X = jnp.array([[0.2, 0.7, 0.4], [0.9, 0.1, 0.6]])
CALLS = """
    jnp.sin(x); jnp.concatenate([x, X]); jnp.stack([x, x]); jnp.where(x > 0.5, x, 0); jnp.add(X, x)
    jnp.einsum("ij,kj", x, X); jnp.linalg.pinv(x); jnp.fft.rfft(x).real; jnp.sort(x); jnp.mean(x, 0)
    jax.nn.relu(x); jax.nn.sigmoid(x); jax.nn.softmax(x); jax.nn.gelu(x); jax.nn.log_softmax(x)
    jax.scipy.special.xlogy(x, x); jax.scipy.stats.norm.logpdf(X**2, x); jax.lax.erf(x)
    jax.random.gamma(KEY, x); jax.image.resize(x, (3, 3), "linear"); X.at[0].set(x[1])
    optax.l2_loss(x, X**2); optax.softmax_cross_entropy_with_integer_labels(x, jnp.array([0, 2]))
    dist.Normal(x, x).log_prob(X**2); dist.Bernoulli(x).log_prob(1); dist.Poisson(x).log_prob(2)
    einops.rearrange(x, "a b -> (b a)"); einops.reduce(x, "a b -> b", "max")
    einops.repeat(x, "a b -> a c b", c=2); einops.einsum(x, X, "a b, c b -> a c")
"""
METHODS = """
    x.sum(where=x > 0.5); x.sum(0, jnp.float16); x.mean(axis=0, dtype="float16"); x.max(initial=2)
    x.std(ddof=1, where=x > 0.1); x.var(correction=1); x.all(out=None); x.argmax(0, None, True)
    x.cumsum(None); x.cumsum(1, "float16"); x.transpose(); x.transpose((0, 1)); x.flatten("F")
    x[None].transpose(2, 0, 1); x.reshape(-1, order="F"); x.view("int32"); x.astype(int, copy=True)
    x.argsort(); x.sort(0); x.ravel(); x.prod(1); x.dot(x.T); x.swapaxes(0, 1); x.repeat(2, 0)
    x.take(jnp.array([2, -1]), 1); x.take(9, mode="clip"); x.trace(); x.round(1, None); x.ptp()
    divmod(x, 0.3)[1]; x.astype(int) + 1 << 2; x.at[0, 1:].set(5)
    x.at[:, jnp.array([0, 0])].add(x[:, :2])
    x.at[x > 0.5].multiply(2); x.at[7].set(1, mode="drop"); x.at[1].get(); x.at[0].apply(jnp.exp)
    x.at[-1].max(0.5); x.at[0].power(2); x.at[0].divide(2); x.at[0].subtract(2); x.at[0].min(0.5)
"""


def each(calls):
    return pytest.mark.parametrize("call", re.split(r"\s*[;\n]\s*", calls.strip()))


def function(call):
    return eval(f"lambda x: {call}", {"dist": dist, "einops": einops, "optax": optax, **globals()})


@each(CALLS)
def test_a_function_takes_a_variable_and_a_constant_stops_its_gradient(call):
    f = function(call)

    def both(wrap):
        return jax.value_and_grad(lambda x: jnp.sum(jnp.sin(f(wrap(x)))))

    assert isinstance(f(lj.Variable(X)), jax.Array)
    wraps = (jnp.asarray, lj.Variable, lj.Constant)
    bare, wrapped, constant = jax.jit(jax.vmap(lambda x: [both(w)(x) for w in wraps]))(X[None])
    jax.tree.map(assert_allclose, wrapped, bare)
    assert_allclose(constant[0], bare[0], rtol=1e-6)
    assert bare[1].any() and not constant[1].any()


@each(METHODS)
def test_a_method_takes_the_arguments_of_an_arrays(call):
    found, wanted = function(call)(lj.Variable(X)), function(call)(X)
    assert type(found) is lj.Variable
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert_allclose(found, wanted, rtol=1e-6)


def test_it_has_all_that_an_array_has():
    internal = {"aval", "clone", "flat", "format", "platform", "traceback", "device_buffer"}
    internal |= {"device_buffers", "on_device_size_in_bytes", "unsafe_buffer_pointer"}
    internal |= {"unsafe_raw_buffer"}
    public = {name for name in dir(X) if not name.startswith("_")}
    assert public - set(dir(lj.Variable)) <= internal
    x = lj.Constant(X)
    assert (x.nbytes, x.sharding, x.item(4)) == (24, X.sharding, X.item(4))
    assert (type(x.sort()), type(x.at[0].set(1)), type(x.dot(X.T))) == (lj.Constant,) * 2 + (
        lj.Variable,
    )


@pytest.mark.parametrize("compiled", [lambda f: f, jax.jit])
@pytest.mark.parametrize("f", [operator.sub, operator.lt, operator.pow, lambda a, b: a * b])
def test_an_array_on_the_left_still_meets_the_checks(f, compiled):
    assert type(compiled(f)(X, lj.Variable(X))) is lj.Variable
    for array in (X.T, np.ones((3, 2))):
        with pytest.raises(lj.ShapeError, match="do not broadcast"):
            compiled(f)(array, lj.Variable(X))


def test_a_jax_that_cannot_be_told_apart_refuses_variables(monkeypatch):
    monkeypatch.setattr(jax_interop, "operators_of_jax", lambda: None)
    with pytest.raises(TypeError, match="Variable"):
        jnp.cos(lj.Variable(np.ones(7)))
    assert type(X - lj.Variable(X)) is lj.Variable


def test_a_foreign_type_gets_its_turn():
    class Unit:
        def __rpow__(self, x):
            return "theirs"

    assert lj.Variable(1.0) ** Unit() == "theirs"
    with pytest.raises(TypeError, match="unsupported operand"):
        lj.Variable(1.0) + None


def test_an_update_is_never_dropped_or_cut_off():
    x = lj.Variable(X)
    for bad in (lambda: x.at[2].set(0), lambda: x.at[:, [0, 3]].add(1), lambda: x.take([6])):
        with pytest.raises(IndexError, match="out of range"):
            bad()
    with pytest.raises(IndexError, match="index 2"):
        lj.jit(lambda i: x.at[i].set(0))(2)
    assert jax.jit(lambda i: x.at[i].set(0))(2).isnan().all()
    with pytest.raises(TypeError, match="cut off"):
        lj.Variable([1, 2]).at[0].set(0.5)
    assert lj.zeros(1, "bfloat16").at[np.zeros(512, int)].add(1).item() == 512


def test_numpy_and_torch_read_it_and_cannot_change_it():
    x = lj.Variable(X)
    assert_array_equal(np.sin(x), np.sin(np.asarray(X)), strict=True)
    assert_array_equal(np.maximum.reduce(x), X.max(0))
    with pytest.raises(TypeError, match="immutable"):
        np.sin(np.asarray(X), out=x)
    with pytest.raises(jax.errors.TracerArrayConversionError):
        lj.grad(lambda x: np.sin(x).sum())(x)
    assert pytest.importorskip("torch").as_tensor(x).add_(1).tolist() == (x + 1).tolist()


@jax.custom_vjp
def shifted(x, by):
    return x + by


shifted.defvjp(lambda x, by: (x + by, None), lambda _, g: (g, g))


@pytest.mark.parametrize(
    "use, repair",
    [
        (lambda p, f: jax.tree.map(operator.sub, p, f(p)), "params.trainable"),
        (lambda p, f: jax.jvp(f, (p,), (f(p),)), "params.trainable"),
        (lambda p, f: lj.grad(lambda p: shifted(p["w"], p["offset"]))(p), "with_grad"),
        (
            lambda p, f: jax.lax.scan(lambda c, _: (c * p["w"], c), p["offset"], length=2),
            "with_grad",
        ),
    ],
)
def test_what_freezing_breaks_names_the_entry_and_the_repair(use, repair):
    params, gradient = lj.Registry({"w": 2.0, "offset": 1.0}), lj.grad(lambda p: p["w"] ** 2)
    use(params, gradient)
    with pytest.raises((TypeError, ValueError)) as caught:
        use(params.freeze("offset"), gradient)
    assert "offset" in str(caught.value) and repair in str(caught.value)


LAYER = nn.Linear(3, 3)


def squares(p):
    return (LAYER(p, X) - 1).square().sum()


def line_search(p, loss):
    value, grad = lj.value_and_grad(loss)(p)
    solver = optax.lbfgs()
    return solver.update(grad, solver.init(p), p, value=value, grad=grad, value_fn=loss)


#: Each takes the params and a function to apply to the layer, with a word of its repair.
REFUSED = {
    "lj.scan": lambda p, f: lax.scan(lambda h, _: (f(p, h), None), X, length=2),
    "lj.fori_loop": lambda p, f: lax.fori_loop(0, 2, lambda i, h: f(p, h), X),
    "lj.while_loop": lambda p, f: lax.while_loop(lambda h: f(p, h).sum() > 99, jnp.sin, X),
    "lj.cond": lambda p, f: lax.cond(True, lambda h: f(p, h), lambda h: h, X),
    "lj.vjp": lambda p, f: jax.vjp(lambda h: f(p, h), X)[1](X),
    "lj.lookup": lambda p, f: X.T[f(p, X).argmax(1)],
    "lj.grad": lambda p, f: jax.grad(lambda x: f(p, x).sum())(X),
    "x.value": lambda p, f: ravel_pytree([X])[1](f(p, X).ravel()),
}


@pytest.mark.parametrize("repair", REFUSED)
def test_where_jax_refuses_a_variable_the_error_has_a_repair_that_works(repair):
    params, trainer = LAYER.init(KEY), lj.Trainer(lambda p, x: loss(p), optax.sgd(0.1))

    def loss(p, f=LAYER):
        return sum(jnp.sum(x) for x in jax.tree.leaves(REFUSED[repair](p, f)))

    in_trainer = lambda p: trainer.step(trainer.init(p, KEY), X)  # noqa: E731
    for run in (lj.jit(lj.grad(loss)), lambda p: lj.apply(loss, p), in_trainer):
        with pytest.raises((TypeError, ValueError)) as caught:
            run(params)
        (note,) = [note for note in caught.value.__notes__ if "lj.bare" in note]
        assert repair in note
    jax.eval_shape(lambda: loss(params, lj.bare(LAYER)))


def test_other_errors_get_no_such_note():
    with pytest.raises(TypeError, match="carry") as caught:
        lj.jit(lambda x: lax.scan(lambda h, _: ((h, h), None), x, length=2))(X)
    assert "lj.bare" not in str(getattr(caught.value, "__notes__", ""))


def test_a_scope_beside_a_registry_names_the_repair():
    params = LAYER.init(KEY)
    with pytest.raises(ValueError, match="Pair a Registry with params.trainable"):
        lj.apply(lambda p: jax.tree.map(operator.sub, p, params), params)


def test_bare_serves_a_line_search_and_keeps_a_constant_constant():
    params = LAYER.init(KEY)
    with pytest.raises(ValueError, match=r"value_fn=lj.bare\(loss\)"):
        line_search(params, squares)
    updates, _ = lj.jit(line_search, static_argnums=1)(params, lj.bare(squares))
    assert squares(params.apply_updates(updates)) < squares(params)
    assert jax.grad(lj.bare(lambda x: lj.Constant(x)))(2.0) == 0


def test_registries_that_differ_name_the_entry():
    narrow, wide = nn.MLP([2, 3, 1]), nn.MLP([2, 3, 2])
    params = narrow.init(KEY)
    with pytest.raises(ValueError, match=r"'layers.1.bias' as a parameter of float32\(1,\), not"):
        jax.tree.map(operator.add, params, wide.init(KEY))
    with pytest.raises(ValueError, match="'layers.1.bias' as a frozen parameter"):
        jax.tree.map(operator.add, params, params.freeze("layers.1.*"))
    with pytest.raises(KeyError, match=r"has 'layers.1.bias' as \(1,\), not \(2,\)"):
        wide(params, np.ones(2))


def test_a_registry_of_stacked_draws():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm(2))
    each = [model.init(key) for key in jax.random.split(KEY, 4)]
    draws = lj.Registry({name: np.stack([p[name] for p in each]) for name in each[0]})
    assert_allclose(jax.vmap(model, (0, None))(draws, X), [model(p, X) for p in each], atol=1e-6)


def test_layers_have_their_names_in_a_program():
    model = nn.TransformerBlock(4, 2)
    lowered = jax.jit(model).lower(jax.eval_shape(model.init, KEY), np.ones((3, 4)))
    assert "TransformerBlock/attn/attn.query/" in lowered.as_text(debug_info=True)
