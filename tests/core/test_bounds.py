import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lampjax as lj

TABLE = jnp.arange(4.0)


def read(table, i):
    return lj.lookup(table, i).value


@jax.custom_jvp
def doubled_slope(table, i):
    return read(table, i)


doubled_slope.defjvp(lambda x, t: (doubled_slope(*x), 2 * t[0][x[1]]))

PLACES = {
    "plain": read,
    "inner jit": jax.jit(read),
    "inner lj.jit": lj.jit(read),
    "remat": jax.checkpoint(read),
    "vmap": lambda t, i: jax.vmap(read, (None, 0))(t, jnp.stack([0, i]))[1],
    "scan": lambda t, i: lax.scan(lambda c, j: (c + read(t, j), c), 0.0, jnp.stack([i, 0]))[0],
    "cond": lambda t, i: lax.cond(i == 0, lambda: t[0], lambda: read(t, i)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_check_survives_every_transform_and_its_gradient(place):
    f = lj.jit(jax.value_and_grad(PLACES[place]))
    value, gradient = f(TABLE, 2)
    assert (value, gradient[2]) == (2, 1)
    for bad in (4, -1):
        with pytest.raises(IndexError, match=f"{bad} is out of range for size 4"):
            f(TABLE, bad)
    assert np.isnan(jax.jit(PLACES[place])(TABLE, 4))


def test_a_swallowed_nan_still_raises():
    f = lj.jit(lambda i: lj.where(lj.lookup(TABLE, i) > 0, 1.0, 0.0))
    with pytest.raises(IndexError):
        f(9)


def test_a_custom_derivative_is_kept_and_checked():
    assert jax.grad(lj.jit(doubled_slope))(TABLE, 2)[2] == 2
    with pytest.raises(IndexError):
        lj.jit(doubled_slope)(TABLE, 4)


def test_a_mapped_while_loop_ignores_finished_lanes():
    def total(n):
        step = lambda s: (s[0] + 1, s[1] + read(TABLE, s[0]))  # noqa: E731
        return lax.while_loop(lambda s: s[0] < n, step, (0, 0.0))[1]

    f = lj.jit(jax.vmap(total))
    assert f(jnp.array([4, 1, 3])).tolist() == [6, 0, 3]
    assert lj.jit(jax.vmap(lambda n: total(n * 0 + 4)))(jnp.zeros(2, int)).tolist() == [6, 6]
    with pytest.raises(IndexError, match="id 4"):
        f(jnp.array([2, 5, 3]))


def test_transforms_outside_lj_jit_still_raise():
    with pytest.raises(IndexError, match="id 7"):
        jax.vmap(lj.jit(read), (None, 0))(TABLE, jnp.array([1, 7]))
    with pytest.raises(IndexError, match="id 7"):
        jax.grad(lj.jit(read))(TABLE, 7)


def test_variables_lower_to_the_same_program_as_arrays():
    def body(text):
        return [line.strip() for line in text.splitlines() if "stablehlo." in line]

    x = jnp.ones((3, 3))
    ours = jax.jit(lambda a: ((a @ a + a).tanh() * a).value).lower(lj.Variable(x))
    bare = jax.jit(lambda a: jnp.tanh(a @ a + a) * a).lower(x)
    assert body(ours.as_text()) == body(bare.as_text())
