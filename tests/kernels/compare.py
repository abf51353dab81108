"""Comparing an op with a reference: the result and its derivatives, in one compiled call."""

import jax
import jax.numpy as jnp
import numpy as np

import lampjax as lj


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def bare(f):
    return lambda *args: lj.Variable(f(*args)).value


def _pattern(x):
    """Numbers that every float dtype holds exactly."""
    return (np.round(64 * np.cos(np.arange(x.size))) / 64).reshape(x.shape).astype(x.dtype)


def first_order(f, *args):
    """The result, and its gradients for a fixed cotangent."""
    value, pullback = jax.vjp(f, *args)
    return value, pullback(_pattern(value))


def higher_order(f, *args):
    """Forward mode, and second derivatives in the three orders that involve a reverse pass."""
    directions = tuple(map(_pattern, args))
    everything = range(len(args))

    def loss(*args):
        return jnp.sin(f(*args)).sum()

    def steepness(*args):
        return sum(map(jnp.vdot, jax.grad(loss, everything)(*args), directions))

    return (
        jax.jvp(f, args, directions)[1],
        jax.jvp(jax.grad(loss, everything), args, directions)[1],
        jax.grad(steepness, everything)(*args),
        jax.grad(lambda *args: jax.jvp(loss, args, directions)[1], everything)(*args),
    )


def mapped(in_axes):
    """A measure of the gradient of a `vmap`, and the `vmap` of a gradient."""

    def measure(f, *args):
        pairs = zip(args, in_axes, strict=True)
        args = [x if axis is None else jnp.stack([x, 0.5 - x], axis) for x, axis in pairs]
        each = jax.vmap(lambda *args: first_order(f, *args), in_axes)(*args)
        return first_order(jax.vmap(f, in_axes), *args), each

    return measure


def assert_close(got, expected, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        scale = max(np.abs(np.nan_to_num(b, posinf=0, neginf=0)).max(initial=0), 1)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=0.1 * tolerance * scale)


def assert_close_in_half(got, expected):
    """To four roundings of bfloat16 at each array's largest value, and with the same NaNs."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=2**-6 * np.abs(np.nan_to_num(b)).max())


def quickly(f):
    """`jax.jit`, without the optimisation that most of these tests' time would go to."""
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})


def assert_same(f, reference, args, measure=first_order):
    both = quickly(lambda *args: (measure(bare(f), *args), measure(reference, *args)))
    assert_close(*both(*args))
