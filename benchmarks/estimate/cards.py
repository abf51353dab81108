"""Devices that this machine does not have, for which XLA can compile all the same."""

import functools
import importlib.util
from pathlib import Path

import jax
from jax.experimental import topologies

_DESCRIPTION = Path(__file__).with_name("h100.pbtxt")
_CAPABILITY = 9.0


@functools.cache
def h100s(count=1):
    """That many absent H100s, for a mesh or a sharding. Nothing can run on them."""
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        raise ModuleNotFoundError(
            "Compiling for an H100 needs JAX's CUDA plugin, though no GPU. On Python 3.12, "
            'pip install "jax[cuda13]==0.11.2".'
        )
    if jax.default_backend() != "gpu":
        _answer_for_the_card()
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=_DESCRIPTION.read_text(), topology=f"1x1x{count}"
    )
    return tuple(topology.devices)


def on_h100(tree):
    """The shapes and dtypes of a tree's arrays, as if they were on one H100."""
    sharding = jax.sharding.make_single_device_sharding(h100s()[0])
    shapes = jax.eval_shape(lambda tree: tree, tree)
    return jax.tree.map(lambda x: x.update(sharding=sharding), shapes)


def _answer_for_the_card():
    """JAX asks a local device for its compute capability before it calls cuDNN's attention."""
    from jax._src.cudnn import fused_attention_stablehlo as attention

    attention.check_compute_capability = lambda least: float(least) <= _CAPABILITY
    attention.is_cuda_compute_capability_equal = lambda wanted: float(wanted) == _CAPABILITY
