"""What lampjax adds to JAX outside the arithmetic. Run it with `python -m benchmarks.overheads`."""

import re
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import lampjax as lj
from benchmarks.report import machine, number, table


def microseconds(*functions, calls, rounds=15):
    """The median time of a call of each function, from interleaved rounds."""

    def timed(function):
        began = time.perf_counter()
        for _ in range(calls):
            result = function()
        jax.block_until_ready(result)
        return (time.perf_counter() - began) / calls * 1e6

    times = [[timed(function) for function in functions] for _ in range(1 + rounds)]
    return np.median(times[1:], axis=0)


def dispatch():
    arrays = tuple(jnp.full(4, float(i)) for i in range(1000))
    declared = {f"w{i}": lj.Parameter(value=x) for i, x in enumerate(arrays)}
    params = lj.Registry.init(jax.random.key(0), **declared)
    first, first_entry = jax.jit(lambda xs: xs[0] + 1), jax.jit(lambda p: p["w0"] + 1)
    return microseconds(lambda: first_entry(params), lambda: first(arrays), calls=100)


def step_with_labels(place):
    """Adam's step for a small classifier, whose labels `lj.jit` checks and `jax.jit` does not."""
    model, optimizer = lj.nn.MLP([16, 32, 10]), optax.adam(1e-3)
    params, rng = model.init(jax.random.key(0)), np.random.default_rng(0)
    batch = place(rng.normal(size=(32, 16)).astype(np.float32)), place(rng.integers(10, size=32))

    def step(params, state, x, labels):
        grads = lj.grad(lambda params: lj.softmax_cross_entropy(model(params, x), labels))(params)
        updates, state = optimizer.update(grads, state)
        return params.apply_updates(updates), state

    def training(jitted):
        carry = [params, optimizer.init(params)]

        def run():
            carry[:] = jitted(*carry, *batch)
            return carry

        return run

    ours, theirs = training(lj.jit(step)), training(jax.jit(step))
    return microseconds(ours, theirs, calls=200, rounds=100)


def eager(ours, theirs):
    x = jax.random.normal(jax.random.key(0), (8, 16))
    variable = lj.Variable(x)
    return microseconds(lambda: ours(variable), lambda: theirs(x), calls=300)


def importing():
    def run(statement):
        return lambda: subprocess.run([sys.executable, "-c", statement], check=True).returncode

    return microseconds(run("import lampjax"), run("import jax, optax"), calls=1, rounds=7)


def lowers_to_the_same_arithmetic():
    def operations(wrap, tanh):
        def loss(w, x):
            return ((tanh(x @ w + 1) * 2 - x) ** 2).mean()

        lowered = jax.jit(loss).lower(wrap(jnp.ones((4, 4))), wrap(jnp.ones((3, 4))))
        return re.findall(r"= (\w+\[[\d,]*\])\S* ([\w-]+)\(", lowered.compile().as_text())

    bare = operations(jnp.asarray, jnp.tanh)
    return bool(bare) and sorted(operations(lj.Variable, lj.tanh)) == sorted(bare)


def main():
    pairs = {
        "a jitted call on a Registry of 1,000 entries, against a tuple": dispatch(),
        "`lj.jit` on a small step with NumPy labels, against `jax.jit`": step_with_labels(np.array),
        "the same with a batch that stays on the device": step_with_labels(jnp.array),
        "eager `x + x`": eager(lambda x: x + x, lambda x: x + x),
        "eager `softmax`": eager(lj.softmax, jax.nn.softmax),
        "eager `layer_norm`, against `jax.nn.standardize`": eager(
            lj.layer_norm, jax.nn.standardize
        ),
        "`import lampjax`, against `import jax, optax`": importing(),
    }
    rows = [[name, number(a), number(b), f"{a / b:.2f}"] for name, (a, b) in pairs.items()]
    print(f"{machine()}; jax {jax.__version__}\n")
    print(table(["microseconds", "lampjax", "JAX", "ratio"], rows))
    print(
        f"\nVariables compile to the same operations as arrays: {lowers_to_the_same_arithmetic()}"
    )


if __name__ == "__main__":
    main()
