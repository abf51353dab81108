"""Compiles a program for an H100 on a machine without a GPU, and estimates its time and memory.

This needs `jax[cuda13]==0.11.2`, on Python 3.12. Later versions refuse to compile cuDNN's attention
without a device. Set `JAX_PLATFORMS=cpu`, so that JAX does not look for one.

    trainer = lj.Trainer(loss, optimizer, mesh=Mesh(h100s(8), "data"), shard_params=True)
    state = jax.eval_shape(lambda: trainer.init(model.init(key), key))
    print(estimate(trainer.lower(state, *batch)))

The fusions, library calls and peak memory are those of XLA's real program. The time is a model of
them, which `costs.py` describes.
"""

from benchmarks.estimate.cards import h100s, on_h100
from benchmarks.estimate.summary import Estimate, estimate

__all__ = ["Estimate", "estimate", "h100s", "on_h100"]
