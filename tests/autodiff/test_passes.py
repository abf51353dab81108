import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import lampjax as lj
from lampjax import nn

KEY = jax.random.key(0)
ONES = jnp.ones(64)
DROP = nn.Dropout(0.5)


@pytest.fixture(scope="module")
def params():
    return lj.Registry.init(KEY, w=lj.Parameter(value=2.0), calls=lj.Buffer(value=0.0))


def counted(params, x):
    params.update("calls", params["calls"] + 1)
    return DROP(params, x * params["w"])


THREADED = {
    "jit": lambda p: lj.jit(counted)(p, ONES),
    "jit by keyword": lambda p: lj.jit(counted)(params=p, x=ONES),
    "remat": lambda p: lj.remat(counted)(p, ONES),
    "vmap": lambda p: lj.vmap(counted)(p, ONES[None])[0],
    "scan": lambda p: lj.scan(lambda p, x, _: (counted(p, x), None), p, ONES, length=1)[0],
    "cond": lambda p: lj.cond(True, counted, lambda p, x: lj.Constant(x), p, ONES),
    "switch": lambda p: lj.switch(1, [lambda p, x: x, counted], p, ONES),
    "fori_loop": lambda p: lj.fori_loop(0, 1, lambda p, i, x: counted(p, x), p, ONES),
    "tree.map": lambda p: counted(jax.tree.map(lambda x: lj.Variable(x) * 1, p), ONES),
    "stop_gradient": lambda p: lj.jit(counted)(jax.lax.stop_gradient(p), ONES),
    "astype": lambda p: counted(p.astype("bfloat16"), ONES),
    "grad": lambda p: lj.grad(lambda p, x: counted(p, x).sum(), 1)(p, lj.Variable(ONES)),
    "vjp": lambda p: lj.vjp(counted, p, ONES)[0],
    "apply": lambda p: lj.apply(counted, p, ONES)[0],
}


@pytest.mark.parametrize("form", THREADED)
def test_each_form_threads_keys_and_buffers(params, form):
    def twice(p):
        return THREADED[form](p), THREADED[form](p)

    (first, second), new = jax.jit(lambda p: lj.apply(twice, p, key=KEY))(params)
    assert set(first.tolist()) == set(second.tolist()) == {0, 4}
    assert first.tolist() != second.tolist()
    assert (new["calls"].item(), params["calls"].item()) == (2, 0)


def test_every_step_and_example_has_its_own_key(params):
    def f(p):
        steps = lj.scan(lambda p, c, _: (c, counted(p, ONES)), p, 0, length=3)[1]
        return lj.concatenate([steps, lj.vmap(counted)(p, jnp.ones((3, 64)))])

    masks, new = lj.apply(f, params, key=KEY)
    assert len({tuple(mask) for mask in masks.tolist()}) == 6
    assert new["calls"].item() == 4


PLAIN = {
    "scan": lambda f, p: jax.lax.scan(lambda c, x: (c, f(p, x)), 0, jnp.ones((2, 4))),
    "vmap closure": lambda f, p: jax.vmap(lambda x: f(p, x))(jnp.ones((2, 4))),
    "vmap argument": lambda f, p: jax.vmap(f, (None, 0))(p, jnp.ones((2, 4))),
    "jit": lambda f, p: jax.jit(f)(p, ONES),
    "checkpoint": lambda f, p: jax.checkpoint(lambda x: f(p, x))(ONES),
    "lj inside plain": lambda f, p: jax.vmap(lambda x: lj.remat(f)(p, x))(jnp.ones((2, 4))),
    "closure in lj.vmap": lambda f, p: lj.vmap(lambda _, x: f(p, x))(p, jnp.ones((2, 4))),
}


@pytest.mark.parametrize("form", PLAIN)
def test_plain_transforms_may_read_but_not_draw_or_write(params, form):
    for f in (DROP, lambda p, x: p.update("calls", x.sum())):
        with pytest.raises(ValueError, match="lj.scan, lj.vmap"):
            lj.apply(lambda p, f=f: PLAIN[form](f, p), params, key=KEY)
    out, _ = lj.apply(lambda p: PLAIN[form](lambda p, x: p["w"] * x, p), params)
    assert np.all(jax.tree.leaves(out)[-1] == 2)


def test_a_bare_registry_must_state_its_mode(params):
    def loss(p, x):
        return DROP(p, p["w"] * x).sum()

    assert loss(params, ONES).item() == 128
    for f in (loss, jax.jit(loss), lj.jit(loss)):
        f(params, ONES)
        with pytest.raises(ValueError, match="training=False"):
            lj.grad(f)(params, ONES)
    with pytest.raises(ValueError, match="inside another training pass"):
        lj.apply(lambda _: loss(params, ONES), params, key=KEY)
    assert lj.grad(loss, 1)(params, ONES)[0] == 2
    inference = lj.grad(lambda p: lj.apply(loss, p, ONES, training=False)[0])(params)
    assert inference["w"].item() == 64


def dropped(p, x=ONES):
    return DROP(p, p["w"] * x).sum().value


def flattened(p):
    flat, unravel = ravel_pytree(p)
    return lj.grad(lambda flat: dropped(unravel(flat)))(flat)


@pytest.mark.parametrize(
    "differentiate",
    [
        jax.grad(dropped),
        lj.jit(jax.grad(dropped)),
        jax.grad(jax.jit(dropped)),
        jax.grad(lj.jit(dropped)),
        jax.grad(jax.checkpoint(dropped)),
        jax.grad(lambda p: jax.vmap(dropped, (None, 0))(p, ONES).sum()),
        jax.grad(lambda p: jax.lax.map(lambda x: dropped(p, x), ONES).sum()),
        lambda p: jax.jvp(dropped, (p,), (p,)),
        lambda p: jax.grad(lambda w: dropped(p.set({"w": 3 * w})))(1.0),
        flattened,
        lj.grad(lambda p: lj.capture(nn.Sequential(DROP), "*")(p, p["w"])[0]),
        jax.grad(lambda p: jax.vmap(lambda s: dropped(p.set({"w": s * p["w"]})))(ONES).sum()),
    ],
)
def test_any_gradient_of_the_weights_asks_for_the_mode(params, differentiate):
    with pytest.raises(ValueError, match="State the mode"):
        differentiate(params)


def test_inference_under_a_gradient_of_something_else_runs(params):
    for f in (dropped, jax.jit(dropped), jax.checkpoint(dropped)):
        assert jax.grad(f, 1)(params, 1.0) == lj.jit(jax.grad(f, 1))(params, 1.0) == 2
    assert lj.explain(dropped, params) == 128
    assert jax.grad(dropped)(params.freeze("w"))["w"].item() == 0
    for target in (lambda p: params, jax.lax.stop_gradient):
        loss = lambda p, target=target: p["w"] * dropped(target(p))  # noqa: E731
        assert lj.jit(lj.grad(loss))(params)["w"].item() == 128


def test_a_mapped_scope_has_new_weights_and_the_passes_buffers():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm(2), nn.Dropout(0.5))
    params, x = model.init(KEY), np.arange(8.0).reshape(4, 2) ** 2

    def shifted(p):
        return jax.tree_util.tree_map_with_path(lambda path, w: w + len(path[0].key), p)

    found, after = lj.apply(lambda p: model(shifted(p), x), params, key=KEY)
    wanted, stats = lj.apply(model, params.set(shifted(params.trainable)), x, key=KEY)
    np.testing.assert_array_equal(found, wanted)
    assert after == stats.set(params.trainable)
    leaves, _ = lj.apply(lambda p: jax.tree.leaves(shifted(p)), params)
    jax.tree.map(np.testing.assert_array_equal, leaves, jax.tree.leaves(shifted(params)))


def test_a_scope_has_the_methods_of_a_registry(params):
    internal = {"init", "from_entries", "with_arrays", "fitted", "converted"}
    assert {name for name in dir(params) if name[0] != "_"} - {*dir(lj.Scope)} == internal

    def f(p):
        half = p.astype("bfloat16")
        assert (half["w"].dtype, half["calls"].dtype) == ("bfloat16", "float32")
        assert (p.count, p.arrays(), p.mask("w")) == (2, params.arrays(), params.mask("w"))
        assert p.merge({"w": 5.0})["w"].item() == 5

    def g(p):
        return p.freeze("*").unfreeze("w")["w"] + jax.lax.stop_gradient(p)["w"] ** 2

    lj.apply(f, params)
    assert lj.grad(lambda p: lj.apply(g, p)[0])(params)["w"].item() == 1
    with pytest.raises(ValueError, match="frozen before this pass"):
        lj.apply(lambda p: p.unfreeze("w"), params.freeze("w"))


def test_a_part_of_a_scope_writes_to_the_whole():
    norm = nn.BatchNorm(1)
    whole = nn.Sequential(nn.BatchNorm(1), nn.BatchNorm(1)).init(KEY)
    name = [*whole][-1].rpartition(".")[0]

    def twice(p, x):
        norm(p.under(name), x)
        lj.jit(norm)(jax.lax.stop_gradient(p.under(name)), x)

    _, after = lj.apply(twice, whole, np.array([[1.0], [3.0]]))
    means = [after[n].item() for n in after if n.endswith("running_mean")]
    assert means == pytest.approx([0, 0.2 * 0.9 + 0.2])


def test_a_plain_jit_keeps_nothing_of_one_pass_for_the_next(params):
    traces = []
    read = jax.jit(lambda p: traces.append(1) or p["w"])
    for step in (0, 1):
        assert lj.apply(read, params, key=KEY, step=step)[0].item() == 2
    assert len(traces) == 1
    with pytest.raises(ValueError, match="params.step was read inside a plain JAX transform"):
        lj.apply(jax.jit(lambda p: p.step), params)


def test_a_scope_needs_a_key_and_ends_with_its_call(params):
    with pytest.raises(ValueError, match="Pass key="):
        lj.apply(DROP, params, ONES)
    scope, _ = lj.apply(lambda p: p, params, key=KEY)
    with pytest.raises(ValueError, match="had returned"):
        scope.next_key()
    with pytest.raises(TypeError, match="only an lj.Buffer"):
        lj.apply(lambda p: p.update("w", 0.0), params)
    assert isinstance(scope, lj.Params) and isinstance(params, lj.Params)


def test_mode_and_step_pass_into_nested_calls(params):
    def inner(p):
        return p.training, p.step

    def outer(p):
        return lj.apply(inner, p, training=False)[0], lj.jit(lambda p: p.step)(p), inner(p)

    assert lj.apply(outer, params, step=7)[0] == ((False, 7), 7, (True, 7))


def test_the_leaves_of_a_scope_are_its_values(params):
    total, _ = lj.apply(lambda p: sum(jax.tree.leaves(p)), params, key=KEY, step=100)
    assert total == 2
    assert lj.apply(lambda p: p.select("w"), params)[0] == params.select("w")


def test_a_frozen_buffer_is_not_written(params):
    assert lj.apply(counted, params.freeze("calls"), ONES, key=KEY)[1]["calls"].item() == 0


def test_a_scope_can_be_differentiated_twice(params):
    def adapted_loss(p):
        grads = lj.grad(lambda p: p["w"] ** 2)(p)
        return p.apply_updates(jax.tree.map(lambda g: -0.1 * g, grads))["w"] ** 2

    grads = lj.grad(lambda p: lj.apply(adapted_loss, p)[0])(params)
    assert grads["w"].item() == pytest.approx(2 * 0.8**2 * 2)


def test_remat_uses_the_same_mask_on_the_way_back(params):
    def f(x):
        return lj.apply(lj.remat(counted), params, x, key=KEY)[0]

    out, pullback = lj.vjp(f, ONES)
    np.testing.assert_array_equal(pullback()[0], out)


def test_scan_promotes_its_carry_and_runs_in_reverse(params):
    def step(p, h, x):
        return h * p["w"] + x, h

    xs = np.array([1.0, 2.0, 3.0], np.float32)
    for init in (lj.Constant(0.0), 0, jnp.zeros((), "bfloat16")):
        last, before = lj.scan(step, params, init, xs, reverse=True)
        assert (type(last), last.item(), np.asarray(before).tolist()) == (
            lj.Variable,
            17,
            [8, 3, 0],
        )
    narrow = lj.scan(lambda p, h, _: (h.astype("bfloat16"), None), params, ONES, length=1)[0]
    assert narrow.dtype == np.float32


def test_eager_control_flow_raises_for_a_bad_index(params):
    def read(p, i):
        return lj.lookup(ONES, i)

    with pytest.raises(IndexError, match="64"):
        lj.scan(lambda p, c, i: (c, read(p, i)), params, 0, np.array([0, 64]))
    with pytest.raises(IndexError, match="64"):
        lj.cond(True, read, lambda p, i: ONES[0], params, 64)
    with pytest.raises(IndexError, match="64"):
        lj.vmap(read)(params, np.array([0, 64]))
    assert lj.cond(False, read, lambda p, i: ONES[0], params, jnp.int32(64)).item() == 1


def test_numpy_data_is_checked_on_its_way_into_a_transform(params):
    big = np.array([0, 2**32 + 1])
    for call in (
        lambda: lj.jit(lambda x: x)({"a": big}),
        lambda: lj.jit(lambda x: x)(jax.tree_util.Partial(print, big)),
        lambda: lj.vmap(lambda x: x)(big),
        lambda: lj.scan(lambda p, c, x: (c, x), params, 0, big),
    ):
        with pytest.raises(ValueError, match="does not fit"):
            call()


def test_vmap_axes_count_from_after_the_params(params):
    def f(p, x, y):
        return p["w"] * x + y

    for axes in ((0, None), (None, 0, None)):
        assert lj.vmap(f, axes)(params, jnp.arange(2.0), 1.0).tolist() == [1, 3]


def test_jit_takes_the_options_of_jax_jit(params):
    f = lj.jit(lambda p, n, *, kind: p["w"] * n * len(kind), static_argnames=("n", "kind"))
    assert f(params, 3, kind="ab").item() == 12
    assert "multiply" in f.lower(params, 3, kind="ab").as_text()
