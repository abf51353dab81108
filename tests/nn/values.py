"""Values for the tests of layers, made without compiling anything."""

import jax
import numpy as np

import lampjax as lj

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def random_params(model):
    """A registry for `model` in which no entry is zeros or ones."""
    pairs = []
    for seed, (name, declared) in enumerate(model.parameters().items(), 1):
        value = 0.4 * normal(*declared.stored_shape, seed=seed)
        value = np.exp(value) if name.endswith("running_var") else value
        pairs.append((declared.entry(name, "float32"), jax.device_put(value)))
    return lj.Registry.from_entries(pairs)
