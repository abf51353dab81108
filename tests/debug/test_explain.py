import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax import nn

KEY = jax.random.key(0)
MIXED = np.array([1.0, -2.0, 3.0], np.float32)


def failure(f, *args, error=lj.NonFiniteError, **options):
    with pytest.raises(error) as caught:
        lj.explain(f, *args, **options)
    return str(caught.value)


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    (offset,) = [i for i, line in enumerate(lines) if words in line]
    return f"test_explain.py:{first + offset}: {lines[offset].strip()}"


class Root(lj.Module):
    def __init__(self):
        self.shift = lj.Parameter((3,), init=lj.init.ones)

    def __call__(self, params, x):
        return lj.sqrt(x + params[self.shift])

    def logged(self, params, x):
        return lj.log(x * params[self.shift])


class Plain(Root):
    def __call__(self, params, x):
        return lj.Variable(jnp.sqrt(x.value * params[self.shift].value))


class Model(lj.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, params, x):
        return self.inner(params, lj.Variable(x)).sum()


def test_a_sound_function_gives_its_value():
    value, extras = lj.explain(lambda x, n: ((x * n).sum(), {"x": x}), lj.Variable(MIXED), 2)
    assert isinstance(value, lj.Variable)
    assert value.item() == 4
    np.testing.assert_array_equal(extras["x"], MIXED)
    assert lj.explain(lambda: lj.Variable(3) + 1).item() == 4
    assert lj.explain(lambda key: jax.random.uniform(key), KEY) == jax.random.uniform(KEY)


def test_names_op_layer_line_and_direction():
    model = Model(Root())
    message = failure(model, model.init(KEY), MIXED)
    assert message.startswith("sqrt gave NaN in the forward pass")
    assert "inner (Root)" in message
    assert line_of(Root, "lj.sqrt") in message
    assert "sqrt(-1 to 4) is NaN in 1 of 3 entries" in message


def test_names_the_layer_of_any_method():
    model = Model(Root())
    assert "inner (Root)" in failure(model.inner.logged, model.init(KEY), MIXED)


TRANSFORMS = {
    "eager": lambda f: f,
    "lj.jit": lj.jit,
    "jax.jit": jax.jit,
    "remat": lj.remat,
    "vmap": lambda f: lambda x: lj.vmap(f)(x[None]),
    "scan": lambda f: lambda x: lj.scan(lambda p, c, x: (c, f(x)), lj.Registry({}), 0, x[None])[1],
    "cond": lambda f: lambda x: lj.cond(True, lambda p: f(x), lambda p: x, lj.Registry({})),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_discarded_nan_spoils_the_gradient(transform):
    def f(x):
        root = lj.sqrt(x)
        return lj.where(x > 0, 2 * root, 0)

    message = failure(transform(f), lj.Variable(MIXED))
    assert message.startswith("sqrt gave NaN in the backward pass")
    assert line_of(f, "lj.sqrt") in message
    result = lj.explain(transform(f), lj.Variable(MIXED), gradient=False)
    np.testing.assert_allclose(result.numpy().ravel(), [2, 0, 2 * 3**0.5], rtol=1e-6)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_bad_index_is_found_though_its_nan_is_swallowed(transform):
    def f(x):
        rows = lj.lookup(x[:, None], np.array([0, 7]))
        return lj.where(rows > 0, x[0], 0)[0] * x

    message = failure(transform(f), lj.Variable(MIXED), error=IndexError)
    assert "7 is out of range for size 3" in message
    assert line_of(f, "lj.lookup") in message


def test_a_gradient_inside_the_function_is_a_backward_pass():
    def f(x):
        return lj.where(x > 0, lj.sqrt(x), 0).sum()

    x = lj.Variable(MIXED)
    assert failure(lj.grad(f), x).startswith("sqrt gave NaN in the backward pass")
    assert "forward" in failure(lj.value_and_grad(lambda x: lj.sqrt(x).sum()), x)


def test_a_python_index_names_its_line():
    def f(x):
        return x[5]

    assert line_of(f, "x[5]") in failure(f, lj.Variable(MIXED), error=IndexError)


@pytest.mark.parametrize(("x", "direction"), [(MIXED, "forward"), (MIXED * 0, "backward")])
def test_plain_jax_code(x, direction):
    model = Model(Plain())
    message = failure(model, model.init(KEY), x)
    assert message.startswith("sqrt gave")
    assert direction in message
    assert "inner (Plain)" in message
    assert line_of(Plain, "jnp.sqrt") in message


def test_a_mask_is_not_blamed():
    def scores(x):
        return lj.where(x > 0, x, -np.inf)

    x = lj.Variable(MIXED)
    assert lj.explain(scores, x).numpy()[1] == -np.inf
    assert np.isfinite(lj.explain(lambda x: lj.softmax(scores(x))[0], x).item())
    assert failure(lambda x: lj.softmax(scores(x) + lj.log(x)), x).startswith("log gave NaN")
    assert failure(lambda x: (scores(x) * 0).sum(), x).startswith("multiply gave NaN")
    assert failure(lambda x: scores(x).sum(), x).startswith("-inf in a constant")


def test_an_infinity_is_blamed_before_the_nan_that_it_becomes():
    x = lj.Variable([0.0, 100.0, 1.0])
    assert failure(lambda x: (x * lj.log(x)).sum(), x).startswith("log gave -inf")
    assert failure(lambda x: (x.exp() / x.exp().sum()).sum(), x).startswith("exp gave inf")


@pytest.mark.parametrize("seed", range(6))
def test_only_the_entry_that_reaches_the_result_is_blamed(seed):
    rng = np.random.default_rng(seed)
    order, pick = rng.permutation(3), rng.integers(3)
    makers = [jnp.log, jnp.sqrt, jnp.log1p]

    def f(x):
        rows = jnp.stack([make(x) for make in makers])[order]
        return (jnp.tanh(rows) @ jnp.ones((3, 2)))[pick].sum()

    assert failure(f, MIXED).startswith(f"{makers[order[pick]].__name__} gave NaN")


def test_a_new_nan_beside_a_discarded_one():
    def f(x):
        return jnp.log(jnp.sqrt(x) - 1.5)[0]

    assert failure(f, MIXED).startswith("log gave NaN")


def test_a_spoiled_argument_parameter_or_closure_is_named():
    model = Model(nn.Linear(3, 3))
    params, bad = model.init(KEY), np.array([0, np.nan, 0], np.float32)
    message = failure(model, params, bad)
    assert message.startswith("NaN in the argument x at [1]")
    assert "inner (Linear)" in message
    assert "parameter inner.bias at [1]" in failure(model, params.set({"inner.bias": bad}), MIXED)
    assert "shape (3,) at [1]" in failure(lambda p: model(p, bad), params)


def test_a_spoiled_parameter_is_followed_into_its_repeat():
    model = Model(nn.Repeat(Root(), 4))
    shifts = np.ones((4, 3))
    shifts[2, 1] = np.nan
    message = failure(model, model.init(KEY).set({"inner.layer.shift": shifts}), np.ones(3))
    assert message.startswith("NaN in the parameter inner.layer.shift at [2, 1]")
    assert "first read by add\n  in the layer inner.layer (Root), repeat 2" in message


def test_data_and_frozen_entries_are_not_differentiated():
    def f(params, x):
        return (lj.sqrt(x) * params["w"] + lj.sqrt(params["zero"])).sum()

    params, x = lj.Registry({"w": 1.0, "zero": 0.0}), np.zeros(3)
    assert lj.explain(f, params.freeze("zero"), x).item() == 0
    assert "gradient of the parameter zero" in failure(f, params, x)
    assert "gradient of the argument x" in failure(f, params, x, argnums=1)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(("shift", "direction"), [(-9.0, "forward"), (-1.0, "backward")])
def test_says_which_repeat(remat, shift, direction):
    model = Model(nn.Repeat(Root(), 4, remat=remat))
    shifts = np.zeros((4, 3))
    shifts[3] = 1
    shifts[2, 1] = shift
    message = failure(model, model.init(KEY).set({"inner.layer.shift": shifts}), np.ones(3))
    assert message.startswith("sqrt gave")
    assert direction in message
    assert "inner.layer (Root), repeat 2" in message


@pytest.mark.parametrize("reverse", [False, True])
def test_says_which_step_of_a_long_scan(reverse):
    def f(params, xs):
        def step(params, h, x):
            return lj.tanh(h * params["w"] + lj.log(x)), None

        return lj.scan(step, params, 0.0, xs, reverse=reverse)[0]

    xs = np.ones(500)
    xs[123] = -1
    assert "step 123 of a loop" in failure(f, lj.Registry({"w": 0.5}), xs)


def test_while_loops_keep_finished_lanes():
    def f(x, limit):
        return jax.lax.while_loop(
            lambda c: c[0] < limit, lambda c: (c[0] + 1, jnp.sqrt(c[1]) - 2), (0, x)
        )[1]

    x = np.array([1.0, 4.0], np.float32)
    sound = lj.explain(jax.vmap(f), x, np.array([1, 2]), gradient=False)
    np.testing.assert_array_equal(sound, [-1, -2])
    assert "step 2 of a loop" in failure(jax.vmap(f), x, np.array([1, 3]))


def test_a_custom_derivative_is_blamed_as_its_op():
    @jax.custom_vjp
    def broken(x):
        return x

    broken.defvjp(lambda x: (x, x), lambda x, g: (g / (x - x),))
    message = failure(lambda x: lj.lift(broken)(x).sum(), lj.Variable(MIXED))
    assert message.startswith("broken gave inf in the backward pass")


def test_python_branches_on_values_are_followed():
    def f(x):
        return lj.log(x).sum() if x.sum() > 0 else x.sum()

    assert failure(f, lj.Variable(MIXED)).startswith("log gave NaN")
    assert lj.explain(f, lj.Variable(-MIXED)).item() == -2


def test_a_training_pass_in_half_precision():
    model = Model(nn.Sequential(nn.Dropout(0.5), lambda x: x.astype("float16")))

    def f(params, x):
        return lj.apply(model, params, x, key=KEY, training=True)

    assert failure(f, model.init(KEY), np.full(16, 1e5)).startswith("cast gave inf")


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int32"])
def test_integers_give_what_jax_gives(dtype):
    def f(a, b):
        wide = jnp.where(a > b, a * b - 3, ~a ^ b) + jnp.arange(6, dtype=dtype).reshape(2, 3)
        joined = jnp.concatenate([jnp.pad(-wide, 1)[:2, :3], jnp.clip(abs(a), 2, 90)])
        return joined.cumsum(1), joined.max(0), (a <= b).any(1), joined.astype("float32"), a.sum()

    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 2, 3), dtype)
    for ours, expected in zip(lj.explain(f, a, b, gradient=False), jax.jit(f)(a, b), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)
