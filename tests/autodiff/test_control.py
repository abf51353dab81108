"""Loops and branches that carry a pass, against plain Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn

KEY = jax.random.key(0)
PARAMS = lj.Registry.init(KEY, w=lj.Parameter(value=0.5), calls=lj.Buffer(value=0))
ONES = jnp.ones(32)

#: Each runs `step(params, i, carry)` for i = 1, 2, 3.
LOOPS = {
    "scan": lambda step, p, x: lj.scan(lambda p, x, i: (step(p, i, x), i), p, x, np.r_[1:4])[0],
    "fori_loop": lambda step, p, x: lj.fori_loop(1, lj.Variable(4), step, p, x),
    "traced bound": lambda step, p, x: lj.jit(lambda p, n: lj.fori_loop(1, n, step, p, x))(p, 4),
    "while_loop": lambda step, p, x: lj.while_loop(
        lambda p, c: lj.Variable(c[0]) < 4, lambda p, c: (c[0] + 1, step(p, *c)), p, (1, x)
    )[1],
}


@pytest.mark.parametrize("form", LOOPS)
def test_a_loop_gives_each_step_its_keys_and_the_buffers_so_far(form):
    def step(p, i, carry):
        p.update("calls", p["calls"] + 1)
        mask = nn.Dropout(0.5)(p, ONES)
        return {"h": p["w"] * carry["h"] + i * p["calls"], "masks": carry["masks"] + mask}

    start = {"h": 8, "masks": np.zeros(32)}
    end, after = lj.apply(lambda p: LOOPS[form](step, p, start), PARAMS, key=KEY)
    assert type(end["h"]) is lj.Variable
    assert end["h"].item() == ((8 / 2 + 1) / 2 + 4) / 2 + 9
    assert set(end["masks"].tolist()) == {0, 2, 4, 6}
    assert after["calls"].item() == 3


@pytest.mark.parametrize("form", LOOPS)
def test_a_loop_raises_for_a_bad_index(form):
    with pytest.raises(IndexError, match="id 3"):
        LOOPS[form](lambda p, i, x: x + lj.lookup(ONES[:3], i), PARAMS, 0.0)


def test_fori_loop_with_known_bounds_has_a_gradient_that_is_summed_in_float32():
    power = lj.grad(lambda p: lj.fori_loop(0, np.int64(3), lambda p, i, x: p["w"] * x, p, 1.0))
    assert power(PARAMS)["w"].item() == lj.jit(power)(PARAMS)["w"].item() == 3 * 0.5**2

    def total(w):
        return lj.fori_loop(0, 512, lambda p, i, x: x + w, PARAMS, jnp.float32(0))

    assert jax.grad(total)(jnp.bfloat16(1)) == 512
    assert lj.fori_loop(2, 2, lambda p, i, x: p["w"] * x, PARAMS, 7.0).item() == 7


def test_the_condition_of_a_while_loop_draws_but_does_not_write():
    def tosses(p, _):
        return lj.while_loop(
            lambda p, n: jax.random.bernoulli(p.next_key()), lambda p, n: n + 1, p, 0
        )

    counts, _ = lj.apply(lj.vmap(tosses), PARAMS, np.zeros(2000), key=KEY)
    assert_allclose(np.bincount(counts)[:3] / 2000, [1 / 2, 1 / 4, 1 / 8], atol=0.04)

    def writes(p, n):
        return p.update("calls", n) or n < 2

    with pytest.raises(ValueError, match="wrote the Buffer calls"):
        lj.apply(lambda p: lj.while_loop(writes, lambda p, n: n + 1, p, 0), PARAMS)


def test_switch_takes_one_branch_with_its_writes_and_never_clamps():
    def writes(p, x):
        p.update("calls", 5)
        return p["w"] * x

    def run(p, index):
        return lj.apply(lambda p: lj.switch(index, [lambda p, x: x, writes], p, ONES[0]), p)

    for f in (run, lj.jit(run)):
        found = [f(PARAMS, lj.Variable(i)) for i in (0, 1)]
        assert [(y.item(), p["calls"].item()) for y, p in found] == [(1, 0), (0.5, 5)]
        for index in (-1, 2):
            with pytest.raises(IndexError, match=f"lj.switch: index {index} "):
                f(PARAMS, index)
    assert jax.jit(run)(PARAMS, 2)[0].isnan()
    assert lj.grad(lambda p: run(p, 1)[0])(PARAMS)["w"].item() == 1
    with pytest.raises(TypeError, match="takes an integer"):
        run(PARAMS, 0.5)


def test_a_scan_in_the_order_of_jax_is_told_where_the_params_go():
    with pytest.raises(TypeError, match=r"first argument.*lj.Registry\({}\)"):
        lj.scan(lambda h, x: (h + x, None), 0.0, ONES)
    assert lj.scan(lambda p, h, x: (h + x, None), lj.Registry({}), 0.0, ONES)[0] == 32
