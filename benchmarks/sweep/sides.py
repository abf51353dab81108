"""A case as a call that is ready to time, in each library.

With gradients, a call is the forward pass in training mode, and then the backward pass to the
weights and the float inputs.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import lampjax as lj


class Values(NamedTuple):
    """What both sides start from, in NumPy."""

    #: None for an op.
    params: lj.Registry | None
    inputs: list
    #: The gradient of the result, or None in inference.
    cotangent: np.ndarray | None


class Side(NamedTuple):
    run: Callable
    #: What `run` returned -> nothing, once that has been computed.
    wait: Callable
    #: What `run` returned -> {name: float32 array}. Weights are in PyTorch's layout.
    read: Callable


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def _first(result):
    return result[0] if isinstance(result, tuple) else result


def _forward(case, params, inputs, key, training):
    if params is None:
        return _first(case.ours(*inputs)), None
    y, updated = lj.apply(case.ours, params, *inputs, training=training, key=key)
    # Only what training writes leaves the program: returning a weight would copy it.
    buffers = [x.name for x in params.entries if x.kind == "buffer" and training]
    return _first(y), [updated[name] for name in buffers]


def values_of(case, dtype, training):
    rng, params = np.random.default_rng(0), None
    if isinstance(case.ours, lj.Module):
        params = case.ours.init(jax.random.key(0))
        # Gains of 1 and biases of 0 would hide mistakes.
        vectors = {name: np.asarray(x) for name, x in params.arrays().items() if x.ndim == 1}
        moved = {name: x + rng.uniform(-0.1, 0.1, x.shape) for name, x in vectors.items()}
        params = params.set(moved).astype(dtype)
    inputs = [x.astype(jnp.dtype(dtype)) if _is_float(x) else x for x in case.inputs]
    if not training:
        return Values(params, inputs, None)
    y = jax.eval_shape(lambda *x: _forward(case, *x, True)[0], params, inputs, jax.random.key(0))
    return Values(params, inputs, np.asarray(rng.standard_normal(y.shape, np.float32), y.dtype))


def with_lampjax(case, values):
    floats = {i: jnp.asarray(x) for i, x in enumerate(values.inputs) if _is_float(x)}
    others = {i: jnp.asarray(x) for i, x in enumerate(values.inputs) if i not in floats}
    training = values.cotangent is not None

    @lj.jit
    def compute(params, floats, others, key, cotangent):
        def forward(params, floats):
            inputs = [x for _, x in sorted((floats | others).items())]
            return _forward(case, params, inputs, key, training)

        if not training:
            return forward(params, floats)[0], None, None, {}
        y, pullback, buffers = jax.vjp(forward, params, floats, has_aux=True)
        return y, buffers, *pullback(jax.tree.map(lambda _: cotangent, y))

    def read(results):
        y, _, d_params, d_inputs = results
        weights = {} if d_params is None else d_params.trainable.arrays()
        found = {"result": y} | {f"input {i}": x for i, x in d_inputs.items()}
        found |= {name: case.layout(name, np.asarray(x)) for name, x in weights.items()}
        return {name: np.asarray(x).astype(np.float32) for name, x in found.items()}

    key = jax.random.key(1) if case.is_random else None
    args = values.params, floats, others, key, jax.device_put(values.cotangent)
    return Side(lambda: compute(*args), jax.block_until_ready, read)


def with_torch(case, values, dtype, channels_last=True):
    dtype, training = getattr(torch, dtype), values.cotangent is not None

    def tensor(x):
        if _is_float(x):
            return torch.tensor(np.array(x, np.float32, order="C"), dtype=dtype)
        return torch.tensor(x if x.dtype == bool else x.astype(np.int64))

    def arranged(x):
        if not case.channels_second:
            return x
        return x.movedim(-1, 1) if channels_last else x.movedim(-1, 1).contiguous()

    f, weights = case.theirs, {}
    if isinstance(f, torch.nn.Module):
        f = copy.deepcopy(f).to(dtype).train(training)
        ours = {} if values.params is None else values.params.arrays()
        state = {name: tensor(case.layout(name, np.asarray(x))) for name, x in ours.items()}
        f.load_state_dict(f.state_dict() | state)
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        if case.channels_second and channels_last and values.inputs[0].ndim in formats:
            f = f.to(memory_format=formats[values.inputs[0].ndim])
        weights = dict(f.named_parameters())
    inputs = [tensor(x) for x in values.inputs]
    inputs[0] = arranged(inputs[0])
    floats = {f"input {i}": x for i, x in enumerate(inputs) if x.is_floating_point()}
    wanted = {name: x.requires_grad_() for name, x in (floats | weights).items() if training}
    cotangent = arranged(tensor(values.cotangent)) if training else None

    def run():
        with torch.inference_mode(not training):
            y = _first(f(*inputs))
            return y, *(torch.autograd.grad(y, [*wanted.values()], cotangent) if training else ())

    def read(results):
        found = dict(zip(["result", *wanted], results, strict=True))
        for name in {"result", "input 0"} & found.keys() if case.channels_second else ():
            found[name] = found[name].movedim(1, -1)
        return {name: x.detach().float().numpy() for name, x in found.items()}

    return Side(run, lambda _: None, read)
