"""The collectives in a compiled training step, and the bytes that they would move on a ring.

The step is compiled for virtual CPU devices and never run: python -m benchmarks.collectives
"""

import collections
import math
import re

import jax
import numpy as np
import optax

import lampjax as lj
from benchmarks.report import table
from lampjax import nn

COUNTS = (8, 64, 512)
#: The bytes that a device sends for each byte of a collective's result, on a ring of n.
SENT = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}
MODEL = nn.MLP([1024, 4096, 4096, 512])


def collectives(devices, shard_params):
    """The bytes in the results of each kind of collective, with 128 examples a device."""
    mesh = jax.make_mesh((devices,), ("data",), devices=jax.devices()[:devices])
    trainer = lj.Trainer(
        lambda params, x, y: lj.softmax_cross_entropy(MODEL(params, x), y),
        optax.adam(1e-3),
        mesh=mesh,
        shard_params=shard_params,
    )
    placement, key = trainer._placement, jax.random.key(0)
    state = jax.eval_shape(lambda: trainer.init(MODEL.init(key), key))
    state = jax.tree.map(lambda x, s: x.update(sharding=s), state, placement.shardings(state))
    split = jax.NamedSharding(placement.mesh, jax.P("data"))
    batch = (
        jax.ShapeDtypeStruct((128 * devices, 1024), np.float32, sharding=split),
        jax.ShapeDtypeStruct((128 * devices,), np.int32, sharding=split),
    )
    text = jax.jit(trainer.step).lower(state, *batch).compile().as_text()
    found = collections.Counter()
    for result, kind in re.findall(rf" = (.*?) ({'|'.join(SENT)})(?:-start)?\(", text):
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result):
            found[kind] += int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
    return found


def main():
    jax.config.update("jax_num_cpu_devices", max(COUNTS))
    weights = 4 * sum(math.prod(declared.shape) for declared in MODEL.parameters().values())
    print(f"The weights are {weights / 1e6:.1f} MB.\n")
    rows = []
    for shard_params in (False, True):
        for n in COUNTS:
            found = collectives(n, shard_params)
            kinds = ", ".join(f"{kind} {size / 1e6:.1f}" for kind, size in sorted(found.items()))
            sent = sum(size * SENT[kind](n) for kind, size in found.items())
            rows.append([str(shard_params), str(n), kinds, f"{sent / 1e6:.0f}"])
    print(table(["shard_params", "devices", "MB in results", "MB sent by a device"], rows))


if __name__ == "__main__":
    main()
